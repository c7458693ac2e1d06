"""More long prompts than one emulated A100 can prefill."""

import asyncio

from tests.support.stack import streamed


async def flood(stack, seconds=5, model="emulated", **arguments):
    """Twelve prompts of 3,000 tokens a second. Returns their responses."""
    asked = []
    for number in range(12 * seconds):
        body = {"model": model, "prompt": [1000 + number] * 3000, "max_tokens": 4}
        asked.append(asyncio.create_task(stack.post(streamed(body), **arguments)))
        await asyncio.sleep(1 / 12)
    return await asyncio.gather(*asked)

"""For tests of the Batch API."""

import asyncio
import json

import openai

from tests.support.stack import chat

CHAT = "/v1/chat/completions"
ENDED = ("completed", "failed", "expired", "cancelled")


def line(custom_id, body=None, url=CHAT, **changes):
    body = body or chat(f"Question {custom_id}", max_tokens=3)
    return json.dumps(
        {"custom_id": custom_id, "method": "POST", "url": url, "body": body} | changes
    )


def lines(count, **fields):
    bodies = (chat(f"Question {n}", **{"max_tokens": 3} | fields) for n in range(count))
    return "".join(line(f"r{n}", body) + "\n" for n, body in enumerate(bodies))


class Client:
    """OpenAI's own package, on the stack's connections."""

    def __init__(self, stack, key="none", url=None):
        base = f"{url or stack.url}/v1"
        client = openai.AsyncOpenAI(
            base_url=base, api_key=key, http_client=stack.http, max_retries=0
        )
        self.files, self.batches = client.files, client.batches

    async def upload(self, content, **more):
        data = content.encode() if isinstance(content, str) else content
        return await self.files.create(file=("in.jsonl", data), purpose="batch", **more)

    async def start(self, content, endpoint=CHAT, window="24h", **more):
        file = await self.upload(content)
        return await self.batches.create(
            input_file_id=file.id, endpoint=endpoint, completion_window=window, **more
        )

    async def until(self, batch, condition=lambda b: b.status in ENDED, seconds=120, pause=0.5):
        async with asyncio.timeout(seconds):
            while not condition(batch := await self.batches.retrieve(batch.id)):
                assert batch.status not in ENDED, batch
                await asyncio.sleep(pause)
        return batch

    async def run(self, content, **more):
        return await self.until(await self.start(content, **more))

    async def results(self, batch):
        """Of its output file and of its error file, by `custom_id`. None may come twice."""
        found = []
        for file_id in (batch.output_file_id, batch.error_file_id):
            text = (await self.files.content(file_id)).text if file_id else ""
            rows = [json.loads(each) for each in text.splitlines()]
            found.append({row["custom_id"]: row for row in rows})
            assert len(found[-1]) == len(rows)
        counts = batch.request_counts
        assert [*map(len, found)] == [counts.completed, counts.failed]
        assert len(found[0] | found[1]) == counts.total
        return found


def stored(folder):
    return [path for path in folder.rglob("*") if path.is_file() and path.name != "probe"]

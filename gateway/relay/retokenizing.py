"""Asks a backend for the token ids from which a replay goes on."""

import httpx

from gateway.relay.request import Request


async def retokenize(
    request: Request, client: httpx.AsyncClient, text: str
) -> tuple[int, list[int] | None]:
    """The prompt's length, and the ids of the prompt with `text` after it."""
    body, dialect, model = request.body, request.dialect, request.model
    if body.is_chat:
        prompt = await dialect.render(
            client, body.encoded(stream=False, stream_options=None), model
        )
    else:
        prompt = body.get("prompt")
        prompt = prompt[0] if isinstance(prompt, list) and prompt else prompt
    if not isinstance(prompt, str):
        return 0, None
    alone = await dialect.tokenize(client, model, prompt, rendered=body.is_chat)
    # Together, because some tokenizers put a space before text that stands alone.
    ids = alone and await dialect.tokenize(client, model, prompt + text, rendered=body.is_chat)
    return len(alone or ()), ids

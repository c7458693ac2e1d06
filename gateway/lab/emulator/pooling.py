"""Embeddings and reranking, whose numbers are made from a hash of the tokens."""

from zlib import crc32

import msgspec

from gateway.backends.legs import Json
from gateway.lab.emulator.params import Params, Rejected, parse


def as_prefills(data: bytes, field: str) -> Params:
    """The engine's work is that of a completion of one token for each input."""
    try:
        body = msgspec.json.decode(data, type=Json)
        fields = {"model": body.get("model"), "prompt": body[field], "max_tokens": 1}
    except (ValueError, LookupError, RecursionError):
        raise Rejected(400, f"1 validation error in body.{field}", f"body.{field}") from None
    return parse(msgspec.json.encode(fields))


def answer(prompts: list[list[int]], model: str, field: str) -> Json:
    vectors = [[crc32(f"{n}{ids}".encode()) % 2000 / 1000 - 1 for n in range(8)] for ids in prompts]
    tokens = sum(map(len, prompts))
    usage = {"model": model, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
    if field == "documents":
        scores = [{"index": i, "relevance_score": abs(v[0])} for i, v in enumerate(vectors)]
        return usage | {"results": sorted(scores, key=lambda each: -each["relevance_score"])}
    data = [{"index": i, "object": "embedding", "embedding": v} for i, v in enumerate(vectors)]
    return usage | {"object": "list", "data": data}

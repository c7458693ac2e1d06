"""OpenAI's /v1/embeddings, with vLLM's additions."""

from gateway.apis.base import Api
from gateway.apis.body import Body


class EmbeddingsApi(Api):
    generates = False

    def passes_through(self, body: Body) -> bool:
        """Such an answer is not JSON."""
        return body.get("encoding_format") in ("bytes", "bytes_only")

    def prompt(self, body: Body) -> tuple[object, bool]:
        prompt = first = body.get("input" if "input" in body.fields else "messages")
        while isinstance(first, list) and first:
            first = first[0]
        return prompt, isinstance(first, dict)

    def why_pinned(self, body: Body) -> str:
        return "it has no decode"


EMBEDDINGS = EmbeddingsApi("/v1/embeddings")

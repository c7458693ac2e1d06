"""OpenAI's /v1/completions."""

from gateway.apis.base import Api
from gateway.apis.body import Body
from gateway.errors import bad_request


class CompletionsApi(Api):
    prompt_field = "prompt"
    has_choices = True
    default_limit = 16

    def check(self, body: Body) -> None:
        if body.get("prompt") is None and not body.get("prompt_embeds"):
            raise bad_request("prompt is required.", "prompt")

    def prompt(self, body: Body) -> tuple[object, bool]:
        return body.get("prompt"), False


COMPLETIONS = CompletionsApi("/v1/completions")

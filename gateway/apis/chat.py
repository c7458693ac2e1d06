"""OpenAI's /v1/chat/completions. Its form is the one inside the gateway."""

from gateway.apis.base import Api
from gateway.apis.body import Body


class ChatApi(Api):
    has_turns = has_choices = True
    limit_fields = ("max_completion_tokens", "max_tokens")

    def check(self, body: Body) -> None:
        body.require_messages()


CHAT = ChatApi("/v1/chat/completions")

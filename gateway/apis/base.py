"""What an API's requests look like."""

from typing import TYPE_CHECKING, ClassVar

from gateway.apis.form import Form
from gateway.backends.legs import Json

if TYPE_CHECKING:
    from gateway.apis.body import Body


class Api:
    """This one stands for a route that passes through."""

    # The fields that have its prompt, and the instructions that go before that.
    prompt_field, system_field = "messages", "system"
    # Its prompt is a list of turns, which a later request repeats and extends.
    has_turns = False
    # The fields that limit an answer's tokens, of which the first wins; and the limit with none.
    limit_fields: tuple[str, ...] = ("max_tokens",)
    default_limit: int | None = None
    # Its events have `choices`, and so an answer can be stitched together from several legs.
    has_choices = False
    generates = True
    # Fields in which a client names its session.
    session_fields: tuple[str, ...] = ()
    # The field that names the stored answer which a request continues.
    previous_field = ""
    # Where vLLM takes a request's id from, if not from the header; and how such an id begins.
    id_field = id_prefix = ""
    # What makes vLLM show the prompt's token ids, where /tokenize cannot give them.
    asks_for_prompt_ids: ClassVar[Json] = {}
    form: type[Form] = Form

    def __init__(self, path: str) -> None:
        self.path = path

    def check(self, body: "Body") -> None:
        """Refuses a body that the gateway could not size."""

    def passes_through(self, body: "Body") -> bool:
        return False

    def prompt(self, body: "Body") -> tuple[object, bool]:
        """Its value, and whether that is a conversation."""
        return body.get(self.prompt_field), True

    def why_pinned(self, body: "Body") -> str | None:
        """Why it cannot take the classic hand-off on vLLM, when it is forwarded."""
        limit = body.token_limit
        return None if limit is None or (type(limit) is int and limit > 1) else "its token limit"

    def limit_to(self, fields: Json, tokens: int | None) -> None:
        given = [name for name in self.limit_fields if name in fields]
        fields.update(dict.fromkeys(given or self.limit_fields[-1:], tokens))

    def for_one_token(self, body: "Body") -> Json:
        """The fields of a leg that only prefills, and is read whole."""
        fields = body.fields | {"stream": False}
        self.limit_to(fields, 1)
        return fields

    def prompt_ids_in(self, whole: Json) -> list[int]:
        """In an answer to `asks_for_prompt_ids`."""
        return []

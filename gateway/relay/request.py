"""A request as the relay needs it."""

from dataclasses import dataclass
from random import getrandbits

from gateway.backends.dialects.base import Dialect
from gateway.errors import bad_request
from gateway.live.catalog import ServedModel
from gateway.prompts.body import CHUNKED, Body, Route
from gateway.prompts.seams import SeamRules, common_continuation, rules_for
from gateway.prompts.text import PromptText
from gateway.relay.forwarded.endings import ASKS_FOR_IDS, OTHER_ENDINGS
from gateway.scheduling.types import Slo


@dataclass(slots=True)
class Request:
    body: Body
    rules: SeamRules
    request_id: str
    model: str
    max_model_len: int | None
    # Random. Lets a decoder draw again the very token that a hand-off had to drop.
    spare_seed: int
    dialect: Dialect
    # Its backend may keep the response, for a later request to read or continue.
    stores: bool = False
    # A plain word's token and its text, with which a chat's cut is tried out.
    word: tuple[int, str] = (0, "")
    # The route that its client called, where the body was translated from another.
    route: str = ""
    holds_tool_calls: bool = False
    # Its backends call an aborted response completed, but show its token ids if they are asked.
    checks_ending: bool = False
    tokens_per_event: float = 1.0
    # What was cached before our own slices added to it.
    cached_before_slices: int | None = None

    @property
    def is_stitched(self) -> bool:
        return self.dialect.has_seams and self.body.route in CHUNKED

    @property
    def is_background(self) -> bool:
        return self.body.route is Route.RESPONSES and bool(self.body.get("background"))

    @property
    def hides_ids(self) -> bool:
        return self.checks_ending and not self.body.get(ASKS_FOR_IDS)

    def longest_answer(self, is_generating: bool) -> int:
        """In tokens. The whole context counts only while its backend reports running requests."""
        if self.body.route is Route.EMBEDDINGS:
            return 0
        return self.asked_limit or (self.max_model_len or 0) * is_generating

    @property
    def asked_limit(self) -> int | None:
        names = ("max_completion_tokens", "max_tokens", "max_output_tokens")
        asked = [n for name in names if type(n := self.body.get(name)) is int and 0 < n < 2**31]
        return asked[0] if asked else None


def plan_request(
    body: Body, text: PromptText, model: ServedModel, request_id: str, route: str, slo: Slo
) -> Request:
    server, _ = common_continuation(model.continuations)
    stores = body.route is Route.RESPONSES and body.get("store") is not False
    is_vllm = model.dialect.has_seams or model.card.get("owned_by") == "vllm"
    checks_ending = is_vllm and body.route is Route.RESPONSES
    if checks_ending and body.get("background") and (name := body.first_set(OTHER_ENDINGS)):
        why = "such a response could not be told from one that its backend has aborted"
        raise bad_request(f"{name} cannot be used with background: {why}.", name)
    return Request(
        body,
        rules_for(body, text, model),
        request_id,
        model.name,
        model.max_len,
        getrandbits(30),
        model.dialect,
        stores,
        server.word,
        route,
        slo.whole_tool_calls,
        checks_ending,
        tokens_per_event=model.counter.tokens_per_event,
    )

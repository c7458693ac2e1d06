"""A request as the relay needs it."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import getrandbits

from gateway.apis.body import Body
from gateway.backends.dialects.base import Dialect
from gateway.live.catalog import ServedModel
from gateway.prompts.seams import SeamRules, common_continuation, rules_for
from gateway.prompts.text import PromptText
from gateway.scheduling.types import Slo


@dataclass(slots=True)
class RelayRequest:
    body: Body
    rules: SeamRules
    request_id: str
    model: str
    max_model_len: int | None
    # Random. Lets a decoder draw again the very token that a hand-off had to drop.
    spare_seed: int
    dialect: Dialect
    # A plain word's token and its text, with which a chat's cut is tried out.
    word: tuple[int, str] = (0, "")
    holds_tool_calls: bool = False
    tokens_per_event: float = 1.0
    # Found for its first slice or pull; and what was cached before those added to it.
    prompt_ids: Sequence[int] = ()
    cached_before_fills: int | None = None

    @property
    def is_stitched(self) -> bool:
        return self.dialect.has_seams and self.body.api.has_choices

    @property
    def asked_limit(self) -> int | None:
        asked = map(self.body.get, self.body.api.limit_fields)
        return next((n for n in asked if type(n) is int and 0 < n < 2**31), None)

    def longest_answer(self, is_generating: bool) -> int:
        """In tokens. The whole context counts only while its backend reports running requests."""
        if not self.body.api.generates:
            return 0
        return self.asked_limit or (self.max_model_len or 0) * is_generating

    def note_cached(self, tokens: int | None) -> None:
        if self.cached_before_fills is None:
            self.cached_before_fills = tokens


def plan_request(
    body: Body, text: PromptText, model: ServedModel, request_id: str, slo: Slo
) -> RelayRequest:
    return RelayRequest(
        body,
        rules_for(body, text, model),
        request_id,
        model.name,
        model.max_len,
        getrandbits(30),
        model.dialect,
        common_continuation(model.continuations)[0].word,
        slo.whole_tool_calls,
        model.counter.tokens_per_event,
    )

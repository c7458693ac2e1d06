"""Goes on with a chat or completion on vLLM, from the backend's own token ids.

Each leg of a chat has a new parser, which knows only the ids. So their text must be just what the
client has, or something was held back. And in a *trial*, a plain word that is forced after them
must come back unchanged, in the field that the answer is in.
"""

from collections import Counter
from collections.abc import Sequence
from copy import copy
from math import inf
from typing import Self

import msgspec

from gateway.apis import Api
from gateway.backends.faults import Fault
from gateway.backends.forcing import detokenize, force, force_past_grammar
from gateway.backends.legs import Asking, Json
from gateway.relay.commit_point import CommitPoint
from gateway.relay.request import RelayRequest
from gateway.relay.resume.base import Check, Resume

_HELD_BACK = "a parser was holding text back"
_PARSER_FORGETS = "the backends' parser would not go on rightly from here"
_TRIAL_SECONDS = 10.0
# Enough for the commit point's tail, at a byte to a token.
_IDS_OF_TAIL = 64
# vLLM's limits on `logit_bias`.
_LARGEST_BIAS, _MOST_BIASES = 100, 1024


class FromIds(Resume):
    def __init__(self, request: RelayRequest, commit: CommitPoint, shows_every_token: bool) -> None:
        super().__init__(request.rules.why_uncut)
        self._request, self._commit, self._shows_every_token = request, commit, shows_every_token
        # As the JSON that came, since they are only ever sent on. Decoding them would cost
        # more than all else that is done for a large prompt.
        self.prompt_ids: memoryview | None = None
        self.prompt_tokens = 0
        # The length at which the running leg was cut. That cut needs no second check.
        self._cut_at = -1

    @property
    def kept_tokens(self) -> int:
        return len(self._commit.ids)

    def copy_for(self, commit: CommitPoint) -> Self:
        other = copy(self)
        other._commit = commit
        return other

    def take_prompt(self, ids: memoryview, tokens: int | None) -> None:
        self.prompt_ids, self.prompt_tokens = ids, tokens or bytes(ids).count(b",") + 1

    def is_given_back(self, ids: memoryview | None) -> bool:
        ours, theirs = bytes(self.all_ids()), bytes(ids or b"")
        return theirs == ours or theirs.translate(None, b" \n") == ours.translate(None, b" \n")

    def why_not_now(self) -> str | None:
        if not self.why_not and self.penalty_bias() is None:
            self.why_not = "its frequency penalty has outgrown logit_bias"
        return self.why_not or ("it has no token left" if self.tokens_left() == 0 else None)

    def check_cut(self) -> Check[str | None]:
        """The trial runs beside the stream, on its own backend, which has the ids cached."""
        commit, is_chat, passed_in = self._commit, self._request.body.is_chat, ""
        while True:
            while not self._is_at_a_cut():
                yield None
            if why := self.why_not_now():
                return why
            # A pass holds for as long as the stream stays in that field.
            if not is_chat or passed_in == commit.kind:
                break
            passed_in = commit.kind
            if not (passes := (yield from self._trial(_TRIAL_SECONDS))):
                return "its cut could not be tried out" if passes is None else _PARSER_FORGETS
        if (is_chat or commit.in_doubt) and not (yield from self._ids_give_the_text()):
            return _HELD_BACK
        self._cut_at = self.kept_tokens
        return None

    def check_backend(self) -> Asking[Fault | None]:
        if self._cut_at == self.kept_tokens:
            return None
        if isinstance(objection := (yield from self.try_out()), Fault):
            return objection
        self.why_not = objection
        return None

    def could_go_on(self) -> bool:
        """From its cut, if its client had nothing after that."""
        is_known = self.prompt_ids is not None and not self._request.rules.why_uncut
        return is_known and self.penalty_bias() is not None

    def try_out(self) -> Asking[Fault | str | None]:
        """Ends with the next leg's backend's fault, or with why it cannot go on from the cut."""
        commit, is_chat = self._commit, self._request.body.is_chat
        while (is_chat or commit.in_doubt) and not (
            gives := (yield from self._ids_give_the_text())
        ):
            if gives is None:
                return Fault.LOST
            if not self._drop_last_id():
                return _HELD_BACK
        # This trial is also the recompute, which the leg then finds cached.
        if is_chat and not (passes := (yield from self._trial(inf))):
            return Fault.LOST if passes is None else _PARSER_FORGETS
        return None

    def carry_on(self, api: Api, fields: Json) -> tuple[Api, Json]:
        body, rules, self._cut_at = self._request.body, self._request.rules, -1
        if not (done := self.kept_tokens):
            return api, fields
        if body.is_chat:
            fields["kv_transfer_params"] = {"prompt_token_ids": self.all_ids()}
        else:
            fields["prompt"] = self.all_ids()
        fields.pop("truncate_prompt_tokens", None)
        if rules.token_limit is not None:
            api.limit_to(fields, self.tokens_left())
        if body.get("min_tokens"):
            fields["min_tokens"] = max(body.get("min_tokens") - done, 0)
        # The thinking budget stays as it is: vLLM counts the reasoning in the prompt against it.
        if rules.frequency_penalty:
            fields["logit_bias"] = self.penalty_bias()
        return api, fields

    def tokens_left(self) -> int | None:
        """By the request's own limit or by the context, whichever comes first."""
        limits = [self._request.rules.token_limit]
        if self._request.max_model_len and self.prompt_ids is not None:
            limits.append(self._request.max_model_len - self.prompt_tokens)
        limit: int | None = min((each for each in limits if each is not None), default=None)
        return None if limit is None else limit - self.kept_tokens

    def penalty_bias(self, next_ids: Sequence[int] = ()) -> dict[str, float] | None:
        """The `logit_bias` that stands in for the frequency penalty so far, if vLLM takes it."""
        bias = dict(self._request.body.get("logit_bias") or {})
        if penalty := self._request.rules.frequency_penalty:
            for token, count in Counter([*self._commit.ids, *next_ids]).items():
                own = min(max(bias.get(str(token), 0), -_LARGEST_BIAS), _LARGEST_BIAS)
                bias[str(token)] = own - penalty * count
                if abs(bias[str(token)]) > _LARGEST_BIAS or len(bias) > _MOST_BIASES:
                    return None
        return bias

    def all_ids(self, more: Sequence[int] = ()) -> msgspec.Raw:
        output = msgspec.json.encode([*self._commit.ids, *more])
        return msgspec.Raw(b",".join(((self.prompt_ids or b"[]")[:-1], output[1:])))

    def _is_at_a_cut(self) -> bool:
        commit = self._commit
        if commit.is_final or self.why_not:
            return not commit.is_final
        # A leg that has given no token may still be reading its lease. And a held call is not
        # dropped twice from one place, lest it never end.
        has_moved_on = self.kept_tokens > commit.ids_before_leg
        return has_moved_on and (commit.holds_the_rest or not commit.held_ids)

    def _ids_give_the_text(self) -> Asking[bool | None]:
        """Whether their text ends with just what the client has. `None` if there was no reply."""
        text = yield from detokenize(self._request.model, self._commit.ids[-_IDS_OF_TAIL:].tolist())
        if text is None:
            return None
        tail = self._commit.tail
        return text.endswith(tail.lstrip() or tail) and not text.endswith("\ufffd")

    def _drop_last_id(self) -> bool:
        """An event with several ids can end in some that gave no text yet."""
        commit = self._commit
        if self._shows_every_token or commit.last_event_ids < 2 or not commit.in_doubt:
            return False
        commit.last_event_ids -= 1
        commit.reasoning_tokens -= commit.kind == "reasoning"
        commit.later_ids.insert(0, commit.ids.pop())
        return True

    def _trial(self, seconds: float) -> Asking[bool | None]:
        (token, word), kind = self._request.word, self._commit.kind
        chat, ids = self._request.body.fields, self.all_ids()
        if self._request.rules.grammar:
            forced = yield from force_past_grammar(chat, ids, token, seconds)
        else:
            forced = yield from force(chat, ids, [token], seconds)
        return None if forced is None else forced.texts == {kind: word}

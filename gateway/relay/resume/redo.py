"""Makes an answer on vLLM again, from its last cut or its start, up to what its client has.

The new leg generates those tokens, so that its parser, grammar and penalties have seen them all.
They are *forced* where vLLM obeys a grammar of ours, and otherwise *replayed* with the same seed,
which in 16 bits can give other tokens. Either way they are compared with what the client has.
"""

from math import inf

from gateway.apis import Api
from gateway.backends.faults import Fault, LegError
from gateway.backends.forcing import MOST_FORCED, forcing, obeys_forcing
from gateway.backends.legs import Asking, Json
from gateway.relay.commit_point import CommitPoint
from gateway.relay.request import RelayRequest
from gateway.relay.resume.base import Resume
from gateway.relay.resume.from_ids import FromIds
from gateway.relay.transcript import Differs, Repeat

_DIFFERED = "it came out differently when it was made again"
# The most tokens with no text that are looked through for the end of the reasoning.
_CLOSING_TOKENS = 4


class Redo(Resume):
    def __init__(self, request: RelayRequest, commit: CommitPoint, from_ids: FromIds) -> None:
        super().__init__(request.rules.why_not_redone)
        self._request, self._commit, self._from_ids = request, commit, from_ids
        self.is_forced = False
        # Set once a leg makes it again.
        self._repeat: Repeat | None = None

    @property
    def kept_tokens(self) -> int:
        commit = self._commit
        return max(commit.tokens, len(commit.ids) + len(commit.later_ids))

    def check_backend(self) -> Asking[Fault | None]:
        commit, from_ids = self._commit, self._from_ids
        from_ids.why_not = from_ids.why_not_now()
        may_cut = commit.is_past_its_cut and self._request.body.is_chat and from_ids.could_go_on()
        if may_cut and commit.ids:
            if isinstance(objection := (yield from from_ids.try_out()), Fault):
                return objection
            may_cut = not objection
        if not may_cut:
            commit.go_back_to_start()
        return (yield from self._try_forcing(may_cut))

    def would_be_forced(self) -> Asking[bool]:
        """Asks the running leg's backend. A check moves the cut, so this one is of a copy."""
        commit = self._commit.copy()
        trial = Redo(self._request, commit, self._from_ids.copy_for(commit))
        if not self.why_not:
            yield from trial.check_backend()
        return trial.is_forced

    def carry_on(self, api: Api, fields: Json) -> tuple[Api, Json]:
        ids = self._commit.later_ids.tolist() if self._commit.has_every_id else []
        self._repeat = Repeat(self._commit.later_texts(), ids)
        api, fields = self._from_ids.carry_on(api, fields)
        return api, fields | forcing(ids) if self.is_forced else fields

    def take_off(self, choice: Json) -> tuple[int, bool]:
        """Leaves what is new in a leg's event. See `Repeat`."""
        try:
            return self._repeat.take_off(choice) if self._repeat else (0, True)
        except Differs:
            self.why_not = _DIFFERED
            raise LegError(Fault.LOST) from None

    def _try_forcing(self, may_cut: bool) -> Asking[Fault | None]:
        """No grammar applies in reasoning, so the cut may have to move past the end of that."""
        commit, request, self.is_forced = self._commit, self._request, False
        # A request has room for one grammar. And none can have an end of sequence inside it.
        is_free = not (request.rules.grammar or request.body.get("ignore_eos")) and request.word[1]
        if not (is_free and commit.has_every_id and 0 < len(commit.later_ids) <= MOST_FORCED):
            return None
        is_over = may_cut and commit.kind != "content" and "reasoning" not in commit.later_texts()
        for closing in range(min(_CLOSING_TOKENS * is_over, len(commit.later_ids) - 1) + 1):
            more = commit.later_ids[:closing]
            ids = self._from_ids.all_ids(more) if commit.ids or more else None
            path, fields = request.body.api.path, request.body.fields
            # This trial is also the recompute, which the leg then finds cached.
            obeys = yield from obeys_forcing(path, fields, ids, request.word[0], inf)
            if obeys is None:
                return Fault.LOST
            if obeys:
                commit.move_cut_past_reasoning(closing)
                self.is_forced = True
                break
        return None

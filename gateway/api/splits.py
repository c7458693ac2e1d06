"""Chooses the model for a request that names a split."""

import logging
from hashlib import sha256
from math import log1p
from random import randbytes

from gateway.api.callers import Caller
from gateway.api.multipart import MultipartBody
from gateway.apis.body import Body
from gateway.errors import bad_request, no_backend
from gateway.live.catalog import ServedModel, Split
from gateway.prompts.conversations import conversation_ids
from gateway.prompts.threads import off_the_loop
from gateway.relay.services import Services
from gateway.state.base import Store
from gateway.state.sessions import SessionModels

_GIVE_VECTORS = ("/v1/embeddings", "/v2/embed", "/pooling")

log = logging.getLogger(__name__)


class SplitChooser:
    def __init__(self, services: Services, store: Store) -> None:
        self._services, self._sessions = services, SessionModels(store)
        # Each split and model that has been said to be without a backend.
        self._missing: set[tuple[str, str]] = set()

    async def choose(
        self, split: Split, tenant: str, caller: Caller, body: Body | MultipartBody
    ) -> ServedModel:
        session = earlier = None
        if isinstance(body, Body) and body.api.path in _GIVE_VECTORS:
            _require_one_model(split)
        elif isinstance(body, Body):
            if model := await self._model_of_chain(body, tenant):
                return model
            scope = ascii((split.name, tenant, caller.session or [caller.user]))
            if caller.session:
                session = earlier = sha256(scope.encode()).digest()
            elif body.api.has_turns:
                session, earlier = await off_the_loop(
                    lambda: conversation_ids(body, scope), body.size
                )
        began_on = earlier and await self._sessions.find(earlier)
        # The wait may have seen a reload, or a backend leave.
        split = self._services.cluster.catalog.splits.get(split.name, split)
        # A named session's draw is the same on every replica, even before any has recorded it.
        seed = session if session and caller.session else randbytes(8)
        name, model = self._pick(split, began_on or "", seed)
        if session:
            self._sessions.remember(session, name)
        return model

    async def _model_of_chain(self, body: Body, tenant: str) -> ServedModel | None:
        """A stored chain is in one backend's memory, so no weight can move it."""
        if not (field := body.api.previous_field) or body.get(field) is None:
            return None
        stored = await self._services.responses.find(str(body.get(field)))
        is_its_own = stored and stored.tenant == tenant
        return self._services.cluster.catalog.model(stored.model) if stored and is_its_own else None

    def _pick(self, split: Split, began_on: str, seed: bytes) -> tuple[str, ServedModel]:
        cluster, weights = self._services.cluster, split.weights
        own = cluster.catalog.model(began_on) if began_on in weights else None
        if own and (_can_serve(own) or cluster.may_come_back(own.name)):
            return began_on, own
        unable = [(began_on, own)] if own else []
        for name in sorted(filter(weights.get, weights), key=lambda n: _draw(seed, n) / weights[n]):
            if (model := cluster.catalog.model(name)) and _can_serve(model):
                self._missing.discard((split.name, name))
                return name, model
            unable += [(name, model)] if model else []
            if (split.name, name) not in self._missing:
                self._missing.add((split.name, name))
                log.warning("No backend serves %s, so it gets none of %s", name, split.name)
        if not unable:
            raise no_backend()
        return unable[0]


def _require_one_model(split: Split) -> None:
    """A client would put both models' vectors in one index, and nothing would ever tell it."""
    if sum(map(bool, split.weights.values())) > 1:
        message = (
            f"`{split.name}` is split between models, whose vectors cannot be compared. "
            "Ask for one of them by its own name, or give only one a weight."
        )
        raise bad_request(message, "model")


def _can_serve(model: ServedModel) -> bool:
    return bool(model.fleet.least_loaded(model.name))


def _draw(seed: bytes, name: str) -> float:
    """Exponential. Of such draws, each over its weight, the least wins in step with its weight."""
    return -log1p(-int.from_bytes(sha256(seed + name.encode()).digest()[:6]) / 2**48)

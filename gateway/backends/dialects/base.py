"""The dialect of any OpenAI-compatible server, which the others refine."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import httpx

from gateway.backends.connectors.base import Connector, Lease
from gateway.backends.continuation import Continuation
from gateway.backends.faults import Fault
from gateway.backends.legs import Asking, Json
from gateway.config import BackendSettings
from gateway.errors import Refusal
from gateway.http.client import is_unclear, json_of
from gateway.scheduling.types import Load

# Writes what it finds out into the facts, and returns whether the answer was clear.
Question = Callable[[httpx.AsyncClient, "Facts"], Awaitable[bool]]
MAX_MODELS, MAX_MODEL_NAME = 4096, 512
REFUSES_KEY = "it refuses our key (see --backend-key)"


class ProbeFailed(Exception):
    def __init__(self, problem: str, certain: bool = True) -> None:
        super().__init__(problem)
        self.certain = certain


class Dialect:
    name = "openai"
    # What it gives as a model's `owned_by`, if that tells it from other engines.
    owners: tuple[str, ...] = ()
    health_path = "/health"
    # The requests that it runs at once, unless it says otherwise.
    slots = 256
    opaque = False
    # Its other models are adapters or other names of that one.
    one_model = False
    # It takes any name for its model.
    any_model_name = False
    # Its routes on which an answer that it aborts ends like a whole one.
    hides_aborts_on: tuple[str, ...] = ()
    # For a client that asks for a model that it does not list.
    naming_advice = ""
    takes_stream_options = False
    # It streams token ids and takes vLLM's seams: hand-off, and migration with KV.
    has_seams = False
    # It can tokenize a prompt and the answer so far, and go on from those ids: as a chat if it has
    # a field for them, and otherwise as a completion.
    replays = False
    chat_ids_field = ""
    # Whether it reads a cache salt has to be asked of the server itself.
    may_read_salt = True
    # The tokens in a completion that sets no limit; `None` is the rest of the context.
    completion_limit: int | None = None

    async def recognises(self, client: httpx.AsyncClient, owner: Any) -> bool:
        """`owner` is its first model's `owned_by`."""
        return owner in self.owners

    def choose_models(self, facts: "Facts", cards: dict[str, Json], named: Collection[str]) -> None:
        """From the `cards` that it lists. `named` are the models that our config names."""
        facts.models = cards

    async def describe(self, client: httpx.AsyncClient, facts: "Facts") -> None:
        """Fills in what it can find out at once, and leaves the rest as `facts.questions`."""

    async def name_weights(self, client: httpx.AsyncClient, facts: "Facts") -> str:
        """What tells its weights from others under the same name, beside its models' `root`."""
        return ""

    def load(self, metrics: str, facts: "Facts") -> Load:
        return Load()

    def is_asleep(self, metrics: str, facts: "Facts") -> bool:
        """It takes requests and passes its health check, but runs nothing."""
        return False

    def offload_tokens(self, metrics: str, facts: "Facts") -> int | None:
        """The size of its offload tier, if it has one and says."""
        return None

    def own_cache(self, card: Json, route: str, salt: str) -> Json:
        """The fields that keep a request for that model out of other tenants' cached prefixes."""
        return {}

    def check(self, given: Callable[[str], Any]) -> None:
        """Refuses a request, by its fields, if the engine would take it and be harmed."""

    def meaning_of_404(self, refusal: Refusal) -> Refusal | Fault:
        """For a chat or a completion."""
        return refusal

    def other_names(self, model: str) -> list[str]:
        return []

    async def count_tokens(self, client: httpx.AsyncClient, body: bytes) -> int | None:
        return None

    # These are needed to replay.

    def counting_each_event(self, stream_options: Json) -> Json:
        """The fields with which a stream's every event says how many tokens it has had."""
        return {"stream_options": stream_options}

    def take_count(self, chunk: Json) -> int | None:
        """Removes that count from an event, since its client did not ask for it."""
        return None

    def prompt_ids(self, model: str, given: Callable[[str], Any]) -> Asking[list[int] | None]:
        """`given` has the fields of a chat or a completion."""
        raise NotImplementedError

    def tokenize_each(self, model: str, texts: list[str]) -> Asking[list[int] | None]:
        raise NotImplementedError

    def detokenize(self, model: str, ids: list[int]) -> Asking[str | None]:
        raise NotImplementedError


@dataclass
class Facts:
    dialect: Dialect = field(default_factory=Dialect)
    # What our config says of it, and which of its URL's data-parallel ranks it is.
    settings: BackendSettings = field(default_factory=BackendSettings.model_construct)
    rank: int | None = None
    # The backend's own entries in /v1/models, by the name that a request has to give.
    models: dict[str, Json] = field(default_factory=dict)
    # Models that it lists and that we do not send it, each with the reason.
    withheld: dict[str, str] = field(default_factory=dict)
    # Its list can change while it runs.
    loads_models: bool = True
    version: str | None = None
    weights: str = ""
    context: int | None = None
    kv_tokens: int | None = None
    block_size: int | None = None
    # It was started with --kv-offloading-size. Other ways to a tier show only by their size.
    offloads: bool = False
    offload_tokens: int | None = None
    chunk_size: int | None = None
    # The requests that it runs at once, if it says.
    slots: int | None = None
    asleep: bool = False
    opaque: bool = False
    has_metrics: bool = False
    emulated: bool = False
    # The `engine` labels in its metrics, and this backend's own if there are several.
    engines: list[str] = field(default_factory=list)
    engine: str | None = None
    # It is a data-parallel rank that waits for the others at each step.
    steps_with_others: bool = False
    # When its process began. A URL that gives two such times in turn hides a balancer.
    started: float | None = None
    address: tuple[str, int] | None = None
    caches_prefixes: bool = True
    decodes_in_prefill: bool = True
    speculative: bool = False
    continuation: Continuation = field(default_factory=Continuation)
    connector: Connector | None = None
    exports: bool = False
    imports: bool = False
    # What two backends must have in common to exchange KV.
    kv_format: str = ""
    why_no_transfer: str | None = None
    # Why it only exports, if that is not by our config.
    why_no_import: str | None = None
    # Probes that wait for the engine or for another server, and so can take long.
    questions: list[Question] = field(default_factory=list)
    # The probes for a cache salt that have been made, by model and route.
    reads_salt: dict[tuple[str, str], asyncio.Task[bool | None]] = field(default_factory=dict)
    # The tokens that have been seen to end an answer.
    end_tokens: set[int] = field(default_factory=set)
    # Left by the probe for a connector, to be freed through another backend.
    probe_lease: Lease | None = None

    @property
    def base_model(self) -> str:
        """The same on every backend that serves it, whatever adapters each has."""
        bases = [name for name, card in self.models.items() if not card.get("parent")]
        return min(bases or self.models, default="")

    @property
    def fleet_name(self) -> str:
        """Backends that have it in common are scheduled together."""
        if not self.dialect.one_model:
            return self.dialect.name if self.models else ""
        return f"{self.dialect.name}/{self.base_model}"

    @property
    def identity(self) -> tuple[Any, ...]:
        """If this changes, another server has taken its place."""
        card = self.models[self.base_model] if self.dialect.one_model else {}
        return self.fleet_name, self.weights, card.get("root"), card.get("max_model_len")

    def weights_of(self, model: str, declared: str | None) -> str:
        """Equal only where the weights are known to be. `declared` is its `kv_group`."""
        card, base = self.models[model], self.base_card(model)
        name = declared or f"{base.get('root') or base['id']} {self.weights}".rstrip()
        return f"{name} with {card.get('root')}" if card.get("parent") else name

    def base_card(self, model: str) -> Json:
        card = self.models[model]
        return self.models.get(str(card.get("parent")), card)

    def max_model_len(self, model: str) -> int | None:
        own = whole(self.models[model].get("max_model_len"))
        return own or whole(self.base_card(model).get("max_model_len")) or self.context


def whole(value: Any) -> int | None:
    return value if type(value) is int and 0 < value < 10**12 else None


def short_text(value: Any) -> str | None:
    return value[:40] if isinstance(value, str) and value.isprintable() else None


def chat_fields(model: str, given: Callable[[str], Any]) -> Json:
    """Those that shape a chat's prompt."""
    names = ("messages", "tools", "tool_choice", "chat_template_kwargs", "reasoning_effort")
    return {"model": model} | {name: given(name) for name in names if given(name) is not None}


def only_prompt(given: Callable[[str], Any]) -> Any:
    prompt = given("prompt")
    return prompt[0] if isinstance(prompt, list) and prompt else prompt


def token_ids(value: Any) -> list[int] | None:
    return value if isinstance(value, list) and all(type(i) is int for i in value) else None


async def list_models(client: httpx.AsyncClient) -> dict[str, Json]:
    response = await client.get("/v1/models")
    if response.status_code in (401, 403):
        raise ProbeFailed(REFUSES_KEY)
    if not response.is_success:
        raise no_model(response.status_code)
    if not isinstance(cards := json_of(response).get("data"), list):
        return {}
    named = [c for c in cards[:MAX_MODELS] if isinstance(c, dict) and isinstance(c.get("id"), str)]
    return {card["id"]: card for card in named if len(card["id"]) <= MAX_MODEL_NAME}


def no_model(status: int = 200) -> ProbeFailed:
    return ProbeFailed(f"/v1/models lists no model (HTTP {status})", not is_unclear(status))

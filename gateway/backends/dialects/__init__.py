"""What each kind of engine can do, and how to recognise it. The rest of the code asks only that."""

from collections.abc import Collection

import httpx

from gateway.backends.dialects.base import Dialect, Facts, list_models, no_model
from gateway.backends.dialects.llama_cpp import LlamaCpp
from gateway.backends.dialects.others import Balancer, Dynamo, Mlx, Ollama, Tgi
from gateway.backends.dialects.sglang import Sglang
from gateway.backends.dialects.vllm import Vllm
from gateway.backends.legs import Json
from gateway.config import BackendSettings

# In the order in which they are tried. The last takes whatever is left.
DIALECTS = (Vllm(), Sglang(), LlamaCpp(), Dynamo(), Ollama(), Tgi(), Mlx(), Balancer(), Dialect())


async def discover(
    client: httpx.AsyncClient,
    backend: BackendSettings,
    rank: int | None,
    named: Collection[str] = (),
) -> Facts:
    """Raises `ProbeFailed` or `httpx.HTTPError` if the backend cannot serve."""
    models = await list_models(client)
    owner = next(iter(models.values()), {}).get("owned_by")
    for dialect in DIALECTS:
        if backend.engine == dialect.name or (
            backend.engine == "auto" and await dialect.recognises(client, owner)
        ):
            break
    facts = Facts(dialect, backend, rank, opaque=dialect.opaque)
    await take_models(client, facts, models, named)
    facts.why_no_transfer = "only vLLM's connectors are supported"
    await dialect.describe(client, facts)
    return facts


async def take_models(
    client: httpx.AsyncClient, facts: Facts, cards: dict[str, Json], named: Collection[str]
) -> None:
    facts.dialect.choose_models(facts, cards, named)
    if not facts.models:
        raise no_model()
    facts.weights = await facts.dialect.name_weights(client, facts)

"""What the relay asks of a connector."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import msgspec

from gateway.backends.legs import Leg, Purpose


@dataclass(frozen=True, slots=True)
class Lease:
    """KV that a backend holds for another. Good once, and never for the backend that made it."""

    source: str
    # The importing leg's `kv_transfer_params`.
    params: dict[str, Any]
    # The importer expects KV for its whole prompt, so that must be the exporter's very prompt.
    whole_prompt: bool = False
    # The request id that the importing leg must have.
    leg_id: str | None = None

    def covers(self, prompt_tokens: int) -> bool:
        """Whether the next leg may be given those tokens and the exported one after them."""
        # Some models export less than the prompt.
        exported = self.params.get("remote_num_tokens", prompt_tokens)
        return not self.whole_prompt and bool(exported == prompt_tokens)

    def freeing_leg(self, model: str) -> Leg:
        """Another backend that rejects this tells the lease's holder to let go at once."""
        too_long = {"model": model, "prompt": [1], "max_tokens": 2**30}
        body = msgspec.json.encode(too_long | {"kv_transfer_params": self.params})
        headers = {"x-request-id": self.leg_id} if self.leg_id else {}
        return Leg(Purpose.QUESTION, "/v1/completions", body, headers=headers)


class Connector(ABC):
    name: str
    # Whether the token that an export draws can go to the client.
    keeps_token = True

    def export_params(self, leg_id: str) -> dict[str, Any]:
        # NIXL's pull mode ignores the id, but only an export's answer shows the mode.
        return {"do_remote_decode": True, "do_remote_prefill": False, "transfer_id": leg_id}

    @abstractmethod
    def lease(self, source: str, leg_id: str, answered: Any, hit_limit: bool) -> Lease | None:
        """From an export leg's `kv_transfer_params`, and whether its token limit ended it."""

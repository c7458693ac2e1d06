"""A request as the relay needs it."""

from dataclasses import dataclass

from gateway.backends.dialects.base import Dialect
from gateway.prompts.body import Body
from gateway.prompts.seams import SeamRules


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

"""A request's frozen description."""

from collections.abc import Sequence
from typing import Annotated

import msgspec

from gateway.scheduling.types import PrefixMark, Slo


class JobSpec(msgspec.Struct, frozen=True, array_like=True):
    """What a request is, from `prompts.describing`. A gateway cannot know its output length."""

    # Our own count.
    prompt_tokens: int
    slo: Slo
    prefix: Sequence[PrefixMark] = ()
    model: str = ""
    tenant: str = ""
    # An opaque id, if its client has named its session.
    session: str = ""
    # What the engine counts it as: its prompts times its choices.
    sequences: Annotated[int, msgspec.Meta(ge=1)] = 1
    # Its model is a LoRA adapter.
    is_adapter: bool = False
    # It continues something that only its one eligible backend has, so a drain cannot bar it.
    bound: bool = False
    # False when the answer comes in one piece, so that its tokens cannot be timed.
    observed: bool = True
    can_hand_off: bool = True
    # False when a hand-off must drop the prefiller's token, so the transfer counts toward TTFT.
    keeps_first_token: bool = True
    can_move: bool = True
    can_slice: bool = False
    can_pull: bool = False
    # False when its client sees only the answer's end, so that its two SLOs count as one sum.
    streamed: bool = True

"""How long an engine's step takes on one kind of GPU, and how much fits there."""

from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field

from gateway.config.values import Count

Time = Annotated[float, Field(ge=0, le=1e6)]
Positive = Annotated[float, Field(gt=0, le=1e6)]
Share = Annotated[float, Field(ge=0, le=1)]
# It is printed, so it holds no control characters.
Line = Annotated[str, Field(max_length=2000, pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")]
Lines = Annotated[tuple[Line, ...], Field(max_length=64)]
_TOKENS_THAT_DOUBLE_REACH = 4000


@dataclass(frozen=True, slots=True)
class Profile:
    """Times are in milliseconds. The limits are checked when a profile is read from a file."""

    name: str
    overhead_ms: Time
    # The dense layers take the time to read the weights, or to compute, whichever is larger;
    # `knee` is how sharply the one gives way to the other.
    weights_ms: Positive
    token_ms: Positive
    sequence_ms: Time
    prefill_attention_ms: Time
    decode_attention_ms: Time
    kv_tokens: Annotated[Count, Field(ge=64)]
    kv_bytes_per_token: Count
    knee: Annotated[float, Field(ge=1, le=16)] = 2.0
    # How much slower the decodes' attention is in a step that also has a prefill.
    mixed_step_factor: Positive = 1.0
    # For each token, when a backend spans several GPUs.
    all_reduce_ms: Time = 0.0
    max_sequences: Count = 256
    max_model_len: Count = 131_072
    gpus: Count = 1
    jitter: Annotated[float, Field(ge=0, le=0.5)] = 0.03
    link_gb_per_s: Positive = 100.0
    transfer_setup_ms: Time = 5.0
    # From the gateway to the engine's scheduler: HTTP, the chat template and the tokenizer.
    reach_ms: Time = 15.0
    # Speculative decoding: the tokens drafted in each step, and the chance that each is kept.
    draft_tokens: Annotated[int, Field(ge=0, le=16)] = 0
    draft_acceptance: Share = 0.0
    # A mixture of experts: the time to read them all, beside `weights_ms`, and the share of them
    # that one token uses. A step reads only those that its tokens use.
    experts_ms: Time = 0.0
    expert_share: Share = 0.0
    # What `vllm serve` needs for this profile to hold, and what its reader should know.
    vllm_flags: Lines = ()
    notes: Lines = ()

    @property
    def tokens_per_step(self) -> float:
        return sum([self.draft_acceptance**n for n in range(self.draft_tokens + 1)])

    def step_seconds(
        self, tokens: int, sequences: int, prefill_attention: float, decode_context: float
    ) -> float:
        knee, reading = self.knee, self.weights_ms
        if self.experts_ms:
            reading += self.experts_ms * (1 - (1 - self.expert_share) ** tokens)
        dense: float = (reading**knee + (self.token_ms * tokens) ** knee) ** (1 / knee)
        dense += self.all_reduce_ms * tokens
        if prefill_attention:
            decode_context *= self.mixed_step_factor
        attention = (
            self.prefill_attention_ms * prefill_attention
            + self.decode_attention_ms * decode_context
        )
        return (self.overhead_ms + dense + self.sequence_ms * sequences + attention) / 1000

    def reach_seconds(self, tokens: int) -> float:
        return self.reach_ms * (1 + tokens / _TOKENS_THAT_DOUBLE_REACH) / 1000

    def transfer_seconds(self, tokens: int) -> float:
        moving = tokens * self.kv_bytes_per_token / (self.link_gb_per_s * 1e9)
        return self.transfer_setup_ms / 1000 + moving

    def least_seconds(self, prompt: int, output: int, cached: int = 0) -> float:
        """The GPU time that a request needs at best: in full steps, with nothing wasted."""
        fresh, steps = prompt - cached, output / self.tokens_per_step
        per_token = self.token_ms + self.all_reduce_ms + self.overhead_ms / 8192
        return (
            per_token * (fresh + steps * (1 + self.draft_tokens))
            + self.sequence_ms * steps
            + self.prefill_attention_ms * fresh * (cached + fresh / 2)
            + self.decode_attention_ms * steps * (prompt + output / 2)
        ) / 1000

    def slowed(self, factor: float) -> "Profile":
        return replace(
            self,
            overhead_ms=self.overhead_ms * factor,
            reach_ms=self.reach_ms * factor,
            weights_ms=self.weights_ms * factor,
            experts_ms=self.experts_ms * factor,
            token_ms=self.token_ms * factor,
            all_reduce_ms=self.all_reduce_ms * factor,
            sequence_ms=self.sequence_ms * factor,
            prefill_attention_ms=self.prefill_attention_ms * factor,
            decode_attention_ms=self.decode_attention_ms * factor,
        )


# By roofline, not measured.
A100 = Profile(
    name="a100-qwen2.5-14b",
    overhead_ms=4.0,
    weights_ms=17.1,
    token_ms=0.137,
    sequence_ms=0.02,
    prefill_attention_ms=6.3e-6,
    decode_attention_ms=1.31e-4,
    kv_tokens=220_000,
    kv_bytes_per_token=196_608,
)

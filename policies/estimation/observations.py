"""What there is to learn from one answered request, and the bounds on what is learned."""

from typing import Annotated

import msgspec

from policies.requests import (
    MAX_SECONDS,
    MAX_SEQUENCES,
    MAX_TOKENS,
    Acceptance,
    Prefixes,
    Source,
)

# Stored estimates are checked against these when they are loaded. NaN fails every one.
Positive = Annotated[float, msgspec.Meta(ge=1e-30, le=1e30)]
Size = Annotated[float, msgspec.Meta(ge=0, le=1e30)]
Signed = Annotated[float, msgspec.Meta(ge=-1e30, le=1e30)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]


_MAX_OUTPUT = 2**21  # tokens of one sequence; no model's context lets it write more


class Observation(msgspec.Struct, frozen=True, gc=False):
    """One answered request. It holds no time of day, so any replica can learn from it."""

    engine: str
    identity: str
    model: str
    workload: str
    traits: int
    source: Source
    prompt_tokens: int
    output_tokens: float  # of one sequence
    steps: int | None  # decode steps, if they were counted
    acceptance: Acceptance | None
    seconds: float  # of the decode steps; 0 if unknown
    with_prefill: bool  # `seconds` covers the first step and its prefill too
    batch: float  # sequences running, averaged over the request's time
    prompts: float  # their tokens, likewise
    age: float  # seconds that each had been there, likewise
    prefill_rate: float  # tokens a second of other prompts that the engine was sent meanwhile
    uncached: float  # tokens of its own prompt that were prefilled
    prefill_time: float | None  # only if no other prompt can have shared it
    queue_time: float | None
    hit_rate: float | None  # cached tokens reported, over those expected
    prefixes: Prefixes

    @property
    def is_plausible(self) -> bool:
        """Whether every figure could be true. NaN fails each comparison."""
        return (
            0 < self.output_tokens <= _MAX_OUTPUT
            and 0 <= (self.steps or 0) <= self.output_tokens
            and 0 < self.batch <= MAX_SEQUENCES
            and 0 <= self.prompt_tokens <= MAX_TOKENS
            and 0 <= self.uncached <= MAX_TOKENS
            and 0 <= self.prompts <= MAX_TOKENS
            and 0 <= self.prefill_rate <= MAX_TOKENS
            and 0 <= self.seconds <= MAX_SECONDS
            and 0 <= self.age <= MAX_SECONDS
            and 0 <= (self.prefill_time or 0) <= MAX_SECONDS
            and 0 <= (self.queue_time or 0) <= MAX_SECONDS
            and 0 <= (self.hit_rate or 0) <= 1
            and (self.acceptance is None or self.acceptance.is_plausible)
        )

"""The work given to a simulated engine, its progress, and what a gateway learns of either."""

from dataclasses import dataclass
from math import exp
from random import Random
from typing import Any, NamedTuple

from engines.simulator.assumptions import Assumptions
from engines.simulator.cache import Prefixes
from engines.simulator.draws import Draws, Tally, to_acceptance
from engines.simulator.profiles import Profile
from policies.lengths.control import FIXED
from policies.requests import Acceptance, Label, Outcome, Scrape, Source

Hints = tuple[float | None, int | None]  # for the plugin: the expected acceptance, and a cap


class Job(NamedTuple):
    """The truth about one sequence, which a gateway can only guess."""

    label: Label
    prompt_tokens: int
    output_tokens: int  # at least 1
    prefixes: Prefixes = ()
    seed: int = 0  # decides its ease and its draws of accepted tokens
    cached_tokens: int = 0  # taken to be in any engine's cache, where it has no `prefixes`

    def ease(self, assumptions: Assumptions) -> float:
        return (self.seed % 3 - 1) * assumptions.request_spread


@dataclass(slots=True, eq=False)
class Sequence:
    """A job on an engine. Progress is exact after `step`, after `counters`, and once finished."""

    job: Job
    arrived: float
    positions: int  # the engine's longest draft
    owner: Any = None  # for whoever submitted it
    hints: Hints = (None, None)
    scheduled: float | None = None
    first_token: float | None = None
    finished: float | None = None
    cached_tokens: int = 0
    unfilled: int = 0  # tokens still to prefill
    generated: int = 0
    steps: int = 0  # after the first token
    tally: Tally = 0

    # While it decodes: its draws, its position in them at the engine's step `since`, and the
    # tokens a step that it will average.
    draws: Draws | None = None
    position: int = 0
    since: int = 0
    rate: float = 0.0

    @property
    def acceptance(self) -> Acceptance:
        return to_acceptance(self.tally, self.positions)


@dataclass(frozen=True, slots=True)
class StepOutput:
    duration: float  # seconds
    emitted: list[tuple[Sequence, int]]  # tokens for each sequence; see its `finished`


@dataclass(frozen=True, slots=True)
class EngineStats:
    """What vLLM shows at /metrics: gauges, and totals since the engine started."""

    running: int
    waiting: int
    kv_usage: float
    kv_capacity: int
    prompt_tokens: int
    cached_tokens: int
    generated: int
    finished: int
    preemptions: int
    acceptance: Acceptance | None  # None on a plain engine
    length_mode: str = FIXED
    mean_length: float | None = None  # with the plugin

    def since(self, before: "EngineStats") -> Scrape:
        now, then, acceptance = self.acceptance, before.acceptance, None
        if now and then:
            acceptance = Acceptance(
                now.drafts - then.drafts,
                now.drafted - then.drafted,
                now.accepted - then.accepted,
                tuple(a - b for a, b in zip(now.per_position, then.per_position, strict=True)),
            )
        return Scrape(
            self.running,
            self.waiting,
            self.kv_usage,
            self.kv_capacity,
            self.generated - before.generated,
            self.prompt_tokens - before.prompt_tokens,
            self.preemptions - before.preemptions,
            acceptance,
            self.length_mode,
            self.mean_length,
        )


def outcome_of(sequence: Sequence, profile: Profile, source: Source, rng: Random) -> Outcome:
    """REPLY has vLLM's per-request metrics, CHUNKS is a bare stream, the rest a bare reply."""
    assert sequence.scheduled is not None and sequence.first_token and sequence.finished
    job, noise = sequence.job, profile.assumptions.timing_noise
    queue_time = sequence.scheduled - sequence.arrived
    prefill_time = (sequence.first_token - sequence.scheduled) * exp(rng.gauss(0, noise))
    decode_time = (sequence.finished - sequence.first_token) * exp(rng.gauss(0, noise))
    elapsed = queue_time + prefill_time + decode_time
    if source is Source.REPLY:
        return Outcome(
            job.output_tokens,
            elapsed,
            source,
            sequence.steps,
            sequence.acceptance if profile.setting.speculates else None,
            job.prompt_tokens,
            sequence.cached_tokens,
            queue_time,
            prefill_time,
            decode_time,
        )
    if source is Source.CHUNKS:
        return Outcome(
            job.output_tokens,
            elapsed,
            source,
            sequence.steps,
            prompt_tokens=job.prompt_tokens,
            prefill_time=queue_time + prefill_time,
            decode_time=decode_time,
        )
    return Outcome(job.output_tokens, elapsed, prompt_tokens=job.prompt_tokens)

"""What one engine did between looks at its counters, whoever sent the requests."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import reduce
from itertools import zip_longest
from typing import Self

from policies.requests import MAX_DRAFT_LENGTH, Acceptance

_QUEUED = 0.9  # of the time; an engine with a queue for so long is at its batch or KV limit


@dataclass(frozen=True, slots=True)
class Totals:
    """An engine's gauges, and its counts since it started. Times are in seconds."""

    running: int = 0
    waiting: int = 0
    held: float = 0.0  # tokens in the KV cache
    ranks: int = 1  # data-parallel ones, each with a batch of its own
    generated: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    requests: int = 0  # that have had their first token
    first_token_seconds: float = 0.0
    steps: int = 0
    sequence_steps: int = 0  # vLLM times one inter-token latency for each sequence in each step
    decode_seconds: float = 0.0  # the sum of those
    acceptance: Acceptance | None = None


@dataclass(slots=True)
class Work:
    """Sums over a stretch of time. Those that `Totals` has too mean the same."""

    seconds: float = 0.0
    rank_seconds: float = 0.0
    running_seconds: float = 0.0  # this and the next three are gauges, summed over time
    waiting_seconds: float = 0.0
    held_seconds: float = 0.0
    queue_seconds: float = 0.0  # in which some request waited
    tokens: float = 0.0  # made after the answers' first
    prompt_tokens: float = 0.0
    prefilled: float = 0.0  # prompt tokens that were not cached
    pairs: float = 0.0  # of a prefilled token and one before it, which it attends to
    requests: float = 0.0
    first_token_seconds: float = 0.0
    steps: float = 0.0
    sequence_steps: float = 0.0
    decode_seconds: float = 0.0
    drafts: float = 0.0
    drafted: float = 0.0
    accepted: float = 0.0
    positions: tuple[float, ...] = ()

    @classmethod
    def between(cls, before: Totals, after: Totals, seconds: float) -> Self | None:
        """None if a count fell or can't be true, as after a restart."""
        requests, prompt = (
            after.requests - before.requests,
            after.prompt_tokens - before.prompt_tokens,
        )
        prefilled = min(max(prompt - (after.cached_tokens - before.cached_tokens), 0), prompt)
        work = cls(
            seconds=seconds,
            rank_seconds=seconds * after.ranks,
            running_seconds=seconds * (before.running + after.running) / 2,
            waiting_seconds=seconds * (before.waiting + after.waiting) / 2,
            held_seconds=seconds * (before.held + after.held) / 2,
            queue_seconds=seconds * bool(after.waiting),
            tokens=max(after.generated - before.generated - requests, 0),
            prompt_tokens=prompt,
            prefilled=prefilled,
            pairs=prefilled * (prompt - prefilled / 2) / max(requests, 1),
            requests=requests,
            first_token_seconds=after.first_token_seconds - before.first_token_seconds,
            steps=after.steps - before.steps,
            sequence_steps=after.sequence_steps - before.sequence_steps,
            decode_seconds=after.decode_seconds - before.decode_seconds,
        )
        if (now := after.acceptance) and (then := before.acceptance):
            work.drafts, work.drafted = now.drafts - then.drafts, now.drafted - then.drafted
            work.accepted = now.accepted - then.accepted
            pairs = zip_longest(now.per_position, then.per_position, fillvalue=0)
            work.positions = tuple(one - other for one, other in pairs)
        if not (after.sequence_steps and after.steps):
            work._time_by_gauges()
        counts = [getattr(work, name) for name in _SUMS]
        sound = after.generated >= before.generated and min(*counts, *work.positions) >= 0
        return work if sound and work.accepted <= work.drafts * MAX_DRAFT_LENGTH else None

    def _time_by_gauges(self) -> None:
        """For a page without vLLM's histograms. It holds for an engine that is always busy."""
        self.sequence_steps = max(self.tokens - self.accepted, self.drafts)
        self.decode_seconds, self.first_token_seconds = self.running_seconds, 0.0
        batch = self.running_seconds / self.rank_seconds if self.rank_seconds else 0.0
        self.steps = self.sequence_steps / max(batch, 1.0)

    def add(self, other: "Work") -> Self:
        for name in _SUMS:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        pairs = zip_longest(self.positions, other.positions, fillvalue=0.0)
        self.positions = tuple(one + another for one, another in pairs)
        return self

    @property
    def is_timed(self) -> bool:
        return min(self.steps, self.sequence_steps, self.decode_seconds, self.seconds) > 0

    @property
    def is_queued(self) -> bool:
        return self.queue_seconds >= _QUEUED * self.seconds

    @property
    def tokens_per_step(self) -> float | None:
        """For one sequence. Steps without a draft count too, which matters for n-gram."""
        if not self.sequence_steps:
            return None
        return max(self.tokens / self.sequence_steps, 1.0) if self.drafts else 1.0

    @property
    def per_position(self) -> list[float]:
        return [min(count / self.drafts, 1.0) for count in self.positions if self.drafts]

    @property
    def step_time(self) -> float | None:
        """As sequences saw it, with the prefills that steps carried."""
        return self.decode_seconds / self.sequence_steps if self.is_timed else None

    @property
    def context(self) -> float:
        """Tokens that a running sequence held."""
        if self.held_seconds and self.running_seconds:
            return self.held_seconds / self.running_seconds
        return (self.prompt_tokens + self.tokens / 2) / max(self.requests, 1)

    # The rest need `is_timed`.

    @property
    def length(self) -> float:
        """Draft tokens that a sequence had verified in a mean step."""
        return self.drafted / self.sequence_steps

    @property
    def batch(self) -> float:
        """Sequences that made a token in a mean step."""
        return max((self.sequence_steps + self.requests) / self.steps, 1.0)

    @property
    def request_seconds(self) -> float:
        """The time that requests spent on the engine, less their wait for a slot in its batch."""
        seconds = self.decode_seconds + self.first_token_seconds
        if self.is_queued:
            return min(seconds, max(self.running_seconds, self.decode_seconds))
        return seconds

    @property
    def busy_seconds(self) -> float:
        return min(self.rank_seconds, self.request_seconds / self.batch)

    @property
    def load(self) -> float:
        """Requests at once, while it had any."""
        return self.request_seconds / self.busy_seconds


def summed(works: Iterable[Work]) -> Work:
    return reduce(Work.add, works, Work())


_SUMS = [each.name for each in fields(Work) if each.name != "positions"]

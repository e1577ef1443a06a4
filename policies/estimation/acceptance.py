"""How well drafts are accepted under one setting, by workload and by traits."""

from dataclasses import dataclass, field
from itertools import zip_longest

from policies.estimation.observations import Count, Size
from policies.requests import Acceptance, Source

HORIZON = 150  # requests over which a mean fades; it is then good to about 1.5%
_TYPICAL_OUTPUT = 250  # tokens of an answer that counts as one request; about a chat answer
_MOST_WEIGHT = 4.0  # requests that one long answer can count as; chosen, so that none rules a mean
# Requests that a workload's mean counts as, for its traits; tuned. With fewer, one unlucky answer
# keeps such requests away from an engine, and so is never corrected.
_LENT = 2.0
# Variances of the logarithm of steps a token, about the simulator's spreads:
BETWEEN_REQUESTS = 0.25**2
_BETWEEN_TRAITS = 0.35**2
_BETWEEN_WORKLOADS = 0.5**2


@dataclass(slots=True)
class Mean:
    """A weighted mean that fades."""

    value: Size = 0.0
    weight: Size = 0.0  # requests that it rests on

    def add(self, value: float, weight: float = 1.0, horizon: float = HORIZON) -> None:
        total = self.weight + weight
        self.weight = total = total if total < horizon else horizon  # quicker than `min`
        self.value += (value - self.value) * weight / total


def answer_weight(tokens: float) -> float:
    """Long answers count for more, since a mean over tokens is what adds up to time."""
    return 1.0 if tokens < _TYPICAL_OUTPUT else min(tokens / _TYPICAL_OUTPUT, _MOST_WEIGHT)


@dataclass(slots=True)
class Means:
    """One figure by traits within workloads. What is unmeasured falls back to the level above."""

    overall: Mean = field(default_factory=Mean)
    by_workload: dict[str, Mean] = field(default_factory=dict)
    by_traits: dict[str, dict[int, Mean]] = field(default_factory=dict)

    def expect(self, workload: str, traits: int, default: float) -> tuple[float, float]:
        """The figure to expect, and the variance of its logarithm."""
        pooled = self.by_workload.get(workload)
        if pooled is None:
            return self.overall.value if self.overall.weight else default, _BETWEEN_WORKLOADS
        own = self.by_traits.get(workload, {}).get(traits)
        if own is None:
            return pooled.value, _BETWEEN_TRAITS
        variance = BETWEEN_REQUESTS / (own.weight + 1)
        return own.value + (pooled.value - own.value) * _LENT / (_LENT + own.weight), variance

    def distrust(self, workload: str) -> None:
        """Let the next few requests outweigh all that is known of a workload."""
        for mean in (self.by_workload[workload], *self.by_traits[workload].values()):
            mean.weight = min(mean.weight, 1.0)

    def add(self, workload: str, traits: int, value: float, weight: float) -> None:
        self.overall.add(value, weight)
        if workload not in self.by_workload:
            self.by_workload[workload] = Mean()
        if traits not in (own := self.by_traits.setdefault(workload, {})):
            own[traits] = Mean()
        self.by_workload[workload].add(value, weight)
        own[traits].add(value, weight)


@dataclass(slots=True)
class Positions:
    """Fading sums of draft counts."""

    drafts: Size = 0.0
    drafted: Size = 0.0
    accepted: Size = 0.0
    counts: list[Size] = field(default_factory=list)

    @property
    def acceptance_rate(self) -> float | None:
        return self.accepted / self.drafted if self.drafted else None

    @property
    def per_position(self) -> list[float]:
        """Entry i: the share of drafts of which more than i tokens were accepted."""
        return [count / self.drafts for count in self.counts] if self.drafts else []

    def add(self, new: Acceptance, horizon: float = HORIZON) -> None:
        keep = 1 - 1 / horizon
        self.drafts = self.drafts * keep + new.drafts
        self.drafted = self.drafted * keep + new.drafted
        self.accepted = self.accepted * keep + new.accepted
        counts, added = self.counts, new.per_position
        if len(counts) != len(added):
            counts = counts + [0.0] * (len(added) - len(counts))
            added += (0,) * (len(counts) - len(added))
        self.counts = [old * keep + count for old, count in zip(counts, added, strict=True)]

    def merge(self, other: "Positions") -> None:
        self.drafts += other.drafts
        self.drafted += other.drafted
        self.accepted += other.accepted
        self.counts = [sum(pair) for pair in zip_longest(self.counts, other.counts, fillvalue=0.0)]


@dataclass(slots=True)
class WorkloadCounts:
    """What replies have told of one workload. It is shown and planned by, but not priced."""

    source: Source
    requests: Count = 0
    positions: Positions = field(default_factory=Positions)

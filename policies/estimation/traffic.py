"""What the gateway is asked for: the mix of workloads, their lengths, and where they went."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from policies.estimation.observations import Count, Observation, Positive, Size

FIRST_OUTPUT = 256.0  # tokens, about a chat answer; until a workload has been answered once

_LENGTH_HORIZON = 200  # requests; a mean length is then good to about 5%
_MIX_HORIZON = 1000  # a workload's share, to about 1 point
_WEIGHT_HORIZON = 50  # short, so that a dashboard shows a change of routing at once
_EACH = 12  # but so many for each engine, as in a pool of four
_MOST_GROWTH = 32  # times the mean that one answer can count for; a true one is seldom longer


@dataclass(slots=True)
class Shares:
    """Recent shares of names. Each new count is worth more than the last, so old ones fade."""

    counts: dict[str, Size] = field(default_factory=dict)
    worth: Positive = 1.0

    def add(self, name: str, horizon: float) -> None:
        self.counts[name] = self.counts.get(name, 0.0) + self.worth
        self.worth *= 1 + 1 / horizon
        if self.worth > 1e6:
            faded = {name: count / self.worth for name, count in self.counts.items()}
            self.counts = {name: count for name, count in faded.items() if count > 1e-4}
            self.worth = 1.0

    def as_dict(self) -> dict[str, float]:
        total = sum(self.counts.values())
        return {name: count / total for name, count in self.counts.items()} if total else {}


@dataclass(slots=True)
class Demand:
    """One workload of one model."""

    output_tokens: Positive = FIRST_OUTPUT  # mean, of one sequence
    prompt_tokens: Size = 0.0  # mean
    count: Count = 0
    engines: Shares = field(default_factory=Shares)


@dataclass(slots=True)
class ModelTraffic:
    """The requests for one model, from all replicas."""

    workloads: dict[str, Demand] = field(default_factory=dict)
    shares: Shares = field(default_factory=Shares)

    @property
    def mix(self) -> dict[str, float]:
        """Each workload's share of recent requests."""
        return self.shares.as_dict()

    def add(self, seen: Observation) -> None:
        demand = self.workloads.get(seen.workload)
        if demand is None:
            demand = self.workloads[seen.workload] = Demand()
        demand.count += 1
        gain = 1 / demand.count if demand.count < _LENGTH_HORIZON else 1 / _LENGTH_HORIZON
        demand.prompt_tokens += gain * (seen.prompt_tokens - demand.prompt_tokens)
        output = min(seen.output_tokens, _MOST_GROWTH * max(demand.output_tokens, FIRST_OUTPUT))
        demand.output_tokens += gain * (output - demand.output_tokens)
        demand.engines.add(seen.engine, max(_WEIGHT_HORIZON, _EACH * len(demand.engines.counts)))
        self.shares.add(seen.workload, _MIX_HORIZON)


def weight(traffic: Iterable[ModelTraffic], workload: str, engine_name: str) -> float | None:
    """The engine's share of a workload's recent requests, or None if there were none."""
    own = total = 0.0
    for model in traffic:
        if demand := model.workloads.get(workload):
            own += demand.engines.counts.get(engine_name, 0.0) / demand.engines.worth
            total += sum(demand.engines.counts.values()) / demand.engines.worth
    return own / total if total else None

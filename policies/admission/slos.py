"""What latency the operator has promised, and to which requests."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from math import inf


@dataclass(frozen=True, slots=True)
class PercentileSLO:
    """`percentile` percent of the requests that it covers are to be within both limits."""

    name: str
    ttft: float = inf  # seconds
    tpot: float = inf
    percentile: float = 95.0
    models: tuple[str, ...] = ()  # empty: all
    priorities: tuple[int, ...] = ()

    def covers(self, model: str, priority: int) -> bool:
        return (not self.models or model in self.models) and (
            not self.priorities or priority in self.priorities
        )

    def is_met(self, first_token: float, per_token: float) -> bool:
        return first_token <= self.ttft and per_token <= self.tpot


def slo_of(slos: Iterable[PercentileSLO], model: str, priority: int) -> PercentileSLO | None:
    return next((slo for slo in slos if slo.covers(model, priority)), None)


def strictest(slos: Iterable[PercentileSLO], models: Collection[str]) -> PercentileSLO | None:
    """What an engine of these models must keep to: all of its requests share each step."""
    own = [slo for slo in slos if not slo.models or any(name in models for name in slo.models)]
    if not own:
        return None
    return PercentileSLO(
        "",
        min(slo.ttft for slo in own),
        min(slo.tpot for slo in own),
        min(own, key=lambda slo: slo.tpot).percentile,
        priorities=() if any(not slo.priorities for slo in own) else _priorities(own),
    )


def _priorities(slos: Iterable[PercentileSLO]) -> tuple[int, ...]:
    return tuple(sorted({priority for slo in slos for priority in slo.priorities}))

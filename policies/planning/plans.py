"""A plan: the best pool that the evidence supports, and what is still worth finding out."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import exp

from policies.planning.evidence import Evidence
from policies.planning.forecasts import SLO, Forecast, Forecaster, Usage
from policies.planning.lengths import family
from policies.planning.predictions import predict
from policies.planning.search import best_pool
from policies.settings import Setting

_OPTIMISM = 1.75  # standard errors by which an untried setting may beat its prediction; 1 in 25 do
_OVER = 1.03  # of the SLO; a running pool that is less far out is left alone


@dataclass(frozen=True, slots=True)
class PlannedEngine:
    """One engine of the pool."""

    name: str
    setting: Setting
    serving: bool = True
    changeable: bool = True
    answered: int = 0  # requests, since it took on this setting
    group: str | None = None  # of engines that change together, after a trial on a canary
    spare: bool = False  # that canary has an extra GPU, so no engine need stand in


@dataclass(frozen=True, slots=True)
class Situation:
    """One model's engines and traffic at one moment."""

    engines: tuple[PlannedEngine, ...]
    usage: Usage
    evidence: tuple[Evidence, ...]  # oldest first
    candidates: tuple[Setting, ...]
    slo: SLO = field(default_factory=SLO)
    mixed: bool = True  # whether the router can make use of engines that differ

    @property
    def pool(self) -> list[Setting]:
        return [engine.setting for engine in self.engines]

    @property
    def answered(self) -> int:
        return sum(engine.answered for engine in self.engines)

    @property
    def unmeasured(self) -> list[PlannedEngine]:
        """Engines whose drafter has no evidence. No plan can be made while there are any."""
        known = {family(seen.setting) for seen in self.evidence}
        return [engine for engine in self.engines if family(engine.setting) not in known]


class Plan:
    """Needs a situation with no `unmeasured` engine. Each part is worked out when first read."""

    def __init__(self, situation: Situation) -> None:
        self.situation = situation
        settings = dict.fromkeys([*situation.pool, *situation.candidates])
        self.performances = predict(situation.evidence, settings, situation.usage, situation.pool)
        self.forecaster = Forecaster(self.performances, situation.usage, situation.slo)

    @cached_property
    def present(self) -> Forecast:
        return self.forecaster.one(self.situation.pool)

    @cached_property
    def pool(self) -> list[Setting]:
        """The best setting for each engine."""
        return self._search(self.forecaster)

    @cached_property
    def best(self) -> Forecast:
        return self.forecaster.one(self.pool)

    @property
    def unknown(self) -> list[Setting]:
        """For each drafter among the candidates that has never run, the length to try first."""
        lengths: dict[Setting, list[Setting]] = {}
        for setting in sorted(self.situation.candidates, key=lambda each: each.length):
            if setting not in self.performances:
                lengths.setdefault(family(setting), []).append(setting)
        order = dict.fromkeys(family(setting) for setting in self.situation.candidates)
        return [each[(len(each) - 1) // 2] for key in order if (each := lengths.get(key))]

    def most_promising(self, tried: Collection[Setting]) -> tuple[Setting, float] | None:
        """The untried setting with most to offer, and its gain on `best` if it does well."""
        errors = {key: one.error for key, one in self.performances.items() if key not in tried}
        forecaster = self.if_faster({key: exp(_OPTIMISM * error) for key, error in errors.items()})
        pool = self._search(forecaster)
        untried = Counter(setting for setting in pool if setting not in tried)
        if not untried:
            return None
        return untried.most_common(1)[0][0], gain(self.best, forecaster.one(pool))

    def if_faster(self, factors: Mapping[Setting, float]) -> Forecaster:
        """A forecaster for the case that these settings are so many times as fast as predicted."""
        each = {key: one.faster(factors.get(key, 1.0)) for key, one in self.performances.items()}
        return Forecaster(each, self.situation.usage, self.situation.slo)

    def with_change(self, name: str, setting: Setting | None) -> Forecast:
        """The present pool with another setting on one engine, or without that engine."""
        pool = [setting if each.name == name else each.setting for each in self.situation.engines]
        return self.forecaster.one([each for each in pool if each])

    def _search(self, forecaster: Forecaster) -> list[Setting]:
        """A live engine stays live, and a fixed one fixed, so each kind is searched in turn."""
        situation, pool = self.situation, self.situation.pool
        for live in {setting.live for setting in pool}:
            free = [
                at
                for at, engine in enumerate(situation.engines)
                if engine.changeable and engine.setting.live == live
            ]
            others = [setting for at, setting in enumerate(pool) if at not in free]
            allowed = [setting for setting in situation.candidates if setting.live == live]
            # Live engines that differ only in their longest length count as the same.
            same = {family(each): each for each in allowed if live and each in self.performances}
            present = [same.get(family(pool[at]), pool[at]) for at in free]
            found = best_pool(forecaster, present, allowed, others, situation.mixed)
            for at, before, after in zip(free, present, found, strict=True):
                pool[at] = pool[at] if after == before else after
        return pool


def gain(before: Forecast, after: Forecast) -> float:
    """What a change is worth, as a ratio: in throughput, unless the SLO is at stake."""
    if before.excess > _OVER or after.excess > max(before.excess, _OVER):
        return before.excess / after.excess
    return after.tokens_per_second / before.tokens_per_second

"""Which restart is worth making next, and whether the pool can afford it now."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import product
from math import exp

from policies.planning.forecasts import Forecaster
from policies.planning.lengths import name_among
from policies.planning.plans import Plan, PlannedEngine, gain
from policies.settings import Setting

_UNKNOWN_GAIN = 1.15  # hoped of a drafter that has never run; the low end of published gains
# Of present throughput, by the other engines with their batches full. Three of four make at least
# 0.75, so a pool of four that a bad setting has bogged down can still be mended.
_LEAST_CARRIED = 0.7
_SURGE = 4.0  # how far batches may be assumed to grow, where no limit has been seen


@dataclass(frozen=True, slots=True)
class Proposal:
    engine: PlannedEngine
    setting: Setting
    gain: float  # of the whole pool, once the change has spread; hoped for, if this explores
    restarts: int  # that the gain will take
    reason: str


def propose(
    plan: Plan, tried: Collection[Setting], least: float, first: str | None
) -> Proposal | None:
    """Explore before spreading a winner, so that no engine need change twice.

    `least` is the smallest gain worth having, and `first` an engine that must restart anyway.
    """
    engines = [engine for engine in plan.situation.engines if engine.changeable]
    if not engines:
        return None
    known = plan.situation.candidates
    for setting in plan.unknown:
        if engine := _trial_engine(plan, engines, setting, first):
            reason = f"{name_among(setting, known)} has never run here"
            return Proposal(engine, setting, _UNKNOWN_GAIN, 2, reason)
    setting, hoped = plan.most_promising(tried) or (Setting(), 1.0)
    if hoped >= 2 * least - 1 and (engine := _trial_engine(plan, engines, setting, first)):
        reason = f"{name_among(setting, known)} is untried at this load, and could be the best"
        return Proposal(engine, setting, hoped, 2, reason)
    expected = gain(plan.present, plan.best)
    return _spread(plan, engines, expected, first) if expected >= least and _is_sure(plan) else None


def _is_sure(plan: Plan) -> bool:
    """Whether the plan would still gain if its new settings were a standard error slower."""
    wanted = Counter(plan.pool) - Counter(plan.situation.pool)
    wary = plan.if_faster({each: exp(-plan.performances[each].error) for each in wanted})
    return gain(wary.one(plan.situation.pool), wary.one(plan.pool)) > 1


def repays(plan: Plan, proposal: Proposal, restart_time: float, payback_time: float) -> bool:
    """Whether the gain makes up, within `payback_time`, for what the restarts take away."""
    if plan.present.excess > 1:
        return True
    without = plan.present
    if not proposal.engine.spare:
        without = plan.with_change(proposal.engine.name, None)
    # An engine that adds little to throughput is still a share of the pool's reserve.
    lost = 1 - without.tokens_per_second / plan.present.tokens_per_second
    lost = max(lost, 0.25 / len(plan.situation.engines))
    return (proposal.gain - 1) * payback_time >= lost * restart_time * proposal.restarts


def overload(plan: Plan, engine: PlannedEngine, load: float) -> str | None:
    """Why the other engines could not carry `load` sequences, if they could not."""
    if engine.spare:
        return None
    situation = plan.situation
    rest = [each.setting for each in situation.engines if each is not engine and each.serving]
    slots = sum(plan.performances[setting].slots for setting in rest)
    if load > slots:
        return f"they have room for {slots:.0f} sequences, and {load:.0f} are in flight"

    def at(sequences: float) -> Forecaster:
        usage = replace(situation.usage, load=sequences)
        return Forecaster(plan.performances, usage, situation.slo)

    whole = at(load).one(situation.pool)
    if at(load).one(rest).excess > max(whole.excess, 1.0) == 1.0:
        return "they would miss the SLO"
    carried = at(min(slots, load * _SURGE)).one(rest).tokens_per_second / whole.tokens_per_second
    if carried < _LEAST_CARRIED:
        return f"they could make only {carried:.0%} of the tokens that are made now"
    return None


def _trial_engine(
    plan: Plan, engines: list[PlannedEngine], setting: Setting, first: str | None
) -> PlannedEngine | None:
    """The engine to try a setting on: one that is due to change, and the least missed of those."""
    engines = [engine for engine in engines if engine.setting.live == setting.live]
    engines = [engine for engine in engines if engine.setting != setting] or engines
    for engine in engines:
        if engine.name == first:
            return engine
    surplus = Counter(plan.situation.pool) - Counter(plan.pool)
    kinds = {engine.setting: engine for engine in engines if surplus[engine.setting]}
    kinds = kinds or {engine.setting: engine for engine in engines}
    if len(kinds) < 2:
        return next(iter(kinds.values()), None)
    return max(kinds.values(), key=lambda each: plan.with_change(each.name, None).tokens_per_second)


def _spread(
    plan: Plan, engines: list[PlannedEngine], expected: float, first: str | None
) -> Proposal:
    """The step towards the planned pool that gains most."""
    present, planned = Counter(plan.situation.pool), Counter(plan.pool)
    surplus, wanted = present - planned, planned - present
    due = [engine for engine in engines if surplus[engine.setting]]
    due = [engine for engine in due if engine.name == first] or due
    steps = product({each.setting: each for each in due}.values(), wanted)
    engine, setting = max(
        (step for step in steps if step[0].setting.live == step[1].live),
        key=lambda step: gain(plan.present, plan.with_change(step[0].name, step[1])),
    )
    name = name_among(setting, plan.performances)
    if plan.present.excess > 1:
        reason = f"the pool misses the SLO, and {name} comes nearer"
    else:
        reason = f"a pool with more {name} is predicted to give {expected - 1:.1%} more"
    return Proposal(engine, setting, expected, wanted.total(), reason)

"""Advice for a pool that may be too small, where no setting is the cure."""

from bisect import bisect_left
from dataclasses import replace
from math import ceil

from policies.planning import running
from policies.planning.advice import Advice
from policies.planning.forecasts import SLO
from policies.planning.plans import Plan, Situation

_OVER = 1.03  # of the SLO; a pool that is less far out is taken to meet it
_QUEUEING = 1.1  # times as many requests as fit in the engines' batches
_MOST_GROWTH = 16  # times the engines; an SLO that these miss too is out of reach


def advise(situation: Situation, min_gain: float, loads: tuple[float, float] | None) -> Advice:
    """As `running.advise`. If no pool of this size will do, the advice is for throughput.

    The pool that comes nearest to an SLO that it misses anyway would only serve less.
    """
    if situation.unmeasured:
        return running.advise(situation, min_gain, loads)
    plan, engines = Plan(situation), len(situation.engines)
    slots = sum(plan.performances[setting].slots for setting in plan.pool)
    misses = plan.best.excess > _OVER
    if not misses and situation.usage.load < _QUEUEING * slots:
        return running.advise(situation, min_gain, loads)
    advice = running.advise(replace(situation, slo=SLO()) if misses else situation, min_gain, loads)
    load = f"about {situation.usage.load:.0f} requests at a time"
    roomy = ceil(engines * situation.usage.load / slots)  # engines, for every request to have room
    if not misses:
        needed = roomy
        why = f"The pool has {load}, and room for {slots:.0f}. The others wait."
    elif needed := _engines_for_slo(plan):
        why = f"With {load}, the SLO takes {needed} engines or more, whatever their setting."
    else:
        why = "No setting meets the SLO, on any number of engines, so it was set aside."
        summary = f"The SLO is out of reach. {advice.summary}"
        return replace(advice, confident=False, summary=summary, reasons=[why, *advice.reasons])
    lacking = max(needed, roomy, engines + 1) - engines
    short = f"The pool is short of capacity, by about {lacking} engine{'s' * (lacking > 1)}."
    summary = f"{short} {advice.summary}"
    return replace(advice, summary=summary, reasons=[why, *advice.reasons], lacking=lacking)


def _engines_for_slo(plan: Plan) -> int:
    """The fewest engines that meet the SLO with one setting, or 0."""
    forecaster, present = plan.forecaster, len(plan.situation.engines)

    def meets(engines: int) -> bool:
        pools = [forecaster.counts([setting]) * engines for setting in forecaster.settings]
        return any(each.excess <= _OVER for each in forecaster.each(pools))

    sizes = range(present + 1, _MOST_GROWTH * present + 1)
    at = bisect_left(sizes, True, key=meets)
    return sizes[at] if at < len(sizes) else 0

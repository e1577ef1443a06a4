"""Advice from a running pool's estimates, traffic mix and load."""

from collections import Counter
from dataclasses import replace

from policies.planning.advice import (
    Advice,
    LiveLength,
    describe_pool,
    find_weakness,
    for_live_length,
    for_varying_load,
    instruction,
    prediction,
    slo_reasons,
    weakness_reasons,
)
from policies.planning.forecasts import Forecast
from policies.planning.lengths import family, name_among, varies_with_load
from policies.planning.plans import Plan, Situation, gain
from policies.settings import Setting

ENOUGH_REQUESTS = 200  # of the whole pool; the mix is then known to about 3 points
_SURE = 0.06  # a setting whose speed has a larger standard error is a guess


def no_evidence(pool: list[Setting], why: str) -> Advice:
    return Advice(pool, False, "Not enough evidence yet: keep the pool as it is.", [why])


def advise(situation: Situation, min_gain: float, loads: tuple[float, float] | None) -> Advice:
    """`loads` are the pool's low and high load, where they are known."""
    if situation.unmeasured:
        names = ", ".join(engine.name for engine in situation.unmeasured[:5])
        return no_evidence(situation.pool, f"Too few requests have been answered by {names}.")
    plan = Plan(situation)
    changes = gain(plan.present, plan.best) >= 1 + min_gain
    pool, forecast = (plan.pool, plan.best) if changes else (situation.pool, plan.present)
    now = plan.present.tokens_per_second
    ratio = forecast.tokens_per_second / now
    uniform = _uniform_pools(plan)
    caveats = _caveats(plan, pool, changes)
    reasons = [*_findings(plan, pool, forecast, uniform), *caveats]

    drafters = [each for each in [*pool, *uniform] if each.speculates]
    weakness = flexible = live_length = None
    if drafters:
        drafter = Counter(each for each in pool if each.speculates).most_common(1)
        chosen = drafter[0][0] if drafter else drafters[0]
        if loads and loads[1] >= 2 * loads[0] and drafter:
            speeds = _speeds_at(situation, loads)
            named = {f"at a batch of {batch}": each for batch, each in speeds.items()}
            live_length, helps = for_live_length(named, chosen)
            flexible, said = for_varying_load(speeds, chosen)
            reasons += [*helps, *said]
        if changes and not live_length and _only_lengths_differ(pool, situation.pool):
            live_length = LiveLength(max(each.length for each in pool), round(ratio, 4))
            reasons.append("Only lengths change. With `live_length: true` that needs no restart.")
        weakness = find_weakness(plan.performances[chosen].tokens_per_step, situation.usage)
        reasons += weakness_reasons(weakness, chosen)

    measured = {seen.setting for seen in situation.evidence}
    predictions = [
        prediction(setting, each.tokens_per_second / now, setting in measured)
        for setting, each in uniform.items()
    ]
    summary = _summary(plan, pool, ratio, changes, bool(caveats))
    return Advice(
        pool, not caveats, summary, reasons, ratio, predictions, weakness, flexible, live_length
    )


def _only_lengths_differ(pool: list[Setting], present: list[Setting]) -> bool:
    same = Counter(map(family, pool)) == Counter(map(family, present))
    return same and not any(map(varies_with_load, pool))


def _summary(plan: Plan, pool: list[Setting], ratio: float, changes: bool, unsure: bool) -> str:
    known = plan.performances
    if not changes:
        if unsure:
            return "Not enough evidence that another pool is better: keep the pool as it is."
        return f"Keep the pool as it is, {describe_pool(pool, known)}: no change gains enough."
    step = instruction(pool, known, plan.situation.pool)
    if plan.present.excess > 1:
        return f"{step}, to lower latency towards the SLO."
    hedge = "perhaps" if unsure else "about"
    return f"{step}, for {hedge} {ratio - 1:.0%} more throughput."


def _uniform_pools(plan: Plan) -> dict[Setting, Forecast]:
    """Each setting on every engine, the fastest first."""
    forecaster, engines = plan.forecaster, len(plan.situation.engines)
    pools = [forecaster.counts([setting]) * engines for setting in forecaster.settings]
    found = zip(forecaster.settings, forecaster.each(pools), strict=True)
    return dict(sorted(found, key=lambda entry: -entry[1].tokens_per_second))


def _speeds_at(situation: Situation, loads: tuple[float, float]) -> dict[int, dict[Setting, float]]:
    speeds = {}
    for load in (loads[0], (loads[0] * loads[1]) ** 0.5, loads[1]):
        pools = _uniform_pools(Plan(replace(situation, usage=replace(situation.usage, load=load))))
        batch = max(round(load / len(situation.engines)), 1)
        speeds[batch] = {setting: each.tokens_per_second for setting, each in pools.items()}
    return speeds


def _findings(
    plan: Plan, pool: list[Setting], forecast: Forecast, uniform: dict[Setting, Forecast]
) -> list[str]:
    situation, usage = plan.situation, plan.situation.usage
    mix = ", ".join(f"{stream.share:.0%} {name}" for name, stream in usage.streams.items())
    load = f"about {usage.load:.0f} requests" if usage.load >= 1.5 else "one request"
    found = [f"This is for {load} at a time: {mix}."]
    measured = {seen.setting for seen in situation.evidence}
    for setting in dict.fromkeys(pool) if len(set(pool)) <= 4 else ():
        if setting.speculates:
            tokens = plan.performances[setting].tokens_per_step
            figures = ", ".join(f"{value:.1f} on {name}" for name, value in tokens.items())
            verb = "makes" if setting in measured else "has not run, but other lengths predict"
            found.append(f"{name_among(setting, uniform)} {verb} these tokens a step: {figures}.")
    now = plan.present.tokens_per_second
    ranks = [
        f"{name_among(setting, uniform)} {each.tokens_per_second / now:.2f}×"
        for index, (setting, each) in enumerate(uniform.items())
        if index < 3 or not setting.speculates
    ]
    found.append(f"With one setting on every engine, throughput would be: {', '.join(ranks)}.")
    fastest, best = next(iter(uniform.items()))
    ruled_out = best.excess > 1 and best.tokens_per_second > forecast.tokens_per_second
    found += slo_reasons(fastest if ruled_out else None, forecast.excess)
    for setting, each in plan.performances.items():
        cramped = each.slots < usage.load / len(pool) and setting not in pool
        if cramped and each.slots < min(plan.performances[one].slots for one in pool):
            found.append(f"{setting.label} leaves KV memory for only {each.slots:.0f} sequences.")
            break
    if not situation.mixed:
        found.append("Only uniform pools were considered, since routing can't favour an engine.")
    return found


def _caveats(plan: Plan, pool: list[Setting], changes: bool) -> list[str]:
    situation, caveats = plan.situation, []
    requests = sum(seen.requests for seen in situation.evidence)
    if requests < ENOUGH_REQUESTS:
        caveats.append(f"Only {requests} requests have been measured, of {ENOUGH_REQUESTS} needed.")
    if vague := [
        each.label for each in dict.fromkeys(pool) if plan.performances[each].error > _SURE
    ]:
        caveats.append(
            f"The speed of {', '.join(vague[:5])} is uncertain: try it on one engine first."
        )
    unknown = [name_among(family(setting), situation.candidates) for setting in plan.unknown]
    if not unknown and not changes and len(plan.performances) == 1:
        caveats.append("Only one setting has run. List others under `tuning.candidates`.")
    elif unknown:
        caveats.append(
            f"These have never run here, and may be better: {', '.join(unknown)}. "
            "Measure them with `draftgate sweep`, or run each on one engine."
        )
    return caveats

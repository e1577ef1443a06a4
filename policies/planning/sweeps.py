"""Advice from a sweep's figures, and from nothing else."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf, log
from statistics import fmean, harmonic_mean

from policies.planning.advice import (
    Advice,
    find_weakness,
    for_live_length,
    for_varying_load,
    instruction,
    prediction,
    slo_reasons,
    weakness_reasons,
)
from policies.planning.curves import Point, at_length
from policies.planning.forecasts import BATCHES, SLO, Forecaster, Performance, Stream, Usage
from policies.planning.lengths import (
    drafts_a_block,
    family,
    live_choices,
    name_among,
    usual_lengths,
    varies_with_load,
)
from policies.planning.search import best_pool
from policies.planning.tuner import Limits
from policies.settings import Setting

_BUSY = 100  # sequences an engine; with a step time that is all slope, any number above 1 will do


@dataclass(frozen=True, slots=True)
class Constraints:
    engines: int = 1
    concurrency: float | None = None  # of one engine; the highest measured if None
    mix: Mapping[str, float] | None = None  # shares of requests; equal if None
    context: float | None = None  # tokens that a request holds, if more than in the sweep
    slo: SLO = field(default_factory=SLO)
    min_gain: float = Limits().min_gain  # that a mixed pool must have over a uniform one
    live: tuple[Setting, ...] = ()  # the engines' settings, if they all choose their own lengths
    present: tuple[Setting, ...] = ()  # their settings, if they are known


@dataclass(frozen=True, slots=True)
class Rating:
    """One setting at one concurrency."""

    points: list[Point]  # one for each data set that it was measured or predicted on
    speedups: dict[str, float]  # by workload
    speedup: float  # on the mix
    complete: bool  # it has a point for every data set

    @property
    def measured(self) -> bool:
        return all(point.measured for point in self.points)

    def excess(self, slo: SLO) -> float:
        times = ((point.ttft or 0.0, point.tpot or 0.0) for point in self.points)
        return max((slo.excess(*each) for each in times), default=1.0)

    @property
    def kv_tokens(self) -> float:
        return min((point.kv_tokens or inf for point in self.points), default=inf)


def advise(points: Sequence[Point], constraints: Constraints) -> Advice:
    """Needs at least one point of a workload in the mix."""
    points = [
        each for each in points if constraints.mix is None or constraints.mix.get(each.workload)
    ]
    levels: dict[int | None, list[Point]] = {}
    for point in points:
        levels.setdefault(point.concurrency, []).append(point)
    level = _level(levels, constraints.concurrency)
    usage = _usage(levels[level], constraints)
    ratings = rate(levels[level], usage)
    if constraints.live:
        ratings = _as_live(ratings, points, constraints.live)
    constraints, unmet = _within_reach(ratings, constraints)
    allowed, bounds = _within_bounds(ratings, constraints, constraints.concurrency or level or 1)
    pool, speedup = _choose({each: ratings[each] for each in allowed}, usage, constraints)
    caveats = [*unmet, *_caveats(pool, ratings, constraints)]
    reasons = [_conditions(usage, level, len(levels)), *_findings(pool, ratings), *bounds, *caveats]

    weakness = flexible = live_length = None
    if chosen := next((each for each in [*pool, *ratings] if each.speculates), None):
        speeds = {
            batch: {key: one.speedup for key, one in rate(each, _usage(each, constraints)).items()}
            for batch, each in levels.items()
            if batch and chosen in pool
        }
        named = {f"at a concurrency of {batch}": each for batch, each in speeds.items()}
        for name in usage.streams if chosen in pool else ():
            named[f"on {name}"] = {key: each.speedups[name] for key, each in ratings.items()}
        live_length, helps = for_live_length(named, chosen)
        flexible, said = for_varying_load(speeds, chosen)
        lengths = _tokens_per_step(ratings[chosen])
        weakness = find_weakness(lengths, usage) if lengths.keys() == usage.streams.keys() else None
        reasons += [*helps, *said, *weakness_reasons(weakness, chosen)]

    predictions = [prediction(key, each.speedup, each.measured) for key, each in ratings.items()]
    summary = _summary(pool, speedup, ratings, constraints.present, bool(caveats))
    summary = f"No setting meets the SLO. {summary}" if unmet else summary
    return Advice(
        pool, not caveats, summary, reasons, speedup, predictions, weakness, flexible, live_length
    )


def rate(points: Sequence[Point], usage: Usage) -> dict[Setting, Rating]:
    """Every setting that the points span, and plain, the fastest first."""
    curves: dict[Setting, dict[tuple[str, str], list[Point]]] = {Setting(): {}}
    for point in points:
        curve = curves.setdefault(family(point.setting), {})
        curve.setdefault((point.workload, point.dataset), []).append(point)
    found: dict[Setting, list[Point]] = {Setting(): []}
    for drafter, by_data in curves.items():
        for length in _lengths(drafter, [point for each in by_data.values() for point in each]):
            for point in filter(None, (at_length(each, length) for each in by_data.values())):
                found.setdefault(point.setting, []).append(point)
    data = list(dict.fromkeys((point.workload, point.dataset) for point in points))
    ratings = {setting: _rating(setting, own, data, usage) for setting, own in found.items()}
    return dict(sorted(ratings.items(), key=lambda entry: -entry[1].speedup))


def _as_live(
    ratings: Mapping[Setting, Rating], points: Sequence[Point], in_use: Sequence[Setting]
) -> dict[Setting, Rating]:
    """Each drafter once, rated at its best length, which a live engine would find."""
    choices = {family(each): each for each in live_choices((p.setting for p in points), in_use)}
    found: dict[Setting, Rating] = {}
    for setting, rating in ratings.items():
        live = choices.get(replace(family(setting), live=True)) if setting.speculates else setting
        if live:
            found.setdefault(live, rating)
    return found


def _lengths(drafter: Setting, points: Sequence[Point]) -> list[int]:
    measured = {point.setting.length for point in points}
    if not measured or 0 in measured or varies_with_load(drafter):
        return sorted(measured)
    usual = usual_lengths(drafter) if drafts_a_block(drafter) else range(max(measured))
    return sorted(measured | set(usual))


def _rating(
    setting: Setting, points: list[Point], data: list[tuple[str, str]], usage: Usage
) -> Rating:
    """A data set that a setting lacks is taken to be as bad as its worst."""
    known = {(point.workload, point.dataset): point.speedup for point in points}
    worst = min(known.values()) if setting.speculates else 1.0
    speedups = {
        name: harmonic_mean([known.get(key, worst) for key in data if key[0] == name])
        for name in usage.streams
    }
    complete = len(known) == len(data) or not setting.speculates
    return Rating(points, speedups, harmonic_mean(list(speedups.values()), usage.weights), complete)


def _level(levels: Mapping[int | None, list[Point]], wanted: float | None) -> int | None:
    """The concurrency to advise for. A sweep that was cut short has fewer settings at some."""
    if wanted:
        return min(levels, key=lambda level: abs(log(level / wanted)) if level else inf)
    return max(levels, key=lambda at: (len({each.setting for each in levels[at]}), at or 0))


def _usage(points: Sequence[Point], constraints: Constraints) -> Usage:
    outputs: dict[str, list[float]] = {}
    for point in points:
        outputs.setdefault(point.workload, []).append(point.output_tokens or 0.0)
    known = all(all(each) for each in outputs.values())
    streams = {
        name: Stream(
            constraints.mix[name] if constraints.mix else 1.0, 0.0, fmean(each) if known else 1.0
        )
        for name, each in outputs.items()
    }
    return Usage(_BUSY * constraints.engines, streams)


def _within_reach(
    ratings: Mapping[Setting, Rating], constraints: Constraints
) -> tuple[Constraints, list[str]]:
    """Without any limit that no setting meets: coming nearest to it is worth no throughput."""
    slo, unmet = constraints.slo, []
    timed = [each for each in ratings.values() if any(point.tpot for point in each.points)]
    for name, alone in (("TTFT", SLO(ttft=slo.ttft)), ("TPOT", SLO(tpot=slo.tpot))):
        if (least := min((each.excess(alone) for each in timed), default=1.0)) > 1:
            slo = replace(slo, **{name.lower(): inf})
            unmet.append(
                f"The {name} limit was set aside: the nearest setting is {least:.2f}× over it. "
                "More engines would lower the load on each; ask again with a lower --concurrency."
            )
    return replace(constraints, slo=slo), unmet


def _within_bounds(
    ratings: Mapping[Setting, Rating], constraints: Constraints, concurrency: float
) -> tuple[list[Setting], list[str]]:
    """The settings that the KV cache and the SLO allow, or else the nearest to that."""
    needed, reasons = concurrency * (constraints.context or 0), []
    enough = min(needed, max(rating.kv_tokens for rating in ratings.values()))
    roomy = [setting for setting, rating in ratings.items() if rating.kv_tokens >= enough]
    if (fastest := next(iter(ratings))) not in roomy:
        reasons.append(
            f"{fastest.label} would be faster, but its drafter leaves KV memory for "
            f"{ratings[fastest].kv_tokens:,.0f} tokens, and {needed:,.0f} are needed."
        )
    # Where the sweep has times, a setting without any can't be shown to meet the SLO.
    timed = [each for each in roomy if any(point.tpot for point in ratings[each].points)]
    roomy = timed if timed and constraints.slo != SLO() else roomy
    least = min(ratings[setting].excess(constraints.slo) for setting in roomy)
    allowed = [setting for setting in roomy if ratings[setting].excess(constraints.slo) == least]
    return allowed, reasons + slo_reasons(None if roomy[0] in allowed else roomy[0], least)


def _choose(
    ratings: Mapping[Setting, Rating], usage: Usage, constraints: Constraints
) -> tuple[list[Setting], float]:
    """Engines are taken to be kept busy, each making its measured speedup on each workload."""
    best, rating = next(iter(ratings.items()))
    uniform = [best] * constraints.engines
    busy = {
        setting: Performance(each.speedups, 1e-3 + BATCHES) for setting, each in ratings.items()
    }
    # A measured speedup already holds the wait for the first token, which long answers hide.
    streams = {
        name: replace(each, output_tokens=each.output_tokens * 1e4)
        for name, each in usage.streams.items()
    }
    forecaster = Forecaster(busy, replace(usage, streams=streams), SLO())
    mixed = best_pool(forecaster, uniform, ratings)
    ratio = forecaster.one(mixed).tokens_per_second / forecaster.one(uniform).tokens_per_second
    if ratio < 1 + constraints.min_gain:
        return uniform, rating.speedup
    return list(Counter(dict(Counter(mixed).most_common())).elements()), rating.speedup * ratio


def _tokens_per_step(rating: Rating) -> dict[str, float]:
    found: dict[str, list[float]] = {}
    for point in rating.points:
        if point.tokens_per_step:
            found.setdefault(point.workload, []).append(point.tokens_per_step)
    return {name: harmonic_mean(each) for name, each in found.items()}


def _summary(
    pool: list[Setting],
    speedup: float,
    ratings: Mapping[Setting, Rating],
    present: Sequence[Setting],
    unsure: bool,
) -> str:
    step = instruction(pool, ratings, present)
    if len(ratings) == 1:
        return "Not enough evidence: the sweep has only its plain baseline."
    if not any(setting.speculates for setting in pool):
        return f"{step}: no setting that fits beats a plain engine."
    if round(speedup, 2) == 1:
        return f"{step}, or no speculation: the two are about even."
    hedge = "perhaps" if unsure else "about"
    gained = f"{hedge} {speedup:.2f}× the throughput of no speculation"
    return f"{step}, for {gained}."


def _conditions(usage: Usage, level: int | None, levels: int) -> str:
    total = sum(stream.share for stream in usage.streams.values())
    mix = ", ".join(f"{stream.share / total:.0%} {name}" for name, stream in usage.streams.items())
    mix = "the prompts that were run" if list(usage.streams) == ["all"] else mix
    if level is None:
        return f"This is for {mix}, at the sweep's load, which the file does not state."
    other = " For another load, give --concurrency." if levels > 1 else ""
    return f"This is for {mix}, at a concurrency of {level} on each engine.{other}"


def _findings(pool: list[Setting], ratings: Mapping[Setting, Rating]) -> list[str]:
    found = []
    for setting in dict.fromkeys(each for each in pool if each.speculates):
        figures = ", ".join(f"{s:.2f}× on {name}" for name, s in ratings[setting].speedups.items())
        verb = "gave" if ratings[setting].measured else "is predicted to give"
        found.append(f"{setting.label} {verb} {figures}.")
        lengths = [each.length for each in ratings if family(each) == family(setting)]
        if len(lengths) > 1 and setting.length == max(lengths) < max(usual_lengths(setting)):
            found.append(f"{setting.label} is the longest that was run; longer may be better.")
    if others := [setting for setting in ratings if setting not in pool][:3]:
        ranks = [f"{name_among(each, ratings)} {ratings[each].speedup:.2f}×" for each in others]
        found.append(f"The best of the others: {', '.join(ranks)}.")
    if len(set(pool)) > 1:
        found.append("The mixed pool pays because each workload can go where it does best.")
    return found


def _caveats(
    pool: list[Setting], ratings: Mapping[Setting, Rating], constraints: Constraints
) -> list[str]:
    caveats = ["Sweep at least one speculative setting."] if len(ratings) == 1 else []
    leaders = dict.fromkeys([*pool, *[each for each in ratings if each.speculates][:1]])
    for setting in (each for each in leaders if each.speculates):
        rating, label = ratings[setting], setting.label
        if not rating.measured and setting in pool:
            caveats.append(f"{label} was not run, so confirm it with a sweep or a trial.")
        alone = sum(family(each) == family(setting) for each in ratings) == 1
        if setting.length and alone and not setting.live:
            caveats.append(f"Only one length of {setting.method} was run. Two predict the rest.")
        error = fmean(point.speedup_error or 0.0 for point in rating.points)
        if abs(rating.speedup - 1) < max(error, constraints.min_gain):
            caveats.append(f"{label} is within the sweep's noise of a plain engine.")
        flags = sorted({flag for point in rating.points for flag in point.flags})
        if flags and setting in pool:
            caveats.append(f"The sweep flagged {label}: {', '.join(flags)}. See its report.")
    if partial := [setting.label for setting, each in ratings.items() if not each.complete]:
        caveats.append(f"Some data sets are missing for {', '.join(partial[:5])}.")
    timed = any(point.tpot for rating in ratings.values() for point in rating.points)
    if constraints.slo != SLO() and not timed:
        caveats.append("The file has no times, so the SLO could not be checked.")
    return caveats

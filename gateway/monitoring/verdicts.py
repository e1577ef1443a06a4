"""Whether speculation pays on some engines, for which workloads, and how to say so."""

from collections.abc import Mapping, Sequence
from typing import Any

from gateway.monitoring.counts import Rows, answers_of, new_row, total
from gateway.monitoring.savings.accounts import Account
from policies.accounting import ledger
from policies.accounting.ledger import Speedup

STALE = 30.0  # seconds without traffic, after which a speedup is of the past
_EVEN = 0.05  # a speedup this close to 1 is within the error of the estimates behind it

Json = dict[str, Any]


def judge(
    engines: Sequence[Json], accounts: Sequence[Account], mix: Rows, names: list[str], now: float
) -> Json:
    """`engines` are as in the overview, `accounts` are theirs, and `names` are the workloads."""
    ages = {each: now - at for each in accounts if (at := each.recent.time) is not None}
    age = min(ages.values(), default=None)
    current = [each for each in ages if ages[each] < STALE + (age or 0)]
    whole = ledger.speedup(total(each.recent.sum() for each in current))
    rows = {
        name: total(mix.get((engine["name"], name), new_row()) for engine in engines)
        for name in names
    }
    parts = {name: answers_of(row) for name, row in rows.items()}
    factors = ledger.apportion(whole.value or 1.0, parts)
    by_workload = {
        name: _sum_up(engines, [name], whole.times(factors[name]) if name in factors else Speedup())
        | {"best_engine": _best_engine(engines, name)}
        for name in names
    }
    stale = age is not None and age > STALE
    overall = _sum_up(engines, names, whole) | {"age": age, "stale": stale}
    source = " ".join(each.note for each in current[:2] if each.note)
    verdict = _verdict(engines, overall, by_workload, source)
    return {"overall": overall, "by_workload": by_workload, "verdict": verdict}


def _sum_up(engines: Sequence[Json], workloads: list[str], speedup: Speedup) -> Json:
    shares = new_row()
    for engine in engines:
        for name in workloads:
            shares[engine["setting"] or engine["name"]] += engine["workloads"][name]["share"]
    share = sum(shares.values())
    return {
        "speedup": speedup.value,
        "low": speedup.low,
        "high": speedup.high,
        "basis": speedup.basis,
        "baseline": speedup.baseline,
        "payoff": _payoff(speedup),
        "share": share,
        "most_on": max(shares, key=shares.__getitem__) if share else None,
    }


def _best_engine(engines: Sequence[Json], workload: str) -> str | None:
    """The one that would make its tokens soonest, were all equally loaded."""
    serving = [each for each in engines if each["status"] in ("up", "busy") and each["step_time"]]
    loads = {each["name"]: max(each["in_flight"], each["running"] or 0, 1) for each in serving}
    times = {}
    for engine in serving:
        figures = engine["workloads"][workload]
        if figures["tokens_per_step"] and figures["source"]:
            more = sum(loads.values()) / len(loads) - loads[engine["name"]]
            step = max(engine["step_time"] + more * engine["slope"], engine["step_time"] / 4)
            times[engine["name"]] = step / figures["tokens_per_step"]
    return min(times, key=times.__getitem__, default=None)


def _payoff(speedup: Speedup) -> str:
    if not (speedup.value and speedup.low and speedup.high):
        return "unknown"
    if abs(speedup.value - 1) <= _EVEN:
        return "even"
    return "pays" if speedup.low > 1 else "loses" if speedup.high < 1 else "unknown"


def _verdict(
    engines: Sequence[Json], overall: Json, workloads: Mapping[str, Json], source: str
) -> dict[str, str]:
    if not any(engine["healthy"] for engine in engines):
        if any(engine["status"] == "loading" for engine in engines):
            return _say("unknown", "Engines are loading", "Requests get a 503 until one is up.")
        return _say("loses", "No engine is up", "Requests get a 503 until one is.")
    if not overall["share"] and overall["age"] is None:
        return _say("unknown", "Waiting for traffic", "Figures appear as requests are answered.")
    if all(engine["setting"] == "plain" for engine in engines):
        detail = "Every engine is plain, so there is nothing to compare."
        return _say("even", "No engine speculates", detail)
    if overall["stale"]:
        detail = "The figures are from the last requests, and may no longer hold."
        return _say("unknown", f"No traffic for {span(overall['age'])}", detail, source)
    if overall["speedup"] is None:
        cure = "Run one engine plain, or with live lengths, and set `holdout.share`."
        detail = f"{source} {cure}" if source else "It needs more requests."
        return _say("unknown", "The speedup is not known yet", detail)
    headline = {
        "pays": "Speculation is paying",
        "even": "Speculation about breaks even",
        "loses": "Speculation is slowing the pool",
        "unknown": "It is not clear that speculation pays",
    }[overall["payoff"]]
    return _say(overall["payoff"], headline, _contrast(workloads), source)


def _contrast(workloads: Mapping[str, Json]) -> str:
    known = {name: each["speedup"] for name, each in workloads.items() if each["speedup"]}
    if losing := [name for name in known if workloads[name]["payoff"] == "loses"]:
        return f"Slower than plain on {', '.join(losing)}."
    if len(known) < 2:
        return "".join(f"On {name} requests." for name in known)
    best, worst = max(known, key=known.__getitem__), min(known, key=known.__getitem__)
    if known[best] - known[worst] < _EVEN:
        return f"About the same on {', '.join(known)}."
    return f"It gains most on {best}, and least on {worst}."


def span(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.0f} h" if seconds < 172_800 else f"{seconds / 86_400:.0f} days"


def _say(payoff: str, headline: str, detail: str, source: str = "") -> dict[str, str]:
    return {"payoff": payoff, "headline": headline, "detail": detail, "source": source}

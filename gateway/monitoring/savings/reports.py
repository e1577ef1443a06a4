"""The history, summed up as the JSON of /admin/report and `draftgate report`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from gateway.monitoring.counts import (
    FIRST_TOKEN,
    TOKEN_TIME,
    Row,
    answers_of,
    new_row,
    total,
)
from gateway.monitoring.savings.accounts import TOKENS
from gateway.monitoring.savings.archive import ANSWERS, LEDGER, Past, SettingChange
from gateway.monitoring.savings.stores import DAY
from gateway.relay.calls import Result
from policies.accounting import ledger
from policies.accounting.comparisons import BaselineKind
from policies.accounting.ledger import HIGH, LOW, PLAIN, UNPRICED, USED
from policies.requests import UNCLASSIFIED

VERSION = 1
MAX_PRICE = 1e9  # of a GPU-hour, in any currency
# Keys of a ledger's row, for the time that was simulated, and that of engines with no `gpus`.
SIMULATED, UNSTATED = "simulated", "gpus_not_stated"

_HOUR = 3600
_PERCENTILES = (50, 95, 99)
_UNSEEN = 0.1  # of a day's tokens; a smaller gap between engines and gateway is lag or rounding

Json = dict[str, Any]
_Rows = Mapping[tuple[int, str], Row]  # one model's, by day and name


def report(past: Past, days: int, price: float | None, now: float) -> Json:
    parts: defaultdict[tuple[str, str], dict[tuple[int, str], Row]] = defaultdict(dict)
    for (day, model, part, name), row in past.rows.items():
        parts[model, part][day, name] = row
    entry, answers = (
        total(row for key, row in past.rows.items() if key[2] == part) for part in (LEDGER, ANSWERS)
    )
    models = sorted({model for model, _ in parts} | {change.model for change in past.changes})
    return {
        "version": VERSION,
        "days": days,
        "from": _date(min((day for day, *_ in past.rows), default=int(now // DAY))),
        "to": _moment(now),
        "simulated": bool(entry[SIMULATED]),
        "gpus_stated": not entry[UNSTATED],
        "gpu_hour_price": price,
        **_figures(entry, answers, price),
        "models": [
            _model(model, parts[model, LEDGER], parts[model, ANSWERS], past.changes, price)
            for model in models
        ],
    }


def _model(
    model: str,
    entries: _Rows,
    answers: _Rows,
    changes: Iterable[SettingChange],
    price: float | None,
) -> Json:
    entry, by_day = total(entries.values()), _grouped(entries, 0)
    shares: defaultdict[str, Row] = defaultdict(new_row)
    for day, whole in by_day.items():
        rows = {name: row for (when, name), row in answers.items() if when == day}
        for name, share in _by_workload(whole, rows).items():
            total([share], into=shares[name])
    counts, by_settings = _grouped(answers, 1), _grouped(entries, 1)
    held, lost = entry[ledger.HELD_OUT], entry[ledger.HOLDOUT_COST]
    return {
        "model": model,
        **_figures(entry, total(answers.values()), price),
        "baselines": {each: entry[each] / entry[USED] for each in BaselineKind if entry[each]},
        "holdout": {
            "gpu_hours": held / _HOUR,
            "cost_gpu_hours": lost / _HOUR,
            "cost_money": price and lost / _HOUR * price,
            "cost_share": lost / entry[USED],
        }
        if held
        else None,
        "workloads": [
            {"workload": name, **_figures(shares[name], counts[name], price)}
            for name in sorted({*shares, *counts})
        ],
        "changes": [_change(each, by_settings) for each in changes if each.model == model],
        "by_day": [{"date": _date(day), **_savings(by_day[day], price)} for day in sorted(by_day)],
    }


def _grouped(rows: _Rows, by: int) -> defaultdict[Any, Row]:
    found: defaultdict[Any, Row] = defaultdict(new_row)
    for key, row in rows.items():
        total([row], into=found[key[by]])
    return found


def _by_workload(entry: Row, rows: Mapping[str, Row]) -> dict[str, Row]:
    """Share out a day's entry by the time that each workload's requests took."""
    parts = {name: answers_of(row) for name, row in rows.items()}
    factors = ledger.apportion(ledger.speedup(entry, 0).value or 1.0, parts)
    seen = sum(parts[name].tokens for name in factors) / (entry[TOKENS] or 1)
    seen = 1.0 if seen > 1 - _UNSEEN else seen
    seconds = sum(parts[name].seconds for name in factors)
    weights = [(name, seen * parts[name].seconds / seconds, factors[name]) for name in factors]
    found: defaultdict[str, Row] = defaultdict(new_row)
    for name, share, factor in [*weights, *[(UNCLASSIFIED, 1 - seen, 1.0)] * (seen < 1)]:
        for key in entry.keys() - {TOKENS}:
            found[name][key] += entry[key] * share * (factor if key in (PLAIN, LOW, HIGH) else 1.0)
    for name in factors:
        found[name][TOKENS] = parts[name].tokens
    if seen < 1:
        found[UNCLASSIFIED][TOKENS] += (1 - seen) * entry[TOKENS]
    return found


def _figures(entry: Row, answers: Row, price: float | None) -> Json:
    latencies = {
        name: {f"p{each}": histogram.quantile(answers, each / 100) for each in _PERCENTILES}
        for name, histogram in (("ttft", FIRST_TOKEN), ("tpot", TOKEN_TIME))
    }
    counts = {"requests": round(answers[Result.OK]), "output_tokens": round(entry[TOKENS])}
    return _savings(entry, price) | counts | latencies


def _savings(entry: Row, price: float | None) -> Json:
    used = entry[USED]
    keys = {"value": PLAIN, "low": LOW, "high": HIGH}
    saved = {name: (entry[key] - used) / _HOUR if used else None for name, key in keys.items()}
    money = {name: hours and hours * (price or 0) for name, hours in saved.items()}
    return {
        "speedup": asdict(ledger.speedup(entry, 0)),
        "gpu_hours_used": (used + entry[UNPRICED]) / _HOUR,
        "gpu_hours_unpriced": entry[UNPRICED] / _HOUR,
        "gpu_hours_saved": saved,
        "money_saved": None if price is None else money,
    }


def _change(change: SettingChange, by_settings: Mapping[str, Row]) -> Json:
    """An operator's change had no trial, so the speedups under the two settings are compared."""
    gain, basis = change.gain, "trial"
    if change.by != "tuner":
        old, new = (
            ledger.speedup(by_settings.get(each, {})) for each in (change.before, change.after)
        )
        if old.value and old.low and old.high and new.value and new.low and new.high:
            gain = new.value / old.value, new.low / old.high, new.high / old.low
            basis = "before_and_after"
    return {
        "time": _moment(change.time),
        "by": change.by,
        "engine": change.engine,
        "from": change.before,
        "to": change.after,
        "gain": gain and dict(zip(("value", "low", "high"), gain, strict=True), basis=basis),
    }


def _date(day: int) -> str:
    return _moment(day * DAY)[:10]


def _moment(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")

"""The report in words and tables, which the terminal and the page both show."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from policies.accounting.comparisons import BASELINES
from policies.requests import UNCLASSIFIED

Json = Mapping[str, Any]

_WORTH_SAYING = 0.02  # of the GPU-hours
_METHOD = (
    "The speedup is the capacity that the same traffic would have needed without speculation, "
    "prefill included, over the capacity that it took, at the same number of requests on each "
    "engine. Ranges are 95% intervals. Hours count while the pool has requests. They become money "
    "only where the pool is smaller, or serves more, than it otherwise would."
)


@dataclass(frozen=True, slots=True)
class Text:
    words: str
    kind: Literal["title", "heading", "answer", "notice", "aside", "text"] = "text"


@dataclass(frozen=True, slots=True)
class Table:
    rows: list[list[str]]  # the first has the columns' names


Block = Text | Table


def contents(report: Json) -> list[Block]:
    period = f"{report['from']} to {_moment(report['to'])} UTC"
    blocks: list[Block] = [Text(f"What speculation saved, {period}", "title")]
    if report["simulated"]:
        blocks.append(Text("SIMULATED: some or all of this is from simulated engines.", "notice"))
    if not report["models"]:
        return [*blocks, Text("No engine has served a request in this time.")]
    blocks.append(Text(_answer(report), "answer"))
    if not report["gpus_stated"]:
        words = "An engine counts as one GPU unless its entry in the policy file lists its `gpus`."
        blocks.append(Text(words, "aside"))
    for model in report["models"]:
        blocks += _model(model, priced=report["gpu_hour_price"] is not None)
    return [*blocks, Text("Method", "heading"), Text(_METHOD, "aside")]


def _answer(report: Json) -> str:
    speedup, saved, money = report["speedup"], report["gpu_hours_saved"], report["money_saved"]
    if not speedup["value"]:
        fix = "Run one engine plain, or with live lengths, and set `holdout.share`."
        return f"The speedup is not known: there was nothing to compare with. {fix}"
    words = (
        f"Speedup {_ranged(speedup, '×')}, {speedup['basis']}. GPU-hours saved: {_ranged(saved)}"
    )
    price = f" At {report['gpu_hour_price'] or 0:g} a GPU-hour, that is {_ranged(money or saved)}."
    return f"{words}.{price if money else ''}"


def _model(model: Json, priced: bool) -> Iterator[Block]:
    yield Text(model["model"], "heading")
    if model["baselines"]:
        shares = sorted(model["baselines"].items(), key=lambda each: -each[1])
        said = [f"{BASELINES[key]} ({share:.0%})" for key, share in shares if share >= 0.005]
        yield Text(f"Compared with: {'; '.join(said)}.")
    if model["speedup"]["basis"] == "estimated":
        waiting = "It will be a measurement once the holdout has met the load of 90% of the hours."
        cure = waiting if model["holdout"] else "A holdout would make it a measurement."
        yield Text(f"This is an estimate. {cure}", "aside")
    if (left := model["gpu_hours_unpriced"]) > _WORTH_SAYING * model["gpu_hours_used"]:
        words = f"{_number(left)} of its {_number(model['gpu_hours_used'])} GPU-hours had nothing"
        yield Text(f"{words} to be compared with. No saving is claimed for them.", "notice")
    rows = [(each["workload"], each) for each in model["workloads"]] + [("all", model)]
    yield _savings("workload", rows, priced)
    yield Table(
        [["workload", "requests", "tokens", "TTFT ms p50/p95/p99", "TPOT ms p50/p95/p99"]]
        + [
            [name, f"{each['requests']:,}", f"{each['output_tokens']:,}"]
            + ["/".join(map(_milliseconds, each[key].values())) for key in ("ttft", "tpot")]
            for name, each in rows
        ]
    )
    if any(name == UNCLASSIFIED for name, _ in rows):
        words = "did not pass through the gateway, so their workloads are not known."
        yield Text(f"The {UNCLASSIFIED} requests {words}", "aside")
    if len(model["by_day"]) > 1:
        yield _savings("day", [(each["date"], each) for each in model["by_day"]], priced)
    if holdout := model["holdout"]:
        money = f", or {_number(holdout['cost_money'])}" if priced else ""
        yield Text(
            f"The holdout's spells cost {_number(holdout['cost_gpu_hours'])} GPU-hours{money}: "
            f"{holdout['cost_share']:.1%} of the pool's time. The saving is net of that."
        )
    yield Text("Changes:" if model["changes"] else "No setting was changed.")
    yield from map(_change, model["changes"])


def _savings(label: str, rows: list[tuple[str, Json]], priced: bool) -> Table:
    head = [
        label,
        "speedup",
        "basis",
        "GPU-hours used",
        "GPU-hours saved",
        *["money saved"] * priced,
    ]
    return Table(
        [head]
        + [
            [name, _ranged(each["speedup"], "×"), each["speedup"]["basis"]]
            + [_number(each["gpu_hours_used"]), _ranged(each["gpu_hours_saved"])]
            + ([_ranged(each["money_saved"])] if priced else [])
            for name, each in rows
        ]
    )


def _change(change: Json) -> Text:
    where = f" on {change['engine']}" if change["engine"] else ""
    words = f"{_moment(change['time'])}, by the {change['by']}: {change['from']} to {change['to']}"
    if not (gain := change["gain"]):
        return Text(f"- {words}{where}. What it gained is not known.")
    how = "in its trial" if gain["basis"] == "trial" else "on before, though traffic may differ"
    value, low, high = (f"{gain[key] - 1:+.1%}" for key in ("value", "low", "high"))
    return Text(f"- {words}{where}. Capacity {value} ({low} to {high}) {how}.")


def _ranged(figure: Json, unit: str = "") -> str:
    if figure["value"] is None:
        return "-"
    value, low, high = (_number(figure[key], unit) for key in ("value", "low", "high"))
    return f"{value}{unit} ({low} to {high})"


def _number(value: float, unit: str = "") -> str:
    size = abs(value)
    return f"{value:,.{0 if size >= 100 else 2 if unit or size >= 0.1 or not size else 4}f}"


def _milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1000:,.{0 if seconds >= 0.1 else 1}f}"


def _moment(text: str) -> str:
    return text[:16].replace("T", " ")

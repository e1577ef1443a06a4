"""A gateway's overview, for a terminal.

All text goes through `text`, so none is markup or an escape.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from engines.files import printable

Json = Mapping[str, Any]

_TONES = {
    **dict.fromkeys(("pays", "up", "measured", "live"), "green"),
    **dict.fromkeys(("loses", "down", "failing"), "red"),
    **dict.fromkeys(("estimated", "loading", "restarting", "drained", "busy", "pinned"), "yellow"),
}
_BARS = "▁▂▃▄▅▆▇█"
_MOST_POSITIONS = 16
_MOST_DECISIONS = 3


def picture(state: Json) -> Group:
    """What matters most comes first, since `--watch` shows only what fits."""
    parts = (_header, _verdict, _advice, _workloads, _engines, _acceptance, _tuner, _requests)
    sections = [list(part(state)) for part in parts]
    return Group(*(Group(*section, Text()) for section in sections if section))


def text(value: object, style: str = "") -> Text:
    return Text("-" if value is None else printable(str(value)), style)


def figure(value: float | None, form: str, style: str = "") -> Text:
    return text(None if value is None else form.format(value), style)


def duration(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value * 1000:.3g} ms" if value < 0.9995 else f"{value:,.1f} s"


def bars(shares: Sequence[float]) -> Text:
    return text("".join(_BARS[min(int(each * 8), 7)] for each in shares[:_MOST_POSITIONS]), "green")


def table_of(left: Sequence[str], right: Sequence[str], *last: str) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for name in (*left, *right, *last):
        table.add_column(name, justify="right" if name in right else "left", overflow="fold")
    return table


def _header(state: Json) -> Iterator[RenderableType]:
    engines = state["engines"]
    models = ", ".join(dict.fromkeys(each["model"] for each in engines if each["model"]))
    about = (f"draftgate {state['version']}", models, f"{state['policy']} routing")
    yield text(" | ".join(filter(None, about)), "dim")
    if state["simulated"]:
        yield text("SIMULATED: no GPU or model is running.", "bold magenta")
    if state["queued"]:
        yield text(f"warning: every engine is full; {state['queued']} queued", "yellow")
    for warning in state["warnings"]:
        yield text(f"warning: {' '.join(warning.splitlines())}", "yellow")
    for engine in engines:
        if engine["status"] in ("down", "failing"):
            problem = engine["problem"] or "its latest requests ended in errors"
            yield text(f"{engine['name']} is {engine['status']}: {problem}", "red")
        for warning in engine["warnings"]:
            yield text(f"warning: {engine['name']}: {warning}", "yellow")


def _verdict(state: Json) -> Iterator[RenderableType]:
    models, recent = state.get("by_model", {}), state["recent"]
    for model, each in models.items() if len(models) > 1 else [("", state)]:
        verdict, overall = each["verdict"], each["overall"]
        headline = f"{model}: " * bool(model) + verdict["headline"]
        if overall["speedup"]:
            was = "it was " * overall.get("stale", False)
            bounds = ", from {low:.2f} to {high:.2f}".format(**overall) if "low" in overall else ""
            headline += f": {was}{overall['speedup']:.2f}x the capacity of plain engines"
            headline += f" ({overall['basis']}){bounds}"
        yield text(headline, f"bold {_TONES.get(verdict['payoff'], '')}")
        yield text(verdict["detail"])
    if state.get("bypassed"):
        yield text("Requests bypass the gateway, so their workloads are not known.", "dim")
    if recent["requests_per_second"]:
        failed = round(recent["failures_per_second"] * recent["seconds"])
        yield text(
            f"Last {recent['seconds']:.0f} s: {recent['output_tokens_per_second']:,.0f} tokens/s, "
            f"{recent['requests_per_second']:,.2f} requests/s"
            + f", {failed} failed"
            * bool(failed or not state.get("bypassed"))
        )
    names = {"first_token_time": "TTFT", "token_time": "TPOT", "duration": "whole"}
    if latencies := [
        f"{label} {duration(recent[f'{name}_p50'])}/{duration(recent[f'{name}_p95'])}"
        for name, label in names.items()
        if recent[f"{name}_p50"] is not None
    ]:
        yield text(f"p50/p95: {', '.join(latencies)}")
    for slo in (each for each in state.get("slos", ()) if each["requests"]):
        line = "SLO {name}: goodput {goodput:.1%} of {requests:,} requests, target {percentile:g}%"
        yield text(
            line.format(**slo), "green" if 100 * slo["goodput"] >= slo["percentile"] else "red"
        )


def _advice(state: Json) -> Iterator[RenderableType]:
    advice = state["advice"]
    trust = "confident" if advice["confident"] else "not confident"
    yield text(f"Advice ({trust}): ", "bold") + text(advice["summary"])
    if advice["change"]:
        yield text("`draftgate advise --gateway URL` prints the reasons and the change.", "dim")


def _workloads(state: Json) -> Iterator[RenderableType]:
    table = table_of(["workload"], ["requests", "speedup"], "basis", "most on", "best engine")
    for name, each in state["by_workload"].items():
        if each["share"]:
            table.add_row(
                text(name),
                figure(each["share"], "{:.0%}"),
                figure(each["speedup"], "{:.2f}x", _TONES.get(each["payoff"], "")),
                text(each["basis"], _TONES.get(each["basis"], "")),
                text(each["most_on"]),
                text(each.get("best_engine")),
            )
    if table.row_count:
        yield table


def _engines(state: Json) -> Iterator[RenderableType]:
    figures = ["load", "length", "mode", "step", "draft", "KV", "cached"]
    with_memory = any(engine["gpu_memory"] for engine in state["engines"])
    table = table_of(
        ["engine", "setting", "status"], figures + ["GPU GiB"] * with_memory, "address"
    )
    for engine in state["engines"]:
        memory = engine["gpu_memory"]
        length = engine.get("length", {})  # an older gateway has none
        used = memory and f"{memory['used_bytes'] >> 30}/{memory['total_bytes'] >> 30}"
        table.add_row(
            text(engine["name"]),
            text(engine.get("label") or engine["setting"]),
            text(engine["status"], _TONES.get(engine["status"], "")),
            text(max(engine["in_flight"], (engine["running"] or 0) + (engine["waiting"] or 0))),
            figure(length.get("mean"), "{:.1f}"),
            text(length.get("mode"), _TONES.get(length.get("mode"), "")),
            text(duration(engine["step_time"])),
            figure(engine["draft_cost"], "{:+.0%}"),
            figure(engine["kv_cache_usage"], "{:.0%}"),
            figure(engine["cache_hit_rate"], "{:.0%}"),
            *[text(used)] * with_memory,
            text(engine["url"]),
        )
    yield table
    if measured := [
        f"{engine['name']} {duration(engine['draft_latency'])}"
        for engine in state["engines"]
        if engine.get("draft_latency_basis") == "measured"
    ]:
        yield text(f"Draft latency, as the plugin measures it: {', '.join(measured)}", "dim")


def _acceptance(state: Json) -> Iterator[RenderableType]:
    figures = ["weight", "tokens/step", "accepted", "speedup"]
    table, notes = table_of(["engine", "workload"], figures, "by position"), []
    for engine in state["engines"]:
        served = {name: each for name, each in engine["workloads"].items() if each["requests"]}
        for index, (name, each) in enumerate(served.items()):
            table.add_row(
                text("" if index else engine["name"]),
                text(name),
                figure(each["weight"], "{:.0%}"),
                figure(each["tokens_per_step"], "{:.1f}"),
                figure(each["acceptance_rate"], "{:.0%}"),
                figure(each["speedup"], "{:.2f}x"),
                bars(each["per_position"]),
            )
        if served and engine["setting"] != "plain":
            basis = engine["speedup_basis"]
            notes.append(text(f"{engine['name']}: {basis}, {engine['speedup_note']}", "dim"))
    if table.row_count:
        yield Group(table, *notes)


def _tuner(state: Json) -> Iterator[RenderableType]:
    tuning = state["tuning"]
    doing = tuning["activity"] or tuning["waiting"] or "idle"
    yield text(f"Tuner ({tuning['mode']}): ", "bold") + text(doing)
    for target in tuning.get("targets", ()):
        if target["difference"]:
            yield text(f"{target['difference']}.", "yellow")
    for each in tuning["decisions"][:_MOST_DECISIONS]:
        when = time.strftime("%d %b %H:%M", time.localtime(each["time"]))
        change = f"{each['engine']}, {each['from']} to {each['to']}"
        yield text(f"{when}  {each['action'].replace('_', ' ')}: {change}: {each['reason']}")


def _requests(state: Json) -> Iterator[RenderableType]:
    table = table_of(["request", "workload", "engine", "result"], [], "why")
    for request in state["requests"]:
        fields = ("id", "workload", "engine", "result", "reason")
        table.add_row(*(text(request.get(field)) for field in fields))
    if table.row_count:
        yield table

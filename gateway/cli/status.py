"""`draftgate status`: the dashboard, for a terminal.

All text goes through `_text`, so none is markup or an escape.
"""

import io
import json
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

import typer
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from engines.files import printable
from gateway.cli.remote import DEFAULT_URL, AdminKeyFile, NoGateway, Remote

_REQUESTS = 5
_PIPE_WIDTH = 1000  # columns: a line that is not wrapped can be searched

Json = Mapping[str, Any]

_TONES = {
    **dict.fromkeys(("pays", "up", "measured", "live"), "green"),
    **dict.fromkeys(("loses", "down", "failing"), "red"),
    **dict.fromkeys(("estimated", "loading", "restarting", "drained", "busy", "pinned"), "yellow"),
}
_BARS = "▁▂▃▄▅▆▇█"
_MOST_POSITIONS = 16
_MOST_DECISIONS = 3


def status(
    gateway: Annotated[
        str, typer.Option(metavar="URL", help="The running gateway's address.")
    ] = DEFAULT_URL,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Repeat until Ctrl-C.")] = False,
    interval: Annotated[
        float, typer.Option(min=0.1, max=3600, metavar="SECONDS", help="Between two looks.")
    ] = 2,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, a line a look.")] = False,
    admin_key_file: AdminKeyFile = None,
) -> None:
    """Show whether speculation is paying on a running gateway, and what to change."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every locale has the bars
    console = Console()
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    with Remote(gateway, admin_key_file, timeout=10) as remote:
        if watch and console.is_terminal and not as_json:
            _watch(remote, console, interval)
        while True:
            try:
                state = _look(remote)
            except NoGateway as error:
                if not watch:
                    raise
                typer.echo(f"{error}; trying again", err=True)
            else:
                _show(state, console, as_json)
            if not watch:
                return
            time.sleep(interval)


def _look(remote: Remote) -> dict[str, Any]:
    state = remote.get("/admin/overview", "verdict")
    return state | remote.get(f"/admin/requests?limit={_REQUESTS}", "requests")


def _show(state: dict[str, Any], console: Console, as_json: bool) -> None:
    if as_json:
        typer.echo(json.dumps(state))
    else:
        console.print(picture(state))


def _watch(remote: Remote, console: Console, interval: float) -> None:
    """Redraw in place. While the gateway is away, its last figures stay, marked as old."""
    shown, age = Group(), ""
    with Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            try:
                shown = picture(_look(remote))
                age = f" These figures are from {time.strftime('%X')}."
                live.update(shown, refresh=True)
            except NoGateway as error:
                notice = Text(f"DISCONNECTED: {error}.{age} Trying again.\n", "bold red")
                live.update(Group(notice, shown), refresh=True)
            time.sleep(interval)


def picture(state: Json) -> Group:
    """What matters most comes first, since `--watch` shows only what fits."""
    parts = (_header, _verdict, _advice, _workloads, _engines, _acceptance, _tuner, _requests)
    sections = [list(part(state)) for part in parts]
    return Group(*(Group(*section, Text()) for section in sections if section))


def _text(value: object, style: str = "") -> Text:
    return Text("-" if value is None else printable(str(value)), style)


def _figure(value: float | None, form: str, style: str = "") -> Text:
    return _text(None if value is None else form.format(value), style)


def _seconds(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value * 1000:.3g} ms" if value < 0.9995 else f"{value:,.1f} s"


def _table(left: Sequence[str], right: Sequence[str], *last: str) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for name in (*left, *right, *last):
        table.add_column(name, justify="right" if name in right else "left", overflow="fold")
    return table


def _header(state: Json) -> Iterator[RenderableType]:
    engines = state["engines"]
    models = ", ".join(dict.fromkeys(each["model"] for each in engines if each["model"]))
    about = (f"draftgate {state['version']}", models, f"{state['policy']} routing")
    yield _text(" | ".join(filter(None, about)), "dim")
    if state["simulated"]:
        yield _text("SIMULATED: no GPU or model is running.", "bold magenta")
    if state["queued"]:
        yield _text(f"warning: every engine is full; {state['queued']} queued", "yellow")
    for warning in state["warnings"]:
        yield _text(f"warning: {' '.join(warning.splitlines())}", "yellow")
    for engine in engines:
        if engine["status"] in ("down", "failing"):
            problem = engine["problem"] or "its latest requests ended in errors"
            yield _text(f"{engine['name']} is {engine['status']}: {problem}", "red")
        for warning in engine["warnings"]:
            yield _text(f"warning: {engine['name']}: {warning}", "yellow")


def _verdict(state: Json) -> Iterator[RenderableType]:
    verdict, overall, recent = state["verdict"], state["overall"], state["recent"]
    headline = verdict["headline"]
    if overall["speedup"]:
        headline += f": {overall['speedup']:.2f}x as fast as plain decoding ({overall['basis']})"
    yield _text(headline, f"bold {_TONES.get(verdict['payoff'], '')}")
    yield _text(verdict["detail"])
    if recent["requests_per_second"]:
        failed = round(recent["failures_per_second"] * recent["seconds"])
        yield _text(
            f"Last {recent['seconds']:.0f} s: {recent['output_tokens_per_second']:,.0f} tokens/s, "
            f"{recent['requests_per_second']:,.2f} requests/s, {failed} failed"
        )
    names = {"first_token_time": "TTFT", "token_time": "TPOT", "duration": "whole"}
    if latencies := [
        f"{label} {_seconds(recent[f'{name}_p50'])}/{_seconds(recent[f'{name}_p95'])}"
        for name, label in names.items()
        if recent[f"{name}_p50"] is not None
    ]:
        yield _text(f"p50/p95: {', '.join(latencies)}")


def _advice(state: Json) -> Iterator[RenderableType]:
    advice = state["advice"]
    trust = "confident" if advice["confident"] else "not confident"
    yield _text(f"Advice ({trust}): ", "bold") + _text(advice["summary"])
    if advice["change"]:
        yield _text("`draftgate advise --gateway URL` prints the reasons and the change.", "dim")


def _workloads(state: Json) -> Iterator[RenderableType]:
    table = _table(["workload"], ["requests", "speedup"], "basis", "most on")
    for name, each in state["by_workload"].items():
        if each["share"]:
            table.add_row(
                _text(name),
                _figure(each["share"], "{:.0%}"),
                _figure(each["speedup"], "{:.2f}x", _TONES.get(each["payoff"], "")),
                _text(each["basis"], _TONES.get(each["basis"], "")),
                _text(each["most_on"]),
            )
    if table.row_count:
        yield table


def _engines(state: Json) -> Iterator[RenderableType]:
    figures = ["load", "length", "mode", "step", "draft", "KV", "cached"]
    with_memory = any(engine["gpu_memory"] for engine in state["engines"])
    table = _table(["engine", "setting", "status"], figures + ["GPU GiB"] * with_memory)
    for engine in state["engines"]:
        memory = engine["gpu_memory"]
        length = engine.get("length", {})  # an older gateway has none
        used = memory and f"{memory['used_bytes'] >> 30}/{memory['total_bytes'] >> 30}"
        table.add_row(
            _text(engine["name"]),
            _text(engine["setting"]),
            _text(engine["status"], _TONES.get(engine["status"], "")),
            _text(engine["in_flight"]),
            _figure(length.get("mean"), "{:.1f}"),
            _text(length.get("mode"), _TONES.get(length.get("mode"), "")),
            _text(_seconds(engine["step_time"])),
            _figure(engine["draft_cost"], "{:+.0%}"),
            _figure(engine["kv_cache_usage"], "{:.0%}"),
            _figure(engine["cache_hit_rate"], "{:.0%}"),
            *[_text(used)] * with_memory,
        )
    yield table
    if measured := [
        f"{engine['name']} {_seconds(engine['draft_latency'])}"
        for engine in state["engines"]
        if engine.get("draft_latency_basis") == "measured"
    ]:
        yield _text(f"Draft latency, as the plugin measures it: {', '.join(measured)}", "dim")


def _acceptance(state: Json) -> Iterator[RenderableType]:
    figures = ["weight", "tokens/step", "accepted", "speedup"]
    table, notes = _table(["engine", "workload"], figures, "by position"), []
    for engine in state["engines"]:
        served = {name: each for name, each in engine["workloads"].items() if each["requests"]}
        for index, (name, each) in enumerate(served.items()):
            shares = each["per_position"][:_MOST_POSITIONS]
            table.add_row(
                _text("" if index else engine["name"]),
                _text(name),
                _figure(each["weight"], "{:.0%}"),
                _figure(each["tokens_per_step"], "{:.1f}"),
                _figure(each["acceptance_rate"], "{:.0%}"),
                _figure(each["speedup"], "{:.2f}x"),
                _text("".join(_BARS[min(int(share * 8), 7)] for share in shares), "green"),
            )
        if served and engine["setting"] != "plain":
            basis = engine["speedup_basis"]
            notes.append(_text(f"{engine['name']}: {basis}, {engine['speedup_note']}", "dim"))
    if table.row_count:
        yield Group(table, *notes)


def _tuner(state: Json) -> Iterator[RenderableType]:
    tuning = state["tuning"]
    doing = tuning["activity"] or tuning["waiting"] or "idle"
    yield _text(f"Tuner ({tuning['mode']}): ", "bold") + _text(doing)
    for each in tuning["decisions"][:_MOST_DECISIONS]:
        when = time.strftime("%d %b %H:%M", time.localtime(each["time"]))
        change = f"{each['engine']}, {each['from']} to {each['to']}"
        yield _text(f"{when}  {each['action'].replace('_', ' ')}: {change}: {each['reason']}")


def _requests(state: Json) -> Iterator[RenderableType]:
    table = _table(["request", "workload", "engine"], [], "why")
    for request in state["requests"]:
        table.add_row(*(_text(request[field]) for field in ("id", "workload", "engine", "reason")))
    if table.row_count:
        yield table

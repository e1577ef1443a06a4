import io
import json
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Annotated, Any

import typer
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from gateway.cli.observing import options
from gateway.cli.observing.options import Look
from gateway.cli.remote import DEFAULT_URL, AdminKeyFile, NoGateway, Remote
from gateway.cli.status import engines, overview
from gateway.errors import UsageError

_REQUESTS = 5
_PIPE_WIDTH = 1000  # columns: a line that is not wrapped can be searched

Json = dict[str, Any]


def status(
    more: options.More = None,
    gateway: Annotated[
        str | None,
        typer.Option(
            metavar="URL", help="The running gateway's address.", show_default=DEFAULT_URL
        ),
    ] = None,
    engine: options.Engines = None,
    seconds: options.Seconds = None,
    prometheus: options.Prometheus = None,
    since: options.Since = None,
    until: options.Until = None,
    match: options.Match = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Repeat until Ctrl-C.")] = False,
    interval: Annotated[
        float, typer.Option(min=0.1, max=3600, metavar="SECONDS", help="Between two looks.")
    ] = 2,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, a line a look.")] = False,
    admin_key_file: AdminKeyFile = None,
) -> None:
    """Show whether speculation is paying, on a running gateway or on engines that have none."""
    if more and not engine:
        raise UsageError(f"put --gateway or --engine before {more[0]!r}")
    look = Look([*(engine or ()), *(more or ())], seconds, prometheus, since, until, match)
    if look and gateway:
        raise UsageError("give either --gateway URL, or --engine URL or --prometheus URL")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every locale has the bars
    console = Console()
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    with ExitStack() as stack:
        if look:
            read, draw = partial(engines.describe, look), engines.picture
        else:
            remote = stack.enter_context(Remote(gateway or DEFAULT_URL, admin_key_file, timeout=10))
            read, draw = partial(_look, remote), overview.picture
        if watch and console.is_terminal and not as_json:
            _watch(lambda: draw(read()), console, interval)
        while True:
            try:
                state = read()
            except NoGateway as error:
                if not watch:
                    raise
                typer.echo(f"{error}; trying again", err=True)
            else:
                typer.echo(json.dumps(state)) if as_json else console.print(draw(state))
            if not watch:
                return
            time.sleep(interval)


def _look(remote: Remote) -> Json:
    state = remote.get("/admin/overview", "verdict")
    return state | remote.get(f"/admin/requests?limit={_REQUESTS}", "requests")


def _watch(picture: Callable[[], Group], console: Console, interval: float) -> None:
    """Redraw in place. While the source is away, its last figures stay, marked as old."""
    shown, age = Group(), ""
    with Live(Text("Looking..."), console=console, screen=True, auto_refresh=False) as live:
        while True:
            try:
                shown = picture()
                age = f" These figures are from {time.strftime('%X')}."
                live.update(shown, refresh=True)
            except NoGateway as error:
                notice = Text(f"DISCONNECTED: {error}.{age} Trying again.\n", "bold red")
                live.update(Group(notice, shown), refresh=True)
            time.sleep(interval)

"""`draftgate serve`: runs the gateway."""

import os
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
import uvloop

from gateway import server
from gateway.config import load_config
from gateway.config.checks import checking
from gateway.errors import UsageError
from gateway.monitoring.logs import log_to_stderr


def serve(
    config: Annotated[
        Path | None,
        typer.Option(
            "--config", "-c", metavar="FILE", envvar="DRAFTGATE_CONFIG", help="A policy file."
        ),
    ] = None,
    engine: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="A running engine. Repeat for each.")
    ] = None,
    host: Annotated[str | None, typer.Option(show_default="127.0.0.1", help="The address.")] = None,
    port: Annotated[int | None, typer.Option(show_default="8000", help="The port.")] = None,
    workers: Annotated[int | None, typer.Option(show_default="1", help="Processes.")] = None,
    policy: Annotated[
        str | None, typer.Option(help="adaptive (the default), least_load, round_robin or static.")
    ] = None,
    skip_checks: Annotated[
        bool, typer.Option("--skip-checks", help="Launch despite what `draftgate check` finds.")
    ] = False,
) -> None:
    """Run the gateway, and any engines that the policy file launches."""
    if not config and not engine and "DRAFTGATE_ENGINES" not in os.environ:
        raise UsageError("name the engines with --engine URL, or give a policy file with --config")
    flags = {
        "server": _given(host=host, port=port, workers=workers),
        "routing": _given(policy=policy),
    }
    load = partial(load_config, config, engine or (), {k: v for k, v in flags.items() if v})
    checked = checking(load, config, skip_checks)
    loaded = checked()
    log_to_stderr()
    uvloop.run(server.run(loaded, config, checked))


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}

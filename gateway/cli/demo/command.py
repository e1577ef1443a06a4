import secrets
import tempfile
from pathlib import Path
from typing import Annotated

import typer
import uvloop

from gateway.access import is_loopback
from gateway.cli.demo import show
from gateway.cli.demo.pool import demo_config, find_target
from gateway.monitoring.logs import log_to_stderr


def demo(
    host: Annotated[str, typer.Option(help="The address.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port.")] = 8000,
    users: Annotated[
        int, typer.Option(min=0, max=4096, help="Users who keep it busy. 0 sends no traffic.")
    ] = 32,
    target: Annotated[
        str, typer.Option(metavar="MODEL", help="A model with published figures.")
    ] = "google/gemma-4-31B-it",
    engines: Annotated[
        int, typer.Option(min=1, max=16, help="One is plain, and the others speculate.")
    ] = 4,
    live_length: Annotated[
        bool, typer.Option("--live-length", help="Let each drafter choose its length as it runs.")
    ] = False,
    policy: Annotated[str, typer.Option(help="adaptive, least_load or round_robin.")] = "adaptive",
    tuning: Annotated[str, typer.Option(help="off, advise, approve or auto.")] = "advise",
    holdout: Annotated[
        float, typer.Option(metavar="SHARE", help="Of the time, to measure the speedup in.")
    ] = 0.0,
    time_scale: Annotated[
        float, typer.Option(min=0.01, max=100, help="Real seconds for each simulated one.")
    ] = 1.0,
    admin_key: Annotated[
        str | None, typer.Option(help="For the dashboard. Off loopback, one is made up if unset.")
    ] = None,
) -> None:
    """Run a gateway before a simulated pool, with mixed traffic. Needs no GPU and no download."""
    found = find_target(target)
    if not is_loopback(host):
        admin_key = admin_key or secrets.token_urlsafe(16)
    with tempfile.TemporaryDirectory(prefix="draftgate-demo-") as folder:
        config = demo_config(
            found,
            engines,
            time_scale,
            Path(folder),
            live_length,
            server={"host": host, "port": port},
            routing={"policy": policy},
            tuning={"mode": tuning},
            holdout={"share": holdout, "spell": max(60 * time_scale, 1)},
            auth={"admin_key": admin_key},
            logging={"requests": False},
        )
        print(
            f"This pool is SIMULATED: no GPU and no model run, and the answers mean nothing.\n"
            f"Its speeds come from published {found.hardware} figures for {found.model}, and from "
            "assumptions.\nThe gateway is the real one. What it learns here is not kept.",
            flush=True,
        )
        log_to_stderr()
        uvloop.run(show.run(config, found.model, users))

"""The `draftgate` command: each subcommand, with what only it needs."""

import sys
from collections.abc import Iterable
from importlib import import_module
from importlib.metadata import version
from typing import Annotated

import typer

from gateway.errors import UsageError

COMMANDS = {  # and the module of each, whose function of the same name runs it
    "serve": "serve",
    "check": "check",
    "init": "init.command",
    "plugin": "check",
    "sweep": "sweep.command",
    "advise": "advise.command",
    "status": "status.command",
    "report": "report.command",
    "tuning": "tuning",
    "demo": "demo.command",
    "simulate": "simulate.command",
    "classify": "classify",
    "train-classifier": "train_classifier.command",
    "export": "export",
    "train": "train.command",
}


def build_app(names: Iterable[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_options)
    for name in names:
        module = import_module(f"gateway.cli.{COMMANDS[name]}")
        app.command(name)(getattr(module, name.replace("-", "_")))
    return app


def _show_version(asked: bool) -> None:
    if asked:
        print(f"draftgate {version('draftgate')}")
        raise typer.Exit


def _options(
    _version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version."),
    ] = False,
) -> None:
    """An OpenAI-compatible gateway that routes and tunes speculative decoding on vLLM."""


def main() -> None:
    # Importing only the command that runs keeps start-up quick and the gateway small.
    named = [name for name in COMMANDS if [name] == sys.argv[1:2]]
    try:
        build_app(named or COMMANDS)(prog_name="draftgate")
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)

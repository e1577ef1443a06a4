"""The `draftgate` command. Each subcommand is the function of that name in `gateway.commands`."""

import sys
from importlib import import_module
from importlib.metadata import version
from typing import Annotated

import typer

from gateway.errors import UsageError

COMMANDS = [
    "serve",
    "check",
    "init",
    "sweep",
    "advise",
    "status",
    "demo",
    "simulate",
    "classify",
    "train-classifier",
    "export",
    "train",
]


def build_app(names: list[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_options)
    for name in names:
        function = name.replace("-", "_")
        app.command(name)(getattr(import_module(f"gateway.commands.{function}"), function))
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

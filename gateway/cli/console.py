"""What commands share at the terminal: options, tables, remarks and Ctrl-C."""

import asyncio
import re
import signal
import sys
from collections.abc import Coroutine, Sequence
from typing import Any

import typer
import uvloop

from engines.files import printable
from gateway.errors import UsageError

INTERRUPTED = 130  # the exit status of a shell's Ctrl-C


def option(metavar: str, text: str, *names: str, default: str | bool = True) -> object:
    return typer.Option(*names, metavar=metavar, help=text, show_default=default)


def numbers(flag: str, values: Sequence[str] | None, low: int, high: int) -> list[int]:
    """From lists like `1,8`, `1 8` and `1-4`."""
    found: list[int] = []
    for word in re.split(r"[,\s]+", " ".join(values).strip(", ")) if values else ():
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", word)
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (-1, -1)
        if not low <= first <= last <= high:
            raise UsageError(f"{flag} takes whole numbers from {low} to {high}, not {word!r}")
        found += range(first, last + 1)
    return list(dict.fromkeys(found))


def say(text: str) -> None:
    """On standard error, which leaves standard output to the result."""
    print("\n".join(map(printable, text.split("\n"))), file=sys.stderr, flush=True)


def columns(rows: list[list[str]]) -> str:
    """Plain columns, which a narrow terminal wraps but never cuts. Only the first is set left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for name, *cells in rows
    )


def run_resumable(work: Coroutine[Any, Any, None]) -> None:
    """SIGINT and SIGTERM cancel the work, so that it ends the processes that it started."""

    async def until_signalled() -> None:
        task = asyncio.create_task(work)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        await task

    try:
        uvloop.run(until_signalled())
    except asyncio.CancelledError:
        say("Stopped. Run the same command again to resume.")
        raise typer.Exit(INTERRUPTED) from None

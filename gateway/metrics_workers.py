"""Adds up the counts of a gateway's workers, through a file for each in a folder that they share.

A sum is always taken over the files, the reader's own among them, and a file outlives its worker.
So a counter never falls, whichever worker answers a scrape.
"""

import asyncio
import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import msgspec

from gateway.metrics_counts import Rows, Tally, new_row, total

FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
FLUSH_INTERVAL = 0.5  # seconds

_FRESH = 5.0  # seconds after which a worker is taken for gone, and its queue with it


class Totals(msgspec.Struct):
    rows: Rows
    queued: int  # calls that wait for an engine now


class _Share(msgspec.Struct):
    version: int
    time: float
    queued: int
    rows: list[tuple[tuple[str, str], dict[str, float]]]


class Counts:
    """The whole gateway's counts. Without a folder, they are this process's."""

    def __init__(self, tally: Tally, queued: Callable[[], int], folder: Path | None) -> None:
        self._tally = tally
        self._queued = queued
        self._folder = folder
        self._name = f"counts-{os.getpid()}-{time.time_ns()}.msgpack"  # pids are used again
        self._writing = asyncio.Lock()  # an older share must not replace a newer one

    async def read(self) -> Totals:
        """Raises OSError if the folder can't be used."""
        if self._folder is None:
            return Totals(self._tally.copy(), self._queued())
        await self.flush()
        return await asyncio.to_thread(_add_up, self._folder)

    async def flush(self) -> None:
        if self._folder:
            await asyncio.shield(self._write(self._folder / self._name))

    async def _write(self, path: Path) -> None:
        async with self._writing:
            share = _Share(1, time.time(), self._queued(), list(self._tally.rows.items()))
            await asyncio.to_thread(_replace, path, msgspec.msgpack.encode(share))


def _replace(path: Path, data: bytes) -> None:
    draft = path.with_suffix(".new")
    draft.write_bytes(data)
    draft.replace(path)


def _add_up(folder: Path) -> Totals:
    totals = Totals(defaultdict(new_row), 0)
    for path in sorted(folder.glob("counts-*.msgpack")):
        with contextlib.suppress(msgspec.DecodeError):
            share = msgspec.msgpack.decode(path.read_bytes(), type=_Share)
            totals.queued += share.queued if time.time() - share.time < _FRESH else 0
            for key, row in share.rows:
                total([row], into=totals.rows[key])
    return totals

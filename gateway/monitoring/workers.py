"""Adds up the counts of a gateway's workers, through a file for each in a folder that they share.

The lead alone reads them. A file only grows and outlives its worker, so a counter never falls.
"""

import asyncio
import contextlib
import os
import time
from collections import defaultdict
from pathlib import Path
from typing import Literal

import msgspec

from engines.files import replacing
from gateway.monitoring.counts import Rows, Tally, new_row, total

FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
FLUSH_INTERVAL = 0.5  # seconds

Table = Literal["rows", "tenants"]


class _Share(msgspec.Struct):
    version: int
    rows: list[tuple[tuple[str, str], dict[str, float]]]
    tenants: list[tuple[tuple[str, str], dict[str, float]]] = []


class Counts:
    """Without a folder, the gateway has one process. Using the folder may raise OSError."""

    def __init__(self, tally: Tally, folder: Path | None, leads: bool) -> None:
        self._tally = tally
        self._folder = folder
        name = f"counts-{os.getpid()}-{time.time_ns()}.msgpack"  # pids are used again
        self._file = folder / name if folder and not leads else None
        self._writing = asyncio.Lock()  # an older share must not replace a newer one

    async def read(self, table: Table = "rows") -> Rows:
        """The whole gateway's, in the lead."""
        own = {key: row.copy() for key, row in getattr(self._tally, table).items()}
        return await asyncio.to_thread(_add_up, own, self._folder, table) if self._folder else own

    async def flush(self) -> None:
        """Hand this worker's to the lead."""
        if self._file:
            await asyncio.shield(self._write(self._file))

    async def _write(self, path: Path) -> None:
        async with self._writing:
            rows, tenants = self._tally.rows, self._tally.tenants
            data = msgspec.msgpack.encode(_Share(1, [*rows.items()], [*tenants.items()]))
            await asyncio.to_thread(_replace, path, data)


def _replace(path: Path, data: bytes) -> None:
    with replacing(path, sync=False) as file:  # it need not outlive a power cut
        file.write(data)


def _add_up(own: Rows, folder: Path, table: Table) -> Rows:
    rows = defaultdict(new_row, own)
    for path in sorted(folder.glob("counts-*.msgpack")):
        with contextlib.suppress(msgspec.DecodeError):
            for key, row in getattr(msgspec.msgpack.decode(path.read_bytes(), type=_Share), table):
                total([row], into=rows[key])
    return rows

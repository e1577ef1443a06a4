"""Where the report's history is kept: in SQLite or, with replicas, in Redis.

Both hold sums and texts, each under a day and a key. They keep the last `DAYS` days.
"""

import asyncio
import contextlib
import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from gateway.cluster.state.files import aside_suffix
from gateway.errors import Warn

VERSION = 1
DAYS = 90
DAY = 86_400  # seconds
LASTING = 0  # in place of a day, for texts that are replaced and never dropped

Key = tuple[int, str]  # the day, counted from 1970 in UTC, and a name

_DAMAGED = (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT)
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS sums (day INTEGER, key TEXT, value REAL, PRIMARY KEY (day, key));
CREATE TABLE IF NOT EXISTS texts (day INTEGER, key TEXT, value TEXT, PRIMARY KEY (day, key));
PRAGMA user_version = {VERSION};
"""


@dataclass(slots=True)
class Additions:
    """What there is to add. Every replica sees the engines' work, so one alone adds `shared`."""

    own: defaultdict[Key, float] = field(default_factory=lambda: defaultdict(float))
    shared: defaultdict[Key, float] = field(default_factory=lambda: defaultdict(float))
    texts: dict[Key, str] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.own or self.shared or self.texts)


@dataclass(frozen=True, slots=True)
class StoredHistory:
    sums: dict[Key, float]
    texts: dict[Key, str]


class Store(Protocol):
    """Trouble is an OSError that says what is wrong. A write that failed may be made again."""

    async def write(self, batch: Additions, today: int) -> None: ...

    async def read(self, days: Sequence[int]) -> StoredHistory: ...

    async def close(self) -> None: ...


class FileStore:
    def __init__(self, path: Path, warn: Warn) -> None:
        self._path, self._warn = path, warn

    async def write(self, batch: Additions, today: int) -> None:
        await asyncio.to_thread(self._write, batch, today)

    async def read(self, days: Sequence[int]) -> StoredHistory:
        return await asyncio.to_thread(self._read, days)

    async def close(self) -> None:
        """The file is open only while it is used, so it can be copied or removed at any time."""

    def _write(self, batch: Additions, today: int) -> None:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._path.touch(0o600)
        add = "INSERT INTO sums VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET value = value + ?"
        sums = [*batch.own.items(), *batch.shared.items()]
        with self._open() as file:
            file.executemany(add, [(*key, value, value) for key, value in sums])
            texts = [(*key, text) for key, text in batch.texts.items()]
            file.executemany("REPLACE INTO texts VALUES (?, ?, ?)", texts)
            # A day goes only once as many later ones have figures, so a wrong clock drops nothing.
            days = [day for (day,) in file.execute("SELECT DISTINCT day FROM sums ORDER BY day")]
            last = min(max(days[:-DAYS], default=LASTING), today - DAYS)
            for table in ("sums", "texts"):
                file.execute(f"DELETE FROM {table} WHERE day > ? AND day <= ?", (LASTING, last))

    def _read(self, days: Sequence[int]) -> StoredHistory:
        if not self._path.exists():
            return StoredHistory({}, {})
        select, span = "SELECT * FROM {} WHERE day BETWEEN ? AND ?", (min(days), max(days))
        with self._open() as file:
            sums, texts = (
                {(day, key): value for day, key, value in file.execute(select.format(table), span)}
                for table in ("sums", "texts")
            )
        return StoredHistory(sums, texts)

    @contextlib.contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        """One transaction. A damaged file is set aside, and a newer release's is left alone."""
        try:
            with contextlib.closing(sqlite3.connect(self._path)) as file, file:
                (version,) = file.execute("PRAGMA user_version").fetchone()
                if version not in (0, VERSION):
                    raise OSError(f"it has version {version}, and this draftgate reads {VERSION}")
                if not version:
                    file.executescript(_SCHEMA)
                yield file
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", None) in _DAMAGED:
                aside = self._path.rename(f"{self._path}.{aside_suffix()}")
                message = f"{self._path} was set aside as {aside.name}, because it is damaged."
                self._warn(f"{self._path} set aside", message)
            raise OSError(f"{self._path}: {error}") from None

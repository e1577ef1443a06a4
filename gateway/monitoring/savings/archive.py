"""What the report's history holds, and its way to and from a store."""

import asyncio
import contextlib
import json
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from gateway.config import Config
from gateway.errors import Warn
from gateway.monitoring.counts import Row, new_row
from gateway.monitoring.savings.stores import DAY, DAYS, LASTING, Additions, FileStore, Store
from policies.accounting.baselines import PlainSample
from policies.accounting.comparisons import BaselineKind

# The parts of a model's history. Each is a row of sums, under a name.
LEDGER = "ledger"  # GPU-seconds, as in `policies.accounting.ledger`; named by the pool's settings
ANSWERS = "answers"  # as in `counts`; named by workload

_TOPIC = "history"


class SettingChange(msgspec.Struct, frozen=True):
    time: float
    model: str
    by: str  # "tuner" or "operator"
    before: str
    after: str
    engine: str | None = None
    gain: tuple[float, float, float] | None = None  # as its trial measured it, with the interval


class AccountState(msgspec.Struct, frozen=True):
    """What a pool's accounts need after a restart."""

    settings: str | None
    samples: dict[BaselineKind, list[PlainSample]]


@dataclass(frozen=True, slots=True)
class Past:
    rows: dict[tuple[int, str, str, str], Row]  # by day, model, part and name
    changes: list[SettingChange]  # oldest first


def today() -> int:
    return int(time.time() // DAY)


class Archive:
    """What is added waits in memory for `save`, however long the store is away."""

    def __init__(self, config: Config, warn: Warn) -> None:
        self._store, self._warn = _store(config, warn), warn
        self._open, self._sending = Additions(), Additions()
        self._saving = asyncio.Lock()

    def add(self, model: str, part: str, name: str, row: Mapping[str, float], shared: bool) -> None:
        """`shared` says that every replica has counted the same."""
        sums, day = self._open.shared if shared else self._open.own, today()
        for key, value in row.items():
            if value:
                sums[day, json.dumps([model, part, name, key])] += value

    def note(self, key: str, change: SettingChange) -> None:
        """Replicas that note the same change give it the same key."""
        if (day := int(change.time // DAY)) > today() - DAYS:
            self._open.texts[day, key] = json.dumps(msgspec.to_builtins(change))

    def remember(self, pool: str, state: AccountState) -> None:
        self._open.texts[LASTING, json.dumps(pool)] = json.dumps(msgspec.to_builtins(state))

    async def recall(self) -> dict[str, AccountState]:
        """By pool. What can't be read is measured anew, and `save` says what is wrong."""
        found = {}
        with contextlib.suppress(OSError, ValueError):
            for (_, pool), text in (await self._store.read([LASTING])).texts.items():
                found[json.loads(pool)] = msgspec.convert(json.loads(text), AccountState)
        return found

    async def save(self) -> None:
        await asyncio.shield(self._save())  # or a write that was made might be made again

    async def _save(self) -> None:
        async with self._saving:
            try:
                await self._send()
                self._sending, self._open = self._open, Additions()
                await self._send()
            except OSError as error:
                self._warn(_TOPIC, f"The report's history can't be saved: {error}.")

    async def _send(self) -> None:
        if self._sending:
            await self._store.write(self._sending, today())
            self._sending = Additions()
            self._warn(_TOPIC, None)

    async def read(self, days: int) -> Past:
        """Of so many days, today among them. Raises OSError or ValueError."""
        await self.save()
        kept = await self._store.read(range(today() - days + 1, today() + 1))
        rows: defaultdict[tuple[int, str, str, str], Row] = defaultdict(new_row)
        for (day, key), value in kept.sums.items():
            model, part, name, count = json.loads(key)
            rows[day, model, part, name][count] = value
        changes = [msgspec.convert(json.loads(each), SettingChange) for each in kept.texts.values()]
        return Past(dict(rows), sorted(changes, key=lambda change: change.time))

    async def close(self) -> None:
        await self.save()
        with contextlib.suppress(OSError):
            await self._store.close()


def _store(config: Config, warn: Warn) -> Store:
    state = config.state
    if not state.redis_url:
        return FileStore(config.state_directory / "history.sqlite", warn)
    from gateway.monitoring.savings.redis_history import RedisHistory  # redis-py is slow to import

    password = state.redis_password.get_secret_value() if state.redis_password else ""
    return RedisHistory(state.redis_url.get_secret_value(), state.namespace, password)

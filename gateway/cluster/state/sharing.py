"""Where a process's estimates go: to a file, or through Redis to other replicas."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gateway.access import Access
from gateway.cluster.state.files import StateFile
from gateway.cluster.state.learning import SNAPSHOT_VERSION, Learning, parse_snapshot
from gateway.cluster.state.lease import Lease
from gateway.cluster.state.presence import Peers
from gateway.config import Config
from gateway.errors import Warn
from gateway.pool.fleet import Fleet
from gateway.tasks import background
from policies.routing.router import Router

if TYPE_CHECKING:
    from gateway.cluster.state.redis_store import RedisStore
    from gateway.cluster.state.replication import Replication

SAVE_INTERVAL = 5.0  # seconds; the most that a crash can lose


class Sharing:
    """Only a lead has a backend. Its workers share through it."""

    def __init__(
        self, config: Config, leads: bool, fleet: Fleet, router: Router, access: Access, warn: Warn
    ) -> None:
        self.peers = Peers(fleet, access)
        self.learning = Learning(router, self.peers)
        self.lease = Lease()
        self.redis: RedisStore | None = None
        self._backend: Replication | Saving | None = None
        fleet.on_change.append(self.learning.retry)
        state = config.state
        if leads and state.redis_url:
            # Imported here, since redis-py adds to the start-up of gateways that never use it.
            from gateway.cluster.state import redis_store, replication

            url = state.redis_url.get_secret_value()
            password = state.redis_password.get_secret_value() if state.redis_password else ""
            store = redis_store.RedisStore(url, state.namespace, secrets.token_hex(8), password)
            self.redis, self.lease = store, Lease(store)
            self._backend = replication.Replication(store, self.learning, self.peers, fleet, warn)
        elif leads:
            self._backend = Saving(config.state_directory, self.learning, warn)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            if backend := self._backend:
                stack.push_async_callback(backend.close)
                stack.push_async_callback(self.lease.release)
                await backend.start()
                await stack.enter_async_context(background(backend.run, self.lease.run))
            yield

    def describe(self) -> dict[str, Any]:
        if self._backend is None:
            return {"backend": "lead", "connected": True, "peers": 0, "holds_lease": False}
        return {
            "backend": self._backend.name,
            "connected": bool(self._backend.connected),
            "peers": self._backend.replicas,
            "holds_lease": self.lease.held,
        }


class Saving:
    """Keeps a lone gateway's estimates in a file, so that a restart begins warm."""

    name = "file"
    connected = False
    replicas = 0

    def __init__(self, directory: Path, learning: Learning, warn: Warn) -> None:
        self._file = StateFile(directory / "estimates.json", SNAPSHOT_VERSION, parse_snapshot, warn)
        self._learning = learning
        self._saved = 0  # observations
        self._disk = ThreadPoolExecutor(1)  # one thread, so that the last write lands last

    async def start(self) -> None:
        if snapshot := self._file.read():
            self._learning.load(snapshot)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(SAVE_INTERVAL)
            await self._save()

    async def close(self) -> None:
        await self._save()
        self._disk.shutdown(wait=False)

    async def _save(self) -> None:
        learned = self._learning.learned
        if learned != self._saved:
            writing = self._disk.submit(self._file.write, self._learning.snapshot())
            if await asyncio.wrap_future(writing):
                self._saved = learned

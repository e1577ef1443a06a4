"""Keeps a replica in step with the others through Redis. No request ever waits for it."""

import asyncio
import contextlib
import logging
import time

import msgspec

from gateway.cluster.state.batches import BATCH_SIZE, Batch, Inbox, Outbox
from gateway.cluster.state.files import pack, unpack
from gateway.cluster.state.learning import SNAPSHOT_VERSION, Learning, Snapshot, parse_snapshot
from gateway.cluster.state.presence import Peers, Presence, shared_name
from gateway.cluster.state.redis_store import PAGE, PRESENCE_TERM, TIMEOUT, Offer, RedisStore
from gateway.errors import Warn
from gateway.pool.fleet import Fleet

log = logging.getLogger("draftgate")

SIDE = "replicas"
INTERVAL = 0.1  # seconds between exchanges
_PAUSE = 0.3  # seconds between tries while Redis is away


class Replication:
    name = "redis"

    def __init__(
        self, store: RedisStore, learning: Learning, peers: Peers, fleet: Fleet, warn: Warn
    ) -> None:
        self.connected: bool | None = None  # None until Redis has been tried
        self._store = store
        self._learning = learning
        self._peers = peers
        self._fleet = fleet
        self._warn = warn
        self._unsent = learning.open(SIDE)
        self._outbox = Outbox(store.replica)
        self._inbox = Inbox(store.replica)
        self._joined = False
        self._heard_at = 0.0
        self._saved: bytes | None = None

    @property
    def replicas(self) -> int:
        return len(self._peers.sides.get(SIDE, ()))

    async def start(self) -> None:
        """Catch up before the first request, but not at the price of a slow start."""
        deadline = time.monotonic() + TIMEOUT
        while await self.step() and time.monotonic() < deadline:
            pass

    async def run(self) -> None:
        while True:
            if not await self.step():
                await asyncio.sleep(INTERVAL if self.connected else _PAUSE)

    async def close(self) -> None:
        """Hand over the last observations, and leave."""
        self._seal(everything=True)
        with contextlib.suppress(ConnectionError, TimeoutError):
            async with asyncio.timeout(TIMEOUT):
                while self.connected:
                    self._outbox.head = (await self._store.exchange(self._offer(b""))).head
                    if self._outbox.head >= self._outbox.last:
                        break
        await self._store.close()

    async def step(self) -> bool:
        """One exchange. Returns whether more is waiting to be sent or read."""
        # While batches wait, only full ones are made, so the outbox lasts through a long outage.
        self._seal(everything=self._outbox.head >= self._outbox.last)
        try:
            if not self._joined:
                await self._join()
            more = await self._exchange()
        except ConnectionError as error:
            self._lose(error)
            return False
        if self.connected is False:
            log.info("Redis at %s is back, and sharing has resumed", self._store.address)
        self.connected = True
        self._warn("redis", None)
        return more

    async def _join(self) -> None:
        snapshot = await self._stored_snapshot()
        # It would replace what was learned while Redis was away. The stream adds to that instead.
        if snapshot and not self._learning.learned:
            self._learning.load(snapshot)
            self._inbox.position, self._inbox.seen = snapshot.position, snapshot.seen
        self._joined = True

    async def _exchange(self) -> bool:
        presence = msgspec.msgpack.encode(self._peers.tell(SIDE))
        news = await self._store.exchange(self._offer(presence))
        self._forget_stale_peers()
        self._outbox.head, self._heard_at = news.head, time.monotonic()
        self._peers.hear(SIDE, _decode(news.presences))
        for key in news.set_aside:
            self._warn("redis key", f"A damaged key in Redis was set aside as {key}.")
        for position, entry in news.entries:
            try:
                batch = self._inbox.take(position, entry)
            except ValueError as error:
                self._warn("redis batch", f"A damaged batch in Redis was skipped: {error}.")
                continue
            if batch:
                self._learn(batch)
                await asyncio.sleep(0)  # a long backlog must not hold up requests
        if news.snapshot_due:
            await self._save()
        return len(news.entries) >= PAGE or news.head < self._outbox.last

    def _offer(self, presence: bytes) -> Offer:
        batches, last = self._outbox.unsent(PAGE)
        knows = bool(presence and (self._learning.learned or self._learning.loaded))
        return Offer(presence, self._inbox.position, self._outbox.head, last, batches, knows)

    def _seal(self, everything: bool) -> None:
        unsent, upstreams = self._unsent, self._fleet.upstreams
        while len(unsent) >= (1 if everything else BATCH_SIZE):
            observations = [unsent.popleft() for _ in range(min(len(unsent), BATCH_SIZE))]
            names = {observation.engine for observation in observations} & upstreams.keys()
            self._outbox.add(
                observations, {name: shared_name(upstreams[name].endpoint) for name in names}
            )

    def _learn(self, batch: Batch) -> None:
        # An engine of the same name on another host's loopback is another engine.
        upstreams = self._fleet.upstreams
        foreign = {
            name
            for name, where in batch.addresses.items()
            if name in upstreams and shared_name(upstreams[name].endpoint) != where
        }
        ours = [each for each in batch.observations if each.engine not in foreign]
        self._learning.hear(SIDE, ours)

    async def _save(self) -> None:
        await self._stored_snapshot()  # so that a damaged one is not overwritten
        self._seal(everything=True)  # all that the router knows must have a number
        seen = self._inbox.seen | {self._store.replica: self._outbox.last}
        self._saved = pack(SNAPSHOT_VERSION, self._learning.snapshot(self._inbox.position, seen))
        await self._store.save_snapshot(self._saved)

    async def _stored_snapshot(self) -> Snapshot | None:
        document = await self._store.snapshot()
        if document is None or document == self._saved:
            return None
        try:
            return parse_snapshot(unpack(document, SNAPSHOT_VERSION))
        except ValueError as error:
            key = await self._store.set_snapshot_aside(document)
            message = f"The snapshot in Redis was set aside as {key}, because {error}."
            self._warn("redis snapshot", message)
            return None

    def _lose(self, error: ConnectionError) -> None:
        if self.connected is not False:
            message = (
                f"Redis at {self._store.address} is not usable ({error}). Requests are still "
                "served, but this replica shares nothing and counts quotas alone until it is back."
            )
            self._warn("redis", message)
        self.connected = False
        self._forget_stale_peers()

    def _forget_stale_peers(self) -> None:
        """Also after a pause of this process, or all that they spent since would be due at once."""
        if time.monotonic() - self._heard_at > PRESENCE_TERM:
            self._peers.hear(SIDE, {})


def _decode(presences: dict[str, bytes]) -> dict[str, Presence]:
    decoded = {}
    for replica, presence in presences.items():
        with contextlib.suppress(msgspec.DecodeError, ValueError, RecursionError):
            decoded[replica] = msgspec.msgpack.decode(presence, type=Presence)
    return decoded

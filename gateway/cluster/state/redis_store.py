"""One pool's keys in Redis. Each step is one script, so it is atomic and takes one round trip."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urlsplit

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from gateway.cluster.state.files import aside_suffix

TIMEOUT = 2.0  # seconds for any one step
PRESENCE_TERM = 3.0  # seconds after which a silent replica counts as gone
SNAPSHOT_INTERVAL = 5.0  # seconds
STREAM_LENGTH = 2000  # batches; a minute of three busy replicas
PAGE = 32  # batches written, and batches read, in one exchange

# All times are Redis's own, so the replicas' clocks need not agree.
_EXCHANGE = """
local stream, presences, deadlines, snapshot, turn, head_key = unpack(KEYS)
local me, presence, position, suffix = ARGV[1], ARGV[2], ARGV[3], ARGV[4]
local after, last, offers, term, interval, length, page = unpack(ARGV, 5, 11)

local aside = {}
for index, kind in ipairs({'stream', 'hash', 'zset', 'string'}) do
  local found = redis.call('TYPE', KEYS[index]).ok
  if found ~= kind and found ~= 'none' then
    table.insert(aside, KEYS[index] .. ':' .. suffix)
    redis.call('RENAME', KEYS[index], aside[#aside])
  end
end

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
redis.call('HSET', presences, me, presence)
redis.call('ZADD', deadlines, presence == '' and 0 or now + term, me)
for _, gone in ipairs(redis.call('ZRANGEBYSCORE', deadlines, '-inf', now)) do
  redis.call('HDEL', presences, gone)
  redis.call('ZREM', deadlines, gone)
end

local head = redis.call('GET', head_key) or '0'
if head == after and #ARGV > 11 then
  for index = 12, #ARGV do
    redis.call('XADD', stream, 'MAXLEN', '~', length, '*', 'batch', ARGV[index])
  end
  head = last
  redis.call('SET', head_key, head, 'EX', 86400)
end

local entries = redis.call('XRANGE', stream, position, '+', 'COUNT', page + 1)
if entries[1] and entries[1][1] == position then
  table.remove(entries, 1)
elseif position ~= '-' then
  entries = redis.call('XRANGE', stream, '-', '+', 'COUNT', page)
end

local due = offers == '1' and #entries < tonumber(page)
  and redis.call('SET', turn, me, 'NX', 'PX', interval)
return {head, entries, redis.call('HGETALL', presences), due and 1 or 0, aside}
"""

# A Redis that lost its keys may have had a holder, so the lease is reserved for it for one term.
_LEASE = """
local lease, marker = unpack(KEYS)
local me, action, term, met = unpack(ARGV)
if redis.call('SETNX', marker, 1) == 1 and met == '1' then
  redis.call('SET', lease, 'reserved', 'NX', 'PX', term)
end
local holder = redis.call('GET', lease)
if action == 'give' and holder == me then
  redis.call('DEL', lease)
elseif action == 'take' or action == 'keep' then
  if not holder or holder == me or (action == 'keep' and holder == 'reserved') then
    redis.call('SET', lease, me, 'PX', term)
    return 1
  end
end
return 0
"""

_SWAP = """
if (redis.call('GET', KEYS[1]) or '') == ARGV[1] then return redis.call('SET', KEYS[1], ARGV[2]) end
"""

_SET_ASIDE = """
if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('RENAME', KEYS[1], KEYS[2]) end
"""


@dataclass(frozen=True, slots=True)
class Offer:
    """What a replica brings to an exchange."""

    presence: bytes  # empty: it is leaving
    position: str | None  # the last entry that it read; if that is gone, it reads from the start
    after: int  # its batches are appended only if this is the last of them that Redis has
    last: int
    batches: Sequence[bytes]
    has_snapshot: bool


@dataclass(frozen=True, slots=True)
class News:
    head: int  # the number of this replica's last batch in Redis
    entries: list[tuple[str, bytes]]  # positions and batches
    presences: dict[str, bytes]  # the other replicas'
    snapshot_due: bool  # it is this replica's turn to write one
    set_aside: list[str]  # keys that held the wrong kind of value


class RedisStore:
    """Every method raises ConnectionError, without the password, if Redis fails it in any way."""

    def __init__(self, url: str, namespace: str, replica: str, password: str = "") -> None:
        parts = urlsplit(url)
        self.address = parts.netloc.rpartition("@")[2] or parts.path
        self._password = unquote(parts.password or "") or password
        self.replica = replica
        # The lease has no version, so that replicas of any two releases exclude each other.
        self._pool = f"draftgate:{{{namespace}}}"
        self._snapshot = self._key("snapshot")
        self._met = False
        self._redis = Redis.from_url(
            url,
            password=self._password or None,
            retry=Retry(NoBackoff(), 0),
            socket_timeout=2 * TIMEOUT,
            protocol=2,
        )
        self._exchange = self._redis.register_script(_EXCHANGE)
        self._lease = self._redis.register_script(_LEASE)
        self._set_aside = self._redis.register_script(_SET_ASIDE)
        self._swap = self._redis.register_script(_SWAP)

    async def exchange(self, offer: Offer) -> News:
        names = ("batches", "presences", "deadlines", "snapshot", "turn", f"head:{self.replica}")
        arguments: list[Any] = [
            *(self.replica, offer.presence, offer.position or "-", aside_suffix()),
            *(offer.after, offer.last, int(offer.has_snapshot)),
            *(int(PRESENCE_TERM * 1000), int(SNAPSHOT_INTERVAL * 1000), STREAM_LENGTH, PAGE),
            *offer.batches,
        ]
        async with self._step():
            reply = await self._exchange([self._key(name) for name in names], arguments)
        head, entries, flat, due, aside = reply
        presences = dict(zip(map(_text, flat[::2]), flat[1::2], strict=True))
        presences.pop(self.replica, None)
        batches = [(_text(position), fields[1]) for position, fields in entries]
        return News(int(head), batches, presences, bool(due), [_text(key) for key in aside])

    async def snapshot(self) -> bytes | None:
        async with self._step():
            # Unlike GET, this takes a key of the wrong kind for none. `exchange` sets that aside.
            found: Any = await self._redis.mget(self._snapshot)
        return bytes(found[0]) if found[0] is not None else None

    async def save_snapshot(self, document: bytes) -> None:
        async with self._step():
            await self._redis.set(self._snapshot, document)

    async def set_snapshot_aside(self, document: bytes) -> str:
        """Returns its new key."""
        key = f"{self._snapshot}:{aside_suffix()}"
        async with self._step():
            await self._set_aside([self._snapshot, key], [document])
        return key

    async def lease(self, action: str, term: float) -> bool:
        """`take`, `keep`, `give` or only `watch` it. Returns whether this replica now holds it."""
        keys = [f"{self._pool}:lease", f"{self._pool}:lease-marker"]
        async with self._step():
            held = await self._lease(keys, [self.replica, action, int(term * 1e3), int(self._met)])
        self._met = True
        return bool(held)

    async def controls(self) -> bytes:
        async with self._step():
            found: Any = await self._redis.get(self._key("controls"))
        return bytes(found or b"")

    async def swap_controls(self, old: bytes, new: bytes) -> bool:
        async with self._step():
            return bool(await self._swap([self._key("controls")], [old, new]))

    async def close(self) -> None:
        with contextlib.suppress(ConnectionError):
            async with self._step():
                await self._redis.aclose()

    def _key(self, name: str) -> str:
        return f"{self._pool}:v1:{name}"

    @contextlib.asynccontextmanager
    async def _step(self) -> AsyncIterator[None]:
        task = asyncio.current_task()
        assert task is not None
        cancellations = task.cancelling()
        try:
            async with asyncio.timeout(TIMEOUT):
                yield
        except TimeoutError:
            raise ConnectionError(f"no answer within {TIMEOUT:g} s") from None
        except (RedisError, OSError) as error:
            # After a failover the old primary stays connected, and answers READONLY. Only a new
            # connection follows the address to the new one.
            with contextlib.suppress(RedisError, OSError):
                await self._redis.connection_pool.disconnect(inuse_connections=False)
            # A server that doesn't know AUTH quotes its arguments.
            reason = str(error).replace(self._password, "***") if self._password else str(error)
            raise ConnectionError(reason.rstrip(".")[:300]) from None
        finally:
            # redis-py writes through `wait_for`, which on Python 3.11 can swallow a cancellation.
            if task.cancelling() > cancellations:
                raise asyncio.CancelledError


def _text(value: bytes) -> str:
    return value.decode(errors="replace")

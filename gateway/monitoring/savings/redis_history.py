"""The report's history in Redis, as a hash of sums and one of texts for each day."""

import json
import secrets
from collections.abc import Sequence

from gateway.cluster.state.redis_store import RedisStore
from gateway.monitoring.savings.stores import DAY, DAYS, LASTING, VERSION, Additions, StoredHistory

_TERM = 25  # seconds for which a replica that has gone keeps the others from adding shared sums

# A batch that is sent again, because its answer was lost, has the serial number that was last seen.
_WRITE = """
local scribe, head = KEYS[1], KEYS[2]
local me, serial, term, lifetime, changes = unpack(ARGV)
if redis.call('GET', head) == serial then return end
redis.call('SET', head, serial, 'EX', 86400)
local chosen = (redis.call('GET', scribe) or me) == me
if chosen and term == '0' then
  redis.call('DEL', scribe)
elseif chosen then
  redis.call('SET', scribe, me, 'EX', term)
end
for _, change in ipairs(cjson.decode(changes)) do
  local command, at, field, value, shared = unpack(change)
  if chosen or not shared then
    redis.call(command, KEYS[at], field, value)
    redis.call('EXPIRE', KEYS[at], lifetime)
  end
end
"""


class RedisHistory(RedisStore):
    """The first replica to write adds the shared sums, for as long as it keeps writing."""

    def __init__(self, url: str, namespace: str, password: str) -> None:
        super().__init__(url, namespace, secrets.token_hex(8), password)
        self._write = self._redis.register_script(_WRITE)
        self._serial = 0

    async def write(self, batch: Additions, today: int, term: int = _TERM) -> None:
        keys = {self._name("scribe"): 1, self._name(f"head:{self.replica}"): 2}
        changes = []
        for command, kind, values, shared in (
            ("HINCRBYFLOAT", "sums", batch.own, False),
            ("HINCRBYFLOAT", "sums", batch.shared, True),
            ("HSET", "texts", batch.texts, False),
        ):
            for (day, field), value in values.items():
                at = keys.setdefault(self._name(f"{kind}:{day}"), len(keys) + 1)
                changes.append((command, at, field, str(value), shared))
        arguments = [self.replica, self._serial, term, DAYS * DAY, json.dumps(changes)]
        async with self._step():
            await self._write(list(keys), [str(each) for each in arguments])
        self._serial += 1

    async def read(self, days: Sequence[int]) -> StoredHistory:
        kept = StoredHistory({}, {})
        for day in days:
            async with self._step(), self._redis.pipeline(transaction=False) as both:
                both.hgetall(self._name(f"sums:{day}"))
                both.hgetall(self._name(f"texts:{day}"))
                sums, texts = await both.execute()
            kept.sums.update({(day, key.decode()): float(each) for key, each in sums.items()})
            kept.texts.update({(day, key.decode()): each.decode() for key, each in texts.items()})
        return kept

    async def close(self) -> None:
        try:
            await self.write(Additions(), LASTING, term=0)  # so that another takes over at once
        finally:
            await super().close()

    def _name(self, name: str) -> str:
        return f"{self._pool}:history:v{VERSION}:{name}"

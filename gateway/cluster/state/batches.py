"""Numbered batches of observations, which each replica applies exactly once.

Two rules. A replica's batches enter the stream in order, because Redis appends them only right
after the last one that it has. And a reader skips any number that is not above the last it took
from that replica. So sending again, or reading again, is always safe, and is the answer to every
fault: a lost reply, an emptied Redis, a failover to an older copy.
"""

from collections import deque
from itertools import islice

import msgspec

from policies.estimation.observations import Observation

BATCH_SIZE = 256  # observations; about 50 kB
KEPT = 256  # batches that a replica can send again
REMEMBERED = 1024  # replicas, past and present; far more than one stream's batches can name


class Batch(msgspec.Struct, frozen=True):
    replica: str
    number: int
    addresses: dict[str, str] = msgspec.field(name="places")  # by engine name; its stored name
    observations: list[Observation]


class Outbox:
    """A replica's latest batches, whether Redis has them or not."""

    def __init__(self, replica: str) -> None:
        self.last = 0  # the number of the newest
        self.head = 0  # the number of the newest in Redis, when it was last asked
        self._replica = replica
        self._batches: deque[bytes] = deque(maxlen=KEPT)

    def add(self, observations: list[Observation], addresses: dict[str, str]) -> None:
        self.last += 1
        batch = Batch(self._replica, self.last, addresses, observations)
        self._batches.append(msgspec.msgpack.encode(batch))

    def unsent(self, limit: int) -> tuple[list[bytes], int]:
        """The oldest batches that Redis lacks, and the number of the last of those."""
        forgotten = self.last - len(self._batches)
        start = max(self.head - forgotten, 0)
        batches = list(islice(self._batches, start, start + limit))
        return batches, forgotten + start + len(batches)


class Inbox:
    def __init__(self, replica: str) -> None:
        self.position: str | None = None  # in the stream
        self.seen: dict[str, int] = {}  # each replica's last batch, the longest silent first
        self._replica = replica
        self._decoder = msgspec.msgpack.Decoder(Batch)

    def take(self, position: str, entry: bytes) -> Batch | None:
        """The batch, unless it is known already. Raises ValueError, having passed a damaged one."""
        self.position = position
        try:
            batch = self._decoder.decode(entry)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(str(error)) from None
        if batch.replica == self._replica or batch.number <= self.seen.get(batch.replica, 0):
            return None
        self.seen.pop(batch.replica, None)
        self.seen[batch.replica] = batch.number
        if len(self.seen) > REMEMBERED:
            del self.seen[next(iter(self.seen))]
        return batch

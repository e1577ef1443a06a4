"""Which engine serves without speculation at a given time, so that the speedup is measured.

Spells follow the wall clock, so workers and replicas agree on them without a word. During one, the
router keeps that engine as loaded as the others, with whatever requests happen to come.
"""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Spell:
    engine: str
    seconds_left: float


@dataclass(frozen=True, slots=True)
class Holdout:
    share: float  # of the pool's time; the share of its traffic is smaller, as plain is slower
    spell: float = 60.0  # seconds

    def at(self, now: float, able: Sequence[str], engines: int) -> Spell | None:
        """`able` are the engines that can be held out, of a pool of so many. They take turns."""
        if not (self.share and able):
            return None
        turn, since = divmod(now, self.spell / min(self.share * engines, 1.0))
        if since >= self.spell:
            return None
        return Spell(sorted(able)[int(turn) % len(able)], self.spell - since)

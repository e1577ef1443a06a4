"""Draws of accepted tokens, made in advance so that any run of steps can be summed at once.

A tape is a loop of steps in random order whose outcomes have exactly the wanted frequencies. A
sequence starts at a random place on it.
"""

from bisect import bisect_left
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from engines.simulator.profiles import Drafting

STEPS = 2048

# A tally is [tokens drafted, drafts, drafts with more than 0 accepted, more than 1, ...].
Tally = NDArray[np.int64]


class Tape:
    def __init__(self, drafting: Drafting, width: int) -> None:
        length = len(drafting.per_position)
        levels = np.random.default_rng(0).permutation((np.arange(STEPS) + 0.5) / STEPS)
        thresholds = np.zeros(width + 1)
        thresholds[: length + 1] = drafting.share * np.array([1.0, *drafting.per_position])
        reached = levels[:, None] < thresholds
        self._tallies: Tally = np.zeros((STEPS + 1, width + 2), dtype=np.int64)
        self._tallies[1:, 1:] = reached.cumsum(axis=0)
        self._tallies[:, 0] = self._tallies[:, 1] * length
        self._tokens: list[int] = (np.arange(STEPS + 1) + self._tallies[:, 2:].sum(axis=1)).tolist()
        self.drafted_per_step = drafting.drafted_per_step

    def tokens_at(self, place: int) -> int:
        """The tokens made by all steps before `place`."""
        return place // STEPS * self._tokens[STEPS] + self._tokens[place % STEPS]

    def steps_for(self, place: int, tokens: int) -> int:
        laps, rest = divmod(self.tokens_at(place) + tokens, self._tokens[STEPS])
        return laps * STEPS + bisect_left(self._tokens, rest) - place

    def tally(self, start: int, end: int) -> Tally:
        tally: Tally = self._tallies[end % STEPS] - self._tallies[start % STEPS]
        if laps := end // STEPS - start // STEPS:
            tally += laps * self._tallies[STEPS]
        return tally


@lru_cache(maxsize=512)
def tape(drafting: Drafting, width: int, ease: float, health: float) -> Tape:
    """A tape for a request that is easier (`ease` > 0) or harder than most."""
    shares = tuple(health * (p + ease * p * (1 - p)) for p in drafting.per_position)
    return Tape(Drafting(drafting.share, shares), width)

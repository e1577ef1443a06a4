"""Draws of accepted tokens, made in advance so that any run of steps can be summed at once.

They are a loop of steps in random order whose outcomes have exactly the wanted frequencies. A
sequence starts at a random position in the loop.
"""

from bisect import bisect_left
from functools import lru_cache
from itertools import accumulate

import numpy as np

from engines.simulator.profiles import Drafting
from policies.requests import Acceptance

STEPS = 2048

# A tally is the counts [tokens drafted, drafts, drafts with more than 0 accepted, more than 1, ...]
# as the digits of one integer, lowest first. That adds many times faster than an array.
Tally = int
_DIGIT = 48  # bits

_LEVELS = np.random.default_rng(0).permutation((np.arange(STEPS) + 0.5) / STEPS)


class Draws:
    def __init__(self, drafting: Drafting) -> None:
        length = len(drafting.per_position)
        thresholds = drafting.share * np.array([1.0, *drafting.per_position])
        # 0 stands for a step without a draft, and any other for the tokens that a step made.
        made = (_LEVELS[:, None] < thresholds).sum(axis=1)
        self.made: list[int] = made.tolist()
        digits = (1 << _DIGIT * digit for digit in range(1, length + 2))
        self.tallies = [0, *(length + each for each in accumulate(digits))]  # by `made`
        self._tallies = [0, *accumulate(map(self.tallies.__getitem__, self.made))]
        self._tokens: list[int] = [0, *np.maximum(made, 1).cumsum().tolist()]
        self.tokens_per_step = drafting.tokens_per_step
        self.drafted_per_step = drafting.drafted_per_step

    def tokens_at(self, position: int) -> int:
        """The tokens made by all steps before `position`."""
        return position // STEPS * self._tokens[STEPS] + self._tokens[position % STEPS]

    def steps_for(self, position: int, tokens: int) -> int:
        laps, rest = divmod(self.tokens_at(position) + tokens, self._tokens[STEPS])
        return laps * STEPS + bisect_left(self._tokens, rest) - position

    def tally(self, start: int, end: int) -> Tally:
        tally = self._tallies[end % STEPS] - self._tallies[start % STEPS]
        if laps := end // STEPS - start // STEPS:
            tally += laps * self._tallies[STEPS]
        return tally


def eased(drafting: Drafting, ease: float, health: float = 1.0) -> Drafting:
    """For a request that is easier (`ease` > 0) or harder than most."""
    shares = tuple(health * (p + ease * p * (1 - p)) for p in drafting.per_position)
    return Drafting(drafting.share, shares)


@lru_cache(maxsize=512)
def draw_steps(drafting: Drafting, ease: float, health: float) -> Draws:
    return Draws(eased(drafting, ease, health))


def to_acceptance(tally: Tally, positions: int) -> Acceptance:
    mask = (1 << _DIGIT) - 1
    drafted, drafts, *accepted = [tally >> _DIGIT * at & mask for at in range(positions + 2)]
    return Acceptance(drafts, drafted, sum(accepted), tuple(accepted))

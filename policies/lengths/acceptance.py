"""The acceptance length that each draft length would give the requests that are running now.

The odds that a draft token is accepted, given that those before it were, are a product of two
things. How they change from position to position belongs to the drafter, and is learned slowly.
Their level belongs to the running requests: it starts from their hints, is learned within a few
steps, and is forgotten as they leave. So a position that is not being drafted still has an
estimate that follows the traffic.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from math import sqrt

Outcomes = Mapping[tuple[int, int], int]  # requests, by their draft tokens (verified, accepted)

_RECENT_STEPS = 64  # about the life of an answer of 200 tokens
_USUAL_STEPS = 300  # several such lives
_SHAPE_TOKENS = 1000  # draft tokens remembered at each position, for an error of 1.5 points
_HINT_TOKENS = 8  # what a hint is worth: requests of one workload differ by about 0.15
# What earlier traffic is worth: workloads differ by about 0.2. It does not grow with the batch,
# since a change of mix moves all requests the same way.
_USUAL_TOKENS = 4
_PRODUCT_TOKENS = 50  # what the product is worth, against a position's own recent tokens
_NEIGHBOUR_TOKENS = 3  # what the position before is worth
_REFUTING_HITS, _REFUTING_RATIO = 5, 4  # times those expected; by chance under once in 100
_FIRST_GUESS = 0.7  # near the median first position of the published MI300X runs
_FIRST_OUTPUT = 200  # tokens
_SLOW_SHARE = 0.1  # of the batch, which may draft worse than the request that counts as slow


@dataclass(slots=True)
class _Rate:
    """A share of successes, from counts that fade."""

    hits: float = 0.0
    misses: float = 0.0

    def add(self, hits: float, misses: float, keep: float) -> None:
        self.hits = (self.hits + hits) * keep
        self.misses = (self.misses + misses) * keep

    def toward(self, prior: float, weight: float) -> float:
        return (self.hits + prior * weight) / (self.hits + self.misses + weight)


class BatchAcceptance:
    def __init__(self, longest: int) -> None:
        self.drafted_share = 1.0  # of requests that get a draft: n-gram often finds none
        self.stale = True  # enough of the batch has changed that `refresh` is due
        self.turnover = 0.0  # requests that end, for each token made
        self._longest = longest
        self._left = self._made = 0.0  # fading counts of those two
        self._counting = True  # False while steps pass unseen, as under a pin
        self._hints: dict[Hashable, float | None] = {}
        self._hint_sum, self._hinted = 0.0, 0
        self._own: dict[Hashable, _Rate] = {}  # at the first position, for `slow_lengths`
        self._level = _odds(_FIRST_GUESS)
        self._shape = [1.0] * longest  # each position's odds over the first's
        self._shape_counts = [_Rate() for _ in range(longest)]
        self._recent = [_Rate() for _ in range(longest)]
        self._usual, self._recent_drafts, self._usual_drafts = _Rate(), _Rate(), _Rate()
        # Since the last `refresh`:
        self._ended = [0] * (longest + 1)  # drafts, by accepted tokens
        self._rejected = [0] * longest  # by position
        self._undrafted = self._steps = 0
        self._remaining = 1.0  # the share of the batch that has not left

    def join(self, request: Hashable, hint: float | None) -> None:
        if request in self._hints:
            return
        self._hints[request] = hint
        if hint is not None:
            self._hint_sum += hint
            self._hinted += 1
        self.stale |= len(self._hints) < 4

    def leave(self, request: Hashable) -> None:
        if request not in self._hints:
            return
        self._left += self._counting
        self._remaining *= 1 - 1 / len(self._hints)
        self.stale |= self._remaining < 0.7
        self._own.pop(request, None)
        if (hint := self._hints.pop(request)) is not None:
            self._hint_sum -= hint
            self._hinted -= 1

    def add(self, outcomes: Outcomes, length: int) -> None:
        """Count one step, whose drafts were asked to have this length."""
        self._steps += 1
        self._counting = True
        self._made += sum([(accepted + 1) * n for (_, accepted), n in outcomes.items()])
        if not length:
            return
        for (verified, accepted), requests in outcomes.items():
            if not verified:
                self._undrafted += requests
                continue
            self._ended[accepted] += requests
            if accepted < length:  # a draft that ran out early is as good as rejected there
                self._rejected[accepted] += requests

    def skip(self) -> None:
        """A step's tokens go uncounted, and so must the requests that end with it."""
        self._counting = False

    def add_own(self, request: Hashable, accepted: bool) -> None:
        if request in self._hints:
            rate = self._own.setdefault(request, _Rate())
            rate.add(accepted, not accepted, 1 - 1 / _RECENT_STEPS)

    def refresh(self) -> list[float]:
        """Take in the steps since the last call. Returns the acceptance length of each length."""
        keep = (1 - 1 / _RECENT_STEPS) ** self._steps * self._remaining
        reached = drafts = sum(self._ended)
        for position, rejected in enumerate(self._rejected):
            reached -= self._ended[position]
            self._recent[position].add(reached, rejected, keep)
            if position and (reached or rejected):
                weight = 1 / (1 + self._shape[position] * self._level)
                fade = _SHAPE_TOKENS / (_SHAPE_TOKENS + reached + rejected)
                misses = rejected * self._level * weight
                if _refutes(reached, rejected, 1 - weight):
                    self._shape_counts[position] = _Rate()
                self._shape_counts[position].add(reached * weight, misses, fade)
        usual_keep = (1 - 1 / _USUAL_STEPS) ** self._steps
        self._usual.add(drafts - self._ended[0], self._ended[0], usual_keep)
        self._left, self._made = self._left * usual_keep, self._made * usual_keep
        self.turnover = self._left / (self._made + _FIRST_OUTPUT)
        self._recent_drafts.add(drafts, self._undrafted, keep)
        self._usual_drafts.add(drafts, self._undrafted, usual_keep)
        self._ended, self._rejected = [0] * (self._longest + 1), [0] * self._longest
        self._undrafted = self._steps = 0
        self._remaining, self.stale = 1.0, False

        prior_weight = _HINT_TOKENS * self._hinted + _USUAL_TOKENS
        usual_share = self._usual_drafts.toward(1.0, 1)
        self.drafted_share = self._recent_drafts.toward(usual_share, prior_weight)
        self._fit_shape()
        self._fit_level(prior_weight)
        rates = [
            recent.toward(_rate(shape * self._level), _PRODUCT_TOKENS)
            for recent, shape in zip(self._recent, self._shape, strict=True)
        ]
        return self._lengths(rates)

    def slow_lengths(self) -> list[float]:
        """The acceptance length of each length, for a request that drafts worse than most."""
        level = _rate(self._level)
        rates = sorted(
            self._own.get(request, _Rate()).toward(level if hint is None else hint, 1)
            for request, hint in self._hints.items()
        )
        slow = min(rates[int(len(rates) * _SLOW_SHARE)], level) if len(rates) > 1 else level
        # A mixed batch's odds rise with position, as the poor drafts drop out. One request's don't.
        return self._lengths([_rate(min(shape, 1.0) * _odds(slow)) for shape in self._shape])

    def error(self, tokens: list[float], known: int, length: int) -> float:
        """The relative standard error of `tokens[length]`, from its positions beyond `known`."""
        error = 0.0
        for position in range(known, length):
            counts = self._shape_counts[position] if position else self._usual
            evidence = counts.hits + counts.misses + _NEIGHBOUR_TOKENS
            error += (tokens[position + 1] - tokens[position]) / sqrt(evidence)
        return error / tokens[length]

    def _fit_shape(self) -> None:
        for position in range(1, self._longest):
            counts, before = self._shape_counts[position], sqrt(self._shape[position - 1])
            self._shape[position] = (counts.hits + _NEIGHBOUR_TOKENS * before) / (
                counts.misses + _NEIGHBOUR_TOKENS / before
            )

    def _fit_level(self, prior_weight: float) -> None:
        """One round of the fixed-point iteration for a common odds ratio."""
        usual, requests = self._usual.toward(_FIRST_GUESS, 2), len(self._hints)
        prior = (
            (self._hint_sum + usual * (requests - self._hinted)) / requests if requests else usual
        )
        prior = _rate(_odds(prior))
        hits = prior_weight * prior / (1 + self._level)
        misses = prior_weight * (1 - prior) / (1 + self._level)
        for recent, shape in zip(self._recent, self._shape, strict=True):
            weight = 1 / (1 + shape * self._level)
            hits += recent.hits * weight
            misses += recent.misses * shape * weight
        self._level = _odds(hits / (hits + misses))

    def _lengths(self, rates: list[float]) -> list[float]:
        lengths, reach = [1.0], self.drafted_share
        for rate in rates:
            reach *= rate
            lengths.append(lengths[-1] + reach)
        return lengths


def _refutes(hits: int, misses: int, rate: float) -> bool:
    """A position that was written off is seldom drafted, so fading alone would never clear it."""
    return hits >= _REFUTING_HITS and hits > _REFUTING_RATIO * rate * (hits + misses)


def _odds(rate: float) -> float:
    rate = min(max(rate, 0.001), 0.999)
    return rate / (1 - rate)


def _rate(odds: float) -> float:
    return odds / (1 + odds)

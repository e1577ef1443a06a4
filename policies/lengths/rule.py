"""Picks one draft length for the batch: the one that gives the most tokens a second.

The rule sees only what a scheduler can, and has no clock and no randomness. Its caller tells it of
requests that join and leave, asks it to `choose` before each step, and lets it `observe` each
step's result, in order. Results may lag behind choices, as they do under async scheduling.

A length's score is log(acceptance length / step time). The rule runs the best score, with two
exceptions. It tries a length whose score is uncertain enough to be the best. And it spends a small
allowance on the lengths next to the best, so that no estimate stays wrong, and 0 is never a trap.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import exp, log, sqrt

from policies.lengths.acceptance import BatchAcceptance, Outcomes
from policies.lengths.step_times import Blend, StepTimeTable

OBJECTIVES = ("throughput", "latency")
FOLLOWED = 16  # requests a step that are enough for `observe_request`

_HOLD = 4  # steps for which a choice stands. The first blends two lengths, and is not timed.
_OPTIMISM = 1.5  # standard errors
_ALLOWANCE = 0.003  # the share of throughput that each of the two kinds of try may cost
_JUMP = 0.08  # how far the log time of a length that never ran may lie from a smooth curve
_CREDIT = 2.0  # steps' worth of tokens that may be spent ahead of that on a promising length
_NEW_LOAD_CREDIT = 1.0  # and those forgiven at each load that is new, where most is to be learned
_HOPELESS = 0.3  # length 0 is not tried at a new load where its score is this far below the best
_FAR_HOPE = 0.1  # a length that may be this much better is tried before the neighbours
_PASSING = 0.03  # a batch that grows or shrinks by this share at each choice is only passing
_SMALL_BATCH = 16  # up to here, one request that ends moves it by more than that
_IDLE_STEPS = 1.5  # of each request: the step of its prefill, and half of its last
_LIMIT_WEIGHT = 20  # 1% over the TPOT limit is as bad as 20% less throughput


def draft_lengths(longest: int) -> tuple[int, ...]:
    """The lengths worth a graph each. Beyond 7, neighbours differ too little to need them all."""
    return tuple(k for k in range(longest + 1) if k <= 7 or k % 2 or k == longest)


@dataclass(frozen=True, slots=True)
class StepResult:
    seconds: float
    length: int  # what `choose` gave for this step: drafted in it, and verified in the next
    outcomes: Outcomes  # of the requests that decoded; one that had no draft is (0, 0)
    context: float  # the mean tokens that they hold
    prefill: int = 0  # tokens


class LengthRule:
    def __init__(self, lengths: Sequence[int]) -> None:
        self.lengths = tuple(sorted(lengths))
        self.objective = "throughput"  # or "latency": the least TPOT for a slow request
        self.tpot_limit: float | None = None  # seconds, for a slow request
        self.best = self.lengths[-1]  # what it runs when it is not trying another
        self.acceptance_lengths = [1.0] * (self.lengths[-1] + 1)  # by length, for this batch
        self._acceptance = BatchAcceptance(self.lengths[-1])
        self._times = StepTimeTable(self.lengths)
        self._length, self._held = self.best, _HOLD
        self._load = (1, 0.0)  # the batch and context of the last choice
        self._trend = 0.0  # of the batch's log, from one choice to the next
        self._drafted: int | None = None  # in the last step observed
        # What tries have cost, in steps' worth of tokens, less the allowance since:
        self._hope_debt = self._routine_debt = 0.0
        self._turn = 0

    @property
    def follows_requests(self) -> bool:
        """Whether `observe_request` is of use."""
        return self.tpot_limit is not None or self.objective == "latency"

    def join(self, request: Hashable, acceptance: float | None = None) -> None:
        """`acceptance` is the expected share of its drafts whose first token is accepted."""
        self._acceptance.join(request, acceptance)

    def leave(self, request: Hashable) -> None:
        self._acceptance.leave(request)

    def choose(self, batch: int, context: float, allowed: Sequence[int] | None = None) -> int:
        """The length to draft for `batch` requests of this mean context, from `allowed`."""
        batch, allowed = max(batch, 1), allowed or self.lengths
        moved = not 0.7 < batch / self._load[0] < 1.4
        if self._held >= _HOLD or moved or self._acceptance.stale or self._length not in allowed:
            change = log(batch / self._load[0])  # clipped, since a jump is over at once
            self._trend += 0.3 * (min(max(change, -2 * _PASSING), 2 * _PASSING) - self._trend)
            self._load, self._held = (batch, context), 0
            if not (tried := self._times.tried(batch, context)):
                self._hope_debt = max(self._hope_debt - _NEW_LOAD_CREDIT, 0.0)
            self._length = self._decide(allowed)
            tried.add(self._length)
        self._held += 1
        return self._length

    def observe(self, step: StepResult) -> None:
        verified, self._drafted = self._drafted, step.length
        batch = sum(step.outcomes.values())
        if not batch or verified is None:
            return
        self._acceptance.add(step.outcomes, verified)
        self._hope_debt = max(self._hope_debt - _ALLOWANCE, 0.0)
        self._routine_debt = max(self._routine_debt - _ALLOWANCE, 0.0)
        if verified == step.length:
            drafts = sum([tokens * requests for (tokens, _), requests in step.outcomes.items()])
            self._times.add(step.seconds, batch, step.context, drafts / batch, step.prefill)

    def observe_request(self, request: Hashable, accepted: bool) -> None:
        """Whether the first token of one request's draft was accepted."""
        self._acceptance.add_own(request, accepted)

    def skip(self) -> None:
        """A step has passed that the rule did not choose."""
        self._drafted, self._held = None, _HOLD
        self._acceptance.skip()

    def step_times(self) -> dict[int, float]:
        """Seconds a step without prefill, by length, for those measured at the present load."""
        return self._times.measured(*self._load)

    def _decide(self, allowed: Sequence[int]) -> int:
        tokens = self.acceptance_lengths = self._acceptance.refresh()
        slow = self._acceptance.slow_lengths() if self.follows_requests else tokens
        if self.objective == "latency":
            tokens = slow
        # Short answers gain less from long drafts.
        wasted = _IDLE_STEPS * self._acceptance.turnover
        tokens = [each / (1 + wasted * each) for each in tokens]
        log_times, blends = zip(*map(self._step_time, allowed), strict=True)
        scores = [
            log(tokens[length])
            - log_time
            - _LIMIT_WEIGHT * self._over_limit(log_time, slow[length])
            for length, log_time in zip(allowed, log_times, strict=True)
        ]
        top = max(range(len(allowed)), key=scores.__getitem__)
        self.best = allowed[top]
        if self._length != self.best:
            return self.best  # a try says nothing until the best has been timed next to it
        if self._load[0] > _SMALL_BATCH and abs(self._trend) > _PASSING:
            return self.best  # the load would be gone before a try could pay

        tried = self._times.tried(*self._load)
        neighbours = [index for index in (top + 1, top - 1) if 0 <= index < len(allowed)]
        errors, hopes = self._times.errors(*self._load, blends, blends[top]), []
        for length, score, error in zip(allowed, scores, errors, strict=True):
            variance = error**2 + self._acceptance.error(tokens, self.best, length) ** 2
            hopes.append(score + _OPTIMISM * sqrt(variance + _JUMP**2 * (length not in tried)))

        def cost(other: int) -> float:
            loss = max(1 - exp(scores[other] - scores[top]), errors[other])
            return _HOLD * min(loss * exp(log_times[other] - log_times[top]), 1.0)

        other = max(range(len(allowed)), key=hopes.__getitem__)
        # One try far away tells the slope, where a walk through slow steps would take many.
        far = [other] * (self._load[0] > _SMALL_BATCH and hopes[other] - scores[top] > _FAR_HOPE)
        for index in far + neighbours + [0] * (scores[top] - scores[0] < _HOPELESS):
            if allowed[index] not in tried:
                return allowed[index]  # its time is only a guess from the others, and curves jump
        if other == top and not self._hope_debt:  # allowance to spare, for one that never ran
            untried = [index for index, length in enumerate(allowed) if length not in tried]
            other = max(untried, key=hopes.__getitem__, default=top)
        if other != top and self._hope_debt < _CREDIT:
            self._hope_debt += cost(other)
            return allowed[other]
        if neighbours and not self._routine_debt:
            turns = neighbours + [0] * (errors[0] > 0.05)  # draft latency is measured against 0
            other, self._turn = turns[self._turn % len(turns)], self._turn + 1
            self._routine_debt = cost(other)
            return allowed[other]
        return self.best

    def _over_limit(self, log_time: float, tokens: float) -> float:
        """By how much TPOT would exceed its limit, in logs. Others' prefills count toward it."""
        if not self.tpot_limit:
            return 0.0
        room = self.tpot_limit * max(1 - self._times.prefill_share, 0.05)
        return max(log_time - log(tokens) - log(room), 0.0)

    def _step_time(self, length: int) -> tuple[float, Blend]:
        # Where steps make more tokens, more requests arrive in each.
        faster = self.acceptance_lengths[length] / self.acceptance_lengths[self.best]
        mixed = 1 - (1 - self._times.mixed_share) ** faster
        return self._times.estimate(*self._load, self._blend(length), mixed)

    def _blend(self, length: int) -> Blend:
        """What a step verifies at this length. With n-gram it is often nothing."""
        share = self._acceptance.drafted_share
        if share > 0.98:
            return self._times.blend(length)
        some = max(1 - (1 - share) ** self._load[0], 1e-6)
        drafted = self._times.blend(length * share / some)
        return [(0, 1 - some), *((index, weight * some) for index, weight in drafted)]

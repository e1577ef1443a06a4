"""One engine's draft length as an operator sees it: the rule, a pin over it, and its counts."""

from collections.abc import Mapping, Sequence
from typing import Any

from policies.lengths.rule import OBJECTIVES, LengthRule, StepResult

LIVE, PINNED, FIXED = "live", "pinned", "fixed"

_MEAN_STEPS = 50  # over which the mean length is taken: about a second on a GPU
_FOR_EVER = 1e12  # seconds


def fixed_status(reason: str, longest: int = 0) -> dict[str, Any]:
    """The status of an engine whose length can't be changed."""
    return {"mode": FIXED, "reason": reason, "mean": longest, "longest": longest, "lengths": []}


class LengthControl:
    """The rule rests while a length is pinned, and keeps what it had learned."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self.rule = LengthRule(lengths)
        self.pinned: int | None = None
        self.mean = float(self.rule.best)
        self._steps = dict.fromkeys(self.rule.lengths, 0)
        self._seconds = dict.fromkeys(self.rule.lengths, 0.0)
        self._counted = 0  # steps in the mean
        self._pin_left = _FOR_EVER  # seconds of steps, after which the pin lapses

    def choose(self, batch: int, context: float, allowed: Sequence[int] | None = None) -> int:
        """`allowed` is in ascending order. A pinned length gives way to the next one below it."""
        if self.pinned is None:
            return self.rule.choose(batch, context, allowed)
        allowed = allowed or self.rule.lengths
        return max((length for length in allowed if length <= self.pinned), default=allowed[0])

    def observe(self, step: StepResult) -> None:
        if self.pinned is None:
            self.rule.observe(step)
        else:
            self.rule.skip()
        if step.outcomes:
            self._steps[step.length] += 1
            self._seconds[step.length] += step.seconds
            self._counted = min(self._counted + 1, _MEAN_STEPS)
            self.mean += (step.length - self.mean) / self._counted
        self._pin_left -= step.seconds
        if self._pin_left <= 0:
            self.configure({"length": None})

    def configure(self, options: Mapping[str, Any]) -> None:
        """Set any of `length`, `objective` and `tpot_limit`. A ValueError changes nothing.

        With `seconds`, a pin lapses after so many seconds of steps.
        """
        rule = self.rule
        if unknown := sorted(options.keys() - {"length", "seconds", "objective", "tpot_limit"}):
            raise ValueError(f"`{unknown[0][:40]}` is not `length`, `objective` or `tpot_limit`.")
        length = options.get("length", self.pinned)
        objective = options.get("objective", rule.objective)
        limit = options.get("tpot_limit", rule.tpot_limit)
        if length is not None and (type(length) is not int or length not in rule.lengths):
            listed = ", ".join(map(str, rule.lengths))
            raise ValueError(f"`length` must be null, or a length that this engine has: {listed}.")
        if objective not in OBJECTIVES:
            raise ValueError("`objective` must be `throughput` or `latency`.")
        if limit is not None and not (type(limit) in (int, float) and 0 < limit < 1e6):
            raise ValueError("`tpot_limit` must be null, or a number of seconds above 0.")
        seconds = options.get("seconds", _FOR_EVER)
        if type(seconds) not in (int, float) or not seconds > 0:
            raise ValueError("`seconds` must be a number above 0.")
        if "length" in options:
            self._pin_left = min(seconds, _FOR_EVER)
        if length != self.pinned:
            self.mean, self._counted = float(rule.best if length is None else length), 0
        self.pinned, rule.objective, rule.tpot_limit = length, objective, limit

    def status(self) -> dict[str, Any]:
        """JSON-ready. docs/reference/live-length.md describes each field."""
        rule, live = self.rule, self.pinned is None
        times = rule.step_times() if live else {}
        measured = 0 in times and rule.best in times
        return {
            "mode": LIVE if live else PINNED,
            "reason": None,
            "mean": self.mean,
            "longest": rule.lengths[-1],
            "pinned": self.pinned,
            "objective": rule.objective,
            "tpot_limit": rule.tpot_limit,
            "draft_latency": max(times[rule.best] - times[0], 0.0) if measured else None,
            "lengths": [
                {
                    "length": length,
                    "steps": self._steps[length],
                    "seconds": self._seconds[length],
                    "step_time": times.get(length),
                    "acceptance_length": rule.acceptance_lengths[length] if times else None,
                }
                for length in rule.lengths
            ],
        }

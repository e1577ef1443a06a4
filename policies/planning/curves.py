"""Speedup against length on one data set, between the lengths that a sweep measured.

Speedup is tokens a step over a step's cost. A long draft's acceptance by position gives the tokens
of every shorter one, and the cost is close to a line.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from policies.planning.lengths import extended, steady_positions
from policies.settings import Setting


@dataclass(frozen=True, slots=True)
class Point:
    """One setting on one data set. None stands for a figure that the sweep does not have."""

    setting: Setting
    workload: str
    dataset: str
    speedup: float
    tokens_per_step: float | None = None
    per_position: tuple[float, ...] = ()
    concurrency: int | None = None
    speedup_error: float | None = None  # its standard deviation
    ttft: float | None = None  # seconds, as is the next
    tpot: float | None = None
    output_tokens: float | None = None  # of a mean request
    kv_tokens: float | None = None
    flags: tuple[str, ...] = ()
    measured: bool = True
    step_time: float | None = None  # seconds
    prompt_tokens: float | None = None


def at_length(points: Sequence[Point], length: int) -> Point | None:
    """From one drafter's points on one data set. None outside the lengths that they span."""
    below = [point.setting.length for point in points if point.setting.length <= length]
    above = [point.setting.length for point in points if point.setting.length >= length]
    if not below or not above:
        return None
    low, high = (
        _mean([point for point in points if point.setting.length == nearest])
        for nearest in (max(below), min(above))
    )
    if low.setting.length == length:
        return low
    share = (length - low.setting.length) / (high.setting.length - low.setting.length)

    def between(one: float | None, other: float | None) -> float | None:
        return None if one is None or other is None else one + share * (other - one)

    tokens, speedup = None, low.speedup + share * (high.speedup - low.speedup)
    if low.tokens_per_step and high.tokens_per_step:
        cut = _shortened(high, high.tokens_per_step)
        # A drafter's early positions do a little better when its draft is short.
        tokens = cut(length) * (low.tokens_per_step / cut(low.setting.length)) ** (1 - share)
        cheap, dear = low.tokens_per_step / low.speedup, high.tokens_per_step / high.speedup
        speedup = tokens / (cheap + share * (dear - cheap))
    plain_time = between(*(one.tpot and one.tpot * one.speedup for one in (low, high)))
    return replace(
        high,
        setting=replace(high.setting, length=length),
        speedup=speedup,
        tokens_per_step=tokens,
        per_position=high.per_position[:length],
        ttft=between(low.ttft, high.ttft),
        tpot=plain_time and plain_time / speedup,
        kv_tokens=between(low.kv_tokens, high.kv_tokens),
        measured=False,
    )


def _shortened(point: Point, tokens_per_step: float) -> Callable[[int], float]:
    """The tokens a step of the point's drafts, were they cut to some length."""
    length = point.setting.length
    positions = extended(point.per_position or steady_positions(tokens_per_step, length), length)
    drafting = (tokens_per_step - 1) / sum(positions) if any(positions) else 0.0
    return lambda shorter: 1 + drafting * sum(positions[:shorter])


def _mean(repeats: Sequence[Point]) -> Point:
    return replace(repeats[-1], speedup=fmean(point.speedup for point in repeats))

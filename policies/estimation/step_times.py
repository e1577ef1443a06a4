"""How long one engine's step takes, learned from the mean step of each request.

    step = fixed + slope × sequences + context_slope × their tokens + prefill × tokens prefilled

True curves bend, so this is a least-squares line through the recent requests only: the tangent at
the present load. Nothing in it has a time scale, since priors and errors are shares of the step.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import log, sqrt
from typing import Annotated, Self

from msgspec import Meta

from policies.estimation.acceptance import Mean
from policies.estimation.observations import Count, Positive, Signed, Size

Point = tuple[float, float, float]  # sequences, their tokens, tokens prefilled in the step
_TERMS = range(3)

# The three slopes as shares of the fixed time, to an order of magnitude, for Qwen3-8B on an H200.
_USUAL_SLOPES = (1e-2, 3e-6, 3e-3)
_LEAST_SLOPES = (1e-3, 1e-8, 1e-4)  # nothing is free, or it would draw every request
_LEAST_FIXED = 0.1  # of a step; about that of a dense model at 256 sequences and length 7
# Each term may explain 0.3 of the step more or less than is usual, once its load is past these.
# Chosen, as loose enough for both a dense model and a mixture of experts.
_PRIOR_ERROR, _LIGHT_LOAD = 0.3, (2.0, 30_000.0, 15.0)
FIRST_NOISE = 0.3**2  # of a request's log step time, about as on CPU engines
_LEAST_NOISE = 0.02**2  # requests that overlap share their errors, so never trust them further
_NOISE_HORIZON = 25  # requests; a variance is then good to about a fifth
_HORIZON = 200  # requests; the level is then good to about 2% even without step counts
_LIFETIMES = 8  # but at least this many times the batch, or the load hardly varies within it
_NEAR = 1.5  # times the measured batch; chosen, as a bend takes a doubling or more to show
_ALIKE = 0.08  # in the log step time; equal GPUs differ by a few percent
_REFIT = 12  # fits in a horizon, to save CPU; each request until there are so many
_MOST_OFF = 10  # times, for one timed prefill; the usual slopes are only that good
_LEAST_PREFILL, _LONG_PREFILL = 32, 1000  # tokens: a TTFT hides the first, and shows the second


@dataclass(slots=True)
class StepTimes:
    """Times are in seconds."""

    usual: Positive  # this and the next three are means over the recent requests
    batch: Positive
    context: Size
    prefilled: Size
    # The covariances of batch, context and prefilled, each with those three and the step.
    covariances: Annotated[list[Signed], Meta(min_length=12, max_length=12)] = field(
        default_factory=lambda: [0.0] * 12
    )
    weight: Positive = 1.0  # requests that the means rest on
    count: Count = 1
    noise: Positive = FIRST_NOISE  # the variance of one request's log step time
    lone_prefill: Mean = field(default_factory=Mean)  # the time a token, from TTFTs

    slope: Size = 0.0  # for each running sequence
    context_slope: Size = 0.0  # for each token that the running sequences hold
    prefill_time_per_token: Size = 0.0
    fixed: Positive = 1.0
    slope_error: Size = 0.0  # the standard error of `slope`

    @classmethod
    def first(cls, seconds: float, point: Point) -> Self:
        times = cls(seconds, *point)
        times.fit()
        return times

    @property
    def variance(self) -> float:
        """Of the logarithm of the step time at the recent load."""
        return self.noise / self.weight

    def covers(self, batch: float) -> bool:
        """Whether a batch is near enough to those measured that a bend cannot explain much."""
        return self.batch / _NEAR - 1 < batch < _NEAR * self.batch + 1

    def resembles(self, other: "StepTimes") -> bool:
        """Whether two engines are equally fast, as far as can be told."""
        load = (self.batch + other.batch) / 2, (self.context + other.context) / 2
        prefilled = (self.prefilled + other.prefilled) / 2
        gap = log(self.predict(*load, prefilled) / other.predict(*load, prefilled))
        return abs(gap) < _ALIKE + 3 * sqrt(self.variance + other.variance)

    def is_heavy(self, point: Point) -> bool:
        """Whether a request met far more context or prefill than is usual."""
        _, context, prefilled = point
        _, light_context, light_prefill = _LIGHT_LOAD
        return (
            context > 2 * self.context + light_context
            or prefilled > 2 * self.prefilled + light_prefill
        )

    def predict(self, batch: float, context: float, prefilled: float) -> float:
        decoding = self.fixed + self.slope * batch + self.context_slope * context
        return decoding + self.prefill_time_per_token * prefilled

    def at(self, batch: float, context: float) -> float:
        """The mean step, with the prefills that come with such a batch."""
        return self.predict(batch, context, self.prefilled * batch / self.batch)

    def add(self, seconds: float, point: Point, error: float, weight: float = 1.0) -> bool:
        """Learn from a request whose log step missed by `error`. Returns whether it refitted."""
        count = self.count = self.count + 1
        total, horizon = self.weight + weight, _LIFETIMES * self.batch
        if total > _HORIZON and total > horizon:
            total = horizon if horizon > _HORIZON else _HORIZON
        self.weight, gain = total, weight / total
        recent = count if count < _NOISE_HORIZON else _NOISE_HORIZON
        noise = self.noise + (error * error - self.noise) * weight / recent
        self.noise = noise if noise > _LEAST_NOISE else _LEAST_NOISE
        # Written out, since this runs for every request. The letters are those of the fields.
        b, c, p = point[0] - self.batch, point[1] - self.context, point[2] - self.prefilled
        u, keep, gb, gc, gp = seconds - self.usual, 1 - gain, gain * b, gain * c, gain * p
        bb, bc, bp, bu, _, cc, cp, cu, _, _, pp, pu = self.covariances
        bc, bp, cp = keep * (bc + gb * c), keep * (bp + gb * p), keep * (cp + gc * p)
        self.covariances = [
            *(keep * (bb + gb * b), bc, bp, keep * (bu + gb * u)),
            *(bc, keep * (cc + gc * c), cp, keep * (cu + gc * u)),
            *(bp, cp, keep * (pp + gp * p), keep * (pu + gp * u)),
        ]
        self.batch += gb
        self.context += gc
        self.prefilled += gp
        self.usual += gain * u
        if due := count % (int(total) // _REFIT + 1) == 0:
            self.fit()
        return due

    def add_prefill(self, seconds: float, tokens: float) -> None:
        """Learn from the time that a prompt, prefilled alone, added to its first step."""
        if tokens >= _LEAST_PREFILL:
            known = max(self.lone_prefill.value, self.prefill_time_per_token)
            per_token = min(max(seconds / tokens, known / _MOST_OFF), known * _MOST_OFF)
            self.lone_prefill.add(per_token, min(tokens / _LONG_PREFILL, 1.0), _NOISE_HORIZON)

    def scale(self, factor: float) -> None:
        """Take every step to be so many times as long."""
        self.usual *= factor
        self.lone_prefill.value *= factor
        self.covariances[3::4] = [each * factor for each in self.covariances[3::4]]
        self.fit()

    def fit(self) -> None:
        """Find the slopes that best fit the requests and the prior, with none below its least."""
        means, usual, lone = (
            (self.batch, self.context, self.prefilled),
            self.usual,
            self.lone_prefill,
        )
        # In these units, and in steps, every slope is of the order of 1.
        units = [means[i] + _LIGHT_LOAD[i] for i in _TERMS]
        fixed = 1 / (1 + _dot(means, _USUAL_SLOPES))
        prior = [fixed * units[i] * _USUAL_SLOPES[i] for i in _TERMS]
        least = [fixed * units[i] * _LEAST_SLOPES[i] for i in _TERMS]
        if lone.weight:
            timed = lone.value * units[2] / usual
            prior[2] += (timed - prior[2]) * min(lone.weight, 1.0)
            # At a low load few requests are stalled by others, and TTFTs say more than they do.
            least[2] = max(least[2], timed / 2 * lone.weight / _NOISE_HORIZON)
        trust, spread = self.weight / self.noise, self.covariances
        gram = [[spread[4 * i + j] * trust / units[i] / units[j] for j in _TERMS] for i in _TERMS]
        moments = [spread[4 * i + 3] * trust / units[i] / usual for i in _TERMS]
        certainty = [_PRIOR_ERROR**-2] * 3
        for _ in _TERMS:
            inverse = _inverse(gram, certainty)
            pulls = [moments[i] + certainty[i] * prior[i] for i in _TERMS]
            slopes = [_dot(row, pulls) for row in inverse]
            if not (low := [i for i in _TERMS if slopes[i] < 0.99 * least[i]]):
                break
            for i in low:
                prior[i], certainty[i] = least[i], 1e8
        slopes = [max(slopes[i], least[i]) / units[i] for i in _TERMS]
        loaded = _dot(slopes, means)
        shrink = min((1 - _LEAST_FIXED) / loaded, 1.0)
        self.slope, self.context_slope, self.prefill_time_per_token = (
            each * shrink * usual for each in slopes
        )
        self.fixed = (1 - loaded * shrink) * usual
        along = [means[i] / units[i] for i in _TERMS]  # the three loads rise together
        variance = _dot(along, [_dot(row, along) for row in inverse])
        self.slope_error = sqrt(abs(variance)) * usual / self.batch


def _dot(one: Sequence[float], other: Sequence[float]) -> float:
    return one[0] * other[0] + one[1] * other[1] + one[2] * other[2]


def _inverse(matrix: list[list[float]], diagonal: list[float]) -> tuple[Point, Point, Point]:
    """Of a symmetric matrix plus a diagonal. At this size NumPy takes ten times as long."""
    (a, b, c), (_, d, e), (_, _, f) = matrix
    # A little of each variance is added, so that rounding cannot make collinear terms singular.
    a, d, f = (each * (1 + 1e-5) + more for each, more in zip((a, d, f), diagonal, strict=True))
    x, y, z = d * f - e * e, c * e - b * f, b * e - c * d
    scale = 1 / (a * x + b * y + c * z)
    x, y, z, w = x * scale, y * scale, z * scale, (b * c - a * e) * scale
    return (x, y, z), (y, (a * f - c * c) * scale, w), (z, w, (a * d - b * b) * scale)

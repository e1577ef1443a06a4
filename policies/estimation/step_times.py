"""How long one engine's step takes, learned from the mean step of each request.

    step = fixed + slope × sequences + context_slope × their tokens + prefill × tokens prefilled

True curves bend, so this is a least-squares line through the recent requests only: the tangent at
the present load. Nothing in it has a time scale, since priors and errors are shares of the step.
"""

from dataclasses import dataclass, field
from math import log, sqrt
from typing import Annotated, Self

import numpy as np
from msgspec import Meta

from policies.estimation.acceptance import Mean
from policies.estimation.observations import Count, Positive, Signed, Size

Point = tuple[float, float, float]  # sequences, their tokens, tokens prefilled in the step

# The three slopes as shares of the fixed time, to an order of magnitude, for Qwen3-8B on an H200.
_USUAL_SLOPES = (1e-2, 3e-6, 3e-3)
_LEAST_SLOPES = (1e-3, 1e-8, 1e-4)  # nothing is free, or it would draw every request
_LEAST_FIXED = 0.1  # of a step; about that of a dense model at 256 sequences and length 7
# Each term may explain 0.3 of the step more or less than is usual, once its load is past these.
_PRIOR_ERROR, _LIGHT_LOAD = 0.3, (2.0, 30_000.0, 15.0)
_FIRST_NOISE = 0.3**2  # of a request's log step time, about as on CPU engines
_LEAST_NOISE = 0.02**2  # requests that overlap share their errors, so never trust them further
_NOISE_HORIZON = 25  # requests; a variance is then good to about a fifth
_HORIZON = 200  # requests; the level is then good to about 2% even without step counts
_LIFETIMES = 8  # but at least this many times the batch, or the load hardly varies within it
_ALIKE = 0.08  # in the log step time; equal GPUs differ by a few percent
_REFIT = 8  # requests between fits, to save CPU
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
    noise: Positive = _FIRST_NOISE  # the variance of one request's log step time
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
        return self.batch / 1.5 - 1 < batch < 1.5 * self.batch + 1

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

    def add(self, seconds: float, point: Point, error: float, weight: float = 1.0) -> None:
        """Learn from a request whose log step time missed the prediction by `error`."""
        self.count += 1
        self.weight = min(self.weight + weight, max(_HORIZON, _LIFETIMES * self.batch))
        gain = weight / self.weight
        noise = self.noise + (error * error - self.noise) * weight / min(self.count, _NOISE_HORIZON)
        self.noise = max(noise, _LEAST_NOISE)
        batch, context, prefilled = point
        gaps = (
            batch - self.batch,
            context - self.context,
            prefilled - self.prefilled,
            seconds - self.usual,
        )
        products = [one * other for one in gaps[:3] for other in gaps]
        self.covariances = [
            (1 - gain) * (old + gain * new)
            for old, new in zip(self.covariances, products, strict=True)
        ]
        self.batch += gain * gaps[0]
        self.context += gain * gaps[1]
        self.prefilled += gain * gaps[2]
        self.usual += gain * gaps[3]
        if self.weight < 2 * _REFIT or self.count % _REFIT == 0:
            self.fit()

    def add_prefill(self, seconds: float, tokens: float) -> None:
        """Learn from the time that a prompt, prefilled alone, added to its first step."""
        if tokens >= _LEAST_PREFILL:
            known = max(self.lone_prefill.value, self.prefill_time_per_token)
            per_token = min(max(seconds / tokens, known / 10), known * 10)
            self.lone_prefill.add(per_token, min(tokens / _LONG_PREFILL, 1.0), _NOISE_HORIZON)

    def scale(self, factor: float) -> None:
        """Take every step to be so many times as long."""
        self.usual *= factor
        self.lone_prefill.value *= factor
        self.covariances[3::4] = [each * factor for each in self.covariances[3::4]]
        self.fit()

    def fit(self) -> None:
        """Find the slopes that best fit the requests and the prior, with none below its least."""
        means = np.array([self.batch, self.context, self.prefilled])
        units = means + _LIGHT_LOAD  # in these, and in steps, every slope is of the order of 1
        fixed = 1 / (1 + means @ _USUAL_SLOPES)
        prior, least = fixed * units * _USUAL_SLOPES, fixed * units * _LEAST_SLOPES
        certainty = np.full(3, _PRIOR_ERROR**-2)
        if self.lone_prefill.weight:
            timed = self.lone_prefill.value * units[2] / self.usual
            prior[2] += (timed - prior[2]) * min(self.lone_prefill.weight, 1.0)
            # At a low load few requests are stalled by others, and TTFTs say more than they do.
            least[2] = max(least[2], timed / 2 * self.lone_prefill.weight / _NOISE_HORIZON)
        spread = np.reshape(self.covariances, (3, 4)) * (self.weight / self.noise) / units[:, None]
        gram, moments = spread[:, :3] / units, spread[:, 3] / self.usual
        for _ in range(3):
            inverse = np.linalg.inv(gram + np.diag(certainty))
            slopes = inverse @ (moments + certainty * prior)
            if not (low := slopes < 0.99 * least).any():
                break
            prior[low], certainty[low] = least[low], 1e8
        slopes = np.maximum(slopes, least) / units
        loaded = float(slopes @ means)
        shrink = min((1 - _LEAST_FIXED) / loaded, 1.0)
        slopes *= shrink * self.usual
        self.slope, self.context_slope, self.prefill_time_per_token = slopes.tolist()
        self.fixed = (1 - loaded * shrink) * self.usual
        along = means / units  # sequences, their tokens and their prefills rise together
        self.slope_error = sqrt(abs(along @ inverse @ along)) * self.usual / self.batch

"""How long an engine that drafts nothing takes over any work, fitted to the work that one did.

    seconds = steps × step(load) + tokens × their context + tokens prefilled + their attention

Every request on the engine sits through those seconds, and it is their sum that is fitted.

The step has a slope of its own between each load and twice that, so it can bend either way. All
costs are positive, so their logarithms are fitted, by Bayesian least squares. Near work that was
measured the prior hardly matters. Far from it, the prior decides, and the error says so.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from math import exp, hypot, log, log2, sqrt
from typing import Annotated

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from policies.accounting.work import Work
from policies.estimation.observations import Positive, Size

Array = NDArray[np.float64]

KNOTS = 2.0 ** np.arange(11)  # loads at which a slope begins
_WIDTHS = np.append(np.diff(KNOTS), np.inf)
_STEP = len(KNOTS) + 1  # columns of the step: an idle one, and the slopes. Three others follow.

# In idle steps, between the dense model and the mixture in loadtests/step_times/h200.csv.
_ANY_MODEL = np.array([1.0, *(0.08 / KNOTS + 0.002), 1e-5, 3e-3, 2e-7])
# Standard deviations of each cost's logarithm, for any model and for one whose shape is known.
_UNSURE, _SHAPED = 1.3, 0.6
_SMOOTH = 2.5  # doublings over which slopes stay alike
_ROUNDS = 12

_FULL = 600  # steps in a sample. Counters lag behind prefills, which cancels over so many.
_KEPT = 24  # samples for each doubling of the load
_LASTS = 7 * 24 * 3600.0  # seconds
_FRESH = 6 * 3600.0  # seconds for which a sample counts as a measurement of the present
_ENOUGH = 0.5  # samples
_FIRST_NOISE = 0.04  # of one sample's time, as a share of it
_LEAST_NOISE = 0.02  # graph capture makes stairs, which the fit has not
_LIKE = 1.5  # loads within this factor are alike
_SLOW = log(1.15)  # an engine that takes so much longer than is known to be possible is degraded


def amounts(work: Work, load: float) -> Array:
    """How much of each cost the requests of some work sit through, at a token a step."""
    steps = (work.tokens + work.requests) / load
    others = work.tokens * work.context, work.prefilled, work.pairs
    done: Array = np.append(steps * _passes(load), others)
    return load * done


def _passes(load: float) -> Array:
    return np.append(1.0, np.clip(load - KNOTS, 0, _WIDTHS))


@dataclass(slots=True)
class PlainSample:
    engine: str
    time: Size
    weight: Positive  # 1 when full
    load: Positive
    seconds: Positive  # that its requests took
    amounts: Annotated[list[Size], Meta(min_length=_STEP + 3, max_length=_STEP + 3)]

    def merged(self, later: "PlainSample") -> "PlainSample":
        weight = self.weight + later.weight
        load = (self.load * self.weight + later.load * later.weight) / weight
        added = np.add(self.amounts, later.amounts).tolist()
        return PlainSample(
            self.engine, later.time, weight, load, self.seconds + later.seconds, added
        )


@dataclass(frozen=True, slots=True)
class Prediction:
    seconds: float
    error: float  # the standard error, as a share


class Baseline:
    """`shape` has the costs that this model is expected to have, on any scale."""

    def __init__(self, shape: Array | None = None) -> None:
        self.samples: list[PlainSample] = []  # oldest first
        self.slow: dict[str, float] = {}  # engines that are left out, and how many times as slow
        self._suspect: dict[str, PlainSample] = {}
        self._shape = shape
        self._fitted: tuple[Array, Array, float] | None = None

    def __bool__(self) -> bool:
        return sum(each.weight for each in self.samples) >= _ENOUGH

    def restore(self, samples: list[PlainSample]) -> None:
        self.samples, self._fitted = samples + self.samples, None

    def learn(self, engine: str, work: Work, now: float) -> None:
        """An engine that has slowed down would flatter speculation, so it teaches nothing."""
        done = amounts(work, work.load).tolist()
        sample = PlainSample(engine, now, work.steps / _FULL, work.load, work.request_seconds, done)
        held = self._suspect.pop(engine, None)
        if engine in self.slow:
            excess, _ = self._excess(sample)
            if excess > _SLOW / 2:
                self.slow[engine] = self.slow[engine] ** 0.7 * exp(0.3 * excess)
                return
            del self.slow[engine]
        sample = held.merged(sample) if held else sample
        excess, error = self._excess(sample)
        if excess < max(_SLOW, 3 * error):
            self._keep(sample)
        elif held and sample.weight >= _ENOUGH:
            self.slow[engine] = exp(excess)
        else:
            self._suspect[engine] = sample

    def follow(self, engines: Collection[str], now: float) -> None:
        """Forget old samples, and which engines were slow, of those that have left."""
        self.slow = {name: each for name, each in self.slow.items() if name in engines}
        self._suspect = {name: each for name, each in self._suspect.items() if name in engines}
        if self.samples and now - self.samples[0].time > _LASTS:
            self.samples = [each for each in self.samples if now - each.time <= _LASTS]
            self._fitted = None

    def predict(self, done: Array) -> Prediction:
        mean, covariance, _ = self._fit()
        parts = done * np.exp(mean)
        seconds = float(parts.sum())
        shares = parts / seconds
        error = sqrt(max(float(shares @ covariance @ shares), 0.0))
        return Prediction(seconds, error)

    def step(self, load: float) -> Prediction:
        """One step at this load, with no context and no prefill."""
        return self.predict(np.append(_passes(load), (0, 0, 0)))

    def measured_on(self, load: float, engines: Collection[str], now: float) -> str | None:
        """One of these engines, if they have lately been measured at about this load."""
        weights: dict[str, float] = {}
        for each in self.samples:
            alike = 1 / _LIKE < (each.load + 1) / (load + 1) < _LIKE
            if alike and each.engine in engines and now - each.time < _FRESH:
                weights[each.engine] = weights.get(each.engine, 0.0) + each.weight
        return max(weights, key=weights.__getitem__) if sum(weights.values()) >= _ENOUGH else None

    def _excess(self, sample: PlainSample) -> tuple[float, float]:
        """The logarithm of a sample's time over the predicted one, and its standard error."""
        if not self:
            return 0.0, 1.0
        expected, noise = self.predict(np.array(sample.amounts)), self._fit()[2]
        error = hypot(expected.error, noise / sqrt(min(sample.weight, 1.0)))
        return log(sample.seconds / expected.seconds), error

    def _keep(self, sample: PlainSample) -> None:
        own = [at for at, each in enumerate(self.samples) if each.engine == sample.engine]
        if own and self.samples[own[-1]].weight < 1:
            sample = self.samples.pop(own[-1]).merged(sample)
        kept, counts = [], Counter[int]()
        for each in (sample, *reversed(self.samples)):
            counts[band := round(log2(each.load))] += 1
            if counts[band] <= _KEPT:
                kept.append(each)
        self.samples, self._fitted = kept[::-1], None

    def _fit(self) -> tuple[Array, Array, float]:
        """The mean and covariance of the costs' logarithms, and the noise of a full sample."""
        if self._fitted:
            return self._fitted
        done = np.array([each.amounts for each in self.samples])
        seconds = np.array([each.seconds for each in self.samples])
        prior = np.log(_ANY_MODEL if self._shape is None else self._shape)
        prior += log(seconds.sum() / (done @ np.exp(prior)).sum())
        certainty = _certainty(_UNSURE if self._shape is None else _SHAPED)
        mean, noise = prior, _FIRST_NOISE
        # Totals are wanted, so a sample counts by the engine's time that it is expected to take.
        per_request = np.array([1 / max(each.weight, 1) / each.load for each in self.samples])
        full = sum(min(each.weight, 1.0) for each in self.samples)
        for _ in range(_ROUNDS):
            parts = done * np.exp(mean)
            expected = parts.sum(axis=1)
            shares, misses = parts / expected[:, None], seconds / expected - 1
            weights = expected * per_request
            weights *= full / weights.sum()
            weighed = shares.T * (weights / noise**2)
            covariance = np.linalg.inv(weighed @ shares + certainty)
            move = covariance @ (weighed @ misses - certainty @ (mean - prior))
            mean = mean + move * min(0.7, 1 / max(np.abs(move).max(), 1e-9))
            free = len(seconds) - float(np.trace(covariance @ weighed @ shares))
            noise = sqrt((_FIRST_NOISE**2 + weights @ misses**2) / (1 + free))
            noise = max(noise, _LEAST_NOISE)
        self._fitted = mean, covariance, noise
        return self._fitted


def _certainty(spread: float) -> Array:
    """The inverse of the prior's covariance."""
    correlation = np.eye(_STEP + 3)
    apart = np.abs(np.subtract.outer(range(len(KNOTS)), range(len(KNOTS))))
    correlation[1:_STEP, 1:_STEP] = np.exp(-apart / _SMOOTH)
    correlation[0, 0] = 0.01
    return np.asarray(np.linalg.inv(spread**2 * correlation + 4), float)  # the scale is free

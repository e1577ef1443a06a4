"""How long a step takes at each draft length, by batch and context, from the engine's own steps.

No form is assumed for the curve. Loads are cut into cells, and each cell has a Kalman filter with
one free value for each length. The filter is told only that near lengths tend to take near times,
and that the whole machine may speed up or slow down at any moment. So what it becomes sure of is
the ratio between lengths that were tried close together in time, which is all that a choice needs.
A cell that is new starts from the one just left, unless another is much nearer.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import exp, log, log2, sqrt

Blend = list[tuple[int, float]]  # weights on a cell's values, by index

_SHORTEST, _LONGEST = 1e-4, 60.0  # seconds; a step beyond these is a fault of the clock or the host
_SHORT_CONTEXT = 512  # tokens; below it, context hardly moves a step on an H200 or a CPU

# Priors on log(step time) against log(1 + length). On an H200 that slope runs from 0.04 to 0.9.
_SLOPE, _SLOPE_ERROR = 0.3, 0.25
_BEND, _BEND_SCALE = 0.12, 1.0
_STAIR = 0.02  # one length's own departure, as when its tokens just fill a captured graph
_NO_DRAFT = 0.25  # length 0 skips work that every other length does
_SHARING = 0.15  # what sharing a step with a prefill does to the decoding's time, and to that slope
_NEXT_CELL = 0.2  # the share of that prior variance by which neighbouring cells differ
# A cell that was only passed through, a while ago, knows less than the one just left.
_FEW_STEPS, _AWAY_STEPS = 12, 20
_FORGET_STEPS = 20_000  # in which a cell's variance grows back by that prior's

_FIRST_NOISE = 0.05  # of a step's log time, until it is measured
_LEAST_NOISE = 0.005
_DRIFT = 0.05  # the variance of the machine's speed from step to step, as a share of the noise's
_SURPRISE = 3.0  # standard deviations
_WILD = log(3)  # more than one graph's stair or a shared host explains

# After a cell's value for each length come these, counted from the end.
_LEVEL, _BATCH, _CONTEXT, _PREFILL, _MIXED, _MIXED_SLOPE = range(-6, 0)


@dataclass(slots=True)
class _Cell:
    """Its values are logs: seconds at each length; their level; their slopes in batch and context;
    seconds a prefill token; and how decoding differs in a step with prefill, where it loses its
    graph but shares the reading of the weights.
    """

    mean: list[float]
    covariance: list[list[float]]
    visited: int  # the step
    aged: int  # the step up to which forgetting was applied
    samples: list[float]  # steps measured at each length
    tried: set[int] = field(default_factory=set)  # lengths

    def predict(self, blend: Blend) -> float:
        return sum([self.mean[index] * weight for index, weight in blend])

    def variance(self, blend: Blend) -> float:
        return sum([self.covariance[i][j] * a * b for i, a in blend for j, b in blend])


class StepTimeTable:
    def __init__(self, lengths: Sequence[int]) -> None:
        self.prefill_share = 0.0  # of the engine's time, lately
        self.mixed_share = 0.0  # of its steps, lately, that had some prefill
        self._lengths = lengths
        self._cells: dict[tuple[int, int], _Cell] = {}
        self._prior = _prior_covariance(lengths)
        self._last: tuple[int, int] | None = None  # the cell of the present load
        self._steps = 0
        self._noise = _FIRST_NOISE**2
        self._prefill_noise = 0.3**2  # of the time that a step's prefill takes
        self._surprise = 0.0  # the last step's error, if it was beyond belief
        self._seconds = self._prefill_seconds = 0.0

    def blend(self, drafts: float) -> Blend:
        """The lengths that stand for a step with this many draft tokens a request."""
        lengths = self._lengths
        below = max(bisect_right(lengths, drafts) - 1, 0)
        if drafts <= lengths[below] or below == len(lengths) - 1:
            return [(below, 1.0)]
        share = (drafts - lengths[below]) / (lengths[below + 1] - lengths[below])
        return [(below, 1 - share), (below + 1, share)]

    def estimate(
        self, batch: int, context: float, drafts: Blend, mixed: float
    ) -> tuple[float, Blend]:
        """The log of a mean step's decoding time, and the values that it rests on.

        `drafts` is what its steps verify, and `mixed` the share of them that have some prefill.
        """
        cell, load = self._locate(batch, context)
        sharing = self._sharing(drafts, mixed)
        alone = log(sum([exp(cell.mean[index]) * weight for index, weight in drafts]))
        return alone + cell.predict(load + sharing), drafts + sharing

    def errors(
        self, batch: int, context: float, blends: Sequence[Blend], base: Blend
    ) -> list[float]:
        """The standard error of each estimate, less the base's."""
        cell = self._locate(batch, context)[0]
        minus = [(index, -weight) for index, weight in base]
        return [sqrt(max(cell.variance(blend + minus), 0.0)) for blend in blends]

    def measured(self, batch: int, context: float) -> dict[int, float]:
        """Seconds a step with no prefill, for the lengths that have run at about this load."""
        cell, load = self._locate(batch, context)
        return {
            length: exp(cell.predict([(index, 1.0), *load]))
            for index, length in enumerate(self._lengths)
            if cell.samples[index] >= 1
        }

    def tried(self, batch: int, context: float) -> set[int]:
        """The lengths that have been chosen at about this load. The caller adds to it."""
        return self._locate(batch, context)[0].tried

    def add(self, seconds: float, batch: int, context: float, drafts: float, prefill: int) -> None:
        """Learn from a step that decoded `batch` requests, and prefilled so many tokens."""
        first, seconds = not self._steps, min(max(seconds, _SHORTEST), _LONGEST)
        cell, load = self._locate(batch, context)
        lengths = self.blend(drafts)
        blend = lengths + load + self._sharing(lengths, bool(prefill))
        self._age(cell)
        self.mixed_share += 0.02 * (bool(prefill) - self.mixed_share)
        if first:
            self._start_at(log(seconds) - cell.predict(blend))
        self._steps += 1
        away = min(self._steps - cell.visited, 200)
        cell.covariance[_LEVEL][_LEVEL] += _DRIFT * self._noise * away
        cell.covariance[_PREFILL][_PREFILL] += _DRIFT * self._noise * away
        cell.visited = self._steps

        decode, share = exp(cell.predict(blend)), 0.0
        expected = decode + exp(cell.mean[_PREFILL]) * prefill
        if prefill:
            # Between the share that was expected and the one seen, so that a poor guess mends.
            share = 1 - (decode / expected + min(decode / seconds, 1.0)) / 2
            blend = [(index, weight * (1 - share)) for index, weight in blend]
            blend.append((_PREFILL, share))
        self._seconds = 0.99 * self._seconds + seconds
        self._prefill_seconds = 0.99 * self._prefill_seconds + seconds * share
        self.prefill_share = self._prefill_seconds / self._seconds
        self._correct(cell, blend, log(seconds / expected), share)
        for index, weight in lengths:
            cell.samples[index] += weight * (1 - share)

    def _sharing(self, drafts: Blend, mixed: float) -> Blend:
        if not mixed:
            return []
        place = sum([log(1 + self._lengths[index]) * weight for index, weight in drafts])
        return [(_MIXED, mixed), (_MIXED_SLOPE, mixed * (place - 1))]

    def _correct(self, cell: _Cell, blend: Blend, error: float, share: float) -> None:
        noise = self._noise + self._prefill_noise * share * share
        variance = cell.variance(blend) + noise
        excess = error * error / variance
        if excess > _SURPRISE**2 and error * self._surprise > 0:
            # Twice running is no hiccup: the machine has changed, or this length is not as thought.
            cell.covariance[_LEVEL][_LEVEL] += error * error
            cell.covariance[blend[0][0]][blend[0][0]] += error * error
            variance, self._surprise = cell.variance(blend) + noise, 0.0
            if abs(error) > _WILD:
                cell.tried.clear()  # other lengths may have been timed while the engine was stuck
        elif excess > _SURPRISE**2:
            variance, self._surprise = variance * excess, error
        else:
            self._surprise = 0.0
        # Each source of noise moves by its own part of the variance, fast while little is known.
        change = (min(excess, _SURPRISE**2) - 1) * max(0.02, 1 / (self._steps + 8))
        change *= noise / (cell.variance(blend) + noise)
        part = self._noise / noise
        self._noise = max(self._noise * (1 + change * part), _LEAST_NOISE**2)
        self._prefill_noise *= 1 + change * (1 - part)

        gain = [0.0] * len(cell.mean)
        for index, weight in blend:
            gain = [g + weight * c for g, c in zip(gain, cell.covariance[index], strict=True)]
        cell.mean = [m + g * error / variance for m, g in zip(cell.mean, gain, strict=True)]
        cell.covariance = _plus(
            cell.covariance, [[a * b for b in gain] for a in gain], -1 / variance
        )

    def _start_at(self, level: float) -> None:
        for cell in self._cells.values():
            cell.mean[_LEVEL] += level
            cell.mean[_PREFILL] += level

    def _age(self, cell: _Cell) -> None:
        if (steps := self._steps - cell.aged) >= 32:
            cell.covariance = _plus(cell.covariance, self._prior, min(steps / _FORGET_STEPS, 0.1))
            cell.aged = self._steps

    def _locate(self, batch: int, context: float) -> tuple[_Cell, Blend]:
        """A load's cell, which is √2 wide in batch and 4 in context, and its place there."""
        across, along = 2 * log2(batch), log(max(context / _SHORT_CONTEXT, 1), 4)
        key = round(across), round(along)
        cell = self._cells.get(key)
        if cell and key != self._last and self._steps - cell.visited > _AWAY_STEPS:
            cell = cell if sum(cell.samples) >= _FEW_STEPS else None
        cell, self._last = cell or self._open(key), key
        return cell, _offset(across - key[0], along - key[1])

    def _open(self, key: tuple[int, int]) -> _Cell:
        def distance(other: tuple[int, int]) -> float:
            return abs(other[0] - key[0]) + abs(other[1] - key[1])

        self._cells.pop(key, None)
        if self._cells:
            nearest = min(self._cells, key=lambda each: distance(each) - 1.5 * (each == self._last))
            known, far = self._cells[nearest], distance(nearest)
            mean = list(known.mean)
            mean[_LEVEL] = known.predict(_offset(key[0] - nearest[0], key[1] - nearest[1]))
            covariance = _plus(known.covariance, self._prior, min(_NEXT_CELL * far * far, 1.0))
            covariance[_LEVEL][_LEVEL] += (0.2 * far) ** 2
        else:
            # A token of prefill costs from a tenth of an idle step (CPU) to a 300th (H200).
            mean = [_SLOPE * log(1 + length) for length in self._lengths]
            mean += [0.0, 0.4, 0.1, -4.5, 0.0, 0.0]
            covariance = _plus(self._prior, self._prior, 0.0)
            covariance[_LEVEL][_LEVEL] = covariance[_PREFILL][_PREFILL] = 2.0
        samples = [0.0] * len(self._lengths)
        cell = self._cells[key] = _Cell(mean, covariance, self._steps, self._steps, samples)
        return cell


def _offset(across: float, along: float) -> Blend:
    return [(_LEVEL, 1.0), (_BATCH, across * log(2) / 2), (_CONTEXT, along * log(4))]


def _plus(matrix: list[list[float]], other: list[list[float]], times: float) -> list[list[float]]:
    return [
        [a + times * b for a, b in zip(row, other_row, strict=True)]
        for row, other_row in zip(matrix, other, strict=True)
    ]


def _prior_covariance(lengths: Sequence[int]) -> list[list[float]]:
    places = [log(1 + length) for length in lengths]
    size = len(places) - _LEVEL
    matrix = [[0.0] * size for _ in range(size)]
    for i, a in enumerate(places):
        for j, b in enumerate(places):
            apart = sqrt(3) * abs(a - b) / _BEND_SCALE  # the Matérn 3/2 kernel
            matrix[i][j] = _SLOPE_ERROR**2 * a * b + _BEND**2 * (1 + apart) * exp(-apart)
        matrix[i][i] += (_STAIR if a else _NO_DRAFT) ** 2
    for index in (_BATCH, _CONTEXT, _PREFILL):
        matrix[index][index] = 0.4**2
    matrix[_MIXED][_MIXED] = matrix[_MIXED_SLOPE][_MIXED_SLOPE] = _SHARING**2
    return matrix

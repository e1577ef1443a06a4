"""Noticing that one engine no longer behaves as it did."""

from collections.abc import Callable
from copy import deepcopy
from statistics import median

from policies.estimation.acceptance import Mean
from policies.estimation.observations import Observation
from policies.estimation.step_times import FIRST_NOISE, Point, StepTimes
from policies.requests import Acceptance

SLOW = 1.5  # times the usual step, from which an engine is reported; noise stays well below

_SURPRISE = 2.0  # standard deviations; chosen with `_RUN`
_ALWAYS_SURPRISING = 1.0  # a log error, so that wrong timings cannot inflate the noise past it
_RUN = 3  # surprises on one side in a row are a shift: by chance, 1 request in 40,000
_CHART_GAIN = 0.2  # the textbook weight of an EWMA chart (Montgomery, Statistical Quality Control)
_CHART_LIMIT = 3.3**2 * _CHART_GAIN / (2 - _CHART_GAIN)  # variances; by chance, 1 request in 1,000
_CHART_HORIZON = 50  # requests; a variance is then good to about a quarter
_LEAST_CREEP = 0.06  # a log error; about what a line misses by on the stairs of graph capture
_AGREEING, _AGREEMENT = 8, 0.3  # requests, and the range of their logs: that of a 10% noise
_PATIENCE = 100  # requests that don't bear a slowdown out, after which it is dropped; chosen
_GAIN = 0.3  # of running means, so that three or four samples decide
_MOST_CHANGE = 2.0  # times, for one request; chosen so that no single timing raises a warning
_COLLAPSED, _RECOVERED = 0.45, 0.7  # shares of the usual acceptance; workloads differ by less
_SAMPLE_DRAFTS = 200  # judged at a time from /metrics: a rate is then good to 0.04
_USUAL_SAMPLES = 5  # before the usual rate is known; it is then good to 0.02
_LEAST_USUAL = 0.1  # a lower rate is within three errors of 0, so it has no collapse to show
_MOST_SHARE = 1.5  # of the usual rate, for one sample; about as far from 1 as a collapse is
_LEAST_STEPS = 20  # of a reply; with fewer, the shortened last draft moves its mean length
_SHORTER = 0.7  # of the longest mean length; chosen, as a schedule's stages differ by more


class Surprises:
    """Finds a sudden shift in a figure, which a fading mean would follow slowly."""

    def __init__(self) -> None:
        self._run: list[float] = []

    @property
    def is_falling(self) -> bool:
        """Whether the latest value was surprisingly low."""
        return bool(self._run) and self._run[-1] < 0

    def shift(self, error: float, variance: float) -> float:
        """Note a log error. Returns the log of the shift that it confirms, or else 0."""
        if error * error < _SURPRISE**2 * variance and abs(error) < _ALWAYS_SURPRISING:
            self._run.clear()
            return 0.0
        self._run = [*(each for each in self._run if each * error > 0), error]
        if len(self._run) < _RUN:
            return 0.0
        shift, self._run = median(self._run), []
        return shift


class Creep:
    """Finds a shift that arrives by degrees: an EWMA control chart of log errors.

    Requests outlast a change, so those that end just after it show only part of it. Their errors
    would pass for noise and hide the shift. Noise is therefore taken from successive differences.
    """

    def __init__(self) -> None:
        self._mean = self._last = 0.0
        self._noise, self._count = FIRST_NOISE, 1

    def restart(self) -> None:
        self._mean = self._last = 0.0

    def shift(self, error: float, weight: float) -> float:
        """Note a log error. Returns the log of the shift that it confirms, or else 0."""
        error = 1.0 if error > 1 else -1.0 if error < -1 else error
        count = self._count = self._count + 1
        gain, jump = 1 / (count if count < _CHART_HORIZON else _CHART_HORIZON), error - self._last
        noise = self._noise = self._noise + gain * weight * (jump * jump / 2 - self._noise)
        mean = self._mean = self._mean + _CHART_GAIN * weight * (error - self._mean)
        self._last = error
        if mean * mean < _LEAST_CREEP * _LEAST_CREEP + _CHART_LIMIT * noise:
            return 0.0
        self._mean, self._last = 0.0, error - mean
        return mean


class Spoilage:
    """Notices when wild timings have got into a line, and when they have stopped."""

    def __init__(self) -> None:
        self.suspected = False
        self._errors: list[float] = []

    def has_ended(self, error: float) -> bool:
        """Note a log error of a suspected line. True once the latest agree among themselves."""
        errors = self._errors = [*self._errors[1 - _AGREEING :], error]
        if len(errors) < _AGREEING or max(errors) - min(errors) > _AGREEMENT:
            return False
        self.suspected, self._errors = False, []
        return True


class Slowdown:
    """After a sudden rise in an engine's step time, compares its steps with those before."""

    def __init__(self) -> None:
        self.factor = 1.0  # times the usual step
        self._usual: StepTimes | None = None
        self._patience = 0
        self._fallen = 1.0  # the factor of sudden falls that no slowdown explained

    @property
    def is_slow(self) -> bool:
        return self.factor > SLOW

    def suspect(self, usual: StepTimes, factor: float) -> None:
        """Note a shift. A rise that only undoes an earlier fall is a return to the usual."""
        if self._usual is None:
            factor *= self._fallen
            self._fallen = min(factor, 1.0)
        if factor > 1:
            self._usual, self._patience = self._usual or deepcopy(usual), _PATIENCE
            self.factor *= factor

    def add(self, seconds: float, point: Point) -> None:
        if (usual := self._usual) is None:
            return
        change = seconds / usual.predict(*point) / self.factor
        covered = usual.covers(point[0])
        # A smaller batch cannot explain slower steps, nor a larger one faster steps.
        if covered or (change > 1) == (point[0] < usual.batch):
            self.factor *= min(max(change, 1 / _MOST_CHANGE), _MOST_CHANGE) ** _GAIN
        self._patience -= not (covered and self.is_slow)
        if self.factor < 1 or self._patience < 0:
            self.factor, self._usual = 1.0, None


class CollapseWatch:
    """Compares the acceptance of first draft tokens, which no length moves, with the usual."""

    def __init__(self, on_recovery: Callable[[], None]) -> None:
        self._on_recovery = on_recovery
        self.collapsed = False
        self.is_rising = False  # the latest sample of a collapsed engine looked normal
        self.share = 1.0  # of the usual acceptance, lately
        self._drafts = self._accepted = 0
        self._usual = Mean()  # of all workloads together

    def judge(self, rate: float, usual: float) -> None:
        if usual > _LEAST_USUAL:
            self.is_rising = self.collapsed and rate > _RECOVERED * usual
            self.share += _GAIN * (min(rate / usual, _MOST_SHARE) - self.share)
            if self.collapsed and self.share >= _RECOVERED:
                self._on_recovery()
            self.collapsed = self.share < (_RECOVERED if self.collapsed else _COLLAPSED)

    def judge_counters(self, counts: Acceptance) -> None:
        """For an engine whose replies carry no counts."""
        self._drafts += counts.drafts
        self._accepted += counts.per_position[0] if counts.per_position else counts.accepted
        if self._drafts < _SAMPLE_DRAFTS:
            return
        rate = self._accepted / self._drafts
        self._drafts = self._accepted = 0
        if self._usual.weight >= _USUAL_SAMPLES:
            self.judge(rate, self._usual.value)
        if self.share > _RECOVERED:
            self._usual.add(rate)


class LengthWatch:
    """Notices an undeclared schedule: the engine drafts on every step, but less under more load."""

    def __init__(self) -> None:
        self.varies = False
        self._longest = self._longest_at = 0.0  # a mean draft length, and its batch

    def judge(self, seen: Observation) -> None:
        if not seen.acceptance or not seen.steps or seen.steps < _LEAST_STEPS:
            return
        length = seen.acceptance.drafted / seen.steps
        if seen.acceptance.drafts == seen.steps and length >= self._longest:
            self._longest, self._longest_at = length, seen.batch
        elif length < _SHORTER * self._longest and seen.batch > self._longest_at:
            self.varies = True

"""Fitting one engine's step times to the requests that it answers."""

from copy import deepcopy
from math import exp, log, sqrt

from policies.estimation.acceptance import Mean
from policies.estimation.anomalies import Creep, Slowdown, Spoilage, Surprises
from policies.estimation.estimates import ANY_ENGINE, Band, Estimates
from policies.estimation.observations import Observation
from policies.estimation.step_times import Point, StepTimes
from policies.requests import MAX_TOKENS

MEASURED = 2  # requests before step times are used: an engine's very first is many times slower
SETTLED = 20  # requests within which a surprise is blamed on the estimate; five for each term

_WARMING_UP = log(5)  # chosen; an unsettled estimate so much too slow came from a cold engine
_SURE = 0.3  # of the mean request's steps; chosen. With fewer, a request counts for less.
_RECENT = 50  # requests behind that mean, which is then good to about a tenth
_MOST_STEPS = 10  # times that mean, for one request; a true answer is seldom longer
_WILD = 0.6  # a log error; twice the noise of engines that share a CPU
_CLIP = 3.0  # standard deviations that one request can count for; the usual rule for outliers
_MOST_STALLED = 0.8  # of a step, by prefills; chosen, to keep clear of dividing by 0
_LEAST_STEP, _LONGEST_STEP = 1e-7, 1e4  # seconds; outside these a timing cannot be true
_MOST_PREFILLED = 2**20  # tokens in a step; vLLM is run with a few percent of this
_MAX_CURVES = 256  # for one identity; pods come and go under ever new names


class Fitter:
    def __init__(self, name: str, estimates: Estimates) -> None:
        self.slowdown, self.surprises = Slowdown(), Surprises()
        self._creep = Creep()
        self.mean_steps = Mean()  # of a request
        self._spoilage, self._refitted = Spoilage(), False
        self._name, self._curves = name, estimates.step_times
        self.times = self._curves.get(name)
        self.bands = [] if self.times else estimates.bands  # until it has a line of its own
        self.band: Band | None = None  # the one in use
        if self.times is None and (shared := self._curves.get(ANY_ENGINE)):
            self.times = deepcopy(shared)

    def choose_band(self, batch: float) -> None:
        band = next((each for each in self.bands if batch <= each.largest), self.bands[-1])
        if band is not self.band:
            self.band, self.times = band, deepcopy(band.times)

    @property
    def measured(self) -> StepTimes | None:
        return self.times if self.times and self.times.count >= MEASURED else None

    def take_refit(self) -> bool:
        """Whether the line has moved since this was last asked."""
        refitted, self._refitted = self._refitted, False
        return refitted

    def recover(self) -> None:
        """Go back to the usual step time, once what slowed the engine has been cured."""
        if self.times:
            self.times.scale(1 / self.slowdown.factor)
        self.slowdown = Slowdown()

    def learn(self, seen: Observation, steps: float, context: float, teach: bool) -> float | None:
        """Returns the clipped log error of the request's mean step, if it was timed."""
        steps += seen.with_prefill
        if not steps or not _LEAST_STEP < (seconds := seen.seconds / steps) < _LONGEST_STEP:
            return None
        most = _MOST_STEPS * self.mean_steps.value or steps
        self.mean_steps.add(steps if steps < most else most, 1.0, _RECENT)
        if self.bands:
            self.choose_band(seen.batch)
            self.bands = []
        times, point = self.times, self._point(seen, steps, context, seconds)
        predicted = times.predict(*point) if times else seconds
        error = log(seconds / predicted)
        if times is None or (times.count < SETTLED and error < -_WARMING_UP):
            self._keep(StepTimes.first(seconds, point)).count += times is not None
            return 0.0
        if not teach:
            return min(max(error, -1.0), 1.0)
        # The mean step of a short request is less sure, and errors grow with the step.
        sure = _SURE * self.mean_steps.value
        weight = steps / sure if steps < sure else 1.0
        if predicted > times.usual:
            weight *= (times.usual / predicted) ** 2
        if self._spoilage.suspected and self._spoilage.has_ended(error):
            self._keep(StepTimes.first(seconds, point)).count = MEASURED
            return 0.0
        if not times.is_heavy(point):
            self.slowdown.add(seconds, point)
            error -= self._follow_shift(times, error, weight, seen.batch)
        limit = _CLIP * sqrt(times.noise)
        clipped = limit if error > limit else -limit if error < -limit else error
        if clipped * clipped * weight > _WILD**2:
            self._spoilage.suspected = True
        if times.add(seconds * exp(clipped - error), point, clipped, weight):
            self._keep(times)
        if seen.prefill_time:
            # Without a queue time, a TTFT also holds half of the step that was under way.
            step = times.predict(seen.batch, context, 0.0) * (1.5 if seen.queue_time is None else 1)
            times.add_prefill(seen.prefill_time - step, seen.uncached)
        return clipped

    def _follow_shift(self, times: StepTimes, error: float, weight: float, batch: float) -> float:
        """Move the whole line if this error confirms a shift. Returns the log of the move."""
        if shift := self.surprises.shift(error, times.noise / weight):
            self._creep.restart()
        elif times.weight >= SETTLED and times.covers(batch):
            shift = self._creep.shift(error, weight)
        if shift:
            if times.weight < SETTLED or not times.covers(batch):
                times.weight = min(times.weight, SETTLED / 4)  # a bend: learn the slopes anew
            else:
                self.slowdown.suspect(times, exp(shift))
            self._spoilage.suspected |= abs(shift) > 2 * _WILD
            self._keep(times).scale(exp(shift))
        return shift

    def _point(self, seen: Observation, steps: float, context: float, seconds: float) -> Point:
        """The load on a request's mean step.

        Others' prefills are counted over the predicted step. The request's own time would put its
        error on both sides of the fit, where it would pass for a slope.
        """
        if times := self.times:
            stalled = min(seen.prefill_rate * times.prefill_time_per_token, _MOST_STALLED)
            seconds = times.predict(seen.batch, context, 0.0) / (1 - stalled)
        own = seen.uncached / steps if seen.with_prefill else 0.0
        prefilled = min(seen.prefill_rate * seconds + own, _MOST_PREFILLED)
        return seen.batch, min(context, MAX_TOKENS), prefilled

    def _keep(self, times: StepTimes) -> StepTimes:
        curves, self._refitted = self._curves, True
        curves.pop(self._name, None)  # the longest unused comes first
        self.times = curves[self._name] = times
        if len(curves) > _MAX_CURVES:
            del curves[next(iter(curves))]
        return times

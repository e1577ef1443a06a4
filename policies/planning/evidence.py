"""What has been measured of a pool's settings and load, in values that outlast its engines."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import log, log2, sqrt
from statistics import median

from policies.estimation.observations import Count, Positive, Size
from policies.planning.lengths import family
from policies.settings import Setting

HORIZON = 2000  # requests of one engine that count; tokens a step are then known to about 0.6%
FAILURES_LAST = 7 * 24 * 3600.0  # seconds; a download or a driver may have been mended by then
_LIKE_LOAD = 2.5  # loads within this factor are alike
_LOADS_KEPT = 8  # for each setting
_REPLACING = 100  # requests with which new evidence takes the place of any older at its load
_MOST_EVIDENCE = 256
_SAMPLES = 2880
_SPACING = 30.0  # seconds, so that the samples span a day, which load tends to follow
_MOMENT = 30.0  # seconds


@dataclass(frozen=True, slots=True)
class Accepted:
    """One workload under one setting."""

    requests: Count
    tokens_per_step: Positive
    per_position: tuple[Size, ...] = ()  # empty where the engine does not report it


@dataclass(frozen=True, slots=True)
class Evidence:
    """One setting at one load. Times are in seconds."""

    setting: Setting
    requests: Count
    workloads: dict[str, Accepted]
    step: Positive  # the mean step, with the next three
    batch: Positive
    context: Size  # tokens that a sequence held
    prefilled: Size  # tokens a step
    prefill: Size = 0.0  # for each token of a long prompt; 0 if none was timed
    batch_limit: Positive | None = None
    kv_tokens: Positive | None = None
    drafted: Size | None = None  # tokens for a sequence in a step, where the engine reports them
    depth: Size = 0.0  # tokens before a prefilled one, which it attends to
    timed_depth: Size = 0.0  # the same, for the prompts behind `prefill`

    def distance(self, batch: float) -> float:
        """From the load at which it was measured, as a logarithm."""
        return abs(log((self.batch + 1) / (batch + 1)))


def nearest(evidence: Iterable[Evidence], setting: Setting, batch: float) -> Evidence:
    """The evidence that says most about a setting at a load: near it, and of enough requests."""
    own = (seen for seen in evidence if seen.setting == setting)
    return min(own, key=lambda seen: seen.distance(batch) + 3 / sqrt(seen.requests + 1))


def band(batch: float) -> int:
    """Two to each doubling: within one, a step's time is as good as a line."""
    return round(2 * log2(max(batch, 1.0)))


@dataclass(frozen=True, slots=True)
class Failure:
    setting: Setting
    time: Size
    whole_family: bool  # it rules out every length; otherwise this one and longer ones


@dataclass(frozen=True, slots=True)
class Tried:
    setting: Setting
    time: Size
    load: Size
    kept: bool


@dataclass(slots=True)
class Memory:
    evidence: list[Evidence] = field(default_factory=list)  # oldest first
    failures: list[Failure] = field(default_factory=list)
    trials: list[Tried] = field(default_factory=list)  # the last of each setting
    rested_from: Size | None = None  # when the last trial ended
    settled: bool = False  # the last plan found nothing worth doing

    def learn(self, fresh: Iterable[Evidence]) -> None:
        for new in fresh:
            others = [old for old in self.evidence if old.setting != new.setting]
            own = {band(old.batch): old for old in self.evidence if old.setting == new.setting}
            old = own.pop(band(new.batch), new)
            if new.requests >= min(old.requests, _REPLACING):
                kept = list(own.values())[1 - _LOADS_KEPT :]
                self.evidence = [*others, *kept, new][-_MOST_EVIDENCE:]

    def note_failure(self, setting: Setting, now: float, whole_family: bool) -> None:
        """A second failure of a drafter that has never run is put down to the drafter."""
        self.failures = [each for each in self.failures if now - each.time < FAILURES_LAST]
        again = any(family(each.setting) == family(setting) for each in self.failures)
        has_run = any(family(each.setting) == family(setting) for each in self.evidence)
        self.failures.append(Failure(setting, now, whole_family or (again and not has_run)))

    def note_trial(self, trial: Tried) -> None:
        self.trials = [*(each for each in self.trials if each.setting != trial.setting), trial]

    def has_failed(self, setting: Setting, now: float) -> bool:
        return any(
            family(each.setting) == family(setting)
            and (each.whole_family or setting.length >= each.setting.length)
            and now - each.time < FAILURES_LAST
            for each in self.failures
        )


class Loads:
    """The load over time, less idle moments, so that a peak is not taken for a lasting change."""

    def __init__(self) -> None:
        self._recent: deque[tuple[float, float]] = deque(maxlen=_SAMPLES)  # (time, sequences)
        self._day: deque[tuple[float, float]] = deque(maxlen=_SAMPLES)

    def add(self, load: float, now: float) -> None:
        if load > 0:
            self._recent.append((now, load))
            if not self._day or now - self._day[-1][0] >= _SPACING:
                self._day.append((now, load))

    def usual(self, seconds: float) -> float | None:
        """The median load of so many seconds, up to the last request."""
        if not self._recent:
            return None
        since = self._recent[-1][0] - seconds
        return median(load for time, load in self._recent if time >= since)

    def peak(self, now: float) -> float:
        """The highest load of the last moments."""
        return max((load for time, load in self._recent if time >= now - _MOMENT), default=0.0)

    def range(self) -> tuple[float, float] | None:
        """The 10th and 90th percentile, once there are enough samples."""
        loads = sorted(load for _, load in self._day)
        return (loads[len(loads) // 10], loads[-1 - len(loads) // 10]) if len(loads) >= 10 else None


def alike(load: float, other: float) -> bool:
    """Whether two loads are near enough for one setting to suit both."""
    return 1 / _LIKE_LOAD < (load + 4) / (other + 4) < _LIKE_LOAD  # 1 and 3 differ little

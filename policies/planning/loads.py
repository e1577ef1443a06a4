"""A pool's load over time, so that a passing peak is not taken for a lasting change.

Idle moments are left out: a setting matters only while there are requests.
"""

from collections import deque
from statistics import median

_SAMPLES = 2880
_SPACING = 30.0  # seconds, so that the samples span a day, which load tends to follow
_MOMENT = 30.0  # seconds


class Loads:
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

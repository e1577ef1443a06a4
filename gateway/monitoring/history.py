"""Throughput, latency, weights, and each engine's draft length and load over time."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from math import exp
from statistics import fmean
from typing import Any

from gateway.monitoring import goodput
from gateway.monitoring.counts import (
    ANSWER_KEYS,
    DURATION,
    FIRST_TOKEN,
    TOKEN_TIME,
    Row,
    Rows,
    growth,
    new_row,
    requests,
    total,
)
from gateway.relay.calls import Result

INTERVAL = 2  # seconds between samples
WINDOWS = {300: 2, 3600: 24, 86_400: 576}  # seconds shown, and seconds a point: 150 points each

_RECENT = 60  # seconds that the present figures cover
_MIX_REQUESTS = 500  # the mix fades over this many requests, where they take longer than `_RECENT`
_MIX_KEYS = (*Result, *ANSWER_KEYS)

Weights = Mapping[str, Mapping[str, float]]  # by workload, then by engine
Levels = Mapping[tuple[str, str], float]  # by engine and name: figures that hold at a moment


@dataclass(slots=True)
class _Period:
    """What was counted in some seconds."""

    seconds: float = 0.0
    counts: Row = field(default_factory=new_row)  # all engines and workloads together
    tokens: Row = field(default_factory=new_row)  # of output, by workload
    levels: defaultdict[tuple[str, str], list[float]] = field(
        default_factory=lambda: defaultdict(list)
    )

    def add(self, other: "_Period") -> None:
        self.seconds += other.seconds
        total([other.counts], into=self.counts)
        total([other.tokens], into=self.tokens)
        for key, samples in other.levels.items():
            self.levels[key] += samples

    def figures(self) -> dict[str, float | None]:
        counts, seconds = self.counts, self.seconds or 1.0
        figures: dict[str, float | None] = {
            "requests_per_second": requests(counts) / seconds,
            "failures_per_second": (counts[Result.FAILED] + counts[Result.CUT]) / seconds,
            "refusals_per_second": counts[Result.REFUSED] / seconds,
            "output_tokens_per_second": counts["output_tokens"] / seconds,
        }
        for histogram in (FIRST_TOKEN, TOKEN_TIME, DURATION):
            figures[f"{histogram.name}_p50"] = histogram.quantile(counts, 0.5)
            figures[f"{histogram.name}_p95"] = histogram.quantile(counts, 0.95)
        return figures


@dataclass(frozen=True, slots=True)
class _Point:
    time: float  # of its end, in seconds since 1970
    figures: dict[str, float | None]
    tokens: dict[str, float]  # a second, by workload
    weights: Weights
    levels: Levels  # means


class _Window:
    def __init__(self, length: int, step: int) -> None:
        self.step = step
        self.points: deque[_Point] = deque(maxlen=length // step)
        self._open = _Period()

    def add(self, period: _Period, time: float, weights: Weights) -> None:
        self._open.add(period)
        if self._open.seconds > self.step - INTERVAL / 2:
            full, self._open = self._open, _Period()
            tokens = {name: _rounded(count / full.seconds) for name, count in full.tokens.items()}
            figures = {name: value and _rounded(value) for name, value in full.figures().items()}
            levels = {key: _rounded(fmean(samples)) for key, samples in full.levels.items()}
            self.points.append(_Point(time, figures, tokens, weights, levels))


class History:
    def __init__(self) -> None:
        self.mix: Rows = {}  # fading counts, for their ratios: they hold still while nothing comes
        self._windows = {length: _Window(length, step) for length, step in WINDOWS.items()}
        self._recent: deque[_Period] = deque(maxlen=_RECENT // INTERVAL)
        self._last: tuple[Rows, float] | None = None

    def record(self, rows: Rows, weights: Weights, levels: Levels, now: float, time: float) -> None:
        """Take a sample of the counts. `now` is the monotonic clock and `time` the wall's."""
        last, self._last = self._last, (rows, now)
        if last is None:
            return
        grown, period = growth(last[0], rows), _Period(now - last[1])
        period.levels.update((key, [level]) for key, level in levels.items())
        for (_, workload), row in grown.items():
            if workload:
                total([row], into=period.counts)
                period.tokens[workload] += row["output_tokens"]
            else:  # its latency would say nothing about generation
                kept = [*Result, *(key for key in row if key.startswith(goodput.PREFIX))]
                total([{each: row[each] for each in kept}], into=period.counts)
        self._recent.append(period)
        for window in self._windows.values():
            window.add(period, time, weights)
        self._fade_in(grown, rows, period)

    def recent(self) -> dict[str, float | None]:
        whole = _Period()
        for period in self._recent:
            whole.add(period)
        return {"seconds": whole.seconds, **whole.figures()}

    def recent_counts(self) -> Row:
        return total(period.counts for period in self._recent)

    def report(self, length: int) -> dict[str, Any]:
        """A window's points as columns, oldest first."""
        window = self._windows[length]
        points = list(window.points)
        engines: defaultdict[str, dict[str, list[float | None]]] = defaultdict(dict)
        for engine, name in dict.fromkeys(key for point in points for key in point.levels):
            engines[engine][name] = [point.levels.get((engine, name)) for point in points]
        return {
            "window": length,
            "step": window.step,
            "times": [round(point.time, 1) for point in points],
            "figures": _columns([point.figures for point in points]),
            "output_tokens_per_second": _columns([point.tokens for point in points]),
            "engines": engines,
            "weights": {
                workload: _columns([point.weights.get(workload, {}) for point in points])
                for workload in dict.fromkeys(name for point in points for name in point.weights)
            },
        }

    def _fade_in(self, grown: Rows, rows: Rows, period: _Period) -> None:
        keep = exp(-min(period.seconds / _RECENT, requests(period.counts) / _MIX_REQUESTS))
        self.mix = {key: row for key, row in self.mix.items() if key in rows}
        for key in self.mix.keys() | grown.keys():
            old, new = self.mix.setdefault(key, new_row()), grown.get(key, new_row())
            for name in _MIX_KEYS:
                old[name] = old[name] * keep + new.get(name, 0.0)


def _columns(rows: Sequence[Mapping[str, float | None]]) -> dict[str, list[float | None]]:
    names = dict.fromkeys(chain.from_iterable(rows))
    return {name: [row.get(name, 0) for row in rows] for name in names}


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")

"""One engine's work against a plain engine's, by the best source that there is."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from math import hypot, log
from typing import Literal

import numpy as np

from policies.accounting.baselines import Array, Baseline, amounts
from policies.accounting.work import Work

Basis = Literal["measured", "estimated", "unknown"]

# vLLM's steps at length 0 are reported to take 7 to 22% longer than a plain engine's, at loads that
# are not stated. This is for a usual benchmark's load, and errs towards a lower speedup.
_IDLE_DRAFTER, _IDLE_DRAFTER_LOAD = 1.17, 24
_IDLE_DRAFTER_ERROR = 0.3  # the standard error of its cost, as a share: two span that range

# Standard errors, as shares. The first three were chosen on `loadtests.savings`.
_MISFIT = 0.015  # of any fit
_PUBLISHED_ERROR = 0.1  # at the batch that the published figures are taken to hold at
_PUBLISHED_DRIFT = 0.02  # more, for each factor of e from that batch
_PUBLISHED_BATCH = 32
_PLUGIN_ERROR = 0.12
_MEASURED_ERROR = 0.06  # the most that a measurement may have
_MOST_ERROR = 0.4  # beyond this, a figure would mislead more than it tells


class BaselineKind(StrEnum):
    """Where the time that a plain engine would have taken comes from."""

    PLAIN = "plain_engine"
    LENGTH_0 = "length_0"
    PLUGIN = "plugin"
    PUBLISHED = "published"


BASELINES = {
    BaselineKind.PLAIN: "a plain engine",
    BaselineKind.LENGTH_0: "spells at length 0, less an allowance for the idle drafter",
    BaselineKind.PLUGIN: "the plugin's steps at length 0, less an allowance for the idle drafter",
    BaselineKind.PUBLISHED: "the step costs published for this model and drafter",
}


@dataclass(frozen=True, slots=True)
class Stint:
    """One engine over one stretch of time."""

    engine: str
    work: Work
    plain: bool = False
    pinned: bool = False  # at one draft length, throughout
    held_out: bool = False
    # The costs expected of it at a draft length, as in `baselines`, if they were published.
    published: Callable[[int], Array | None] | None = None
    step_times: Mapping[int, float] = field(default_factory=dict)  # the plugin's, by length

    def after(self, earlier: "Stint | None") -> "Stint":
        """The two as one."""
        if earlier is None:
            return self
        pinned, held_out = self.pinned and earlier.pinned, self.held_out or earlier.held_out
        return replace(self, work=earlier.work.add(self.work), pinned=pinned, held_out=held_out)


@dataclass(frozen=True, slots=True)
class Comparison:
    speedup: float  # the time that requests would have spent on plain engines, over what they did
    error: float  # the standard error, as a share
    source: BaselineKind
    basis: Basis
    note: str
    draft_cost: float | None = None  # what a step takes beyond a plain one, as a share of that


class Comparer:
    """What is known of one pool's speed without speculation. `shape` is as in `Baseline`."""

    def __init__(self, shape: Array | None = None) -> None:
        self.baselines = {
            BaselineKind.PLAIN: Baseline(shape),
            BaselineKind.LENGTH_0: Baseline(shape),
        }
        self._shape = shape
        self._engines: Collection[str] = ()
        self._now = 0.0

    def learn(self, stints: Collection[Stint], now: float) -> None:
        self._engines, self._now = {each.engine for each in stints}, now
        for baseline in self.baselines.values():
            baseline.follow(self._engines, now)
        for each in stints:
            if each.work.is_timed and (each.plain or (each.pinned and not each.work.drafts)):
                source = BaselineKind.PLAIN if each.plain else BaselineKind.LENGTH_0
                self.baselines[source].learn(each.engine, each.work, now)

    def compare(self, stint: Stint, load: float) -> Comparison | None:
        """Against a plain engine that holds `load` requests at once."""
        found = min(self._comparisons(stint, load), key=lambda each: each.error, default=None)
        if stint.plain and (not found or load == stint.work.load):
            return Comparison(1.0, 0.0, BaselineKind.PLAIN, "measured", "it is a plain engine")
        if not found or found.error > _MOST_ERROR:
            return None
        # No step is quicker for drafting, so a plain engine that seems slower is degraded.
        most = (stint.work.tokens_per_step or 1.0) * max(load / stint.work.load, 1.0)
        return replace(found, speedup=min(found.speedup, most))

    def _comparisons(self, stint: Stint, load: float) -> Iterator[Comparison]:
        for source, baseline in self.baselines.items():
            if baseline:
                yield self._by_baseline(stint, load, source)
        work = stint.work
        costs = stint.published(round(work.length)) if stint.published else None
        if costs is not None and self._shape is not None:
            yield _by_publication(work, load, costs, self._shape)
        if 0 in stint.step_times:
            yield _by_plugin(work, stint.step_times)

    def _by_baseline(self, stint: Stint, load: float, source: BaselineKind) -> Comparison:
        work, baseline = stint.work, self.baselines[source]
        done = amounts(work, load)
        plain = baseline.predict(done)
        seconds, error, taken = plain.seconds, hypot(plain.error, _MISFIT), work.request_seconds
        measured_on = baseline.measured_on(load, self._engines, self._now)
        basis: Basis = "measured" if measured_on and error < _MEASURED_ERROR else "estimated"
        if stint.plain:  # only the effect of its load is wanted, whatever its health
            taken = baseline.predict(amounts(work, work.load)).seconds
        elif source is BaselineKind.LENGTH_0:
            idle, idle_error = _idle_drafter(baseline, load)
            idle *= work.tokens + work.requests  # each sits through a step
            seconds -= idle
            error = hypot(error, idle * idle_error / seconds)
        latest = baseline.samples[-1]
        what = "" if source is BaselineKind.PLAIN else " at length 0, less its idle drafter's time"
        if basis == "measured":
            note = f"against {measured_on}{what}, at about {load:.0f} at a time"
        elif latest.engine in self._engines:
            note = f"from {latest.engine}{what}, which last ran {latest.load:.0f} at a time"
            note += f" and not {load:.0f}"
        else:
            note = f"from an engine that ran earlier{what}"
        done[-2:] = 0
        prefill = plain.seconds - baseline.predict(done).seconds if work.tokens else 0.0
        cost = _draft_cost(work, seconds, prefill)
        return Comparison(seconds / taken, error, source, basis, note, cost)


def _idle_drafter(baseline: Baseline, load: float) -> tuple[float, float]:
    """The seconds that it adds to a step at length 0, and their standard error, as a share.

    Its pass is small, and takes about as long at any load. So it is a larger part of a short step,
    such as that of a mixture of experts with few requests.
    """
    usual, own = baseline.step(_IDLE_DRAFTER_LOAD), baseline.step(load)
    seconds = min(usual.seconds * (1 - 1 / _IDLE_DRAFTER), own.seconds / 2)
    return seconds, hypot(_IDLE_DRAFTER_ERROR, usual.error)


def _draft_cost(work: Work, plain_seconds: float, prefill: float) -> float | None:
    """Prefill is taken to cost the same with a drafter."""
    own, plain = work.request_seconds - prefill, plain_seconds - prefill
    if min(own, plain) <= 0:
        return None
    return own / plain * (work.tokens_per_step or 1.0) - 1


def _by_publication(work: Work, load: float, costs: Array, plain: Array) -> Comparison:
    """Only the ratio of the two is used, so it holds on a faster or a slower GPU."""
    steps = replace(work, tokens=work.sequence_steps)
    own = amounts(steps, work.load) * costs
    other = amounts(work, load) * plain
    error = _PUBLISHED_ERROR + _PUBLISHED_DRIFT * abs(log(load / _PUBLISHED_BATCH))
    cost = own[:-2].sum() / other[:-2].sum() * (work.tokens_per_step or 1.0) - 1
    speedup, note = float(other.sum() / own.sum()), f"from {BASELINES[BaselineKind.PUBLISHED]}"
    return Comparison(speedup, error, BaselineKind.PUBLISHED, "estimated", note, float(cost))


def _by_plugin(work: Work, times: Mapping[int, float]) -> Comparison:
    """The plugin's times leave out prefills, which take the rest of the engine's time."""
    lengths = sorted(times)
    step = float(np.interp(work.length, lengths, [times[each] for each in lengths]))
    stepping = min(step * work.steps / work.busy_seconds, 1.0)
    cost = step / times[0] * _IDLE_DRAFTER
    speedup = 1 + stepping * ((work.tokens_per_step or 1.0) / cost - 1)
    note = f"from {BASELINES[BaselineKind.PLUGIN]}"
    return Comparison(speedup, _PLUGIN_ERROR, BaselineKind.PLUGIN, "estimated", note, cost - 1)

"""How much faster each engine decodes than a plain one would at the same load.

    speedup = tokens a step / (its step time / a plain engine's step time)

The first two figures are the router's, and their ratio holds however an engine moves its length.
The third decides what the answer is worth: it is `measured` only if a plain engine of the same
model and GPU count is serving at about that load.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Literal

import numpy as np

from engines import published
from gateway.pool.upstreams import Upstream
from policies.estimation.engines import Engine
from policies.estimation.step_times import StepTimes
from policies.routing.router import Router

Basis = Literal["measured", "estimated", "unknown"]

_COUNTED = 3  # requests that a step time, or a workload's tokens a step, must rest on
_MOST_ERROR = 0.2  # the standard error of a step time that is used, as a share of it
_COVERED = 0.8  # the share of tokens that a figure for several engines must rest on


@dataclass(frozen=True, slots=True)
class Comparison:
    """One engine against plain."""

    basis: Basis
    note: str  # where the plain figure came from, or why there is none
    speedups: Mapping[str, float]  # by workload
    draft_cost: float | None = None  # what a step takes beyond a plain one, as a share of that


@dataclass(frozen=True, slots=True)
class _Baseline:
    basis: Basis
    note: str
    step: float  # seconds, at the load of the engine that it is compared with


def compare_all(upstreams: Iterable[Upstream], router: Router) -> dict[str, Comparison]:
    known = [
        (upstream, router.engines[upstream.name])
        for upstream in upstreams
        if upstream.name in router.engines
    ]
    plain = defaultdict(list)
    for upstream, engine in known:
        if upstream.plain:
            plain[_kind(upstream)].append((upstream, engine))
    return {
        upstream.name: _compare(upstream, engine, plain[_kind(upstream)], router)
        for upstream, engine in known
    }


def combine(parts: Iterable[tuple[float, float | None, Basis]]) -> tuple[float | None, Basis]:
    """The speedup of several (output tokens, speedup, basis): their times add, not their rates."""
    whole = known = measured = time = 0.0
    for tokens, speedup, basis in parts:
        whole += tokens
        if speedup:
            known, time = known + tokens, time + tokens / speedup
            measured += tokens if basis == "measured" else 0.0
    if not time or known < _COVERED * whole:
        return None, "unknown"
    return known / time, "measured" if measured >= 0.95 * whole else "estimated"


def _compare(
    upstream: Upstream, engine: Engine, peers: list[tuple[Upstream, Engine]], router: Router
) -> Comparison:
    if upstream.plain:
        return Comparison("measured", "it is a plain engine", dict.fromkeys(engine.requests, 1.0))
    times = engine.fitter.times
    if times is None or not _is_timed(times):
        return Comparison("unknown", "it has answered too few requests", {})
    # With timings alone, the time a token is known but not how it splits into steps.
    real_step = engine.real_steps and times.usual / engine.real_steps
    baseline = _from_peers(peers, times) or _from_memory(upstream, router, times)
    if baseline is None and real_step:
        baseline = _from_plugin(upstream, real_step) or _from_publication(upstream, real_step)
    if baseline is None:
        why = "has served at a load near enough" if peers else "of this model is in the pool"
        return Comparison("unknown", f"no plain engine {why}", {})
    speedups = {
        workload: baseline.step / (times.usual * steps.value)
        for workload, steps in engine.estimates.steps_per_token.by_workload.items()
        if engine.estimates.workloads[workload].requests >= _COUNTED
    }
    draft_cost = real_step / baseline.step - 1 if real_step else None
    return Comparison(baseline.basis, baseline.note, speedups, draft_cost)


def _kind(upstream: Upstream) -> tuple[str | None, int]:
    return upstream.model, len(upstream.endpoint.gpus) or 1


def _is_timed(times: StepTimes) -> bool:
    return times.count >= _COUNTED and times.variance <= _MOST_ERROR**2


def _from_peers(peers: list[tuple[Upstream, Engine]], at: StepTimes) -> _Baseline | None:
    found = []
    for upstream, engine in peers:
        times = engine.fitter.times
        # A plain engine that has slowed down would flatter the others.
        if not times or not _is_timed(times) or not upstream.in_service or engine.warnings:
            continue
        if times.covers(at.batch):
            note = f"against {upstream.name}, at a batch of about {at.batch:.0f}"
            return _Baseline("measured", note, times.at(at.batch, at.context))
        if step := _carried(times, at):
            loads = f"from a batch of {times.batch:.0f} to {at.batch:.0f}"
            note = f"from the step time of {upstream.name}, extended {loads}"
            found.append(_Baseline("estimated", note, step))
    return found[0] if found else None


def _from_memory(upstream: Upstream, router: Router, at: StepTimes) -> _Baseline | None:
    # An identity ends in the speculative config, as JSON.
    estimates = router.estimates.get(upstream.engine.identity.rpartition(" | ")[0] + " | null")
    for times in reversed(estimates.step_times.values()) if estimates else ():
        if _is_timed(times) and (step := _carried(times, at)):
            return _Baseline("estimated", "from a plain engine that ran earlier", step)
    return None


def _from_plugin(upstream: Upstream, step: float) -> _Baseline | None:
    """The plugin's times leave out prefills, so only their ratio is used."""
    mean, times = upstream.length.mean, upstream.length.step_times
    if mean is None or 0 not in times or mean > max(times):
        return None
    lengths = sorted(times)
    cost = float(np.interp(mean, lengths, [times[each] for each in lengths])) / times[0]
    note = "from its own steps at length 0, which can be slower than a plain engine's"
    return _Baseline("estimated", note, step / cost)


def _from_publication(upstream: Upstream, step: float) -> _Baseline | None:
    setting, length = upstream.endpoint.setting, upstream.length.mean
    if setting is None or length is None or upstream.model is None:
        return None
    rows = [
        row
        for row in published.measurements(upstream.model)
        if setting.method in (row.method, row.method.removeprefix("gemma4_"))
    ]
    lengths = sorted({row.length for row in rows})
    if not rows or not lengths[0] <= length <= lengths[-1]:
        return None
    costs = [geometric_mean(r.step_cost for r in rows if r.length == each) for each in lengths]
    note = f"from the step cost published for {rows[0].hardware}, whose load is not stated"
    return _Baseline("estimated", note, step / float(np.interp(length, lengths, costs)))


def _carried(plain: StepTimes, at: StepTimes) -> float | None:
    """A plain step time at another's load, unless its slope is too uncertain for the distance."""
    step = plain.at(at.batch, at.context)
    error = plain.slope_error * abs(at.batch - plain.batch)
    if at.batch > plain.batch:
        # Routing leaves a slow plain engine idle, so its slope is hardly known. But load adds no
        # more to its step than to that of an engine which verifies several tokens a sequence.
        most = max(at.usual - at.at(plain.batch, plain.context), 0.0)
        step, error = min(step, plain.usual + most), min(error, most / 2)
    return step if error <= _MOST_ERROR * step else None

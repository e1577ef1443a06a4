"""What is learned about one identity, a model under one setting, and how it is stored."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal

import msgspec

from policies.estimation.acceptance import HORIZON, Mean, Means, Positions, WorkloadCounts
from policies.estimation.observations import Count, Positive, Size
from policies.estimation.step_times import StepTimes
from policies.estimation.traffic import ModelTraffic
from policies.requests import MAX_SEQUENCES, Source

ANY_ENGINE = ""  # names the step times of version 1, which kept one curve for all engines


@dataclass(frozen=True, slots=True)
class Band:
    """What version 1 knew of one range of load, under a setting whose length follows the load."""

    largest: Size  # batch
    times: StepTimes  # of nominal steps, as `Estimates.steps_per_token` counts them
    real_steps: Positive  # for each of those


@dataclass(slots=True)
class Estimates:
    """Engines of one identity share acceptance. Step times depend on each one's hardware."""

    steps_per_token: Means = field(default_factory=Means)
    first_token: Means = field(default_factory=Means)  # the share of drafts whose first one passes
    workloads: dict[str, WorkloadCounts] = field(default_factory=dict)
    step_times: dict[str, StepTimes] = field(default_factory=dict)  # by engine name
    bands: list[Band] = field(default_factory=list)  # an engine starts from the one for its load


@dataclass(frozen=True, slots=True)
class Stored:
    version: Literal[2]
    estimates: dict[str, Estimates]  # by identity
    traffic: dict[str, ModelTraffic]  # by model


def parse(data: Mapping[str, Any]) -> Stored:
    """Read stored estimates of either version. Raises ValueError if they are damaged."""
    try:
        if isinstance(data, Mapping) and data.get("version") == 1:
            old = msgspec.convert(data, _StoredV1, str_keys=True)
            estimates = {name: _migrate(each) for name, each in old.estimates.items()}
            return Stored(2, estimates, old.traffic)
        return msgspec.convert(data, Stored, str_keys=True)
    except msgspec.ValidationError as error:
        raise ValueError(f"the stored estimates are damaged: {error}") from error


class _TraitsV1(msgspec.Struct):
    mean: Positive
    weight: Positive
    count: Count


class _WorkloadV1(msgspec.Struct):
    source: Source
    by_traits: dict[int, _TraitsV1]
    positions: Positions


class _AcceptanceV1(msgspec.Struct):
    workloads: dict[str, _WorkloadV1]


class _CurveV1(msgspec.Struct):
    fixed: Positive
    slope: Positive
    context_slope: Positive
    prefill_time_per_token: Positive


class _StepTimesV1(msgspec.Struct):
    curve: _CurveV1
    batch: Positive
    context: Size
    prefill: Size
    noise: Positive
    count: Count


class _BandV1(msgspec.Struct):
    acceptance: _AcceptanceV1
    step_times: _StepTimesV1 | None


class _EstimatesV1(msgspec.Struct):
    bands: dict[Count, _BandV1]
    edges: tuple[Size, ...] = ()


class _StoredV1(msgspec.Struct):
    estimates: dict[str, _EstimatesV1]
    traffic: dict[str, ModelTraffic]


def _migrate(old: _EstimatesV1) -> Estimates:
    """Version 1 had estimates for each band of load. Their acceptance is pooled.

    Each band keeps its step times, scaled so that its time a token is what it was.
    """
    estimates = Estimates()
    for band in old.bands.values():
        for name, workload in band.acceptance.workloads.items():
            _pool(estimates, name, workload)
    for index, band in sorted(old.bands.items()):
        if band.step_times:
            ratios = [
                each.mean / estimates.steps_per_token.expect(name, traits, 1.0)[0]
                for name, workload in band.acceptance.workloads.items()
                for traits, each in workload.by_traits.items()
            ]
            real_steps = fmean(ratios) if ratios and len(old.bands) > 1 else 1.0
            largest = old.edges[index] if index < len(old.edges) else MAX_SEQUENCES
            times = _migrate_times(band.step_times, real_steps)
            estimates.bands.append(Band(largest, times, real_steps))
    if estimates.bands:
        best = max(estimates.bands, key=lambda band: band.times.count)
        estimates.step_times[ANY_ENGINE] = deepcopy(best.times)
    if len(old.bands) == 1:
        estimates.bands.clear()
    return estimates


def _pool(estimates: Estimates, name: str, old: _WorkloadV1) -> None:
    counts = estimates.workloads.setdefault(name, WorkloadCounts(old.source))
    counts.requests += sum(each.count for each in old.by_traits.values())
    counts.positions.merge(old.positions)
    for traits, each in old.by_traits.items():
        weight = min(each.weight, HORIZON)
        estimates.steps_per_token.add(name, traits, each.mean, weight)
        for share in old.positions.per_position[:1]:
            estimates.first_token.add(name, traits, share, weight)


def _migrate_times(old: _StepTimesV1, scale: float) -> StepTimes:
    times = StepTimes(1.0, old.batch, old.context, old.prefill, count=old.count, noise=old.noise)
    times.fixed, times.slope, times.context_slope = (
        scale * each for each in msgspec.structs.astuple(old.curve)[:3]
    )
    times.prefill_time_per_token = old.curve.prefill_time_per_token
    times.prefilled *= scale  # a step that stands for more real ones holds their prefills too
    times.usual = times.at(old.batch, old.context)
    times.lone_prefill = Mean(old.curve.prefill_time_per_token, 1.0)
    return times

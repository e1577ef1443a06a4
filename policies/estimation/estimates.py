"""What is learned about one identity, a model under one setting, and how it is stored."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from policies.estimation.acceptance import HORIZON, Mean, Means, Positions, WorkloadCounts
from policies.estimation.observations import Count, Positive, Size
from policies.estimation.step_times import StepTimes
from policies.estimation.traffic import ModelTraffic
from policies.requests import Source

ANY_ENGINE = ""  # names the step times of version 1, which kept one curve for all engines


@dataclass(slots=True)
class Estimates:
    """Engines of one identity share acceptance. Step times depend on each one's hardware."""

    steps_per_token: Means = field(default_factory=Means)
    first_token: Means = field(default_factory=Means)  # the share of drafts whose first one passes
    workloads: dict[str, WorkloadCounts] = field(default_factory=dict)
    step_times: dict[str, StepTimes] = field(default_factory=dict)  # by engine name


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
            estimates = {name: _migrate(each.bands) for name, each in old.estimates.items()}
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
    bands: dict[int, _BandV1]


class _StoredV1(msgspec.Struct):
    estimates: dict[str, _EstimatesV1]
    traffic: dict[str, ModelTraffic]


def _migrate(bands: dict[int, _BandV1]) -> Estimates:
    """Version 1 had estimates for each band of load. The most measured band stands for all."""
    estimates = Estimates()
    for band in sorted(
        bands.values(), key=lambda one: one.step_times.count if one.step_times else 0
    )[-1:]:
        for name, old in band.acceptance.workloads.items():
            requests = sum(each.count for each in old.by_traits.values())
            estimates.workloads[name] = WorkloadCounts(old.source, requests, old.positions)
            for traits, each in old.by_traits.items():
                weight = min(each.weight, HORIZON)
                estimates.steps_per_token.add(name, traits, each.mean, weight)
                for share in old.positions.per_position[:1]:
                    estimates.first_token.add(name, traits, share, weight)
        if times := band.step_times:
            estimates.step_times[ANY_ENGINE] = _migrate_times(times)
    return estimates


def _migrate_times(old: _StepTimesV1) -> StepTimes:
    times = StepTimes(1.0, old.batch, old.context, old.prefill, count=old.count, noise=old.noise)
    times.fixed, times.slope, times.context_slope, times.prefill_time_per_token = (
        msgspec.structs.astuple(old.curve)
    )
    times.usual = times.at(old.batch, old.context)
    times.lone_prefill = Mean(old.curve.prefill_time_per_token, 1.0)
    return times

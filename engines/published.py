"""Published speculative-decoding measurements on MI300X and MI355X. Nothing here is assumed."""

import csv
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

CREDIT = (
    'AMD and Embedded LLM, "Exploring Speculative Decoding in vLLM on AMD GPUs", '
    "vLLM blog, August 2026"
)


@dataclass(frozen=True, slots=True)
class SweptLoad:
    """What a sweep records, and the published figures don't."""

    batch: int
    step_time: float  # seconds
    context: float  # tokens that a sequence held, on average
    prompt_tokens: float
    ttft: float | None
    kv_tokens: float | None


@dataclass(frozen=True, slots=True)
class Measurement:
    """One engine on one data set."""

    target: str
    hardware: str
    method: str  # as published: `gemma4_mtp` is launched as vLLM's `mtp`
    dataset: str
    workload: str
    length: int  # `num_speculative_tokens`
    baseline_tok_s: float
    tok_s: float
    speedup: float
    mean_accepted_length: float
    acceptance_rate: float
    per_position: tuple[float, ...]  # entry i: share of steps that accepted more than i tokens
    load: SweptLoad | None = None

    @property
    def step_cost(self) -> float:
        """The time of one step, in steps of a plain engine."""
        return self.mean_accepted_length / self.speedup


@cache
def measurements(target: str | None = None) -> tuple[Measurement, ...]:
    """Every published row, or those of one target (none if it was not measured)."""
    if target is not None:
        return tuple(row for row in measurements() if row.target == target)
    text = files("engines.data").joinpath("mi300x.csv").read_text(encoding="utf-8")
    return tuple(_parse(row) for row in csv.DictReader(text.splitlines()))


def targets() -> list[str]:
    return list(dict.fromkeys(row.target for row in measurements()))


def methods(target: str) -> list[str]:
    return list(dict.fromkeys(row.method for row in measurements(target)))


def mean_speedups(target: str, own: Iterable[Measurement] = ()) -> dict[tuple[str, int], float]:
    """Of each (method, length) over the data sets, best first. `own` rows replace the target's."""
    found: dict[tuple[str, int], list[float]] = {}
    for row in own or measurements(target):
        found.setdefault((row.method, row.length), []).append(row.speedup)
    means = {setting: sum(values) / len(values) for setting, values in found.items()}
    return dict(sorted(means.items(), key=lambda item: -item[1]))


def _parse(row: dict[str, str]) -> Measurement:
    return Measurement(
        target=row["target"],
        hardware=row["hardware"],
        method=row["method"],
        dataset=row["dataset"],
        workload=row["workload"],
        length=int(row["num_speculative_tokens"]),
        baseline_tok_s=float(row["baseline_tok_s"]),
        tok_s=float(row["tok_s"]),
        speedup=float(row["speedup"]),
        mean_accepted_length=float(row["mean_accepted_length"]),
        acceptance_rate=float(row["acceptance_rate"]),
        per_position=tuple(float(share) for share in row["per_position"].split()),
    )

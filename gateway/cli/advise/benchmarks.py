"""The JSON that `vllm bench serve --save-result` writes, as points for the planner.

A file does not say how its engine was launched. Its length is read off its acceptance by position,
and its method off `--metadata method=NAME`, its `--label` or its name.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import log
from pathlib import Path
from statistics import fmean
from typing import Annotated

import msgspec

from engines.files import open_text, read_bounded
from engines.launch import catalog
from engines.launch.catalog import canonical_method
from engines.sweep.reading import MAX_LENGTH, Results, choose_target, setting_for
from gateway.errors import UsageError
from policies.planning.curves import Point
from policies.requests import canonical_name
from policies.settings import INFERRED, PLAIN, Setting

MAX_BYTES = 256 << 20  # with --save-detailed, a file has every answer
MAX_RUNS = 2000

_METHOD = re.compile(r"eagle-?3|dflash|dspark|mtp|ngram|suffix|draft.model", re.IGNORECASE)
_ALIKE = log(1.25)  # runs whose mean prompts differ by more had different data sets

_Size = Annotated[float, msgspec.Meta(ge=0, le=1e15)]
_Shares = Annotated[
    list[Annotated[float, msgspec.Meta(ge=0, le=1)]], msgspec.Meta(max_length=MAX_LENGTH)
]


class _Run(msgspec.Struct):
    completed: _Size
    output_throughput: _Size
    model_id: str = ""
    label: str | None = None
    failed: _Size = 0
    max_concurrency: _Size | None = None
    request_rate: float | None = None  # "inf" unless it was set
    total_input_tokens: _Size = 0
    total_output_tokens: _Size = 0
    mean_ttft_ms: _Size = 0
    mean_tpot_ms: _Size = 0
    median_ttft_ms: _Size = 0
    median_tpot_ms: _Size = 0
    spec_decode_num_drafts: _Size = 0
    spec_decode_accepted_tokens: _Size = 0
    spec_decode_acceptance_length: _Size = 0
    spec_decode_per_position_acceptance_rates: _Shares = msgspec.field(default_factory=list)
    # From --metadata:
    method: str = ""
    num_speculative_tokens: Annotated[int, msgspec.Meta(ge=0, le=MAX_LENGTH)] = 0
    workload: str = ""
    dataset: str = ""


@dataclass(frozen=True, slots=True)
class _Named:
    path: Path
    run: _Run

    @property
    def is_paced(self) -> bool:
        """Its throughput is then the rate that was asked for, on any engine."""
        return 0 < (self.run.request_rate or 0) < 1e9

    @property
    def conditions(self) -> tuple[object, ...]:
        run = self.run
        rate = run.request_rate if self.is_paced else None
        return run.max_concurrency, rate, run.workload, run.dataset

    @property
    def prompt(self) -> float:
        return 1 + self.run.total_input_tokens / self.run.completed

    @property
    def speed(self) -> float:
        run, output = self.run, self.run.total_output_tokens / self.run.completed
        seconds = run.mean_ttft_ms + run.mean_tpot_ms * max(output - 1, 0)
        return (seconds and output / seconds) if self.is_paced else run.output_throughput

    def setting(self, target: str) -> Setting:
        run = self.run
        length = run.num_speculative_tokens or len(run.spec_decode_per_position_acceptance_rates)
        method = canonical_method(run.method) if run.method else ""
        if method == PLAIN or not (length or method or run.spec_decode_acceptance_length):
            return Setting()
        if not length or not re.fullmatch(r"[a-z0-9_]*", method):
            fix = "run it with --metadata method=eagle3 num_speculative_tokens=3, or the like"
            raise UsageError(f"{self.path} does not give its method and its draft length; {fix}")
        if not method and (named := _METHOD.search(f"{run.label} {self.path.stem}")):
            method = canonical_method(named[0].lower().replace("eagle-", "eagle"))
        if not method:
            return Setting(INFERRED, length)
        return setting_for(catalog.launched_method(method), length, target)


def holds_json(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in (".json", ".jsonl")


def read_benchmarks(paths: Sequence[Path], target: str | None) -> Results:
    files = [one for path in paths for one in _files(path)]
    runs = [_Named(path, run) for path in files for run in _runs(path)]
    if len(runs) > MAX_RUNS:
        raise UsageError(f"there are more than {MAX_RUNS:,} runs")
    whole = [each for each in runs if each.run.completed and each.speed and not each.run.failed]
    if not whole:
        raise UsageError("there is no run of `vllm bench serve` whose requests all succeeded")
    target, key = choose_target("the benchmark", [each.run.model_id for each in whole], target)
    own = [(each, each.setting(target)) for each in whole if each.run.model_id.casefold() == key]
    plain = [each for each, setting in own if not setting.speculates]
    found = [_point(each, setting, plain) for each, setting in own]
    points = [point for point in found if point]
    if not any(point.setting.speculates for point in points):
        raise UsageError(
            "a speedup needs a plain run and a speculative one, with the same prompts, "
            "--max-concurrency and --request-rate; give both files. A run with no spec_decode "
            "figures counts as plain, unless it has --metadata method=M num_speculative_tokens=N"
        )
    remarks = {
        f"{len(runs) - len(whole)} runs had failed requests, and were left out.": whole != runs,
        f"{found.count(None)} runs have no plain one to compare with.": None in found,
        "Runs with a --request-rate are compared by the time that their requests took.": any(
            each.is_paced for each, _ in own
        ),
        "The files do not name their method, shown as drafter. Give --metadata method=NAME.": any(
            point.setting.method == INFERRED for point in points
        ),
    }
    return Results(target, points, [words for words, holds in remarks.items() if holds])


def _files(path: Path) -> list[Path]:
    found = sorted(path.glob("*.json")) if path.is_dir() else [path]
    return [each for each in found if not each.name.endswith(".pytorch.json") or each == path]


def _runs(path: Path) -> Iterator[_Run]:
    """One object, a list of them, or one a line as --append-result writes."""
    text, at = open_text(read_bounded(path, MAX_BYTES), "replace").read(), 0
    if not text.strip():
        raise UsageError(f"{path} is empty")
    try:
        while start := re.compile(r"[^\s\ufeff]").search(text, at):
            value, at = json.JSONDecoder().raw_decode(text, start.start())
            for each in value if isinstance(value, list) else [value]:
                yield msgspec.convert(each, _Run, strict=False)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not a result of `vllm bench serve`: {error}") from None


def _point(named: _Named, setting: Setting, plain: Sequence[_Named]) -> Point | None:
    baselines = [
        each
        for each in plain
        if each.conditions == named.conditions and abs(log(each.prompt / named.prompt)) < _ALIKE
    ]
    if not baselines:
        return None
    run = named.run
    # vLLM's acceptance length leaves out steps that had no draft.
    decoded = run.total_output_tokens - run.completed
    steps = max(decoded - run.spec_decode_accepted_tokens, run.spec_decode_num_drafts)
    tokens = decoded / steps if run.spec_decode_num_drafts else run.spec_decode_acceptance_length
    at_once = run.max_concurrency or (None if named.is_paced else run.completed)
    return Point(
        setting,
        canonical_name(run.workload or run.dataset) or "all",
        f"{run.dataset} {baselines[0].prompt:.0f} {named.conditions[1]}",
        named.speed / fmean(each.speed for each in baselines) if setting.speculates else 1.0,
        min(max(tokens, 1.0), setting.length + 1) if tokens else None,
        tuple(run.spec_decode_per_position_acceptance_rates),
        max(round(at_once), 1) if at_once else None,
        ttft=(run.median_ttft_ms or run.mean_ttft_ms) / 1000 or None,
        tpot=(run.median_tpot_ms or run.mean_tpot_ms) / 1000 or None,
        output_tokens=run.total_output_tokens / run.completed or None,
    )

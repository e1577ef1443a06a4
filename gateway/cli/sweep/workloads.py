"""Reads the user's prompts and sorts them by workload."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from random import Random
from typing import Any

from engines.files import printable
from engines.sweep.prompts import PromptSet
from gateway.cli.jsonl import Row, read_rows
from gateway.config import Config
from gateway.config.classifiers import load_classifier
from gateway.errors import UsageError
from policies.classifier import Classifier
from policies.requests import canonical_name

MAX_PROMPTS = 10_000  # of a workload; a random sample is kept of more
MAX_WORKLOADS = 32


def read_workloads(
    files: Sequence[Path], only: Sequence[str], config: Config | None
) -> list[PromptSet]:
    """A row without a `workload` is classified. The same files always give the same order."""
    classifier = cache(config.classifier.load if config else load_classifier)
    samples: defaultdict[str, _Sample] = defaultdict(_Sample)
    for file in files:
        for row in read_rows(file):
            samples[_workload(row, file, classifier)].add(row.request, file)
            if len(samples) > MAX_WORKLOADS:
                raise UsageError(f"{file}, line {row.line}: more than {MAX_WORKLOADS} workloads")
    if not samples:
        raise UsageError(f"there are no prompts in {', '.join(map(str, files))}")
    wanted = {canonical_name(name) for name in only} or set(samples)
    if absent := sorted(wanted - samples.keys()):
        found = ", ".join(sorted(samples))
        raise UsageError(f"no prompt is of the workload {absent[0]!r}; there are: {found}")
    return [samples[name].workload(name) for name in sorted(wanted)]


class _Sample:
    def __init__(self) -> None:
        self._requests: list[dict[str, Any]] = []
        self._files: dict[str, None] = {}
        self._seen = 0
        self._random = Random(0)

    def add(self, request: dict[str, Any], file: Path) -> None:
        """Shuffles as it goes, since files are often sorted by source or by length."""
        self._files["stdin" if str(file) == "-" else printable(file.stem)] = None
        self._seen += 1
        place = int(self._random.random() * self._seen)  # the one method stable across Pythons
        if len(self._requests) < MAX_PROMPTS:
            self._requests.insert(place, request)
        elif place < MAX_PROMPTS:
            self._requests[place] = request

    def workload(self, name: str) -> PromptSet:
        return PromptSet(name, "+".join(self._files), tuple(self._requests))


def _workload(row: Row, file: Path, classifier: Callable[[], Classifier]) -> str:
    if not row.request.get("messages") and not _is_one_prompt(row.request.get("prompt")):
        raise UsageError(
            f'{file}, line {row.line}: a sweep needs "messages", or one "prompt", in each request'
        )
    return printable(row.workload or classifier().classify(row.request).workload)[:64]


def _is_one_prompt(prompt: Any) -> bool:
    if isinstance(prompt, list):
        return len(prompt) == 1 or (bool(prompt) and all(type(each) is int for each in prompt))
    return isinstance(prompt, str) and bool(prompt)

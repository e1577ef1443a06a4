"""Measures the classifier's CPU time a request, its memory and the size of its files.

python -m loadtests.classifier_cost [PROMPTS.jsonl...]
"""

import argparse
import random
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import psutil

from gateway.cli.jsonl import read_rows
from gateway.cli.train_classifier.vocabulary import load_tokenizer
from gateway.config.classifiers import DATA, load_classifier
from loadtests.classifier_examples import EXAMPLES
from policies.classifier import MAX_WORKLOADS, WorkloadRule

Request = dict[str, Any]
Case = tuple[Callable[[Request], object], Sequence[Request]]

_REQUESTS = 500  # more than the system prompts that the model remembers
_ROUNDS = 15
_REFERENCE = "reference: SentencePiece on 800 characters"


def _micros(work: Callable[[Request], object], requests: Sequence[Request]) -> Iterator[float]:
    for request in requests:
        start = time.thread_time_ns()
        work(request)
        yield (time.thread_time_ns() - start) / 1000


def report(cases: dict[str, Case]) -> None:
    """The cases take turns, so that a change in the machine's speed touches them alike."""
    times: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(_ROUNDS):
        for name, case in cases.items():
            times[name] += _micros(*case)
    print("| request | median µs | p99 µs | median over the reference's |\n|---|--:|--:|--:|")
    for name, micros in times.items():
        middle, high = median(micros), quantiles(micros, n=100)[98]
        ratio = middle / median(times[_REFERENCE])
        print(f"| {name} | {middle:,.0f} | {high:,.0f} | {ratio:.2f} |")


def _chat(*turns: str, system: str = "") -> Request:
    messages = [
        {"role": "assistant" if index % 2 else "user", "content": turn}
        for index, turn in enumerate(turns)
    ]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + messages}


def _requests() -> dict[str, list[Request]]:
    rows = list(read_rows(EXAMPLES / "train.jsonl"))
    draw = random.Random(0)

    def texts(lang: str, size: int) -> list[str]:
        lines = [row.request["messages"][-1]["content"] for row in rows if row.lang == lang]
        return [" ".join(draw.choices(lines, k=size // 8))[:size] for _ in range(_REQUESTS)]

    english = texts("en", 2000)
    return {
        "2 KB of English": [_chat(text) for text in english],
        "2,000 Chinese characters": [_chat(text) for text in texts("zh", 2000)],
        "2 KB and a repeated system prompt": [_chat(text, system=english[0]) for text in english],
        "2 KB and a new system prompt": [_chat(text, system=text[::-1]) for text in english],
        "a follow-up to 2 KB turns, and a new system prompt": [
            _chat(text, text, "are you sure?", system=text[::-1]) for text in english
        ],
        "one turn of 50 MB": [_chat(english[0] * 25_000)] * _REQUESTS,
        "100,001 turns": [_chat(*english * 200, "and then?")] * _REQUESTS,
    }


def _pattern_cases() -> dict[str, Case]:
    draw = random.Random(0)
    noise = ["".join(draw.choices("ab", k=2000)) for _ in range(100)]
    requests = [_chat(text, system=text[::-1]) for text in noise]
    plain = [WorkloadRule(f"w{n}", pattern=f"(?i)invoice #?{n}") for n in range(MAX_WORKLOADS)]
    # No automaton of a reasonable size matches this, so RE2 takes its slowest path.
    hostile = [WorkloadRule("hostile", pattern="a[ab]{480}c")]
    return {
        f"{len(plain)} ordinary patterns": (load_classifier(rules=plain).classify, requests),
        "the largest pattern, on its worst text": (
            load_classifier(rules=hostile).classify,
            requests[:10],
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", type=Path)
    paths = parser.parse_args().prompts
    before = psutil.Process().memory_info().rss
    classifier = load_classifier()
    print(f"memory: {(psutil.Process().memory_info().rss - before) / 1e6:.0f} MB")
    print(f"files: {sum(file.stat().st_size for file in DATA.iterdir()) / 1e6:.1f} MB\n")
    requests, encode = _requests(), load_tokenizer().encode
    if given := [row.request for path in paths for row in read_rows(path)]:
        requests = {"the given prompts": given} | requests
    cases: dict[str, Case] = {name: (classifier.classify, each) for name, each in requests.items()}
    reference: Case = (
        lambda request: encode(request["messages"][0]["content"][:800]),
        requests["2 KB of English"],
    )
    report({_REFERENCE: reference} | cases | _pattern_cases())


if __name__ == "__main__":
    main()

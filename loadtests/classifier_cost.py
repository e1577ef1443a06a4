"""Measures the classifier's CPU time a request, its memory and the size of its files.

python -m loadtests.classifier_cost [PROMPTS.jsonl...]
"""

import argparse
import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import quantiles
from typing import Any

import psutil

from gateway.classifier_training.vocabulary import load_tokenizer
from gateway.classifiers import DATA, load_classifier
from gateway.jsonl import read_rows
from loadtests.classifier_examples import EXAMPLES
from policies.classifier import MAX_WORKLOADS, WorkloadRule

Request = dict[str, Any]

_REQUESTS = 500


def measure(name: str, work: Callable[[Request], object], requests: Sequence[Request]) -> None:
    micros = []
    for request in requests:
        start = time.thread_time_ns()
        work(request)
        micros.append((time.thread_time_ns() - start) / 1000)
    centiles = quantiles(micros, n=100)
    print(f"| {name} | {centiles[49]:.0f} | {centiles[98]:.0f} |")


def _chat(*turns: str, system: str = "") -> Request:
    messages = [
        {"role": "assistant" if index % 2 else "user", "content": turn}
        for index, turn in enumerate(turns)
    ]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + messages}


def _cases() -> dict[str, list[Request]]:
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
        "three turns and a new system prompt, 2 KB each": [
            _chat(text, text, text, system=text[::-1]) for text in english
        ],
        "one turn of 50 MB": [_chat(english[0] * 25_000)] * _REQUESTS,
        "100,001 turns": [_chat(*english * 200, "and then?")] * _REQUESTS,
    }


def _measure_patterns() -> None:
    draw = random.Random(0)
    noise = ["".join(draw.choices("ab", k=2000)) for _ in range(100)]
    requests = [_chat(text, system=text[::-1]) for text in noise]
    plain = [WorkloadRule(f"w{n}", pattern=f"(?i)invoice #?{n}") for n in range(MAX_WORKLOADS)]
    measure(f"{len(plain)} ordinary patterns", load_classifier(rules=plain).classify, requests)
    # No automaton of a reasonable size matches this, so RE2 takes its slowest path.
    hostile = [WorkloadRule("hostile", pattern="a[ab]{480}c")]
    classify = load_classifier(rules=hostile).classify
    measure("the largest pattern, on its worst text", classify, requests)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", type=Path)
    paths = parser.parse_args().prompts
    before = psutil.Process().memory_info().rss
    classifier = load_classifier()
    print(f"memory: {(psutil.Process().memory_info().rss - before) / 1e6:.0f} MB")
    print(f"files: {sum(file.stat().st_size for file in DATA.iterdir()) / 1e6:.1f} MB\n")
    print("| request | median µs | p99 µs |\n|---|---|---|")
    if paths:
        requests = [row.request for path in paths for row in read_rows(path)]
        measure("the given prompts", classifier.classify, requests)
    cases = _cases()
    encode = load_tokenizer().encode
    measure(
        "yardstick: only tokenizing 800 characters",
        lambda request: encode(request["messages"][0]["content"][:800]),
        cases["2 KB of English"],
    )
    for name, requests in cases.items():
        measure(name, classifier.classify, requests)
    _measure_patterns()


if __name__ == "__main__":
    main()

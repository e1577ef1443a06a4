"""The flags that the locustfile adds to Locust's, and the users' habits that they describe."""

import argparse
import math
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

from gateway.cli.demo.users import Habits
from gateway.cli.jsonl import Row, read_rows
from gateway.config.classifiers import load_classifier
from gateway.errors import UsageError
from policies.requests import WORKLOADS, canonical_name

_DEFAULTS = Habits("")


def add_options(parser: argparse.ArgumentParser) -> None:
    share, positive = _number(float, 0, 1), _number(float, 0.001)
    add = parser.add_argument_group("Traffic").add_argument
    add("--model", default="", help="By default, the first that the endpoint lists.")
    add("--mix", default="", help="Weights, like math=1,code=3. By default, as the prompts come.")
    add("--prompts", default="", metavar="FILE", help="JSON Lines of requests, or ShareGPT.")
    add("--streamed", type=share, default=_DEFAULTS.streamed, help="Of conversations.")
    add("--multi-turn", type=share, default=_DEFAULTS.multi_turn, help="Share of conversations.")
    add("--turns", type=_number(int, 1), default=_DEFAULTS.turns, help="In such a conversation.")
    add("--max-tokens", type=_number(int, 1), default=512, help="Where a prompt sets no limit.")
    add("--read-timeout", type=positive, default=120.0, help="Seconds of silence in a reply.")
    add("--seed", type=int, default=None, help="Repeats the prompts, which engines may cache.")
    add("--trace", default="", metavar="FILE", help="Replay its arrivals, in place of users.")
    add("--rate-scale", type=positive, default=1.0, help="Replay this many times as fast.")
    add("--requests", type=_number(int, 1), help="Replay only the trace's first so many.")
    add = parser.add_argument_group("Thresholds").add_argument
    add("--max-failures", type=share, default=0.0, help="Share of requests.")
    add("--max-first-token-ms", type=positive, help="95th percentile, of streams.")
    add("--max-token-ms", type=positive, help="95th percentile of the time a token, of streams.")
    add("--min-tokens-per-second", type=positive, help="Output tokens, of all users together.")


def read_habits(options: argparse.Namespace) -> Habits:
    """The model is left as given, and may be empty."""
    habits = Habits(
        options.model,
        streamed=options.streamed,
        multi_turn=options.multi_turn,
        turns=options.turns,
        defaults={"max_tokens": options.max_tokens},
    )
    if options.prompts and options.trace:
        raise UsageError("--trace makes up its own prompts, so it can't go with --prompts")
    if options.prompts:
        rows = _rows_by_workload(Path(options.prompts))
        mix = {workload: float(len(group)) for workload, group in rows.items()}
        habits = replace(habits, mix=mix, draw=lambda workload, rng: rng.choice(rows[workload]))
    return replace(habits, mix=parse_mix(options.mix, habits.mix)) if options.mix else habits


def parse_mix(text: str, known: Collection[str] = WORKLOADS) -> dict[str, float]:
    mix = {}
    for entry in text.strip(", ").split(","):
        name, equals, weight = entry.partition("=")
        if (name := canonical_name(name)) not in known:
            raise UsageError(f"--mix: there are no prompts of {name!r}, only {sorted(known)}")
        if name in mix:
            raise UsageError(f"--mix: {name!r} is given twice")
        try:
            mix[name] = _number(float, 0)(weight) if equals else 1.0
        except argparse.ArgumentTypeError as error:
            raise UsageError(f"--mix: the weight of {name!r}: {error}") from None
    if not any(mix.values()):
        raise UsageError("--mix: at least one weight must be above 0")
    return mix


def _rows_by_workload(path: Path) -> dict[str, list[Row]]:
    """A row that names no workload gets the classifier's."""
    groups, classifier = defaultdict(list), load_classifier()
    for row in read_rows(path):
        if "messages" not in row.request and "prompt" not in row.request:
            raise UsageError(f'{path}, line {row.line}: expected "messages" or "prompt"')
        groups[row.workload or classifier.classify(row.request).workload].append(row)
    if not groups:
        raise UsageError(f"{path} holds no prompts")
    return groups


def _number(kind: type[float], least: float, most: float = math.inf) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not (least <= value <= most and math.isfinite(value)):
            span = f"from {least} to {most}" if most < math.inf else f"of at least {least}"
            noun = "a whole number" if kind is int else "a number"
            raise argparse.ArgumentTypeError(f"expected {noun} {span}, not {text!r}")
        return value

    return parse

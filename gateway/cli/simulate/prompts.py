"""The prompts that simulated users draw from, labelled by the real classifier, and their mix."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from engines.simulator.traffic import LabelledPrompt
from gateway.cli.jsonl import Row, read_rows
from gateway.config.classifiers import load_classifier
from gateway.errors import UsageError
from policies.prefixes import measure_prompt
from policies.requests import Label, Traits, canonical_name


def classify_rows(rows: Iterable[Row]) -> list[LabelledPrompt]:
    """A row's own labels are the truth. Where it has none, the classifier is taken to be right."""
    classifier = load_classifier()
    prompts = []
    for row in rows:
        guess = classifier.classify(row.request)
        traits = guess.traits
        if row.lang is not None:
            english = row.lang.lower().replace("_", "-").partition("-")[0] == "en"
            traits = _with(traits, Traits.NON_ENGLISH, not english)
        if row.copies is not None:
            traits = _with(traits, Traits.COPIES, row.copies)
        truth = Label(row.workload or guess.workload, traits)
        prompts.append(LabelledPrompt(truth, guess, max(measure_prompt(row.request)[0], 1)))
    return prompts


def read_prompts(path: Path) -> list[LabelledPrompt]:
    if prompts := classify_rows(read_rows(path)):
        return prompts
    raise UsageError(f"{path} has no requests")


def own_mix(prompts: list[LabelledPrompt]) -> dict[str, float]:
    return dict(Counter(prompt.truth.workload for prompt in prompts))


def parse_mix(text: str, prompts: list[LabelledPrompt]) -> dict[str, float]:
    known, mix = own_mix(prompts), {}
    for item in text.split(","):
        name, _, share = item.partition("=")
        if (name := canonical_name(name)) not in known:
            raise UsageError(f"--mix: no prompts of {name!r}; there are {list(known)}")
        try:
            mix[name] = float(share)
        except ValueError:
            raise UsageError(f"--mix: {item!r} is not WORKLOAD=NUMBER") from None
    if not all(0 <= share < 1e9 for share in mix.values()) or sum(mix.values()) < 1e-9:
        raise UsageError("--mix: the shares must be from 0 to a billion, and not all 0")
    return mix


def _with(traits: Traits, trait: Traits, present: bool) -> Traits:
    return traits | trait if present else traits & ~trait

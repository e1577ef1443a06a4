"""The true parameters of one target under one setting: published where possible, else assumed."""

import json
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import accumulate, pairwise
from operator import mul
from statistics import fmean

import numpy as np

from engines import published
from engines.plugin.graphs import SCHEDULE_KEY
from engines.simulator.assumptions import DEFAULT, Assumptions, CurveKind
from engines.simulator.curves import NGRAM, Curve, LinearCurve, RooflineCurve
from engines.simulator.curves import vllm_method as vllm_method
from engines.simulator.shapes import BLOCK_METHODS
from engines.simulator.swept import SweptCurve
from policies.accounting.baselines import KNOTS, Array
from policies.requests import CHAT, CODE, MATH, TOOL_USE, Label, Traits
from policies.settings import PLAIN, Setting

MAX_LENGTH = 32

_NGRAM_LENGTH = 5  # where the setting gives none
_DRAFTED_SHARE = 0.5  # of n-gram steps, for `step_time` when no label is given
_TYPICAL_PROMPT = 1024  # tokens, for `prefill_time_per_token`
_BATCH, _CONTEXT, _PROMPT = 16, 2048, 2048  # at which the costs of context and prefill are read
_LEAST = 1e-5  # of an idle step, for a sequence; a cost of 0 has no logarithm


@dataclass(frozen=True, slots=True)
class Drafting:
    """How one kind of request fares at one length."""

    share: float  # of steps that have a draft
    per_position: tuple[float, ...]  # entry i: drafts of which more than i tokens are accepted

    @property
    def tokens_per_step(self) -> float:
        return 1 + self.share * sum(self.per_position)

    @property
    def drafted_per_step(self) -> float:
        return self.share * len(self.per_position)


class Profile:
    """Raises ValueError for a target or a method that was not measured."""

    def __init__(self, target: str, setting: Setting, assumptions: Assumptions = DEFAULT) -> None:
        rows = assumptions.sweep or published.measurements(target)
        if not rows:
            known = ", ".join(published.targets())
            raise ValueError(f"no published figures for {target!r}; the targets are {known}")
        self.target, self.setting, self.assumptions = target, setting, assumptions
        method = vllm_method(setting.method)
        self._rows = [row for row in rows if row.length and vllm_method(row.method) == method]
        if not self._rows and setting.speculates and (method != NGRAM or assumptions.sweep):
            assumed = () if assumptions.sweep else (PLAIN, NGRAM)
            known = ", ".join(dict.fromkeys([*assumed, *(vllm_method(r.method) for r in rows)]))
            raise ValueError(f"{target} cannot be simulated with {setting.method!r}; use {known}")
        self.length = setting.length or _default_length(setting, self._rows)
        if not 0 <= self.length <= MAX_LENGTH:
            raise ValueError(f"a simulated length is at most {MAX_LENGTH}, not {self.length}")
        self.schedule = [
            tuple(entry) for entry in json.loads(setting.options).get(SCHEDULE_KEY) or ()
        ]

        kind = RooflineCurve if assumptions.curve == CurveKind.BENT else LinearCurve
        self.curve: Curve = (
            SweptCurve(method, assumptions)
            if assumptions.sweep
            else kind(target, method, self.length, assumptions)
        )
        self.prefill_time_per_token = self._prefill_time(_TYPICAL_PROMPT) / _TYPICAL_PROMPT
        self.batch_limit = assumptions.batch_limit
        taken = assumptions.drafter_memory if self._rows and method != NGRAM else 0.0
        sizes = [row.load.kv_tokens for row in rows if row.load and row.method == method]
        assumed_size = assumptions.kv_capacity * (1 - taken)
        self.kv_capacity = int(min(filter(None, sizes), default=assumed_size))
        self._draftings: dict[tuple[Label, int], Drafting] = {}

    def length_at(self, batch: float) -> int:
        length: int = self.length
        for start, _, scheduled in self.schedule:
            if batch >= start:
                length = min(scheduled, self.length)
        return length

    def drafting(self, label: Label, length: int) -> Drafting:
        found = self._draftings.get((label, length))
        if found is None:
            found = self._draftings[label, length] = self._find_drafting(label, length)
        return found

    def tokens_per_step(self, label: Label, batch: float = 1) -> float:
        return self.drafting(label, self.length_at(batch)).tokens_per_step

    def step_time(
        self, batch: float, context: float, label: Label | None = None, stairs: bool = True
    ) -> float:
        """Seconds for a step without prefill, of `batch` sequences holding `context` tokens.

        Without `stairs` the step is not padded to a captured graph, so its slope can be read.
        """
        length = self.length_at(batch)
        drafted = batch * length
        if self.setting.method == NGRAM:
            drafted *= self.drafting(label, length).share if label else _DRAFTED_SHARE
        passes = self.curve.passes(batch, length, drafted, 0, stairs)
        return passes + self.curve.attention(batch, length, context)

    def _prefill_time(self, tokens: int) -> float:
        """Seconds that a prompt adds to a step at the published batch."""
        curve, batch = self.curve, self.assumptions.published_batch
        decoding = (batch, self.length, batch * self.length)
        added = curve.passes(*decoding, tokens, False) - curve.passes(*decoding, 0, False)
        return added + curve.prefill_attention(0, tokens)

    def _find_drafting(self, label: Label, length: int) -> Drafting:
        assumed = self.assumptions
        if not length:
            return Drafting(0.0, ())
        factor = assumed.hot if label.traits & Traits.HOT else 1.0
        if not self._rows:  # n-gram, of which nothing is published
            share, chance = assumed.ngram_chat if label.workload == CHAT else assumed.ngram_other
            if label.traits & Traits.COPIES:
                share, chance = assumed.ngram_copying
            chances = [chance] * length
        else:
            share, chances = 1.0, self._published_chances(label.workload, length)
            if label.workload not in (MATH, CODE) and not assumed.sweep:
                factor *= assumed.tool_use if label.workload == TOOL_USE else assumed.chat
            if label.traits & Traits.NON_ENGLISH and self.setting.method == "eagle3":
                factor *= assumed.non_english
        return Drafting(share, tuple(accumulate((chance * factor for chance in chances), mul)))

    def _published_chances(self, workload: str, length: int) -> list[float]:
        """The chance of each position given the one before, from the next published length up."""
        lengths = sorted({row.length for row in self._rows})
        # A block is drafted at its launch width however little of it is verified.
        drafted = self.length if self.setting.method in BLOCK_METHODS else length
        nearest = next((known for known in lengths if known >= drafted), lengths[-1])
        rows = [row for row in self._rows if row.length == nearest]
        rows = [row for row in rows if row.workload == workload] or rows
        shares = [fmean(column) for column in zip(*(row.per_position for row in rows), strict=True)]
        chances = [
            min(now / before, 1.0) if before else 0.0 for before, now in pairwise([1, *shares])
        ]
        return (chances + chances[-1:] * length)[:length]


@cache
def profile(target: str, setting: Setting, assumptions: Assumptions = DEFAULT) -> Profile:
    return Profile(target, setting, assumptions)


def methods(target: str) -> list[str]:
    """The target's published methods, by vLLM's names."""
    return [vllm_method(method) for method in published.methods(target)]


def _default_length(setting: Setting, rows: list[published.Measurement]) -> int:
    if not setting.speculates:
        return 0
    return (max if setting.live else min)((row.length for row in rows), default=_NGRAM_LENGTH)


@lru_cache(256)
def expected_costs(target: str, setting: Setting, length: int = 0) -> Array | None:
    """A step's costs at a draft length, for `policies.accounting`. None if it is not published."""
    if setting.speculates and vllm_method(setting.method) not in methods(target):
        return None
    length = min(length, MAX_LENGTH)
    try:
        launched = replace(setting, length=max(setting.length, length), options="{}")
        curve = Profile(target, launched).curve
    except ValueError:
        return None

    def passes(batch: float, prefill: int = 0) -> float:
        return curve.passes(batch, length, batch * length, prefill, False)

    near, far = (curve.attention(_BATCH, length, _BATCH * each) for each in (0, _CONTEXT))
    loads = np.append(KNOTS, 2 * KNOTS[-1])
    steps = np.array([passes(load) + curve.attention(load, length, 0) for load in loads])
    slopes = np.maximum(np.diff(steps) / np.diff(loads), _LEAST * steps[0])
    held = (far - near) / (_BATCH * _CONTEXT)
    prefill = (passes(_BATCH, _PROMPT) - passes(_BATCH)) / _PROMPT
    pairs = curve.prefill_attention(_PROMPT, _PROMPT) / (1.5 * _PROMPT**2)
    return np.array([steps[0], *slopes, held, prefill, pairs])

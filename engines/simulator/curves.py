"""How long an engine's step takes: on a curve that bends as a GPU's does, or on a straight line.

Either is first scaled to the target's published plain step. What a published speculative step costs
beyond the curve is then added, so that the published figures hold at the assumed batch.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from math import ceil
from statistics import fmean, geometric_mean, linear_regression, median
from typing import Protocol

import numpy as np

from engines import published
from engines.simulator import shapes
from engines.simulator.assumptions import Assumptions
from engines.simulator.roofline import Attention, Roofline
from policies.settings import PLAIN

NGRAM = "ngram"

_LARGEST_GRAPH = 512  # tokens; vLLM's default
_CACHED = 4096  # kinds of step; a steady run repeats a few hundred


class Curve(Protocol):
    """A step takes the sum of `passes`, `attention` and a `prefill_attention` for each chunk.

    `batch` sequences decode at draft length `length`, and have `drafted` draft tokens in all.
    """

    def passes(
        self, batch: float, length: int, drafted: float, prefill: int = 0, stairs: bool = True
    ) -> float: ...

    def attention(self, batch: float, length: int, context: float) -> float: ...

    def prefill_attention(self, start: int, tokens: int) -> float: ...

    def redrafting(self, batch: int, length: int, following: int, context: float) -> float:
        """What a step that verifies `length` takes more, or less, by drafting `following`."""


class RooflineCurve:
    """The passes of the target and the drafter, by the roofline. `longest` is the launch length."""

    def __init__(self, target: str, method: str, longest: int, assumed: Assumptions) -> None:
        shape, gpus = shapes.TARGETS[target]
        gpu = shapes.GPUS[published.measurements(target)[0].hardware]
        self._method = method
        self._block = longest + 1 if method in shapes.BLOCK_METHODS else 0  # tokens in its pass
        self._target = Roofline(shape, gpu, gpus, assumed.load_factor)
        self._drafter = None
        if method not in (PLAIN, NGRAM):
            self._drafter = Roofline(shapes.drafter(method, shape), gpu, gpus, assumed.load_factor)

        batch = assumed.published_batch
        plain = self._target.weights(batch, batch)
        plain += self._target.attention(1).seconds(batch, batch * assumed.published_context)
        self._scale = _plain_step(target, assumed) / plain
        idle = self._scale * self._target.weights(1, 1)
        self._no_graph = idle * assumed.no_graph_overhead
        self._draft_token = 0.0  # seconds that a draft token costs beyond the roofline
        self._overheads = [idle * assumed.ngram_overhead * (method == NGRAM)] * (longest + 1)
        if self._drafter:
            self._calibrate(target, longest, assumed)
        self.passes = lru_cache(_CACHED)(self._passes)
        self.prefill_attention = lru_cache(_CACHED)(self._prefill_attention)
        self._attention = [self._find_attention(k, self._block) for k in range(longest + 1)]

    def _passes(
        self, batch: float, length: int, drafted: float, prefill: int = 0, stairs: bool = True
    ) -> float:
        seconds = self._modelled(batch, length, drafted, prefill, stairs, self._block)
        return seconds + self._overheads[length] + self._draft_token * drafted

    def _modelled(
        self, batch: float, length: int, drafted: float, prefill: int, stairs: bool, block: int
    ) -> float:
        verified = batch + drafted
        tokens = verified + prefill
        # A full graph needs sequences that all decode the same number of tokens.
        is_uniform = not prefill and not (length and self._method == NGRAM)
        graph = captured_size(batch) * (length + 1) if is_uniform else captured_size(tokens)
        fits = graph <= _LARGEST_GRAPH
        seconds = self._target.weights(tokens, verified, graph - tokens if stairs and fits else 0)
        if self._drafter:
            seconds += drafting_passes(self._drafter, block, batch, length, tokens)
        return self._scale * seconds + (0.0 if is_uniform and fits else self._no_graph)

    def attention(self, batch: float, length: int, context: float) -> float:
        return self._attention[length].seconds(batch, context)

    def _find_attention(self, length: int, block: int) -> Attention:
        held, windowed, sequence, window = self._target.attention(length + 1)
        if self._drafter:
            held += drafting_attention(self._drafter, block, length)
        return Attention(self._scale * held, self._scale * windowed, self._scale * sequence, window)

    def _prefill_attention(self, start: int, tokens: int) -> float:
        seconds = self._target.prefill_attention(start, tokens)
        if self._drafter and not self._block:
            seconds += self._drafter.prefill_attention(start, tokens)
        return self._scale * seconds

    def redrafting(self, batch: int, length: int, following: int, context: float) -> float:
        if not (drafter := self._drafter):
            return 0.0
        before, after = (
            drafting_passes(drafter, self._block, batch, each, batch)
            + drafting_attention(drafter, self._block, each) * context
            for each in (length, following)
        )
        return self._scale * (after - before)

    def _calibrate(self, target: str, longest: int, assumed: Assumptions) -> None:
        """Share out what the published steps cost beyond the roofline.

        The part that rises with the length is taken as a cost of each draft token, such as sampling
        it. The rest is the host's work for a step, which is the same at any batch.
        """
        batch, plain = assumed.published_batch, _plain_step(target, assumed)

        def excess(length: int, cost: float) -> float:
            block = self._block and length + 1  # each published engine was launched at its length
            context = batch * assumed.published_context
            seconds = self._modelled(batch, length, batch * length, 0, True, block)
            return (
                cost * plain - seconds - self._find_attention(length, block).seconds(batch, context)
            )

        costs = _published_costs(target, self._method, median)
        lengths, excesses = list(costs), [excess(*each) for each in costs.items()]
        idle = max(excess(0, 1 + assumed.idle_drafter_overhead), 0.0)
        slope = linear_regression(lengths, excesses).slope
        shares = [each / length for length, each in zip(lengths, excesses, strict=True)]
        slope = max(min(slope, *shares), 0.0)
        rest = [max(each - slope * n, 0.0) for n, each in zip(lengths, excesses, strict=True)]
        self._draft_token = slope / batch
        overheads = dict(zip(lengths, rest, strict=True))
        self._overheads = [idle, *(extend(overheads, n) for n in range(1, longest + 1))]


class LinearCurve:
    """A fixed time, plus one for each token verified or prefilled and one for each token held."""

    def __init__(self, target: str, method: str, longest: int, assumed: Assumptions) -> None:
        batch, plain = assumed.published_batch, _plain_step(target, assumed)
        token, held = (assumed.load_factor * x for x in (assumed.token_cost, assumed.context_cost))
        idle = plain / (1 + batch * (token + held * assumed.published_context))
        self._token = self._prefill_token = idle * token
        self._held_token = idle * held
        fixed = idle * (1 + assumed.ngram_overhead * (method == NGRAM))
        self._costs = [(fixed, self._token)] * (longest + 1)  # of a step, and of a draft token
        if costs := _published_costs(target, method, geometric_mean):
            self._prefill_token *= assumed.drafter_prefill
            self._costs[0] = (idle * (1 + assumed.idle_drafter_overhead), 0.0)
            for length in range(1, longest + 1):
                excess = (max(extend(costs, length), 1.05) - 1) * plain
                draft_token = min(self._token, excess / (batch * length))
                self._costs[length] = (idle + excess - draft_token * batch * length, draft_token)

    def passes(
        self, batch: float, length: int, drafted: float, prefill: int = 0, stairs: bool = True
    ) -> float:
        fixed, draft_token = self._costs[length]
        return fixed + self._token * batch + draft_token * drafted + self._prefill_token * prefill

    def attention(self, batch: float, length: int, context: float) -> float:
        return self._held_token * context

    def prefill_attention(self, start: int, tokens: int) -> float:
        return 0.0

    def redrafting(self, batch: int, length: int, following: int, context: float) -> float:
        return self._costs[following][0] - self._costs[length][0]


def drafting_passes(
    drafter: Roofline, block: int, batch: float, length: int, tokens: float
) -> float:
    """Seconds, without attention, to draft after a step of `tokens`.

    `block` is the width of a block drafter's one pass, which is fixed at launch; otherwise 0.
    At length 0 vLLM 0.35 skips that pass, while any other drafter still takes one.
    """
    if block:
        return drafter.weights(batch * block, batch * (block - 1)) if length else 0.0
    # The first pass reads every token of the step, and each further pass one for each sequence.
    seconds = drafter.weights(tokens, batch)
    return seconds + (length - 1) * drafter.weights(batch, batch) if length > 1 else seconds


def drafting_attention(drafter: Roofline, block: int, length: int) -> float:
    """Seconds in those passes for each token of context."""
    if block:
        return drafter.attention(block).held if length else 0.0
    return drafter.attention(1).held * (length or 1)


def captured_size(size: float) -> int:
    """The next of vLLM's capture sizes: 1, 2, 4, multiples of 8 up to 256, and then of 16."""
    stride = 16 if size > 256 else 8 if size > 4 else 4 if size > 2 else 1
    return ceil(size / stride) * stride


def vllm_method(published_method: str) -> str:
    return "mtp" if published_method == "gemma4_mtp" else published_method


def _plain_step(target: str, assumed: Assumptions) -> float:
    baseline = fmean(row.baseline_tok_s for row in published.measurements(target))
    return assumed.published_batch / baseline


def _published_costs(
    target: str, method: str, average: Callable[[Iterable[float]], float]
) -> dict[int, float]:
    """Each published length's step, in plain steps, averaged over the four data sets."""
    rows = [row for row in published.measurements(target) if vllm_method(row.method) == method]
    return {
        length: average(row.step_cost for row in rows if row.length == length)
        for length in sorted({row.length for row in rows})
    }


def extend(costs: Mapping[int, float], length: int) -> float:
    """Between published lengths on a line, and beyond them on the overall trend, if that rises."""
    shortest, longest = min(costs), max(costs)
    nearest = min(max(length, shortest), longest)
    trend = max(costs[longest] - costs[shortest], 0.0) / (longest - shortest)
    cost = float(np.interp(nearest, list(costs), list(costs.values())))
    return max(cost + trend * (length - nearest), 0.0)

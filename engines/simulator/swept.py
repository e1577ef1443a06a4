"""Step times from a user's own sweep, joined by straight lines across loads and lengths."""

from collections import defaultdict
from functools import lru_cache
from statistics import fmean

import numpy as np

from engines.published import SweptLoad
from engines.simulator.assumptions import Assumptions
from engines.simulator.curves import NGRAM, extend
from policies.settings import PLAIN

_TELLING_PROMPT = 256  # tokens; a shorter one's TTFT is mostly not prefill
_CACHED = 4096


class SweptCurve:
    """What a sweep doesn't vary, such as the context, costs what it does on the straight line."""

    def __init__(self, method: str, assumed: Assumptions) -> None:
        measured = [(row, row.load) for row in assumed.sweep if row.load]
        plain = [load for row, load in measured if row.method == PLAIN]
        lightest = [load for load in plain if load.batch == min(each.batch for each in plain)]
        idle = min(load.step_time for load in lightest)
        self._token, self._held_token = idle * assumed.token_cost, idle * assumed.context_cost
        prefills = [
            (load.ttft - load.step_time) / load.prompt_tokens / ((load.batch + 1) / 2)
            for load in lightest
            if load.ttft and load.ttft > load.step_time and load.prompt_tokens >= _TELLING_PROMPT
        ]  # a round's requests arrive together, so one waits for half of the others' prefill
        self._prefill_token = fmean(prefills or [self._token])

        by_length: dict[int, list[SweptLoad]] = defaultdict(list, {0: plain})
        for row, load in measured:
            if row.method == method and row.length:
                by_length[row.length].append(load)
        self._steps = {length: self._by_batch(by_length[length]) for length in sorted(by_length)}
        overheads = {PLAIN: 0.0, NGRAM: assumed.ngram_overhead}
        self._unused = 1 + overheads.get(method, assumed.idle_drafter_overhead)
        self._step = lru_cache(_CACHED)(self._find_step)

    def _by_batch(self, loads: list[SweptLoad]) -> dict[int, float]:
        """Mean seconds without the context's part, which `attention` adds again."""
        times = defaultdict(list)
        for load in sorted(loads, key=lambda each: each.batch):
            held = self._held_token * load.batch * load.context
            times[load.batch].append(max(load.step_time - held, load.step_time / 10))
        return {batch: fmean(each) for batch, each in times.items()}

    def _find_step(self, batch: float, length: int) -> float:
        times = {each: self._at(batch, each) for each in self._steps}
        times[0] *= self._unused
        return extend(times, length) if length else times[0]

    def _at(self, batch: float, length: int) -> float:
        batches, times = list(self._steps[length]), list(self._steps[length].values())
        slope = self._token * (length + 1)
        if len(batches) > 1:
            slope = max(slope, (times[-1] - times[-2]) / (batches[-1] - batches[-2]))
        return float(np.interp(batch, batches, times)) + slope * max(batch - batches[-1], 0)

    def passes(
        self, batch: float, length: int, drafted: float, prefill: int = 0, stairs: bool = True
    ) -> float:
        return self._step(batch, length) + self._prefill_token * prefill

    def attention(self, batch: float, length: int, context: float) -> float:
        return self._held_token * context

    def prefill_attention(self, start: int, tokens: int) -> float:
        return 0.0

    def redrafting(self, batch: int, length: int, following: int, context: float) -> float:
        """As on the straight line, the part that is the same at any load is the drafter's."""
        drafter = self._step(1, following) - self._step(1, length)
        return max(drafter, -self._step(batch, length) / 2)

"""A linear model of text, folded into a table that gives each feature eight scores.

A text's scores are the weighted scores of its features. A prompt's are those of its latest user
turn, plus those of the exchange before it as far as the turn reads like a follow-up, plus a
part of the system prompt's.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from policies.classifier.features import extract
from policies.classifier.lexicon import Lexicon
from policies.classifier.prompts import Prompt
from policies.requests import CHAT, TOOL_USE, WORKLOADS, Label, Traits

FORMAT = 2  # of saved weights

# The columns of the table, after one for each workload. Each holds log-odds.
COPIES, NON_ENGLISH, FOLLOW_UP, DESCRIBES_TOOLS = range(len(WORKLOADS), len(WORKLOADS) + 4)
COLUMNS = DESCRIBES_TOOLS + 1

# Spelled bytes that are read of each text. Reading 1,000 of the latest was no more accurate.
LATEST_BYTES = 600
EARLIER_BYTES = 300
SYSTEM_BYTES = 600
SYSTEM_WEIGHT = 0.5
_EARLIER_WEIGHT = 0.8
_SELF_CONTAINED = -2.0  # log-odds of a follow-up below which earlier turns are not read
_COPYABLE = 100  # characters; a shorter prompt has too little to copy
_CACHED_SYSTEM_PROMPTS = 256


@dataclass(frozen=True, slots=True)
class Weights:
    lexicon: Lexicon
    table: NDArray[np.float32]  # a row for each pair of classes, and then for each word
    bias: NDArray[np.float32]


def earlier_weight(follow_up: float) -> float:
    """How much the exchange before a turn counts, given the turn's log-odds of following up."""
    return 0.0 if follow_up < _SELF_CONTAINED else _EARLIER_WEIGHT / (1 + math.exp(-follow_up))


class Model:
    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        # An application sends the same system prompt with every request.
        self._judge_system = lru_cache(_CACHED_SYSTEM_PROMPTS)(self._judge)

    def __reduce__(self) -> tuple[type["Model"], tuple[Weights]]:
        return Model, (self.weights,)  # the cache can't be pickled

    def label(self, prompt: Prompt) -> Label:
        workload = prompt.workload
        if not (prompt.latest.strip() or prompt.system):
            return Label(workload or CHAT)
        scores = self._score(prompt.latest or prompt.system, LATEST_BYTES)
        scores += self.weights.bias
        if prompt.earlier and (weight := earlier_weight(scores.item(FOLLOW_UP))):
            scores += weight * self._score(prompt.earlier, EARLIER_BYTES)
        traits = Traits.NON_ENGLISH if scores.item(NON_ENGLISH) > 0 else Traits.NONE
        if prompt.system:
            share, describes_tools = self._judge_system(prompt.system)
            scores += share
            if describes_tools:
                workload = workload or TOOL_USE
        odds = scores.tolist()
        if odds[COPIES] > 0 and len(prompt.latest) + len(prompt.earlier) >= _COPYABLE:
            traits |= Traits.COPIES
        return Label(workload or WORKLOADS[odds.index(max(odds[: len(WORKLOADS)]))], traits)

    def _judge(self, system: str) -> tuple[NDArray[np.float32], bool]:
        """A system prompt's part of the scores, and whether it describes tools."""
        scores = self._score(system, SYSTEM_BYTES)
        tools = scores.item(DESCRIBES_TOOLS) + self.weights.bias.item(DESCRIBES_TOOLS)
        return SYSTEM_WEIGHT * scores, tools > 0

    def _score(self, text: str, size: int) -> NDArray[np.float32]:
        rows, shares = extract(text, self.weights.lexicon, size)
        scores: NDArray[np.float32] = shares.dot(self.weights.table.take(rows, 0))
        return scores

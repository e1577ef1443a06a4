"""A linear model of text, folded into tables that give each feature eight scores.

A text's scores are the pooled scores of its features. A prompt's are those of its latest user
turn, plus those of the exchange before it as far as the turn reads like a follow-up, plus a
part of the system prompt's.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from sentencepiece import SentencePieceProcessor

from policies.classifier.features import extract, pooling
from policies.classifier.prompts import Prompt
from policies.workloads import CHAT, TOOL_USE, WORKLOADS, Label, Traits

FORMAT = 1  # of saved weights

# The columns of the tables, after one for each workload. Each holds log-odds.
COPIES, NON_ENGLISH, FOLLOW_UP, DESCRIBES_TOOLS = range(len(WORKLOADS), len(WORKLOADS) + 4)
COLUMNS = DESCRIBES_TOOLS + 1

# Bytes tokenized of each text. These sizes set the classifier's cost.
LATEST_BYTES = 240
EARLIER_BYTES = 140
SYSTEM_BYTES = 240
SYSTEM_WEIGHT = 0.5
_EARLIER_WEIGHT = 0.8
_SELF_CONTAINED = -2.0  # log-odds of a follow-up below which earlier turns are not read
_COPYABLE = 100  # characters; a shorter prompt has too little to copy
_CACHED_SYSTEM_PROMPTS = 256


@dataclass(frozen=True, slots=True)
class Weights:
    tokens: NDArray[np.int8]
    token_scale: NDArray[np.float32]  # by column
    grams: NDArray[np.float32]
    shapes: NDArray[np.float32]
    bias: NDArray[np.float32]


def earlier_weight(follow_up: float) -> float:
    """How much the exchange before a turn counts, given the turn's log-odds of following up."""
    return 0.0 if follow_up < _SELF_CONTAINED else _EARLIER_WEIGHT / (1 + math.exp(-follow_up))


class Model:
    def __init__(self, tokenizer: SentencePieceProcessor, weights: Weights) -> None:
        self.tokenizer = tokenizer
        self.weights = weights
        # An application sends the same system prompt with every request.
        self._score_system = lru_cache(_CACHED_SYSTEM_PROMPTS)(self._score)

    def label(self, prompt: Prompt) -> Label:
        if not (prompt.latest.strip() or prompt.system):
            return Label(prompt.workload or CHAT)
        bias = self.weights.bias
        workload = prompt.workload
        scores = self._score(prompt.latest or prompt.system, LATEST_BYTES) + bias
        if prompt.earlier and (weight := earlier_weight(float(scores[FOLLOW_UP]))):
            scores += weight * self._score(prompt.earlier, EARLIER_BYTES)
        traits = Traits.NON_ENGLISH if scores[NON_ENGLISH] > 0 else Traits.NONE
        if prompt.system:
            system = self._score_system(prompt.system, SYSTEM_BYTES)
            scores += SYSTEM_WEIGHT * system
            if system[DESCRIBES_TOOLS] + bias[DESCRIBES_TOOLS] > 0:
                workload = workload or TOOL_USE
        if scores[COPIES] > 0 and len(prompt.latest) + len(prompt.earlier) >= _COPYABLE:
            traits |= Traits.COPIES
        return Label(workload or WORKLOADS[scores[: len(WORKLOADS)].argmax()], traits)

    def _score(self, text: str, tokenized_bytes: int) -> NDArray[np.float32]:
        features = extract(text, self.tokenizer, tokenized_bytes)
        weights = self.weights
        scores: NDArray[np.float32] = features.shapes.dot(weights.shapes)
        scores += _pool(weights.tokens.take(features.tokens, 0)) * weights.token_scale
        scores += _pool(weights.grams.take(features.grams, 0))
        return scores


def _pool(rows: NDArray[np.int8] | NDArray[np.float32]) -> NDArray[np.float32]:
    # A product with a vector is several times quicker than `sum` over so few columns.
    shares = np.empty(len(rows), np.float32)
    shares.fill(pooling(len(rows)))
    pooled: NDArray[np.float32] = shares.dot(rows)
    return pooled

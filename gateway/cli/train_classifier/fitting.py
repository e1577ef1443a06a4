"""Logistic regression, one group of the model's columns at a time.

A word's score is a linear function of its embedding plus a term of its own, and the two fold
into one table. Training starts from given weights and penalises the distance from them, so a
few rows adjust a model without wiping out what it knew.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import log_softmax

from gateway.cli.jsonl import Row
from gateway.cli.train_classifier.cues import CUES
from policies.classifier import model
from policies.classifier.features import PAIRS, extract
from policies.classifier.lexicon import Lexicon
from policies.classifier.model import COLUMNS, Weights
from policies.classifier.prompts import read_prompt
from policies.requests import TOOL_USE, WORKLOADS

Floats = NDArray[np.float32]
Matrix = sparse.csr_array

_ITERATIONS = 120
_RARE = 1e-3  # added to the share of a class's rows that have a feature
_UNMARKED = 0.1  # the weight of a row that doesn't say whether it copies; most requests don't


@dataclass(frozen=True, slots=True)
class Freedom:
    """How far each kind of weight may move: the standard deviation of its prior."""

    embedding: float
    nearness: float  # of a word to a list of cues
    membership: float  # of such a list
    word: float
    pair: float


# Chosen on sources left out of training; looser priors learn the sources' habits instead.
_FROM_NOTHING = Freedom(embedding=0.7, nearness=6.0, membership=10.0, word=1.0, pair=1.0)
# Trained weights rest on many rows. Left as free as at first, 200 more cost 0.01 of macro-F1.
_FROM_A_MODEL = Freedom(embedding=0.2, nearness=1.8, membership=3.0, word=0.6, pair=0.3)


def blank(lexicon: Lexicon) -> Weights:
    """The weights of a model that knows nothing."""
    table = np.zeros((PAIRS + len(lexicon.words), COLUMNS), np.float32)
    return Weights(lexicon, table, np.zeros(COLUMNS, np.float32))


def train(rows: Sequence[Row], embeddings: Floats, start: Weights) -> Weights:
    """Fit weights to rows that each have a built-in workload."""
    lexicon = start.lexicon
    prompts = [read_prompt(row.request) for row in rows]
    latest = _matrix([p.latest or p.system for p in prompts], lexicon, model.LATEST_BYTES)
    earlier = _matrix([p.earlier for p in prompts], lexicon, model.EARLIER_BYTES)
    system = _matrix([p.system for p in prompts], lexicon, model.SYSTEM_BYTES)
    tables = _Tables(embeddings, start, _FROM_A_MODEL if start.table.any() else _FROM_NOTHING)
    shares = _shares(rows)
    by_text = np.array([prompt.workload is None for prompt in prompts])
    follows = np.array([bool(prompt.earlier) for prompt in prompts])
    has_system = np.array([bool(prompt.system) for prompt in prompts])
    workloads = np.array([WORKLOADS.index(str(row.workload)) for row in rows])

    tables.fit([model.FOLLOW_UP], latest, follows, shares)
    weights = [model.earlier_weight(odds) for odds in tables.score(latest)[:, model.FOLLOW_UP]]
    turns = latest + sparse.diags_array(np.array(weights, np.float32)) @ earlier
    whole = turns + model.SYSTEM_WEIGHT * system

    uses_tools = workloads == WORKLOADS.index(TOOL_USE)
    # System prompts are few, so opening turns without one stand in for more.
    openings = sparse.diags_array(~has_system & ~follows, dtype=np.float32) @ latest
    tool_shares = _balanced(shares * (by_text & (has_system | ~follows)), uses_tools)
    tables.fit([model.DESCRIBES_TOOLS], system + openings, uses_tools, tool_shares)
    # Where the system prompt settles it, the user's turn says nothing about tools.
    settled = has_system & uses_tools & (tables.score(system)[:, model.DESCRIBES_TOOLS] > 0)
    tables.fit(list(range(len(WORKLOADS))), whole, workloads, shares * (by_text & ~settled))

    foreign = np.array([not (row.lang or "").lower().startswith("en") for row in rows])
    tables.fit([model.NON_ENGLISH], turns, foreign, shares * [bool(row.lang) for row in rows])
    if any(copies := np.array([bool(row.copies) for row in rows])):
        marked = [_UNMARKED if row.copies is None else 1.0 for row in rows]
        tables.fit([model.COPIES], whole, copies, _balanced(shares * marked, copies))
    return Weights(lexicon, tables.table, tables.bias)


def _shares(rows: Sequence[Row]) -> Floats:
    """Row weights with a mean of 1, under which a large source doesn't drown the small ones."""
    sizes = Counter((row.source, row.workload) for row in rows)
    shares = np.array([row.weight * sizes[row.source, row.workload] ** -0.5 for row in rows])
    return np.asarray(shares / shares.mean(), np.float32)


def _balanced(shares: Floats, truth: NDArray[np.bool_]) -> Floats:
    """Give the rare positive rows as much weight in all as the negative ones."""
    positive, negative = shares[truth].sum(), shares[~truth].sum()
    gain = negative / positive if positive and negative else 1
    return np.where(truth, shares * gain, shares).astype(np.float32)


def _matrix(texts: Sequence[str], lexicon: Lexicon, size: int) -> Matrix:
    """A row for each text, with a column for each row of the model's table."""
    nothing = (np.empty(0, np.int32), np.empty(0, np.float32))
    found = [extract(text, lexicon, size) if text else nothing for text in texts]
    columns, shares = zip(*found, strict=True)
    ends = np.cumsum([0, *map(len, columns)])
    shape = (len(texts), PAIRS + len(lexicon.words))
    return Matrix((np.concatenate(shares), np.concatenate(columns), ends), shape=shape)


class _Tables:
    """The weights in training."""

    def __init__(self, embeddings: Floats, start: Weights, freedom: Freedom) -> None:
        self.table = start.table.copy()
        self.bias = start.bias.copy()
        self._embeddings = embeddings
        self._freedom = freedom
        self._embedding_freedom = np.repeat(
            np.array([freedom.embedding, freedom.nearness, freedom.membership], np.float32),
            [embeddings.shape[1] - 2 * len(CUES), len(CUES), len(CUES)],
        )

    def score(self, texts: Matrix) -> Floats:
        return np.asarray(texts @ self.table + self.bias, np.float32)

    def fit(
        self, columns: list[int], texts: Matrix, truth: NDArray[np.generic], shares: Floats
    ) -> None:
        """Fit one column of log-odds, or several of a softmax, to the rows that have a share."""
        if not len(rows := shares.nonzero()[0]):
            return
        texts, classes, shares = texts[rows], truth[rows].astype(np.intp), shares[rows]
        used = np.unique(texts.indices)
        own = texts[:, used]
        word_freedom = self._freedom.word * _contrast(own, classes, shares)
        freedom = np.where(used < PAIRS, self._freedom.pair, word_freedom)
        own = own @ sparse.diags_array(freedom)
        embedded = texts[:, PAIRS:] @ self._embeddings * self._embedding_freedom
        centre = embedded.mean(0)  # without it the search converges several times more slowly
        dense = np.hstack([embedded - centre, np.ones((len(rows), 1))], dtype=np.float32)
        offsets = self.score(texts)[:, columns]
        found = _regress(own, dense, offsets, classes, shares)
        self.table[used[:, None], columns] += found[: len(used)] * freedom[:, None]
        head = found[len(used) : -1] * self._embedding_freedom[:, None]
        self.table[PAIRS:, columns] += self._embeddings @ head
        self.bias[columns] += found[-1] - centre @ found[len(used) : -1]


def _contrast(texts: Matrix, classes: NDArray[np.intp], shares: Floats) -> Floats:
    """How much commoner each feature is in its own class than in the next, as a log ratio.

    Giving telling features more freedom follows NBSVM (Wang and Manning, 2012).
    """
    present = texts.sign().T
    members = [shares * (classes == each) for each in np.unique(classes)]
    if len(members) == 1:
        return np.ones(texts.shape[1], np.float32)
    rates = np.sort([present @ member / member.sum() + _RARE for member in members], axis=0)
    return np.asarray(np.log(rates[-1] / rates[-2]), np.float32)


def _regress(
    own: Matrix, dense: Floats, offsets: Floats, truth: NDArray[np.intp], shares: Floats
) -> Floats:
    """The most likely weights of the sparse and then the dense features, under a unit prior."""
    count, outputs = own.shape[1], offsets.shape[1]
    rows = np.arange(len(truth))

    def loss(flat: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        weights = flat.reshape(-1, outputs).astype(np.float32)
        logits = offsets + own @ weights[:count] + dense @ weights[count:]
        if outputs == 1:
            logits = np.hstack([np.zeros_like(logits), logits])
        logs = log_softmax(logits.astype(np.float64), axis=1)
        errors = np.exp(logs)
        errors[rows, truth] -= 1
        errors = (errors[:, -outputs:] * shares[:, None]).astype(np.float32)
        gradient = np.vstack([own.T @ errors, dense.T @ errors])
        return flat @ flat / 2 - shares @ logs[rows, truth], flat + gradient.ravel()

    zeros = np.zeros((count + dense.shape[1]) * outputs)
    best = minimize(loss, zeros, jac=True, method="L-BFGS-B", options={"maxiter": _ITERATIONS})
    return best.x.reshape(-1, outputs).astype(np.float32)

"""Reads and writes the classifier's files."""

import io
import zlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

import policies.classifier
from gateway.config.document import write_whole
from gateway.errors import UsageError
from policies.classifier import Classifier, WorkloadRule
from policies.classifier.features import PAIRS
from policies.classifier.lexicon import Lexicon
from policies.classifier.model import COLUMNS, FORMAT, Model, Weights

DATA = Path(policies.classifier.__file__).parent / "data"


def load_classifier(
    model: Path | None = None, rules: Sequence[WorkloadRule] = (), *, enabled: bool = True
) -> Classifier:
    """A classifier with the weights in the file `model`, or with the bundled ones."""
    loaded = Model(load_weights(model) if model else bundled_weights()) if enabled else None
    try:
        return Classifier(loaded, rules)
    except ValueError as error:
        raise UsageError(str(error)) from None


@cache  # a reload of the policy file holds up the event loop while it reads a model
def bundled_weights() -> Weights:
    return load_weights(DATA / "weights.npz")


def load_weights(path: Path) -> Weights:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            if (found := int(arrays["format"])) != FORMAT:
                raise UsageError(
                    f"the classifier model {path} has format {found}, "
                    f"and this draftgate reads format {FORMAT}: train it again"
                )
            weights = Weights(
                Lexicon(arrays["alphabet"].astype("S4"), arrays["words"].astype(np.uint64)),
                np.ascontiguousarray(arrays["table"], np.float32),
                np.ascontiguousarray(arrays["bias"], np.float32),
            )
        _check(weights)
    except OSError as error:
        raise UsageError(f"cannot read the classifier model {path}: {error.strerror}") from None
    except (BadZipFile, EOFError, KeyError, TypeError, ValueError, zlib.error) as error:
        raise UsageError(
            f"{path} is not a model written by `draftgate train-classifier`: {error}"
        ) from None
    return weights


def save_weights(weights: Weights, path: Path) -> None:
    archive = io.BytesIO()
    np.savez_compressed(
        archive,
        format=FORMAT,
        alphabet=weights.lexicon.alphabet,
        words=weights.lexicon.words,
        table=weights.table.astype(np.float16),
        bias=weights.bias,
    )
    write_whole(path, archive.getvalue())


def _check(weights: Weights) -> None:
    for array, shape in (
        (weights.table, (PAIRS + len(weights.lexicon.words), COLUMNS)),
        (weights.bias, (COLUMNS,)),
    ):
        if array.shape != shape:
            raise ValueError(f"a table has the shape {array.shape} instead of {shape}")
        if not np.isfinite(array).all():
            raise ValueError("a weight is not a finite number")

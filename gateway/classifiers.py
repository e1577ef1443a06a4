"""Reads and writes the classifier's files."""

import zlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from sentencepiece import SentencePieceProcessor

import policies.classifier
from gateway.errors import UsageError
from policies.classifier import Classifier, WorkloadRule
from policies.classifier.features import GRAMS, SHAPES
from policies.classifier.model import COLUMNS, FORMAT, Model, Weights

DATA = Path(policies.classifier.__file__).parent / "data"


def load_classifier(
    model: Path | None = None, rules: Sequence[WorkloadRule] = (), *, enabled: bool = True
) -> Classifier:
    """A classifier with the weights in the file `model`, or with the bundled ones."""
    loaded = Model(load_tokenizer(), load_weights(model)) if enabled else None
    try:
        return Classifier(loaded, rules)
    except ValueError as error:
        raise UsageError(str(error)) from None


@cache  # it holds most of the classifier's memory, so reloads of the policy file share it
def load_tokenizer() -> SentencePieceProcessor:
    return SentencePieceProcessor(model_file=str(DATA / "tokenizer.model"))


def load_weights(path: Path | None = None) -> Weights:
    path = path or DATA / "weights.npz"
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            if (found := int(arrays["format"])) != FORMAT:
                raise UsageError(
                    f"the classifier model {path} has format {found}, "
                    f"and this draftgate reads format {FORMAT}"
                )
            weights = Weights(
                np.ascontiguousarray(arrays["tokens"], np.int8),
                *(
                    np.ascontiguousarray(arrays[name], np.float32)
                    for name in ("token_scale", "grams", "shapes", "bias")
                ),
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
    """Replace the file in one step, since a running gateway may be reading it."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            np.savez_compressed(
                file,
                format=FORMAT,
                tokens=weights.tokens,
                token_scale=weights.token_scale,
                grams=weights.grams.astype(np.float16),
                shapes=weights.shapes,
                bias=weights.bias,
            )
        partial.replace(path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def _check(weights: Weights) -> None:
    for array, shape in (
        (weights.tokens, (load_tokenizer().vocab_size(), COLUMNS)),
        (weights.token_scale, (COLUMNS,)),
        (weights.grams, (GRAMS, COLUMNS)),
        (weights.shapes, (SHAPES, COLUMNS)),
        (weights.bias, (COLUMNS,)),
    ):
        if array.shape != shape:
            raise ValueError(f"a table has the shape {array.shape} instead of {shape}")
        if not np.isfinite(array).all():
            raise ValueError("a weight is not a finite number")

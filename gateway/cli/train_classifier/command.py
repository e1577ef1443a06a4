"""`draftgate train-classifier`"""

from pathlib import Path
from typing import Annotated

import typer

from gateway.cli.jsonl import Row, read_rows
from gateway.config.classifiers import bundled_weights, save_weights
from gateway.errors import UsageError
from policies.requests import WORKLOADS

MAX_ROWS = 200_000  # all are held in memory


def train_classifier(
    files: Annotated[list[Path], typer.Argument(help="JSON Lines of labelled requests.")],
    out: Annotated[Path, typer.Option(help="Where to write the model.")],
    from_scratch: Annotated[
        bool, typer.Option("--from-scratch", help="Start from nothing, not the bundled model.")
    ] = False,
    embeddings: Annotated[
        Path | None, typer.Option(help="The encoder's model.safetensors, instead of a download.")
    ] = None,
) -> None:
    """Train the workload classifier on your own labelled requests."""
    try:
        from gateway.cli.train_classifier.embeddings import load_embeddings
        from gateway.cli.train_classifier.fitting import blank, train
        from gateway.cli.train_classifier.vocabulary import build_lexicon, load_tokenizer
    except ModuleNotFoundError as error:
        raise UsageError(
            f"training needs {error.name}: install draftgate with its `classifier` extra"
        ) from None
    if out.is_dir() or not out.parent.is_dir():
        raise UsageError(f"--out must name a file in a folder that exists, not {out}")
    if out.resolve() in {file.resolve() for file in files}:
        raise UsageError(f"--out would overwrite the training file {out}")
    rows = _labelled_rows(files)
    if from_scratch and (missing := set(WORKLOADS) - {row.workload for row in rows}):
        raise UsageError(f"--from-scratch needs rows of {', '.join(sorted(missing))} too")
    start = blank(build_lexicon(load_tokenizer())) if from_scratch else bundled_weights()
    save_weights(train(rows, load_embeddings(start.lexicon, embeddings), start), out)
    print(f"Trained on {len(rows):,} rows. To use {out}, name it under `classifier: model:`.")


def _labelled_rows(files: list[Path]) -> list[Row]:
    rows: list[Row] = []
    for file in files:
        for row in read_rows(file):
            if row.workload not in WORKLOADS:
                raise UsageError(
                    f'{file}, line {row.line}: "workload" must be one of {", ".join(WORKLOADS)}'
                )
            if len(rows) == MAX_ROWS:
                raise UsageError(f"there are more than {MAX_ROWS:,} rows: train on a sample")
            rows.append(row)
    if not rows:
        raise UsageError("there are no rows to train on")
    return rows

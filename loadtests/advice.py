"""How well `draftgate advise` picks a length, given only the two ends of each published sweep.

    python -m loadtests.advice

A sweep is one target, method and data set. Each is written to a CSV under a made-up target name, so
that nothing can be looked up. Exits with 1 if the mean loss is above the target.
"""

import csv
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

from engines import published
from engines.published import Measurement
from engines.sweep.reading import read_results
from policies.planning import sweeps

TARGET = 0.015
_COLUMNS = "target method num_speculative_tokens speedup mean_accepted_length per_position"


@dataclass(frozen=True, slots=True)
class Choice:
    name: str
    loss: float  # of the chosen length's published throughput, on the best length's
    loss_of_better_end: float  # had it chosen between the two that it was given
    errors: list[float]  # of the predicted speedup, at each length that it was not given


def published_sweeps() -> list[list[Measurement]]:
    found: dict[tuple[str, str, str], list[Measurement]] = {}
    for row in published.measurements():
        found.setdefault((row.target, row.method, row.dataset), []).append(row)
    return [sorted(rows, key=lambda row: row.length) for rows in found.values()]


def choose(rows: list[Measurement], folder: Path) -> Choice:
    ends, path = (rows[0], rows[-1]), folder / "ends.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(_COLUMNS.split())
        for row in ends:
            figures = row.speedup, row.mean_accepted_length, " ".join(map(str, row.per_position))
            writer.writerow(["example/model", row.method, row.length, *figures])
    advice = sweeps.advise(read_results(path, None).points, sweeps.Constraints())
    # Plain may rank first, but the question is which length to use.
    predicted = {
        each["speculative"]["num_speculative_tokens"]: each["gain"]
        for each in advice.predictions
        if each["speculative"]
    }
    chosen = max(rows, key=lambda row: predicted[row.length])
    best = max(row.tok_s for row in rows)
    return Choice(
        f"{chosen.target}, {chosen.method}, {chosen.dataset}",
        1 - chosen.tok_s / best,
        1 - max(row.tok_s for row in ends) / best,
        [abs(predicted[row.length] / row.speedup - 1) for row in rows[1:-1]],
    )


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        choices = [choose(rows, Path(folder)) for rows in published_sweeps()]
    loss, worst = fmean(each.loss for each in choices), max(choices, key=lambda each: each.loss)
    print(f"sweeps: {len(choices)}")
    print(f"mean loss: {loss:.2%} (target: {TARGET:.1%} or less)")
    print(f"best length chosen: {sum(not each.loss for each in choices)}")
    print(f"worst loss: {worst.loss:.1%} ({worst.name})")
    print(f"mean loss of the better end: {fmean(c.loss_of_better_end for c in choices):.2%}")
    print(f"median error of a prediction: {median(e for c in choices for e in c.errors):.1%}")
    return 0 if loss <= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())

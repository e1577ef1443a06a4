"""Measures the classifier on source families that it was not trained on.

python -m loadtests.classifier_accuracy PROMPTS.jsonl...
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from gateway.cli.classify import Confusion
from gateway.cli.jsonl import Row, read_rows
from gateway.cli.train_classifier.embeddings import load_embeddings
from gateway.cli.train_classifier.fitting import blank, train
from gateway.config.classifiers import bundled_weights, load_classifier
from loadtests.classifier_examples import EXAMPLES, training_rows
from policies.classifier import Classifier
from policies.classifier.model import Model
from policies.classifier.prompts import read_prompt
from policies.requests import WORKLOADS, Label, Traits

Verdict = tuple[Row, Label]

_FOLDS = 4
# Sources that share problems with another, and so are left out with it.
_RELATED = {
    "humaneval_xl": "humaneval",
    "mhumaneval": "humaneval",
    "humanevalpack": "humaneval",
    "mbxp": "mbpp",
    "mgsm": "gsm8k",
    "m_ifeval": "ifeval",
    "marco_mif": "ifeval",
    "awesome_prompts_zh": "awesome_prompts",
    "bfcl_live": "bfcl",
}


def family(row: Row) -> str:
    source = (row.source or "").removesuffix("_text")
    return _RELATED.get(source, source)


def folds(rows: Sequence[Row]) -> dict[str, int]:
    """Deal the families out in turn, workload by workload, so that each fold has all four."""
    families = dict.fromkeys(name for _, name in sorted((r.workload, family(r)) for r in rows))
    return {name: index % _FOLDS for index, name in enumerate(families)}


def cross_validate(rows: Sequence[Row], extra: Sequence[Row]) -> Iterator[Verdict]:
    start = blank(bundled_weights().lexicon)
    embeddings = load_embeddings(start.lexicon)
    fold_of = folds(rows)
    for fold in range(_FOLDS):
        seen = [row for row in rows if fold_of[family(row)] != fold]
        classifier = Classifier(Model(train([*seen, *extra], embeddings, start)))
        unseen = [row for row in rows if fold_of[family(row)] == fold]
        yield from ((row, classifier.classify(row.request)) for row in unseen)


def report(title: str, verdicts: list[Verdict]) -> None:
    print(f"\n{title}\n\n| rows | count | macro-F1 | {' | '.join(WORKLOADS)} |")
    print("|---" * (3 + len(WORKLOADS)) + "|")
    groups = defaultdict(list, {"all": verdicts})
    groups["text alone"] = [v for v in verdicts if read_prompt(v[0].request).workload is None]
    for verdict in sorted(verdicts, key=lambda verdict: verdict[0].lang or ""):
        groups[verdict[0].lang or "no language"].append(verdict)
    for name, group in groups.items():
        confusion = Confusion(Counter((str(row.workload), label.workload) for row, label in group))
        scores = [f"{confusion.f1(w):.2f}" if w in confusion.labels else "" for w in WORKLOADS]
        print(f"| {name} | {len(group)} | {confusion.macro_f1:.3f} | {' | '.join(scores)} |")
    _report_trait(Traits.NON_ENGLISH, verdicts, lambda row: row.lang != "en" if row.lang else None)
    _report_trait(Traits.COPIES, verdicts, lambda row: row.copies)


def _report_trait(
    trait: Traits, verdicts: list[Verdict], truth: Callable[[Row], bool | None]
) -> None:
    counts = Counter((truth(row), trait in label.traits) for row, label in verdicts)
    for value, name in ((True, "with it"), (False, "without it"), (None, "not labelled for it")):
        if total := counts[value, True] + counts[value, False]:
            print(f"{trait.name}: set on {counts[value, True]} of {total} rows {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", type=Path, help='rows with "workload" and "source"')
    parser.add_argument("--no-examples", action="store_true", help="omit the model-written rows")
    arguments = parser.parse_args()
    bundled = load_classifier()
    checks = [(row, bundled.classify(row.request)) for row in read_rows(EXAMPLES / "check.jsonl")]
    report("The bundled model on the model-written check set", checks)
    if rows := [row for path in arguments.prompts for row in read_rows(path) if row.workload]:
        extra = [] if arguments.no_examples else training_rows()
        report("Each source family, left out of training", list(cross_validate(rows, extra)))


if __name__ == "__main__":
    main()

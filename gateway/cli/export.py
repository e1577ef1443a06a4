"""`draftgate export`: turns captured records into the trainer's samples, and prompts to replay."""

import contextlib
import os
import shlex
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Annotated

import msgspec
import typer

from engines.files import replacing
from engines.training import dataset
from engines.training.dataset import EVAL, EVAL_PROMPTS, TRAIN
from gateway.capture.conversations import Trail, conversations, digest, trail_of
from gateway.capture.files import PATTERN
from gateway.capture.records import Damage, Record, read_records
from gateway.errors import UsageError
from policies.requests import canonical_name

_SHOWN = 5  # unreadable lines that are named
HELD_OUT = 0.1  # of the conversations


def export(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="The capture directory.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write the samples.")],
    workload: Annotated[str | None, typer.Option(show_default="all", help="One workload.")] = None,
    model: Annotated[
        str | None, typer.Option(show_default="the only one", help="The model that answered.")
    ] = None,
    prompts: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also write every prompt, for sweep and locust."),
    ] = None,
) -> None:
    """Turn captured traffic into train.jsonl and eval.jsonl. The files hold users' text."""
    workload = canonical_name(workload) if workload else None
    summary = Export(directory, out, model, workload, prompts).run()
    lines, damage = summary.lines, summary.damage
    read = summary.seen.total()
    others = read - summary.duplicates - lines[TRAIN] - lines[EVAL]
    print(f"Read {read:,} records, and kept those of {summary.model!r}.")
    print(
        f"Skipped: {summary.duplicates:,} duplicate, {others:,} of another model or workload, "
        f"{damage.torn:,} torn, {len(damage.unreadable):,} unreadable."
    )
    print(f"{lines[TRAIN]:>9,} samples  {out / TRAIN}")
    print(f"{lines[EVAL]:>9,} samples  {out / EVAL}")
    print(f"{lines[EVAL_PROMPTS]:>9,} prompts  {out / EVAL_PROMPTS}")
    if prompts:
        print(f"{lines['prompts']:>9,} prompts  {prompts}")
    for complaint in damage.unreadable[:_SHOWN]:
        print(f"warning: {complaint}", file=sys.stderr)
    if not lines[EVAL]:
        print("warning: it is all one conversation, so nothing is held out", file=sys.stderr)
    print(f"Next: draftgate train {shlex.quote(str(out))} --method eagle3 --dry-run")


@dataclass(slots=True)
class Summary:
    model: str | None = None
    seen: Counter[tuple[str, str]] = field(default_factory=Counter)  # by model and workload
    duplicates: int = 0
    damage: Damage = field(default_factory=Damage)
    lines: Counter[str] = field(default_factory=Counter)  # by the name of the file


@dataclass(frozen=True, slots=True)
class Export:
    source: Path
    out: Path
    model: str | None = None  # None: the only one
    workload: str | None = None  # None: all
    prompts: Path | None = None  # where to write every prompt, held out or not

    def run(self) -> Summary:
        summary, files = Summary(self.model), self._capture_files()
        try:
            self._require_free(files)
            self.out.mkdir(mode=0o700, parents=True, exist_ok=True)
            # A running gateway adds and deletes files, so they are read once, into a spool.
            with tempfile.TemporaryFile(dir=self.out) as spool:
                trails = self._gather(files, spool, summary)
                self._require_one_model(summary)
                spool.seek(0)
                self._write(spool, _held_out(trails), summary)
        except OSError as error:
            raise UsageError(
                f"cannot write {error.filename or self.out}: {error.strerror}"
            ) from None
        return summary

    def _capture_files(self) -> list[Path]:
        if self.source.is_file():
            return [self.source]
        if not self.source.is_dir() or not os.access(self.source, os.R_OK | os.X_OK):
            raise UsageError(f"{self.source} is not a folder that this user can read")
        if files := sorted(self.source.rglob(PATTERN), key=lambda path: path.name):
            return files
        advice = "Give the folder that the policy file names as `capture.directory`."
        raise UsageError(f"{self.source} has no {PATTERN} files. {advice}")

    def _require_free(self, files: list[Path]) -> None:
        """Only an earlier export may be replaced."""
        names = (dataset.TRAIN, dataset.EVAL, dataset.EVAL_PROMPTS)
        outputs = [self.out / name for name in (*names, dataset.MANIFEST)]
        if self.prompts and self.prompts.resolve() in {each.resolve() for each in files + outputs}:
            raise UsageError(f"--prompts would replace {self.prompts}; choose another name")
        if self.prompts and self.prompts.exists() and not self.prompts.is_file():
            raise UsageError(f"--prompts must name a file, and {self.prompts} is not one")
        taken = [name for name in names if (self.out / name).exists()]
        if taken and not (self.out / dataset.MANIFEST).exists():
            message = f"{self.out / taken[0]} is not from an earlier export; choose another --out"
            raise UsageError(message)

    def _gather(self, files: list[Path], spool: IO[bytes], summary: Summary) -> list[Trail]:
        """Spools two lines for each record that is kept: its sample, and its prompt."""
        known: set[bytes] = set()
        trails = []
        for record in (each for path in files for each in read_records(path, summary.damage)):
            summary.seen[record.model, record.workload] += 1
            if self.workload not in (None, record.workload):
                continue
            summary.model = summary.model or record.model
            if record.model != summary.model:
                continue
            sample = dataset.Sample.of(record.prompt_token_ids, record.token_ids)
            line = msgspec.json.encode(sample) + b"\n"
            if _repeats(line, known):
                summary.duplicates += 1
            else:
                spool.writelines((line, _prompt_line(record)))
                trails.append(trail_of(record.request))
        return trails

    def _require_one_model(self, summary: Summary) -> None:
        models = {model for model, workload in summary.seen if self.workload in (None, workload)}
        held = "".join(
            f"\n  {count:>8,}  {model!r}, {workload!r}"
            for (model, workload), count in sorted(summary.seen.items())
        )
        if not held:
            first = "".join(f"; {each}" for each in summary.damage.unreadable[:1])
            raise UsageError(f"{self.source} holds no whole record{first}")
        if summary.model not in models:
            raise UsageError(f"no record has that model and workload. There are:{held}")
        if len(models) > 1 and not self.model:
            raise UsageError(f"a drafter suits one model; choose it with --model. There are:{held}")

    def _write(self, spool: IO[bytes], held_out: list[bool], summary: Summary) -> None:
        names = (dataset.TRAIN, dataset.EVAL, dataset.EVAL_PROMPTS, dataset.MANIFEST)
        paths = {name: self.out / name for name in names}
        if self.prompts:
            self.prompts.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            paths["prompts"] = self.prompts
        asked: set[bytes] = set()
        with contextlib.ExitStack() as stack:
            files = {name: stack.enter_context(replacing(to, 0o600)) for name, to in paths.items()}
            for is_held_out in held_out:
                sample, prompt = spool.readline(), spool.readline()
                lines = {dataset.EVAL if is_held_out else dataset.TRAIN: sample}
                if prompt.strip() and not _repeats(prompt, asked):
                    lines |= {dataset.EVAL_PROMPTS: prompt} if is_held_out else {}
                    lines |= {"prompts": prompt} if self.prompts else {}
                for name, line in lines.items():
                    files[name].write(line)
                    summary.lines[name] += 1
            manifest = dataset.Manifest(dataset.VERSION, summary.model, self.workload)
            files[dataset.MANIFEST].write(msgspec.json.encode(manifest) + b"\n")
            for file in files.values():
                file.flush()  # so that a full disk shows before any file is replaced


def _held_out(trails: list[Trail]) -> list[bool]:
    """The conversations with the lowest hashes, which stay nearly the same as the capture grows."""
    names = conversations(trails)
    ranked = sorted(set(names))
    count = max(round(len(ranked) * HELD_OUT), 1) if len(ranked) > 1 else 0
    chosen = set(ranked[:count])
    return [name in chosen for name in names]


def _prompt_line(record: Record) -> bytes:
    if "messages" not in record.request and "prompt" not in record.request:
        return b"\n"  # it came by /v1/responses, which the sweep does not replay
    return msgspec.json.encode({"workload": record.workload, "request": record.request}) + b"\n"


def _repeats(line: bytes, known: set[bytes]) -> bool:
    before = len(known)
    known.add(digest(line))
    return len(known) == before

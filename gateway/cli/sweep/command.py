"""`draftgate sweep`: its options, its output files, and what it prints."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from shlex import quote
from typing import Annotated

import typer
import uvloop

from engines.files import printable
from engines.sweep import SweepError, summary
from engines.sweep.journal import Conditions, Journal, open_journal
from engines.sweep.prompts import PromptSet, digest_prompts, round_size
from engines.sweep.report import to_html
from engines.sweep.results import SweepResult, summarize
from engines.sweep.runner import Runner
from engines.sweep.subjects import Subject
from engines.sweep.table import to_csv
from gateway.cli.console import columns, numbers, option, run_resumable, say
from gateway.cli.sweep.choices import Choices
from gateway.cli.sweep.workloads import read_workloads
from gateway.config import load_config
from gateway.config.document import write_whole
from gateway.errors import UsageError
from gateway.server import lift_open_file_limit
from policies.requests import MAX_DRAFT_LENGTH

MAX_CONCURRENCY = 4096
MAX_REQUESTS = 100_000  # in a round, whose requests are all held in memory

Words = list[str] | None


@dataclass(frozen=True, slots=True)
class OutputFiles:
    table: Path
    report: Path

    @property
    def journal(self) -> Path:
        return self.table.with_suffix(".progress.jsonl")

    @property
    def logs(self) -> Path:
        return self.table.with_suffix(".logs")

    def claim(self, inputs: Iterable[Path], force: bool) -> None:
        """Refuse to write over anything but this sweep's own earlier results."""
        paths = (self.table, self.report, self.journal)
        if len({path.resolve() for path in paths}) < len(paths):
            raise UsageError("--out and --report must be different files")
        read = {path.resolve() for path in inputs}
        for path in paths:
            if path.resolve() in read:
                raise UsageError(f"{path} is an input of this sweep; write to another file")
            if (path.exists() and not path.is_file()) or not path.parent.is_dir():
                raise UsageError(f"cannot write {path}: name a file in a folder that exists")
            if path.exists() and not self.journal.exists() and not force:
                raise UsageError(f"{path} exists; choose another --out, or add --force")

    def discard(self) -> None:
        """Remove results that the journal no longer holds, lest they pass for the new ones."""
        for path in (self.table, self.report):
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                raise UsageError(f"cannot replace {path}: {error.strerror}") from None

    def write(self, journal: Journal) -> list[SweepResult]:
        results = summarize(journal.engines, journal.rounds.values())
        if results:
            write_whole(self.table, to_csv(journal.conditions.target, results).encode())
            write_whole(self.report, to_html(journal, results).encode(errors="replace"))
        return results


def sweep(
    prompts: Annotated[list[Path], option("FILE", "Requests, or ShareGPT. Repeat for more.")],
    config: Annotated[
        Path | None, option("FILE", "Measure a policy file's engines.", "--config", "-c")
    ] = None,
    target: Annotated[
        str | None, option("MODEL", "Launch this model, or pick it among the engines.")
    ] = None,
    engine: Annotated[
        Words, option("[METHOD=]URL", "A running engine. Repeat for each; one must be plain.")
    ] = None,
    method: Annotated[Words, option("NAMES", "Methods to launch, like mtp,dflash.")] = None,
    draft_model: Annotated[str | None, option("MODEL", "Measure this draft checkpoint.")] = None,
    lengths: Annotated[Words, option("NUMBERS", "Draft lengths, like 3,7, or all.")] = None,
    launch_each_length: Annotated[
        bool, typer.Option("--launch-each-length", help="Don't pin lengths in one live engine.")
    ] = False,
    concurrency: Annotated[Words, option("NUMBERS", "Requests at once.", default="1,16")] = None,
    workload: Annotated[Words, option("NAMES", "Only these workloads.")] = None,
    repeats: Annotated[int, typer.Option(min=1, max=100, help="Rounds of each measurement.")] = 3,
    requests: Annotated[
        int | None,
        typer.Option(
            min=1, max=MAX_REQUESTS, show_default="4 × concurrency, 16 or more", help="In a round."
        ),
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=2, help="The longest answer.")] = 256,
    temperature: Annotated[
        float | None, typer.Option(min=0, max=2, show_default="each prompt's, or 0")
    ] = None,
    gpus: Annotated[Words, option("INDEXES", "The GPUs to use, like 0,1.")] = None,
    hardware: Annotated[str | None, option("NAME", "For the CSV.", default="amd-smi's")] = None,
    timeout: Annotated[int, typer.Option(min=1, help="Seconds of silence from an engine.")] = 600,
    out: Annotated[Path, option("FILE", "The CSV.")] = Path("sweep.csv"),
    report: Annotated[Path | None, option("FILE", "The HTML.", default="beside the CSV")] = None,
    force: Annotated[bool, typer.Option("--force", help="Discard earlier results.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list the settings.")] = False,
) -> None:
    """Measure speculative settings against a plain engine, on your prompts. Run again to resume."""
    if not (config or target or engine):
        raise UsageError("say what to measure: --target MODEL, --config FILE or --engine URL")
    if out.name in ("", "-", ".."):
        raise UsageError("--out must name a file, since the sweep's progress is kept beside it")
    if temperature != temperature:  # NaN passes a range
        raise UsageError("--temperature must be from 0 to 2")
    files = OutputFiles(out, report or out.with_suffix(".html"))
    loads = sorted(numbers("--concurrency", concurrency or ["1,16"], 1, MAX_CONCURRENCY))
    policy = load_config(config) if config else None
    workloads = read_workloads(prompts, _words(workload), policy)
    asked = [] if lengths == ["all"] else numbers("--lengths", lengths, 0, MAX_DRAFT_LENGTH)
    if asked == [0]:
        raise UsageError("--lengths takes 0 only beside a longer length, such as 0,3")
    choices = Choices(
        policy,
        target,
        engine or (),
        _words(method),
        asked if lengths else None,
        tuple(numbers("--gpus", gpus, 0, 1023)),
        files.logs,
        not launch_each_length,
        draft_model,
    )
    subjects = uvloop.run(choices.subjects())
    conditions = Conditions(
        printable(subjects[0].target),
        digest_prompts(workloads),
        max_tokens,
        temperature,
        requests,
        repeats,
    )
    say(_plan(conditions, subjects, workloads, loads))
    if choices.candidates(subjects[0].target, subjects[0].served_as) and not any(
        each.launch for each in subjects
    ):
        say("`tuning.candidates` are left out: the file launches no engine to run them on.")
    if dry_run:
        print(*map(_how, subjects), sep="\n")
        return
    files.claim([*prompts, *([config] if config else [])], force)
    lift_open_file_limit()
    try:
        with open_journal(files.journal, conditions, force) as journal:
            if force:
                files.discard()
            name = printable(hardware) if hardware else None
            _measure(Runner(journal, subjects, workloads, loads, timeout, name, say), files)
    except SweepError as error:
        raise UsageError(str(error)) from None


def _words(values: Words) -> list[str]:
    return [word for value in values or () for word in re.findall(r"[^,\s][^,]*", value)]


def _plan(
    conditions: Conditions,
    subjects: Sequence[Subject],
    workloads: list[PromptSet],
    loads: list[int],
) -> str:
    each = conditions.repeats * len(workloads) * sum(round_size(conditions, at) for at in loads)
    prompts = ", ".join(f"{found.name} ({len(found.requests):,})" for found in workloads)
    names = [each.name + (f" at {each.url}" if each.url else "") for each in subjects]
    return (
        f"{conditions.target}: {', '.join(names)}\n"
        f"Prompts: {prompts}. Concurrency: {', '.join(map(str, loads))}. "
        f"{each:,} requests a setting."
    )


def _how(subject: Subject) -> str:
    launch = subject.host or subject.launch
    how = launch.display() if launch else f"running at {subject.url}"
    how += "" if subject.pin is None else f"  # pinned at {subject.pin}"
    words = f"would be skipped: {subject.problem}" if subject.problem else how
    return printable(f"{subject.name}: {words}")


def _measure(runner: Runner, files: OutputFiles) -> None:
    journal = runner.journal
    try:
        run_resumable(runner.run(lambda: files.write(journal)))
    finally:
        results = files.write(journal)
    print(_describe(journal, results))
    if not any(each.engine.setting.speculates for each in results):
        raise UsageError("no speculative setting could be measured; the warnings above say why")
    print(f"Wrote {files.table} and {files.report}.")
    print(f"Next: draftgate advise --results {quote(str(files.table))}")


def _describe(journal: Journal, results: Sequence[SweepResult]) -> str:
    lines = [summary.SIMULATED, ""] if any(each.engine.simulated for each in results) else []
    shown = summary.columns(results)
    for (workload, concurrency), cell in summary.by_cell(results).items():
        table = [list(shown), *([value(each) for value in shown.values()] for each in cell)]
        lines.append(f"{workload}, concurrency {concurrency}. Fastest: {summary.verdict(cell)}")
        lines += [*(f"  {row}" for row in columns(table).splitlines()), ""]
    lines += [f"warning: {words}" for words in summary.warnings(journal, results)]
    lines += [
        f"warning: {name} failed: {reason.splitlines()[0]}"
        for name, reason in journal.failures.items()
    ]
    return "\n".join(map(printable, lines))

"""A sweep's results in words and short figures, for the terminal and for the report."""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from math import hypot

from engines.launch.catalog import BLOCK_METHODS
from engines.sweep.journal import Journal
from engines.sweep.results import SweepResult

_TOO_CHEAP = 0.9  # of a plain step; a step that also drafts and verifies does more work, not less
_SAME = 0.01  # of a speedup; three repeats can agree more closely by chance

SIMULATED = "Simulated: these figures come from draftgate's simulated engine. No model ran."


def _spread(value: float, spread: float | None, digits: int) -> str:
    return f"{value:,.{digits}f}" + ("" if spread is None else f" ± {spread:,.{digits}f}")


def _shown(value: float | None, style: str, scale: float = 1) -> str:
    return "-" if value is None else format(value * scale, style)


def _speedup(result: SweepResult) -> str:
    speculates = result.engine.setting.speculates
    return _spread(result.speedup, result.speedup_sd if speculates else None, 2)


def _draft_latency(result: SweepResult) -> str:
    return _shown(result.draft_latency if result.engine.setting.speculates else None, "+.1f", 1000)


COLUMNS: dict[str, Callable[[SweepResult], str]] = {
    "setting": lambda r: r.engine.name,
    "tokens/s": lambda r: _spread(r.tok_s, r.tok_s_sd, 1 if r.baseline_tok_s < 1000 else 0),
    "speedup": _speedup,
    "TTFT ms": lambda r: _shown(r.first_token[0], ",.0f", 1000),
    "TPOT ms": lambda r: _shown(r.token_time[0] if r.token_time else None, ",.1f", 1000),
    "accepted": lambda r: _shown(r.decoding.acceptance_length, ".2f"),
    "rate": lambda r: _shown(r.decoding.acceptance_rate, ".0%"),
    "draft ms": _draft_latency,
    "GPU GiB": lambda r: _shown(r.gpu_memory_mb, ".1f", 1 / 1024),
    "greedy": lambda r: f"{r.greedy_same}/{r.greedy_compared}" if r.greedy_compared else "-",
}


def columns(results: Iterable[SweepResult]) -> dict[str, Callable[[SweepResult], str]]:
    has_memory = any(each.gpu_memory_mb is not None for each in results)
    return {name: cell for name, cell in COLUMNS.items() if has_memory or name != "GPU GiB"}


def by_cell(results: Sequence[SweepResult]) -> dict[tuple[str, int], list[SweepResult]]:
    """The results of each workload and concurrency, the baseline first."""
    groups = groupby(results, lambda each: (each.workload, each.concurrency))
    return {cell: list(group) for cell, group in groups}


def leaders(results: Sequence[SweepResult]) -> list[SweepResult]:
    """The fastest setting of one cell, and those that repeats can't tell from it."""
    best, *others = sorted(results, key=lambda each: -each.speedup)

    def ties(other: SweepResult) -> bool:
        spread = hypot(best.speedup_sd or 0, other.speedup_sd or 0)
        return best.speedup - other.speedup <= max(spread, _SAME * best.speedup)

    return [best, *filter(ties, others)]


def verdict(results: Sequence[SweepResult]) -> str:
    """The fastest setting of one cell, and whether its lead over plain exceeds its spread."""
    best = max(results, key=lambda each: each.speedup)
    if not best.engine.setting.speculates:
        return "plain" if len(results) > 1 else "only plain was measured"
    words = f"{best.engine.name}, {best.speedup:.2f}×"
    if ties := [
        each.engine.name for each in leaders(results)[1:] if each.engine.setting.speculates
    ]:
        words += f", tied with {', '.join(ties)}"
    if best.speedup_sd is None:
        return f"{words} (one round)"
    return words + (" (within its spread)" if best.speedup - 1 <= best.speedup_sd else "")


def warnings(journal: Journal, results: Sequence[SweepResult]) -> list[str]:
    found = [
        f"{each.engine.name}, {each.workload} at concurrency {each.concurrency}: {words}."
        for each in results
        for words in each.flags.values()
    ]
    found += dict.fromkeys(
        f"{each.name}, {each.workload}: every request of a round was refused: {each.refusal}"
        for each in journal.rounds.values()
        if each.refused and not each.answers
    )
    found += [
        f"{each.engine.name}, {each.workload} at concurrency {each.concurrency}: its steps took "
        f"{each.step_cost:.0%} of a plain step's time, which speculation can't explain. Was the "
        "machine busier, or the engine set up differently, for the baseline?"
        for each in results
        if each.step_cost and each.step_cost < _TOO_CHEAP
    ]
    repeats = journal.conditions.repeats
    if short := sum(each.repeats < repeats for each in results):
        found.append(f"Unfinished: {short} of the results have fewer than {repeats} repeats.")
    if any(each.engine.setting.method == "suffix" for each in results):
        found.append("suffix drafts from earlier answers, so a prompt sent twice flatters it.")
    found += dict.fromkeys(
        f"{engine.setting.method} was pinned in an engine whose drafter always fills a block of "
        f"{engine.longest}. A shorter length may be faster with --launch-each-length."
        for engine in (each.engine for each in results)
        if engine.setting.method in BLOCK_METHODS and 0 < engine.setting.length < engine.longest
    )
    if len(hardware := {each.engine.hardware for each in results}) > 1:
        found.append(f"The engines ran on different hardware: {', '.join(sorted(hardware))}.")
    return found

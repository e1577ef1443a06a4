"""Advice on draft lengths, from engines' /metrics alone."""

from collections.abc import Sequence
from math import ceil
from typing import Any

from gateway.cli.observing.engines import Observed
from gateway.cli.observing.options import Look
from gateway.errors import UsageError
from gateway.tuning.replies import Change, joined, reply
from policies.accounting.work import Work, summed
from policies.planning.counters import advise_length
from policies.settings import INFERRED, Setting

_SECONDS = 30.0  # to look at engines, unless --seconds says


def from_engines(look: Look) -> dict[str, Any]:
    """One answer for each model and setting."""
    engines, _ = look.take(_SECONDS)
    groups: dict[tuple[str | None, Setting], list[Observed]] = {}
    for engine in engines:
        if engine.counters:
            groups.setdefault((engine.model, engine.setting), []).append(engine)
    if not groups:
        raise UsageError("no engine's figures could be read")
    skipped = [
        f"{each.name} was left out: {each.problem}." for each in engines if not each.counters
    ]
    replies = []
    for (model, setting), own in groups.items():
        others = {key[1]: _works(each) for key, each in groups.items() if key[0] == model}
        if setting.speculates or not any(each.speculates for each in others):
            answer = _answer(model or "the model", setting, own, others)
            replies.append(answer | {"reasons": [*answer["reasons"], *skipped]})
    return joined(replies, "")


def _works(engines: Sequence[Observed]) -> list[Work]:
    return [work for each in engines for work in each.works.values()]


def _engines_lacking(engines: Sequence[Observed]) -> int:
    """That would give every waiting request a slot, if these nearly always had a queue."""
    whole = summed(_works(engines))
    if not (whole.is_queued and whole.running_seconds):
        return 0
    return ceil(len(engines) * whole.waiting_seconds / whole.running_seconds)


def _answer(
    model: str, setting: Setting, engines: Sequence[Observed], works: dict[Setting, list[Work]]
) -> dict[str, Any]:
    found = advise_length(setting, works)
    best, names = found.advice.pool[0], ", ".join(each.name for each in engines[:5])
    answer = reply(
        model, found.advice, [Change(each.name, None, best, best) for each in engines], []
    )
    idle = ["They were idle, so this rests on all that they did since they started."]
    unnamed = sum(each.method == INFERRED for each in works) > 1 and setting.method == INFERRED
    alike = ["All lengths are taken to be of one drafter. If not, give --engine METHOD=URL."]
    lacking = _engines_lacking(engines)
    short = f"They are short of capacity, by about {lacking} engine{'s' * (lacking > 1)}. "
    return answer | {
        "summary": short * bool(lacking) + answer["summary"],
        "engines_lacking": lacking,
        "reasons": [
            f"{setting.label} runs on {names}{' and others' * (len(engines) > 5)}.",
            *idle * all(each.since_start for each in engines),
            *answer["reasons"],
            *alike * unnamed,
        ],
        "change": f'# In --speculative-config on {names}: "num_speculative_tokens": {best.length}'
        if best != setting
        else "",
        "direction": found.direction,
        "probability": found.probability,
    }

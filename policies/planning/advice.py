"""Advice on one model's pool, in figures and in plain words."""

import shlex
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from policies.planning.forecasts import Usage
from policies.planning.lengths import ADAPTIVE, SCHEDULE, family, name_among, varies_with_load
from policies.settings import Setting

K = TypeVar("K")

_WORTH_TRAINING = 0.03  # of decoding time
_WORTH_CHANGING = 1.02  # a length must beat the advised one by this, to count as better
_LARGEST_BATCH = 4096  # ends a schedule; beyond any usual --max-num-seqs


@dataclass(frozen=True, slots=True)
class Weakness:
    """The workload whose weak acceptance costs most."""

    workload: str
    tokens_per_step: float
    best_tokens_per_step: float  # of any workload, under the same setting
    saving: float  # the share of decoding time that a drafter as good on it would save


@dataclass(frozen=True, slots=True)
class LiveLength:
    """What choosing the length inside the engine would bring, where the best one varies."""

    num_speculative_tokens: int  # the longest length that is best anywhere
    gain: float  # on the advised length, where that length suits least


@dataclass(frozen=True, slots=True)
class Advice:
    pool: list[Setting]
    confident: bool
    summary: str
    reasons: list[str]
    gain: float | None = None  # on the present pool; from a sweep, on no speculation
    predictions: list[dict[str, Any]] = field(default_factory=list)  # best first
    weakness: Weakness | None = None
    flexible: dict[str, Any] | None = None  # a speculative config for load that varies
    live_length: LiveLength | None = None
    lacking: int = 0  # engines that the pool is short of


def prediction(setting: Setting, gain: float, measured: bool) -> dict[str, Any]:
    names = {"setting": setting.label, "speculative": setting.to_config()}
    return names | {"gain": round(gain, 4), "measured": measured}


def describe_pool(pool: Sequence[Setting], known: Collection[Setting]) -> str:
    parts = [f"{n} × {name_among(setting, known)}" for setting, n in Counter(pool).most_common()]
    return " and ".join([", ".join(parts[:-1]), parts[-1]] if len(parts) > 1 else parts)


def instruction(
    pool: Sequence[Setting], known: Collection[Setting], present: Collection[Setting]
) -> str:
    """`present` is empty where the pool's present settings are not known."""
    if len(set(pool)) > 1:
        return f"Run {describe_pool(pool, known)}"
    if not pool[0].speculates:
        return "Turn speculation off"
    name = name_among(pool[0], known)
    if len(set(present)) > 1:
        return f"Make them all the same, {name}"
    return f"Run {name} on every engine" if len(pool) > 1 else f"Run {name}"


def slo_reasons(fastest: Setting | None, excess: float) -> list[str]:
    """`fastest` is a setting that the SLO ruled out, and `excess` is the advised pool's."""
    if excess > 1:
        return [f"No pool stays under the SLO. This is nearest: {excess:.2f}× over."]
    if fastest:
        return [f"{fastest.label} would make more tokens, but misses the SLO."]
    return []


def find_weakness(tokens_per_step: Mapping[str, float], usage: Usage) -> Weakness | None:
    """Weigh each workload's shortfall by the steps that it takes."""
    steps = {
        name: stream.share * stream.output_tokens / tokens_per_step[name]
        for name, stream in usage.streams.items()
    }
    best = max(tokens_per_step[name] for name in steps)
    savings = {name: count * (1 - tokens_per_step[name] / best) for name, count in steps.items()}
    name = max(savings, key=savings.__getitem__)
    saving = savings[name] / sum(steps.values())
    return Weakness(name, tokens_per_step[name], best, saving) if saving > _WORTH_TRAINING else None


def weakness_reasons(weakness: Weakness | None, setting: Setting) -> list[str]:
    if weakness is None:
        return []
    return [
        f"The workload most worth training a drafter for is {weakness.workload}: {setting.label} "
        f"makes {weakness.tokens_per_step:.1f} tokens a step on it, against "
        f"{weakness.best_tokens_per_step:.1f} on its best workload. Closing that gap would save "
        f"{weakness.saving:.0%} of its decoding steps. To train one and have it tried: "
        f"draftgate train DIR --config POLICY --workload {shlex.quote(weakness.workload)} --offer"
    ]


def _best_lengths(speeds: Mapping[K, Mapping[Setting, float]], chosen: Setting) -> dict[K, Setting]:
    """The best length of the chosen drafter under each condition."""
    best: dict[K, Setting] = {}
    for condition, each in speeds.items() if chosen.speculates else ():
        if chosen in each and not varies_with_load(chosen):
            top = max((key for key in each if family(key) == family(chosen)), key=each.__getitem__)
            best[condition] = top if each[top] >= _WORTH_CHANGING * each[chosen] else chosen
    return best


def for_live_length(
    speeds: Mapping[str, Mapping[Setting, float]], chosen: Setting
) -> tuple[LiveLength | None, list[str]]:
    """`speeds` has each setting's speed under several conditions, such as "on chat"."""
    best = _best_lengths(speeds, chosen)
    gains = {key: speeds[key][setting] / speeds[key][chosen] for key, setting in best.items()}
    if max(gains.values(), default=1.0) == 1:
        return None, []
    where = max(gains, key=gains.__getitem__)
    longest = max(setting.length for setting in [chosen, *best.values()])
    return LiveLength(longest, round(gains[where], 4)), [
        f"Live length would help: {where}, {best[where].label} gives {gains[where] - 1:.0%} more "
        f"than {chosen.label}. With `live_length: true` and `num_speculative_tokens: {longest}`, "
        "an engine follows the best length with no restart."
    ]


def for_varying_load(
    speeds: Mapping[int, Mapping[Setting, float]], chosen: Setting
) -> tuple[dict[str, Any] | None, list[str]]:
    """A config that follows the load, given each setting's speed at several batch sizes."""
    best = _best_lengths(dict(sorted(speeds.items())), chosen)
    lengths = [setting.length for setting in best.values()]
    if len(set(lengths)) < 2:
        return None, []
    config = replace(chosen, length=max(lengths)).to_config() or {}
    found = ", ".join(f"{each.length} at a batch of {batch}" for batch, each in best.items())
    if chosen.method == "dspark" and lengths == sorted(lengths, reverse=True):
        config[ADAPTIVE] = True
        remedy = f"vLLM's `{ADAPTIVE}` trims drafts as load rises; it is unproven on MI300X"
    else:
        config[SCHEDULE] = _schedule(best)
        remedy = f"Without the plugin, vLLM can follow that with `{SCHEDULE}: {config[SCHEDULE]}`"
    return config, [f"The best length of {chosen.method} varies with load: {found}. {remedy}."]


def _schedule(best: Mapping[int, Setting]) -> list[list[int]]:
    """Ranges of batch size, which meet at the geometric mean of the sizes that were judged."""
    ranges: list[list[int]] = []
    before = 0
    for batch, setting in best.items():
        if not ranges:
            ranges.append([1, _LARGEST_BATCH, setting.length])
        elif setting.length != ranges[-1][2]:
            ranges[-1][1] = end = int((before * batch) ** 0.5)
            ranges.append([end + 1, max(_LARGEST_BATCH, batch), setting.length])
        before = batch
    return ranges

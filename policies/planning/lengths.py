"""A drafter's lengths, and what one length says about the acceptance of another."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from operator import mul

from policies.settings import Setting

SCHEDULE = "num_speculative_tokens_per_batch_size"
ADAPTIVE = "enable_adaptive_verification"
UNDECLARED = "as_on_engine"  # the option that stands for a config which the gateway can't see

# The lengths of the published MI300X sweeps. A block of 16 holds 15 drafts.
_ONE_BY_ONE = (1, 2, 3, 4, 5, 6, 7)
_BY_BLOCK = (3, 7, 11, 15)
_BY_LOOKUP = (3, 5, 8)  # not published
_DECAY = 0.97  # of the chance of acceptance, for each position past those that were measured


def family(setting: Setting) -> Setting:
    """What settings have in common that differ only in length."""
    return replace(setting, length=0)


def name_among(setting: Setting, others: Iterable[Setting]) -> str:
    """The setting's label, with whatever tells it from the others of its method."""
    alike = [each for each in others if each.method == setting.method]
    name = setting.label
    if setting.drafter and any(each.drafter != setting.drafter for each in alike):
        name += f" ({setting.drafter})"
    if (engine := json.loads(setting.options).get(UNDECLARED)) and len(set(alike)) > 1:
        name += f" as on {engine}"
    if is_adaptive(setting) and not all(map(is_adaptive, alike)):
        name += " with adaptive verification"
    return name


def live_choices(settings: Iterable[Setting], in_use: Iterable[Setting] = ()) -> list[Setting]:
    """The settings for engines that choose their own lengths: one for each drafter.

    It may go as long as the longest of `settings`, unless it is `in_use` with another bound.
    """
    bounds: dict[Setting, int] = {}
    for setting in settings:
        if setting.speculates and not json.loads(setting.options).get(SCHEDULE):
            drafter = replace(family(setting), live=True)
            bounds[drafter] = max(bounds.get(drafter, 0), setting.length)
    bounds |= {family(setting): setting.length for setting in in_use}
    return [replace(drafter, length=length) for drafter, length in bounds.items()]


def is_adaptive(setting: Setting) -> bool:
    return bool(json.loads(setting.options).get(ADAPTIVE))


def with_adaptive_switched(setting: Setting) -> Setting:
    options = json.loads(setting.options)
    if not options.pop(ADAPTIVE, False):
        options[ADAPTIVE] = True
    return replace(setting, options=json.dumps(options, sort_keys=True))


def drafts_a_block(setting: Setting) -> bool:
    return setting.method in ("dflash", "dspark")


def looks_up(setting: Setting) -> bool:
    """Whether drafts come from earlier text, with no model."""
    return setting.method.startswith(("ngram", "suffix"))


def usual_lengths(setting: Setting) -> tuple[int, ...]:
    if looks_up(setting):
        return _BY_LOOKUP
    return _BY_BLOCK if drafts_a_block(setting) else _ONE_BY_ONE


def varies_with_load(setting: Setting) -> bool:
    options = json.loads(setting.options)
    return bool(setting.live or options.get(SCHEDULE) or options.get(ADAPTIVE))


def steady_positions(tokens_per_step: float, length: int) -> tuple[float, ...]:
    """Acceptance by position where only its sum is known: every position has the same chance."""
    low, high = 0.0, 1.0
    for _ in range(20):
        chance = (low + high) / 2
        if sum(accumulate([chance] * length, mul)) < tokens_per_step - 1:
            low = chance
        else:
            high = chance
    return tuple(accumulate([low] * length, mul))


def extended(per_position: Sequence[float], length: int) -> list[float]:
    """Acceptance by position, cut to `length`, or continued with the chance of its last ones."""
    shares = list(per_position[:length])
    last = list(pairwise([1.0, *per_position]))[-2:]
    reached = sum(before for before, _ in last)
    chance = min(sum(after for _, after in last) / reached, 1.0) if reached else 0.0
    while len(shares) < length:
        chance *= _DECAY
        shares.append(shares[-1] * chance if shares else 0.0)
    return shares

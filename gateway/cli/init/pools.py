"""Chooses the setting that each engine of a new pool starts with."""

from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

from engines.launch import catalog
from engines.launch.catalog import Target
from engines.launch.preflight.live import LIVE_KEY
from engines.launch.preflight.pool import check_launch
from gateway.cli.console import say
from policies.settings import Setting

PLAIN_FROM = 4  # engines; a smaller pool can't spare one as a baseline
SHORT_NGRAM = catalog.NGRAM.setting(3)  # as a draft that misses is paid for under load

_DSPARK_BLOCK = 7  # tokens; longer drafts were slower on average in the published runs
_UNMEASURED_LENGTH = 3  # which every drafter can reach, and which costs little under load


def best_of_each_method(target: Target) -> list[Setting]:
    """Each method at its best published length, the fastest first, and then the unmeasured."""
    best: dict[str, Setting] = {}
    for setting in target.speedups():
        best.setdefault(setting.method, setting)
    for method in target.methods:
        best.setdefault(method.name, method.setting(min(_UNMEASURED_LENGTH, max(method.lengths))))
    return list(best.values())


def starting_pool(target: Target, engines: int) -> list[Setting]:
    """At least half run the first choice, since an even mix usually loses to it.

    The rest give the gateway evidence on the other methods, and on not speculating.
    """
    ranked = [each for each in best_of_each_method(target) if each.method != catalog.NGRAM.name]
    if not ranked:
        return list(islice(cycle([Setting(), SHORT_NGRAM]), engines))
    plain = [Setting()] if engines >= PLAIN_FROM else []
    others = ranked[1 : 1 + engines // 2 - len(plain)] + plain
    return [ranked[0]] * (engines - len(others)) + others


def with_live_lengths(recipe: Target, pool: list[Setting], lengthen: bool = True) -> list[Setting]:
    """Each setting with its method's longest useful length, unless the checks object."""
    live = {}
    for setting in dict.fromkeys(each for each in pool if each.length):
        longest = setting.length
        if lengthen:
            longest = max(useful_lengths(recipe.method(setting.method) or catalog.NGRAM))
        launch = replace(recipe.launch(Path()), setting=replace(setting, length=longest, live=True))
        if hazards := [each for each in check_launch(launch) if each.key == LIVE_KEY]:
            cause = hazards[0].message.partition(";")[0]
            say(f"note: {setting.label} keeps a fixed length: {cause}")
        else:
            live[setting] = launch.setting
    return [live.get(each, each) for each in pool]


def useful_lengths(method: catalog.Method) -> list[int]:
    return [each for each in method.lengths if method.name != "dspark" or each <= _DSPARK_BLOCK]

"""Pools that someone might choose from the published figures."""

from collections.abc import Sequence
from itertools import cycle, islice

from engines import published
from engines.published import Measurement
from engines.simulator.profiles import vllm_method
from policies.settings import Setting


def ranked_settings(target: str, sweep: Sequence[Measurement] = ()) -> list[Setting]:
    """The published settings, from the highest mean speedup down."""
    ranked = published.mean_speedups(target, sweep)
    return [Setting(vllm_method(method), length) for method, length in ranked if length]


def drafters(target: str, engines: int, sweep: Sequence[Measurement] = ()) -> list[Setting]:
    """Each method at its best published length, then the next best settings."""
    ranked = ranked_settings(target, sweep)
    bests: dict[str, Setting] = {}
    for setting in ranked:
        bests.setdefault(setting.method, setting)
    return list(islice(cycle(dict.fromkeys([*bests.values(), *ranked])), engines))


def mixed(target: str, engines: int, sweep: Sequence[Measurement] = ()) -> list[Setting]:
    """One plain engine, and drafters."""
    return [Setting(), *drafters(target, engines - 1, sweep)]


def uniform(target: str, engines: int) -> list[Setting]:
    return ranked_settings(target)[:1] * engines

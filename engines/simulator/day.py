"""A made-up day, in which load runs from 1 to 256 requests an engine and back as the mix shifts."""

from typing import NamedTuple

from engines.simulator.reports import RunStats
from engines.simulator.simulation import Simulation
from policies.requests import CHAT, CODE, MATH, TOOL_USE

HOUR = 30.0  # simulated seconds, by default: several answers long

_NIGHT = {MATH: 0.5, CODE: 0.3, CHAT: 0.1, TOOL_USE: 0.1}
_MORNING = {MATH: 0.1, CODE: 0.5, CHAT: 0.1, TOOL_USE: 0.3}
_AFTERNOON = {MATH: 0.15, CODE: 0.2, CHAT: 0.25, TOOL_USE: 0.4}
_EVENING = {MATH: 0.1, CODE: 0.1, CHAT: 0.7, TOOL_USE: 0.1}


class Hour(NamedTuple):
    load: int  # users an engine, each with one request at a time
    mix: dict[str, float]


HOURS = (
    *(Hour(load, _NIGHT) for load in (2, 1, 1, 1, 2, 4)),
    *(Hour(load, _MORNING) for load in (8, 16, 32, 64, 128, 192)),
    *(Hour(load, _AFTERNOON) for load in (128, 192, 256, 256, 128, 64)),
    *(Hour(load, _EVENING) for load in (48, 64, 32, 16, 8, 4)),
)


def run_day(simulation: Simulation, hour: float = HOUR) -> list[RunStats]:
    """A report for each hour, which lasts `hour` simulated seconds."""
    reports = []
    for load, mix in HOURS:
        simulation.traffic.mix = mix
        simulation.set_users(load * len(simulation.slots))
        reports.append(simulation.run(seconds=hour))
    return reports

"""Situations for the planner, with exact evidence taken from the simulator's true parameters."""

from dataclasses import replace

from engines.simulator.profiles import profile
from policies.planning.evidence import Accepted, Evidence
from policies.planning.forecasts import Stream, Usage
from policies.planning.plans import PlannedEngine, Situation
from policies.requests import WORKLOADS, Label
from policies.settings import Setting

GEMMA = "google/gemma-4-26B-A4B-it"
DENSE = "google/gemma-4-31B-it"
PLAIN = Setting()
CONTEXT = 400


def mtp(length):
    return Setting("mtp", length)


def evidence(setting, batch, target=GEMMA, slower=1.0, **changes):
    truth = profile(target, setting)
    drafts = {name: truth.drafting(Label(name), setting.length) for name in WORKLOADS}
    step = truth.step_time(batch, batch * CONTEXT, stairs=False) * slower
    workloads = {
        name: Accepted(500, each.tokens_per_step, each.per_position)
        for name, each in drafts.items()
    }
    known = Evidence(setting, 2000, workloads, step, batch, CONTEXT, 0.0)
    return replace(known, **changes)


def situation(pool, candidates=(), load=32, seen=(), target=GEMMA, answered=1000, **changes):
    """`seen` has settings that ran earlier, or evidence that takes the place of the true."""
    batch = load / len(pool)
    known = {setting: evidence(setting, batch, target) for setting in pool}
    for each in seen:
        each = each if isinstance(each, Evidence) else evidence(each, batch, target)
        known[each.setting] = each
    return Situation(
        tuple(
            PlannedEngine(f"e{at}", setting, answered=answered) for at, setting in enumerate(pool)
        ),
        Usage(load, dict.fromkeys(WORKLOADS, Stream(0.25, 0, 300, CONTEXT))),
        tuple(known.values()),
        tuple(dict.fromkeys([*candidates, *pool])),
        **changes,
    )

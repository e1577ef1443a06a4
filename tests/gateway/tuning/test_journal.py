"""tuning.json: what the last release wrote opens, and so does whatever this one writes."""

import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from gateway.config import load_config
from gateway.tuning.journal import TuningJournal
from policies.planning.evidence import Tried
from policies.planning.tuner import Action, Decision
from policies.settings import Setting
from tests.support.gateways import policy, write_policy
from tests.support.situations import GEMMA, PLAIN, evidence, mtp

RELEASED = Path(__file__).parents[2] / "released" / "tuning.json"


def opened(folder):
    def warn(topic, message):
        assert message is None

    journal = TuningJournal(folder, warn)
    journal.load()
    return journal


def test_a_journal_of_the_last_release_opens_whole(tmp_path):
    shutil.copy(RELEASED, tmp_path)
    contents = policy([{"name": "b", "model": GEMMA}], launch={"args": "--time-scale 0.1"})
    (launch,) = load_config(write_policy(tmp_path, contents)).launches
    journal = opened(tmp_path)
    assert [e.decision.action for e in journal.decisions] == ["try", "roll_back", "try", "keep"]
    assert [step.setting for step in journal.history(launch)] == [mtp(4)]
    memory = journal.memory(f"{GEMMA} | 1 GPU", [launch])
    assert [each.setting for each in memory.evidence] == [PLAIN, mtp(4)]
    assert memory.has_failed(Setting("eagle3", 1), memory.rested_from)
    assert [(each.setting, each.kept) for each in memory.trials] == [(mtp(4), True)]


@pytest.mark.parametrize("absurd", [math.nan, math.inf, -1.0, 1e40, 2.0**200])
def test_no_figure_makes_a_journal_that_would_be_set_aside(tmp_path, absurd):
    journal, sound = opened(tmp_path), evidence(PLAIN, 8)
    memory = journal.memory("pool", [])
    fields = ("step", "batch", "context", "prefilled", "requests")
    memory.evidence = [sound, *(replace(sound, **{name: absurd}) for name in fields)]
    memory.note_trial(Tried(mtp(4), 1.0, absurd, kept=True))
    journal.memory("a name that is not text: \ud800", []).evidence = [sound]
    journal.record(Decision("b", Action.KEEP, PLAIN, mtp(4), "it won", {"gain": absurd}))
    assert journal.save(journal.snapshot())
    again = opened(tmp_path)
    assert again.memory("pool", []).evidence == [sound] and again.last.reason == "it won"

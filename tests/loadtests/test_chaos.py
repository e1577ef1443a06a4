"""A short chaos run, and proof that its checks can fail."""

import json
import subprocess
import sys

import pytest

from loadtests.chaos.faults import Fault
from loadtests.chaos.run import judge_level, judge_requests
from loadtests.chaos.traffic import Ending, SentRequest, judge
from loadtests.replicas_rig import find_redis
from tests.support.gateways import ROOT
from tests.support.programs import require

DONE, ERROR = b"data: [DONE]\n\n", b'data: {"error": {"code": "stream_cut"}}\n\n'


def says(*pieces):
    chunks = [{"choices": [{"delta": {"content": piece}}]} for piece in pieces]
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks).encode()


@pytest.mark.timeout(300)
def test_every_claim_holds_in_a_short_run():
    require(find_redis() or "redis-server")
    flags = ["--requests", "1200", "--rate", "60", "--pause", "0.5"]
    command = [sys.executable, "-m", "loadtests.chaos", *flags]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    for victim in ("engine", "Redis", "replica"):
        assert all(f"{victim} {action}" in run.stdout for action in ("kill", "freeze", "restart"))


@pytest.mark.parametrize(
    ("received", "ending"),
    [
        (says("a", "b") + DONE, Ending.COMPLETE),
        (says("a") + ERROR, Ending.CUT),
        (says("a") + ERROR + DONE, Ending.CUT),
        (says("a"), Ending.SILENT),
        (says("a", "b")[:-9], Ending.SILENT),
        (says("a") + DONE, Ending.WRONG),
        (says("a", "a") + ERROR, Ending.WRONG),
        (says("a") + ERROR + says("b") + DONE, Ending.WRONG),
    ],
)
def test_a_stream_is_judged_by_its_text_and_its_end(received, ending):
    assert judge(received, True, "ab") is ending


@pytest.mark.parametrize(
    ("record", "holds"),
    [
        (SentRequest(10, 11, Ending.SILENT, "victim"), [True, True]),
        (SentRequest(10, 11, Ending.SILENT, "steady", "a"), [False, False]),
        (SentRequest(30, 31, Ending.SILENT, "victim"), [False, False]),
        (SentRequest(10, 11, Ending.WRONG, "victim", "a"), [False, False]),
        (SentRequest(10, 11, Ending.REFUSED, "steady", "a"), [False, True]),
        (SentRequest(10, 11, Ending.CUT, "steady", "b"), [False, True]),
    ],
)
def test_only_a_fault_that_a_request_met_excuses_it(record, holds):
    faults = [Fault("kill", "replica", "victim", 10.5, 12), Fault("kill", "engine", "a", 10.5, 12)]
    cut = SentRequest(10, 11, Ending.CUT, "steady", "a")
    assert [claim.holds for claim in judge_requests([cut, record], faults)] == holds


def test_steady_growth_does_not_level_off():
    assert judge_level("memory", [100, 120, 130, 131, 130, 131]).holds
    assert not judge_level("memory", [100, 104, 108, 112, 116, 120]).holds
    assert not judge_level("series", [0] * 6).holds

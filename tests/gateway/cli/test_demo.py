import json
import shlex
import signal
import subprocess
from itertools import pairwise, takewhile
from operator import eq
from random import Random

import psutil
import pytest

from engines.emulator.options import Options
from engines.launch import catalog
from gateway.cli.demo.pool import demo_config, find_target
from gateway.cli.demo.prompts import draw_prompt
from gateway.cli.demo.transcripts import BadReply, Transcript
from gateway.cli.demo.users import Habits, User
from gateway.config.classifiers import load_classifier
from gateway.errors import UsageError
from policies.requests import WORKLOADS
from tests.support.captures import Capture
from tests.support.gateways import DRAFTGATE, GatewayProcess
from tests.support.programs import require
from tests.support.waiting import wait_for


def test_the_demo_learns_from_its_own_traffic_says_it_is_simulated_and_leaves_nothing(tmp_path):
    scratch, state = tmp_path / "scratch", tmp_path / "real-state"
    scratch.mkdir()
    (tmp_path / "engines.py").write_text("raise SystemExit('the user has a module of this name')")
    env = {"TMPDIR": str(scratch), "DRAFTGATE_STATE__DIRECTORY": str(state)}
    flags = ("--users", 8, "--engines", 2, "--time-scale", 0.05)
    with GatewayProcess(tmp_path, *flags, command=(DRAFTGATE, "demo"), env=env) as demo:

        def learned():
            engines = demo.state()["engines"]
            steps = [each["tokens_per_step"] for e in engines for each in e["workloads"].values()]
            return sum((each or 0) > 1.5 for each in steps) == len(WORKLOADS)

        wait_for(learned, 60)
        assert demo.state()["simulated"] is True
        assert "SIMULATED" in demo.log
        assert f"{demo.url}/dashboard" in demo.log
        curl = shlex.split(demo.log.partition(" curl ")[2].splitlines()[0])
        reply = subprocess.check_output([require("curl"), "-s", "--noproxy", "*", *curl], text=True)
        assert "x-draftgate-engine: sim-" in reply
        assert "Simulated text" in reply

        children = psutil.Process(demo.process.pid).children(recursive=True)
        assert demo.stop(signal.SIGINT) == 0
    assert children
    assert not [child for child in children if child.is_running()]
    assert not state.exists()
    assert not (tmp_path / "state").exists()
    assert not list(scratch.iterdir())


@pytest.mark.parametrize("target", catalog.TARGETS)
def test_every_target_has_a_pool_that_can_be_simulated(target, tmp_path):
    launches = demo_config(find_target(target), 4, 1, tmp_path).launches
    lengths = [Options(target, launch.setting).profile().length for launch in launches]
    assert [length > 0 for length in lengths] == [False, True, True, True]


def test_the_demo_can_launch_its_drafters_with_a_live_length(tmp_path):
    config = demo_config(find_target("gemma-4-31B-it"), 3, 1, tmp_path, live=True)
    settings = [(each.setting.label, each.setting.length) for each in config.launches]
    assert settings == [("plain", 0), ("dflash-live", 15), ("mtp-live", 4)]


def test_bad_flags_are_named(tmp_path):
    with pytest.raises(UsageError, match=r"no published figures for 'gpt'.*Qwen/Qwen3-8B"):
        find_target("gpt")
    with pytest.raises(UsageError, match=r"routing\.policy.*adaptive"):
        demo_config(find_target("qwen3-8b"), 4, 1, tmp_path, routing={"policy": "best"})


@pytest.mark.parametrize("workload", WORKLOADS)
def test_built_in_prompts_are_of_their_workload_and_share_no_prefix(workload):
    rng, classifier = Random(0), load_classifier()
    requests = [draw_prompt(workload, rng).request for _ in range(100)]
    assert sum(classifier.classify(each).workload == workload for each in requests) >= 85
    # What a chat template puts first.
    starts = sorted(json.dumps(each.get("tools") or each["messages"]) for each in requests)
    shared = [len(list(takewhile(bool, map(eq, *pair)))) for pair in pairwise(starts)]
    assert max(shared) < (100 if workload == "tool_use" else 40)


def read(name, cut=None):
    capture = Capture(name)
    transcript = Transcript(capture.request.get("stream", False))
    for byte in capture.body[:cut]:
        transcript.feed(bytes([byte]))
    return transcript.close(), transcript.tokens


def test_a_transcript_is_the_same_streamed_or_not():
    assert read("spec_chat") == read("spec_chat_stream_usage")
    assert read("spec_chat")[1] == 16


@pytest.mark.parametrize(
    ("name", "cut"),
    [
        ("midstream_kill9_api_server", None),
        ("midstream_kill9_engine_core", None),
        ("spec_chat_stream_usage", -8),
    ],
)
def test_a_stream_that_was_cut_is_not_taken_for_whole(name, cut):
    with pytest.raises(BadReply, match="cut stream"):
        read(name, cut)


def test_a_conversation_resends_its_history_and_answers_tool_calls():
    user = User(Habits("m", {"tool_use": 1}, multi_turn=1, turns=3), Random(0))
    call, text = read("spec_tool_auto_stream_usage")[0], read("spec_chat")[0]
    turns = [user.ask(answer).body["messages"] for answer in (None, call, text, text)]
    roles = [message["role"] for message in turns[2]]
    assert roles == ["user", "assistant", "tool", "assistant", "user"]
    assert turns[2][:3] == turns[1]
    assert turns[1][2]["tool_call_id"] == call["tool_calls"][0]["id"]
    assert json.loads(call["tool_calls"][0]["function"]["arguments"]) == {"city": "Paris"}
    assert len(turns[3]) == 1

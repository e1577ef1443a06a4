"""The gateway's side of the live draft length: detection, hints, caps and pins."""

import json

import pytest

from engines.emulator.options import Options
from engines.emulator.server import emulate
from engines.plugin import protocol
from engines.plugin.protocol import ACCEPTANCE, MAX_LENGTH
from engines.wire.lengths import parse_length
from policies.lengths.control import LengthControl
from policies.settings import Setting
from tests.support.captures import FOLDER, MODEL
from tests.support.gateways import CHAT, chat
from tests.support.scripted import answer
from tests.support.waiting import until

METRICS = (FOLDER / "spec_metrics.txt").read_bytes()
PLUGIN = protocol.metrics(LengthControl([0, 1, 2, 3]).status()).encode()
DFLASH = {"method": "dflash", "num_speculative_tokens": 7}
CAP = {"rules": [{"workloads": "tool_use", "max_length": 0}]}
TOOL_USE = {"x-draftgate-workload": "tool_use"}
FORGED = {ACCEPTANCE: 0.123, MAX_LENGTH: 2, "theirs": 1}


@pytest.fixture
def emulated(stack):
    def start(setting=None, **options):
        setting = setting or Setting("dflash", 7, live=True)
        options = Options(MODEL, setting, 0.002, "Qwen/Qwen3-8B", context=2048, **options)
        return stack.enter_async_context(emulate(options))

    return start


@pytest.fixture
async def live(engine):
    a = await engine()
    a.metrics = METRICS + PLUGIN
    return a


def pin(gateway, body, name="a"):
    return gateway.http.post(f"/admin/engines/{name}/length", content=body)


async def length(gateway, name="a"):
    return (await gateway.engines())[name]["length"]


async def test_every_engine_shows_its_length(engine, serve, emulated):
    fixed, unknown, plain = await engine(), await engine(), await engine()
    fixed.metrics = METRICS
    detected = {"url": (await emulated()).url, "speculative": DFLASH}
    gateway = await serve(detected, fixed, unknown, {"url": plain.url, "speculative": None})
    a, *others = (await gateway.engines()).values()
    assert (a["length"]["mode"], a["length"]["longest"]) == ("live", 7)
    assert (a["setting"], a["warnings"]) == ("dflash-live", [])
    shown = [(each["length"]["mode"], each["length"]["mean"]) for each in others]
    assert shown == [("fixed", 3), ("fixed", None), ("fixed", 0)]


async def test_a_pin_reaches_the_engine_and_other_replicas_until_it_is_released(serve, emulated):
    a = await emulated()
    first, second = await serve(a), await serve(a)

    async def second_sees(mode):
        return (await length(second))["mode"] == mode

    pinned = (await pin(first, '{"length": 3}')).json()["length"]
    assert (pinned["mode"], pinned["mean"], a.simulated.control.pinned) == ("pinned", 3, 3)
    reply = (await second.chat(max_tokens=60)).json()
    counts = reply["metrics"]["speculative_decoding"]
    assert counts["num_draft_tokens"] == 3 * counts["num_spec_steps"] > 0
    await until(lambda: second_sees("pinned"))
    assert (await pin(second, '{"length": null}')).json()["length"]["mode"] == "live"
    assert a.simulated.control.pinned is None


@pytest.mark.parametrize(
    "body",
    ["", "{}", "3", *(f'{{"length": {n}}}' for n in ('"3"', "true", -1, 2.5, 8, '3, "x": 1'))],
)
async def test_a_bad_length_is_refused_and_changes_nothing(serve, emulated, body):
    a = await emulated()
    reply = await pin(await serve(a), body)
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "invalid_length")
    assert a.simulated.control.pinned is None


async def test_an_engine_that_cannot_be_pinned_says_why(engine, serve, emulated):
    gone = await engine()
    without = await engine(answer({"detail": "Not Found"}, 404))
    gateway = await serve(without, await emulated(Setting(), plugin=True), gone)
    await gone.stop()
    replies = [await pin(gateway, '{"length": 0}', name) for name in "abcd"]
    assert [reply.status_code for reply in replies] == [409, 409, 502, 404]
    assert "does not run" in replies[0].text
    reason = (await length(gateway, "b"))["reason"]
    assert reason in replies[1].text and reason in (await gateway.engines())["b"]["warnings"][0]


async def test_clients_cannot_reach_the_plugins_route(serve, live):
    gateway = await serve(live)
    assert (await gateway.http.post(protocol.ROUTE, json={"length": 0})).status_code == 404
    assert not live.requests


async def test_a_request_carries_its_workloads_acceptance_once_that_is_known(serve, live):
    gateway = await serve(live, routing=CAP)
    await until(lambda: gateway.gateway.router.engines["a"].live)  # from the second probe on
    for _ in range(5):
        await gateway.chat(vllm_xargs=FORGED)
    await gateway.chat(headers=TOOL_USE, stream=True)
    first, *_, learned, capped = (each.json["vllm_xargs"] for each in live.requests)
    assert first == {"theirs": 1}
    assert learned == {"theirs": 1, ACCEPTANCE: pytest.approx(1, abs=0.1)}
    assert capped[MAX_LENGTH] == 0


async def test_a_rule_caps_the_length_in_the_engine(serve, emulated):
    gateway = await serve(await emulated(), routing=CAP)
    await pin(gateway, '{"length": 5}')
    drafted = []
    for headers in (TOOL_USE, None):
        metrics = (await gateway.chat(headers=headers, max_tokens=40)).json()["metrics"]
        drafted.append((metrics.get("speculative_decoding") or {}).get("num_draft_tokens", 0))
    assert drafted[0] == 0 < drafted[1]


async def test_hints_do_not_follow_a_request_to_an_engine_without_the_plugin(engine, serve, live):
    live.script, b = answer(b"", 502), await engine()
    routing = CAP | {"policy": "static", "weights": {"tool_use": {"a": 1}}}
    await (await serve(live, b, routing=routing)).chat(headers=TOOL_USE)
    assert live.requests[0].json["vllm_xargs"] == {MAX_LENGTH: 0}
    assert b.requests[0].json == chat()


BODY = json.dumps(chat(vllm_xargs=FORGED))
SPELLINGS = {
    "plain": BODY.encode(),
    "escaped": BODY.replace("_xargs", "\\u005fxargs").replace("gate_", "gat\\u0065_").encode(),
    "twice": BODY.replace("{", '{"vllm_xargs": {}, ', 1).encode(),
    "NaN": BODY.replace("{", '{"x": NaN, ', 1).encode(),
    "BOM": BODY.encode("utf-8-sig"),
    "UTF-16": BODY.encode("utf-16"),
    "large": BODY.replace("Hello", "word " * 200_000).encode(),
    "large UTF-32": BODY.replace("Hello", "wörd " * 50_000).encode("utf-32"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
async def test_a_clients_own_hints_are_dropped_in_every_spelling(engine, serve, live, spelling):
    b, body = await engine(), SPELLINGS[spelling]
    gateway = await serve(live, routing=CAP)
    await gateway.http.post(CHAT, content=body, headers=TOOL_USE)
    assert live.requests[0].json["vllm_xargs"] == {"theirs": 1, MAX_LENGTH: 0}
    assert live.requests[0].json["messages"] == json.loads(body)["messages"]
    await (await serve(b)).http.post(CHAT, content=body)
    assert b.requests[0].json["vllm_xargs"] == {"theirs": 1}


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/responses", "/v1/messages", "/tokenize"])
async def test_a_clients_own_hints_are_dropped_on_every_route(serve, live, path):
    await (await serve(live)).http.post(path, content=BODY)
    assert live.requests[0].json["vllm_xargs"] == {"theirs": 1}


def test_figures_of_the_plugin_that_cannot_be_true_are_unknown():
    lines = ["draft_length NaN", "max_draft_length 1e9", "draft_latency_seconds -1"]
    lines += ['step_time_seconds{length="1"} +Inf', 'step_time_seconds{length="2"} 0.02']
    lines.insert(0, 'info{mode="live",reason=""} 1')
    status = parse_length("".join(f"\n{protocol.PREFIX}{line}" for line in lines).encode())
    assert (status.mode, status.mean, status.longest) == ("live", None, None)
    assert (status.draft_latency, status.step_times) == (None, {2: 0.02})

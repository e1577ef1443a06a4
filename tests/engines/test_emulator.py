import asyncio
import json
import sys
import time
from dataclasses import replace

import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from engines.emulator.options import Options
from engines.emulator.server import emulate
from engines.launch.command import Launch
from engines.launch.process import LaunchError, free_port, local_url, running
from engines.plugin import install, protocol
from engines.plugin.graphs import SCHEDULE_KEY
from engines.wire.feedback import Exchange, decode, outcome_of
from engines.wire.metrics import parse_counters
from policies.requests import Label, Source
from policies.settings import Setting
from tests.support.captures import FOLDER, MODEL, Capture
from tests.support.gateways import CHAT, chat
from tests.support.waiting import until

TARGET = "Qwen/Qwen3-8B"
DRAFTING = Setting("dflash", 3)
COMMAND = (sys.executable, "-m", "engines.emulator")


@pytest.fixture
def start(stack):
    async def start(setting=DRAFTING, time_scale=0.002, **options):
        engine = await stack.enter_async_context(
            emulate(Options(MODEL, setting, time_scale, TARGET, context=2048, **options))
        )
        client = httpx.AsyncClient(base_url=engine.url, verify=False, trust_env=False, timeout=30)
        return engine, await stack.enter_async_context(client)

    return start


def shape(value):
    """The keys, in order and at every depth, and whether each value is null."""
    if isinstance(value, dict):
        return [(key, shape(each)) for key, each in value.items()]
    if isinstance(value, list):
        return [shape(each) for each in value if isinstance(each, dict)]
    return value is None


def events(body):
    *chunks, last = [line[6:] for line in body.split(b"\n\n") if line]
    assert last == b"[DONE]"
    return [json.loads(chunk) for chunk in chunks]


def shapes(body):
    """Of a stream's events, with each run of like ones counted once."""
    found = [shape(event) for event in events(body)]
    return [each for before, each in zip([None, *found], found, strict=False) if each != before]


def text_of(reply):
    return reply.json()["choices"][0]["message"]["content"]


@pytest.mark.parametrize(
    "name",
    [
        "nospec_chat",
        "spec_chat",
        "spec_chat_n2",
        "spec_chat_one_token",
        "spec_completions",
        "spec_completions_two_prompts",
        "spec_logit_bias",
        "nospec_logit_bias",
        "err_bad_param_type",
        "err_context_too_long_stream",
        "err_stream_options_without_stream",
    ],
)
async def test_a_reply_has_the_status_and_fields_of_the_real_one(start, name):
    capture = Capture(name)
    _, http = await start(Setting() if name.startswith("nospec") else DRAFTING)
    request = capture.request
    if "too_long" in name:
        request["messages"] *= 2  # its tokens are shorter than the four bytes assumed here
    reply = await http.post(capture.path, json=request)
    assert reply.status_code == capture.status
    assert shape(reply.json()) == shape(json.loads(capture.body))


@pytest.mark.parametrize(
    "name",
    [
        "nospec_chat_stream_usage",
        "spec_chat_stream",
        "spec_chat_stream_usage",
        "spec_chat_stream_continuous_token_ids",
        "spec_completions_stream_usage",
        "spec_logit_bias_stream",
    ],
)
async def test_a_stream_has_the_events_of_the_real_one(start, name):
    capture = Capture(name)
    plain = name.startswith("nospec")
    _, http = await start(Setting() if plain else DRAFTING)
    ends_by_itself = {"simulated": {"output_tokens": 16}} if plain else {}
    reply = await http.post(capture.path, json=capture.request | ends_by_itself)
    assert reply.headers["content-type"] == "text/event-stream; charset=utf-8"
    assert shapes(reply.content) == shapes(capture.body)


async def test_a_stop_string_ends_the_answer_and_leaves_out_acceptance(start):
    _, http = await start()
    whole = text_of(await http.post(CHAT, json=chat(temperature=0)))
    stop = whole[40:52]
    reply = await http.post(CHAT, json=chat(temperature=0, stop=[stop]))
    assert text_of(reply) == whole.partition(stop)[0]
    assert shape(reply.json()) == shape(json.loads(Capture("spec_chat_stop_string").body))


async def test_greedy_text_is_the_same_on_every_setting_streamed_or_not(start):
    texts = set()
    for setting in (Setting(), DRAFTING, Setting("ngram", 8)):
        _, http = await start(setting)
        texts.add(text_of(await http.post(CHAT, json=chat(temperature=0))))
        stream = await http.post(CHAT, json=chat(temperature=0, stream=True))
        deltas = [event["choices"][0]["delta"] for event in events(stream.content)]
        texts.add("".join(delta.get("content", "") for delta in deltas))
    assert len(texts) == 1
    assert text_of(await http.post(CHAT, json=chat("Other", temperature=0))) not in texts


async def test_acceptance_follows_the_stated_truth_and_not_the_gateways_header(start):
    engine, http = await start(Setting("dflash", 7))

    async def tokens_per_step(workload):
        truth, header = {"workload": workload, "output_tokens": 600}, "x-draftgate-workload"
        bodies = [chat(str(number), temperature=0, simulated=truth) for number in range(12)]
        replies = await asyncio.gather(
            *(http.post(CHAT, json=body, headers={header: "code"}) for body in bodies)
        )
        outcomes = [outcome_of(decode(reply.content), Exchange(60)) for reply in replies]
        assert {outcome.source for outcome in outcomes} == {Source.REPLY}
        return 599 * len(outcomes) / sum(outcome.steps for outcome in outcomes)

    profile = engine.simulated.profile
    for stated, true in (("math", "math"), ("chat", "chat"), (None, "chat")):
        expected = profile.tokens_per_step(Label(true))
        assert await tokens_per_step(stated) == pytest.approx(expected, rel=0.15)
    await http.post("/emulator", json={"health": 0.1})
    assert await tokens_per_step("math") < 1.6


async def test_a_stream_has_one_chunk_a_step_and_takes_the_time_that_it_reports(start):
    _, http = await start(time_scale=0.2)
    began = time.monotonic()
    usage = {"include_usage": True}
    body = chat(stream=True, stream_options=usage, max_tokens=40, ignore_eos=True)
    _role, _first, *steps, last = events((await http.post(CHAT, json=body)).content)
    assert len(steps) == last["metrics"]["speculative_decoding"]["num_spec_steps"]
    assert 0 < last["metrics"]["generation_time_ms"] / 1000 < time.monotonic() - began


async def test_feedback_is_sent_only_when_its_flags_are_on(start):
    _, http = await start(timings=False, acceptance=False)
    assert (await http.post(CHAT, json=chat())).json()["metrics"] is None


async def test_the_official_sdk_assembles_a_streamed_tool_call(start):
    engine, _ = await start()
    tools = Capture("spec_tool_auto_stream_usage").request["tools"]
    async with (
        openai.AsyncOpenAI(base_url=f"{engine.url}/v1", api_key="none") as sdk,
        sdk.chat.completions.stream(**chat(tools=tools, temperature=0)) as stream,
    ):
        choice = (await stream.get_final_completion()).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert list(json.loads(call.function.arguments)) == ["city"]


async def test_metrics_add_up_under_vllms_names_and_a_repeated_prompt_is_cached(start):
    _, http = await start(cached_tokens=True)
    body = chat("word " * 400, max_tokens=50, ignore_eos=True)
    first, second = [(await http.post(CHAT, json=body)).json() for _ in range(2)]
    assert first["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] > 450

    page = await http.get("/metrics")
    counters = parse_counters(page.content)
    counts = [each["metrics"]["speculative_decoding"] for each in (first, second)]
    assert counters.generated == 100
    assert counters.acceptance.accepted == sum(each["num_accepted_draft_tokens"] for each in counts)
    real = (FOLDER / "spec_metrics.txt").read_text()
    for family in text_string_to_metric_families(page.text):
        assert f"\n{family.samples[0].name}" in real


@pytest.mark.parametrize("stream", [False, True])
async def test_a_request_is_dropped_when_its_client_leaves(start, stream):
    engine, http = await start(time_scale=1, batch_limit=1)
    body = chat(stream=stream, max_tokens=2000, ignore_eos=True)
    requests = [asyncio.create_task(http.post(CHAT, json=body)) for _ in range(2)]
    await until(lambda: engine.simulated.running and engine.simulated.waiting)
    for request in requests:
        request.cancel()
    await until(lambda: not engine.simulated.busy)
    assert engine.simulated.counters().finished == 0


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b'{"model": ', 400),
        (b"[]", 400),
        (b"{}", 400),
        (chat(model="other"), 404),
        (chat(temperature=-1), 400),
        (chat(max_tokens=0), 400),
        (chat(max_tokens=5000), 400),
        (chat("word " * 400, max_tokens=2000), 400),
    ],
)
async def test_a_bad_request_gets_an_error(start, body, status):
    _, http = await start()
    reply = await http.post(CHAT, content=body if isinstance(body, bytes) else json.dumps(body))
    assert reply.status_code == reply.json()["error"]["code"] == status


async def test_it_is_launched_as_vllm_is_and_ignores_unknown_flags(tmp_path):
    args = ("--dtype", "float32", "--enforce-eager", "--time-scale", "0.01")
    launch = Launch("a", TARGET, tmp_path / "log", DRAFTING, COMMAND, args, api_key="secret")
    port = free_port()
    async with (
        running(launch, port),
        httpx.AsyncClient(base_url=local_url(port), verify=False, trust_env=False) as http,
    ):
        assert (await http.get("/v1/models")).status_code == 401
        http.headers["authorization"] = "Bearer secret"
        reply = await http.post(CHAT, json=chat(model=TARGET))
        assert reply.json()["metrics"]["speculative_decoding"]["num_spec_tokens"] == 3


async def test_a_model_without_published_figures_is_refused_at_the_start(tmp_path):
    with pytest.raises(LaunchError) as refusal:
        async with running(Launch("a", "other", tmp_path / "log", command=COMMAND), free_port()):
            pass
    assert "no published figures for 'other'" in refusal.value.log_tail


async def test_with_the_plugins_flags_its_length_can_be_read_capped_and_pinned(tmp_path):
    plan = install.capture_plan(3, 8)
    setting = replace(DRAFTING, options=json.dumps({SCHEDULE_KEY: plan.schedule}))
    args = (*install.FLAGS, *plan.flags, "--time-scale", "0.002")
    port = free_port()
    async with (
        running(Launch("a", TARGET, tmp_path / "log", setting, COMMAND, args), port),
        httpx.AsyncClient(base_url=local_url(port), verify=False, trust_env=False) as http,
    ):

        async def drafted_a_step(**fields):
            reply = await http.post(CHAT, json=chat(model=TARGET, **fields))
            counts = reply.json()["metrics"]["speculative_decoding"]
            return counts["num_draft_tokens"] / counts["num_spec_steps"]

        assert (await http.get(protocol.ROUTE)).json()["mode"] == "live"
        assert (await http.post(protocol.ROUTE, json={"length": 9})).status_code == 400
        assert (await http.post(protocol.ROUTE, json={"length": 2})).json()["mode"] == "pinned"
        assert await drafted_a_step() == 2
        assert await drafted_a_step(vllm_xargs={protocol.MAX_LENGTH: 1}) == 1
        assert 'draftgate_plugin_info{mode="pinned"' in (await http.get("/metrics")).text


async def test_the_plugins_route_is_absent_without_it_and_fixed_on_a_plain_engine(start):
    (_, stock), (_, plain) = await start(), await start(Setting(), plugin=True)
    assert (await stock.get(protocol.ROUTE)).status_code == 404
    assert (await plain.post(protocol.ROUTE, json={"length": 0})).status_code == 409

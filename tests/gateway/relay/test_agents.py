"""/v1/messages and /v1/responses, as coding agents use them, through the official SDKs."""

import json

import anthropic
import pytest

from engines.emulator.options import Options
from engines.emulator.server import emulate
from engines.wire.dialects import MESSAGES
from gateway.monitoring.request_log import entry_of
from gateway.relay.sizes import size_of
from policies.requests import Source
from policies.settings import Setting
from tests.support.captures import MODEL, Capture
from tests.support.gateways import chat
from tests.support.waiting import until

TARGET = "google/gemma-4-31B-it"
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
TRUTH = {"extra_body": {"simulated": {"output_tokens": 60}, "temperature": 0}}
ASK = [{"role": "user", "content": "Read it."}]


@pytest.fixture
async def emulator(stack):
    return await stack.enter_async_context(emulate(Options(TARGET, Setting("mtp", 3), 0.02)))


def claude(gateway, key="none"):
    return anthropic.AsyncAnthropic(base_url=gateway.url, api_key=key, max_retries=0)


def turn(number, header):
    """As Claude Code sends it: a new header, and the cache mark on the last message."""
    system = [{"type": "text", "text": "You are an agent. " * 40, "cache_control": {}}]
    messages = [
        {"role": ("user", "assistant")[at % 2], "content": f"Message {at}. " * 50}
        for at in range(2 * number + 1)
    ]
    marked = {"type": "text", "text": messages[-1]["content"], "cache_control": {}}
    messages[-1]["content"] = [marked]
    if header:
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cch={7**number};"}
        system.insert(0, billing)
        messages.insert(1, {"role": "system", "content": [billing]})
    return {"model": MODEL, "system": system, "messages": messages}


def test_a_turn_repeats_the_prefixes_of_the_one_before_whatever_its_billing_header():
    for number in range(1, 6):
        before, now = (size_of(turn(at, True), MESSAGES, 0) for at in (number - 1, number))
        assert before.prefixes[-1] in now.prefixes
        assert now == size_of(turn(number, False), MESSAGES, 0)


@pytest.mark.parametrize("api", ["messages", "responses"])
async def test_a_real_engines_stream_gives_its_ttft_and_steps(engine, serve, api):
    capture = Capture(f"spec_{api}_stream")
    gateway = await serve(await engine(lambda exchange: exchange.stream(capture.events)))
    await gateway.http.post(f"/v1/{api}", json=capture.request)
    await until(lambda: gateway.ended)
    (call,) = gateway.ended
    assert (call.outcome.output_tokens, call.outcome.steps) == (16, 4)
    assert call.outcome.source is Source.CHUNKS
    assert 0 < entry_of(call).first_token_time <= entry_of(call).duration


async def test_the_gateways_own_errors_have_anthropics_shape(engine, serve):
    keys = [{"name": "app", "key": "k", "requests_per_minute": 1}]
    gateway = await serve(await engine(), auth={"api_keys": keys})

    async def error_of(key, **fields):
        with pytest.raises(anthropic.APIStatusError) as raised:
            await claude(gateway, key).messages.create(**chat(max_tokens=5) | fields)
        assert raised.value.body["type"] == "error"
        return raised.value.status_code, raised.value.body["error"]["type"]

    assert await error_of("wrong") == (401, "authentication_error")
    assert await error_of("k", model="nope") == (404, "not_found_error")
    await gateway.chat(headers={"x-api-key": "k"})
    assert await error_of("k") == (429, "rate_limit_error")
    assert (await gateway.http.post("/v1/messages/batches")).json()["type"] == "error"


async def test_a_tool_loop_on_the_emulators_messages(emulator, serve):
    gateway = await serve(emulator, routing={"aliases": {"claude-*": TARGET}})
    sdk, tools = claude(gateway), [{"name": "read", "input_schema": SCHEMA}]
    request = {"model": "claude-x", "messages": ASK, "tools": tools}
    counted = await sdk.beta.messages.count_tokens(**request)
    whole = await sdk.messages.create(**request, max_tokens=99, **TRUTH)
    async with sdk.messages.stream(**request, max_tokens=99, **TRUTH) as stream:
        (call,) = (await stream.get_final_message()).content
    assert (whole.stop_reason, call.name, call.input) == (
        "tool_use",
        "read",
        whole.content[0].input,
    )
    assert counted.input_tokens == whole.usage.input_tokens + (
        whole.usage.cache_read_input_tokens or 0
    )
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "A file."}
    request["messages"] = [
        *ASK,
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [result]},
    ]
    async with sdk.messages.stream(**request, max_tokens=99, **TRUTH) as stream:
        assert (await stream.get_final_text()).startswith("Simulated")
    await until(lambda: len(gateway.ended) == 4)
    assert gateway.ended[2].outcome.steps is None  # a tool parser merges steps
    assert 15 <= gateway.ended[3].outcome.steps < 59


async def test_a_tool_loop_on_the_emulators_responses(emulator, serve):
    gateway = await serve(emulator)
    sdk, tools = gateway.sdk(), [{"type": "function", "name": "read", "parameters": SCHEMA}]
    request = {"model": TARGET, "input": ASK, "tools": tools, **TRUTH}
    async with sdk.responses.stream(**request) as stream:
        (call,) = (await stream.get_final_response()).output
    assert call.arguments == (await sdk.responses.create(**request)).output[0].arguments
    request["input"] = [*ASK, {"type": "function_call_output", "call_id": "c", "output": "A file."}]
    async with sdk.responses.stream(**request) as stream:
        response = await stream.get_final_response()
    await until(lambda: len(gateway.ended) == 3)
    first, _, last = (each.outcome for each in gateway.ended)
    assert (first.steps, response.output_text[:9]) == (None, "Simulated")
    assert 15 <= last.steps < 59
    assert last.decode_time == pytest.approx(response.metrics["generation_time_ms"] / 1000)


@pytest.mark.parametrize("stream", [False, True])
async def test_responses_are_captured_unseen_by_the_client(emulator, serve, tmp_path, stream):
    gateway = await serve(emulator, capture={"directory": str(tmp_path / "kept"), "sample": 1})
    request = {
        "model": TARGET,
        "input": ASK,
        "stream": stream,
        "store": False,
        "max_output_tokens": 9,
    }
    for headers in ({}, {"x-draftgate-capture": "always"}):
        reply = await gateway.http.post("/v1/responses", json=request, headers=headers)
        assert '"input_messages":null,"output_messages":null' in reply.text
        assert "raw_message_tokens" not in reply.text
    counts = gateway.gateway.recorder.counts
    await until(lambda: counts["captured"])
    (record,) = (json.loads(each.read_text()) for each in (tmp_path / "kept").rglob("*.jsonl"))
    assert (counts["opted_out"], len(record["token_ids"]), record["request"]["input"]) == (
        1,
        9,
        ASK,
    )

"""The official SDKs, through the gateway, on real engines."""

import http.client
import json

import anthropic
import httpx
import openai
import pytest

from engines.wire.metrics import parse_counters
from tests.support.captures import MODEL, Capture
from tests.support.gateways import CHAT, chat
from tests.support.waiting import until, wait_for

FOX = "The quick brown fox jumps over the lazy dog near the quiet river bank."
REPEAT = f"Repeat this exactly.\n{FOX}"
GREEDY = {"temperature": 0, "max_tokens": 24}


@pytest.fixture
def sdk(pool):
    with openai.OpenAI(base_url=f"{pool.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.mark.parametrize("text", [REPEAT, "Name three colours.", "What is 17 + 25? 用中文回答"])
def test_a_greedy_answer_equals_a_direct_calls(pool, sdk, text):
    direct = httpx.post(
        pool.engines()["plain"]["url"] + CHAT, json=chat(text, **GREEDY), timeout=120
    )
    expected = direct.json()["choices"][0]["message"]["content"]
    assert (
        sdk.chat.completions.create(**chat(text, **GREEDY)).choices[0].message.content == expected
    )
    # Indexing each chunk's choices is what fails in clients that get a usage chunk unasked.
    stream = sdk.chat.completions.create(**chat(text, **GREEDY), stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == expected


async def test_the_async_client_streams_and_gets_the_usage_that_it_asks_for(pool):
    async with openai.AsyncOpenAI(base_url=f"{pool.url}/v1", api_key="none") as sdk:
        assert [model.id async for model in sdk.models.list()] == [MODEL]
        reply = await sdk.chat.completions.create(**chat(REPEAT, **GREEDY))
        stream = await sdk.chat.completions.create(
            **chat(REPEAT, **GREEDY), stream=True, stream_options={"include_usage": True}
        )
        *tokens, last = [chunk async for chunk in stream]
    assert "".join(chunk.choices[0].delta.content or "" for chunk in tokens) == FOX
    assert last.usage.completion_tokens == reply.usage.completion_tokens


def test_completions(sdk):
    request = Capture("spec_completions").request
    text = sdk.completions.create(**request).choices[0].text
    assert text.startswith(" three four one two")
    assert (
        "".join(c.choices[0].text for c in sdk.completions.create(**request, stream=True)) == text
    )


def test_tool_calls(sdk):
    request = Capture("spec_tool_auto_stream_usage").request
    del request["stream"], request["stream_options"]
    raw = sdk.chat.completions.with_raw_response.create(**request)
    assert raw.headers["x-draftgate-workload"] == "tool_use"
    function = raw.parse().choices[0].message.tool_calls[0].function
    assert (function.name, json.loads(function.arguments)) == ("get_weather", {"city": "Paris"})
    stream = sdk.chat.completions.create(**request, stream=True)
    calls = [call for chunk in stream for call in chunk.choices[0].delta.tool_calls or ()]
    assert json.loads("".join(call.function.arguments or "" for call in calls)) == {"city": "Paris"}


def test_json_schema(sdk):
    city = {"properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
    schema = {"name": "place", "schema": {"type": "object", "additionalProperties": False, **city}}
    reply = sdk.chat.completions.create(
        **chat("What is the capital of France?", **GREEDY),
        response_format={"type": "json_schema", "json_schema": schema},
    )
    assert json.loads(reply.choices[0].message.content)["city"] in ("Paris", "Rome")


@pytest.mark.parametrize("stream", [False, True])
def test_errors_raise_as_they_do_without_the_gateway(sdk, stream):
    with pytest.raises(openai.NotFoundError, match=MODEL):
        sdk.chat.completions.create(**chat(model="nope"), stream=stream)
    with pytest.raises(openai.BadRequestError, match="temperature"):
        sdk.chat.completions.create(**chat(temperature=-1), stream=stream)
    with pytest.raises(openai.BadRequestError, match="maximum context length is 2048"):
        sdk.chat.completions.create(**chat("a " * 3000), stream=stream)


@pytest.mark.parametrize("stream", [False, True])
async def test_logit_bias_finds_the_plain_engine(pool, serve, stream):
    routing = {"policy": "static", "weights": {"chat": {"ngram-3": 1}}}
    gateway = await serve(*pool.entries(), routing=routing, limits={"probe_interval": 1})
    await gateway.status_of("plain", "up")
    await gateway.status_of("ngram-3", "up")
    reply = await gateway.chat(max_tokens=4, logit_bias={"504": -100}, stream=stream)
    assert (reply.status_code, reply.headers["x-draftgate-engine"]) == (200, "plain")
    assert '"error"' not in reply.text


def test_responses(sdk):
    request = {"model": MODEL, "input": REPEAT, "temperature": 0, "max_output_tokens": 24}
    assert sdk.responses.create(**request).output_text == FOX
    assert list(sdk.responses.create(**request, stream=True))[-1].response.output_text == FOX


def test_messages(pool):
    claude = anthropic.Anthropic(base_url=pool.url, api_key="none", max_retries=0)
    request = chat(REPEAT, max_tokens=24, extra_body={"temperature": 0})
    assert claude.messages.create(**request).content[0].text == FOX
    with claude.messages.stream(**request) as stream:
        assert "".join(stream.text_stream) == FOX


def test_count_tokens_leaves_out_claude_codes_billing_header(pool):
    claude = anthropic.Anthropic(base_url=pool.url, api_key="none", max_retries=0)
    system = [{"type": "text", "text": "Be brief."}]
    billing = {"type": "text", "text": "x-anthropic-billing-header: cch=1f3a9;"}
    counts = [
        claude.beta.messages.count_tokens(**chat(REPEAT), system=each).input_tokens
        for each in (system, [billing, *system])
    ]
    assert counts[0] == counts[1] > 16


def test_batched_chat_and_version(pool):
    batch = chat(**GREEDY) | {"messages": [chat(REPEAT)["messages"]] * 2}
    choices = httpx.post(f"{pool.url}{CHAT}/batch", json=batch, timeout=120).json()["choices"]
    assert [each["message"]["content"] for each in choices] == [FOX, FOX]
    assert httpx.get(f"{pool.url}/version").json()["version"].startswith("0.32")


async def test_agents_streams_show_the_steps_that_the_engine_counts(pool, serve):
    entry = next(each for each in pool.entries() if each["name"] == "ngram-3")
    keys = [{"name": "batch", "key": "k", "priority": 10}]  # an engine without priorities takes it
    gateway = await serve(entry, routing={"aliases": {"agent": MODEL}}, auth={"api_keys": keys})
    await until(lambda: gateway.gateway.fleet.ready)
    claude = anthropic.AsyncAnthropic(base_url=gateway.url, api_key="k", max_retries=0)
    request, sdk = chat(REPEAT, model="agent", max_tokens=24), gateway.sdk("k")
    await sdk.chat.completions.create(**request, temperature=0)
    async with claude.messages.stream(**request, extra_body={"temperature": 0}) as stream:
        assert await stream.get_final_text() == FOX
    async with sdk.responses.stream(model="agent", input=REPEAT, temperature=0) as stream:
        assert (await stream.get_final_response()).output_text == FOX
    await until(lambda: len(gateway.ended) == 3)
    counted, *streamed = (call.outcome for call in gateway.ended)
    for outcome in streamed:
        # A stalled server merges events, which can only lower the count.
        assert 0 < outcome.steps <= counted.steps + 1 < outcome.output_tokens / 2
        assert outcome.prefill_time and outcome.decode_time


def test_tokenize_and_detokenize(pool):
    tokens = httpx.post(f"{pool.url}/tokenize", json={"model": MODEL, "prompt": FOX}).json()[
        "tokens"
    ]
    reply = httpx.post(f"{pool.url}/detokenize", json={"model": MODEL, "tokens": tokens})
    assert reply.json()["prompt"] == FOX


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_stops_the_engines_work(pool, stream):
    def total(field):
        return sum(
            getattr(parse_counters(httpx.get(f"{url}/metrics").content), field) for url in urls
        )

    urls = [engine["url"] for engine in pool.engines().values()]
    before = total("generated")
    client = http.client.HTTPConnection(pool.url.removeprefix("http://"))
    request = chat("Tell a story.", max_tokens=1900, ignore_eos=True, stream=stream)
    client.request("POST", CHAT, json.dumps(request), {"content-type": "application/json"})
    wait_for(lambda: total("generated") > before)
    client.close()
    wait_for(lambda: not any(engine["in_flight"] for engine in pool.engines().values()))
    wait_for(lambda: not total("running"))
    assert total("generated") - before < 950

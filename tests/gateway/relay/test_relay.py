"""The engine gets the client's request, and the client gets the engine's reply."""

import asyncio
import json

import pytest

from engines.wire.client import Client
from tests.support.captures import MODEL, Capture
from tests.support.gateways import CHAT, chat
from tests.support.scripted import answer, as_vllm, hang, replay
from tests.support.waiting import until

ODD = (
    '{ "zeta": 123456789012345678901234567890, "model":"%s", "tiny": 1.0E-400, "nan": NaN,\n'
    '"messages": [{"role": "narrator", "content": "\\ud800 \\u0000 é \u2028 👩‍👩‍👧"}],'
    '"tools": [{"z": 1, "a": 2}], "stream": %s }\r\n'
)


async def test_a_body_reaches_the_engine_byte_for_byte(engine, serve):
    a = await engine()
    gateway = await serve(a)
    body = (ODD % (MODEL, "false")).encode()
    assert (await gateway.http.post(CHAT + "?api-version=1", content=body)).status_code == 200
    assert (a.requests[0].path, a.requests[0].body) == (CHAT + "?api-version=1", body)


async def test_a_streamed_body_gains_only_the_request_for_usage(engine, serve):
    a = await engine()
    gateway = await serve(a)
    body = (ODD % (MODEL, "true")).encode()
    await gateway.http.post(CHAT, content=body)
    assert a.requests[0].body == body[:-3] + b',"stream_options":{"include_usage":true}}'


@pytest.mark.parametrize("messages", [None, 7, "hi", [None, 3], [{"content": {"a": []}}]])
async def test_a_request_that_the_classifier_cannot_read_is_chat(engine, serve, messages):
    gateway = await serve(await engine())
    reply = await gateway.chat(messages=messages, max_tokens="many", n=[], temperature={})
    assert (reply.status_code, reply.headers["x-draftgate-workload"]) == (200, "chat")


@pytest.mark.parametrize(
    "name",
    [
        "spec_chat",
        "spec_chat_n2",
        "spec_logprobs",
        "spec_chat_stream_usage",
        "spec_chat_n2_stream_usage",
        "spec_chat_stream_continuous_token_ids",
        "spec_tool_auto_stream_usage",
        "spec_completions_two_prompts",
        "spec_completions_stream_usage",
        "spec_messages",
        "spec_messages_stream",
        "spec_responses",
        "spec_responses_stream",
        "err_bad_param_type",
        "err_context_too_long_stream",
        "err_stream_options_without_stream",
        "midstream_kill9_engine_core",
    ],
)
async def test_a_captured_exchange_passes_unchanged(engine, serve, name):
    capture, a = Capture(name), await engine(replay(name))
    gateway = await serve(a)
    reply = await gateway.http.post(capture.path, json=capture.request)
    assert (reply.status_code, reply.content) == (capture.status, capture.body)
    assert reply.headers["x-draftgate-engine"] == "a"
    assert a.requests[0].json == capture.request
    await until(gateway.idle)


@pytest.mark.parametrize(
    "options",
    [None, {}, {"include_usage": False}, {"continuous_usage_stats": True, "other": 1}],
)
async def test_usage_never_reaches_a_client_that_did_not_ask(engine, serve, options):
    a = await engine()
    gateway = await serve(a)
    reply = await gateway.chat(stream=True, stream_options=options, last=1)
    assert reply.content == Capture("spec_chat_stream_usage").without_usage
    sent = a.requests[0].json
    assert list(sent) == ["model", "messages", "stream", "stream_options", "last"]
    assert sent["stream_options"]["include_usage"] is True
    assert not sent["stream_options"].get("continuous_usage_stats")
    assert sent["stream_options"].get("other") == (options or {}).get("other")


async def test_a_stream_split_into_single_bytes_arrives_whole(engine, serve):
    capture = Capture("spec_chat_stream_usage")
    gateway = await serve(await engine(lambda x: x.stream(bytes([b]) for b in capture.body)))
    assert (await gateway.chat(stream=True)).content == capture.without_usage


async def test_each_event_arrives_before_the_engine_sends_the_next(engine, serve):
    events, received = Capture("spec_chat_stream").events, asyncio.Queue()

    async def lockstep(exchange):
        await exchange.begin_stream()
        for event in events:
            await exchange.chunk(event)
            await received.get()
        await exchange.chunk(b"")

    gateway = await serve(await engine(lockstep))
    pieces = []
    async with gateway.http.stream("POST", CHAT, json=chat(stream=True)) as reply:
        async for piece in reply.aiter_raw():
            pieces.append(piece)
            received.put_nowait(None)
    assert pieces == events


async def test_headers_pass_both_ways_but_credentials_do_not(engine, serve):
    a = await engine(lambda x: x.reply({"id": "1"}, headers="x-engine-note: kept\r\n"))
    gateway = await serve(a)
    headers = {
        "traceparent": "00-1-2-01",
        "x-request-id": "mine",
        "x-draftgate-workload": "Tool-Use",
    }
    secret = {"authorization": "Bearer sk-client", "x-api-key": "sk-client", "cookie": "sk-client"}
    reply = await gateway.chat(headers=headers | secret)
    seen = a.requests[0].headers
    assert (seen["traceparent"], seen["x-request-id"]) == ("00-1-2-01", "mine")
    assert "sk-client" not in str(seen) and "accept-encoding" not in seen
    assert reply.headers["x-engine-note"] == "kept"
    assert reply.headers["x-request-id"] == "mine"
    assert reply.headers["x-draftgate-workload"] == "tool_use"


async def test_an_unknown_workload_is_a_400_that_lists_the_known(engine, serve):
    gateway = await serve(await engine())
    reply = await gateway.chat(headers={"x-draftgate-workload": "poetry"})
    assert reply.status_code == 400
    assert "tool_use" in reply.json()["error"]["message"]


@pytest.mark.parametrize("phase", ["unstreamed", "before the first event", "mid-stream"])
async def test_a_hang_up_frees_the_engine(engine, serve, phase):
    async def slow(exchange):
        if phase != "unstreamed":
            await exchange.begin_stream()
        if phase == "mid-stream":
            await exchange.chunk(Capture("spec_chat_stream").events[0])
        await hang(exchange)

    a, b = await engine(slow), await engine(slow)
    gateway = await serve(a, b)
    request = asyncio.create_task(gateway.chat(stream=phase != "unstreamed"))
    await until(lambda: a.open + b.open)
    request.cancel()
    await until(lambda: not a.open + b.open and gateway.idle())
    assert len(a.requests + b.requests) == 1
    assert not any(
        upstream.breaker.failures for upstream in gateway.gateway.fleet.upstreams.values()
    )


@pytest.mark.parametrize(
    ("body", "headers", "status", "code"),
    [
        (b"", {}, 400, "invalid_json"),
        (b'{"model": ', {}, 400, "invalid_json"),
        (b"\xff\xfe\xfa", {}, 400, "invalid_json"),
        (b"[1]", {}, 400, "invalid_json"),
        (b'{"n": ' + b"9" * 5000 + b"}", {}, 400, "invalid_json"),
        (b'{"a":' + b"[" * 128 + b"]" * 128 + b"}", {}, 400, "too_deep"),
        (b"[" * 100_000, {}, 400, "too_deep"),
        (b" " * 200_001, {}, 413, "body_too_large"),
        (b"{}", {"content-encoding": "br"}, 415, "compressed_body"),
        (b'{"model": "\\ud800<b>"}', {}, 404, "model_not_found"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_body_gets_an_openai_error(engine, serve, body, headers, status, code):
    a = await engine()
    gateway = await serve(a, limits={"max_body_size": "200KB"})
    reply = await gateway.http.post(CHAT, content=body, headers=headers)
    error = reply.json()["error"]
    assert (reply.status_code, error["code"]) == (status, code)
    assert set(error) == {"message", "type", "param", "code"}
    assert not a.requests


async def test_the_size_limit_holds_without_a_content_length(engine, serve):
    async def pieces():
        for _ in range(30):
            yield b" " * 10_000

    gateway = await serve(await engine(), limits={"max_body_size": 200_000})
    assert (await gateway.http.post(CHAT, content=pieces())).status_code == 413


async def test_a_large_image_and_the_deepest_nesting_pass(engine, serve):
    a = await engine()
    gateway = await serve(a)
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 25_000_000}}
    reply = await gateway.chat([image], deep=json.loads("[" * 127 + "]" * 127))
    assert reply.status_code == 200
    assert len(a.requests[0].body) > 25_000_000


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("POST", "/sleep", 404),
        ("POST", "/v1/load_lora_adapter", 404),
        ("POST", "/v1/chat/completions/%2e%2e/%2e%2e/%2e%2e/sleep", 404),
        ("POST", "/v1/responses/%2e%2e/cancel", 404),
        ("GET", CHAT, 405),
    ],
)
async def test_only_listed_routes_are_forwarded(engine, serve, method, path, status):
    a = await engine()
    gateway = await serve(a)
    reply = await gateway.http.request(method, path, json=chat())
    assert (reply.status_code, list(reply.json()), a.requests) == (status, ["error"], [])


@pytest.mark.parametrize("path", ["/v1/embeddings", "/tokenize", "/detokenize"])
async def test_routes_that_generate_nothing_pass_and_teach_nothing(engine, serve, path):
    body = {"data": [0.25], "usage": {"prompt_tokens": 3}}
    a = await engine(answer(body))
    gateway = await serve(a)
    assert (await gateway.http.post(path, json={"model": MODEL, "input": "x"})).json() == body
    assert a.requests[0].path == path
    assert not any(w["requests"] for w in (await gateway.engines())["a"]["workloads"].values())


async def test_there_is_no_hidden_cap_on_concurrent_requests(engine, serve):
    everyone = asyncio.Barrier(300)

    async def together(exchange):
        await everyone.wait()
        await as_vllm(exchange)

    gateway = await serve(await engine(together))
    client = Client(gateway.url)
    body = json.dumps(chat()).encode()
    replies = await asyncio.gather(*(client.fetch(CHAT, body, timeout=60) for _ in range(300)))
    client.close()
    assert {reply.status for reply in replies} == {200}


async def test_a_slow_reader_holds_the_engine_back(engine, serve):
    event, total, sent = b'data: {"text":"%b"}\n\n' % (b"x" * 60_000), 1500, 0

    async def flood(exchange):
        nonlocal sent
        await exchange.begin_stream()
        for sent in range(1, total + 1):  # noqa: B007
            await exchange.chunk(event)
        await exchange.chunk(b"data: [DONE]\n\n")
        await exchange.chunk(b"")

    async def blocked():
        before = sent
        await asyncio.sleep(0.2)
        return sent == before

    gateway = await serve(await engine(flood))
    async with gateway.http.stream("POST", CHAT, json=chat(stream=True)) as reply:
        await until(blocked)
        assert sent < total / 2  # what the kernel's buffers hold
        assert sum([len(piece) async for piece in reply.aiter_raw()]) == total * len(event) + 14

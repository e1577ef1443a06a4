import asyncio
import json

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.relay import bodies, decoding
from gateway.relay.bodies import edit_body
from gateway.relay.decoding import parse_body
from gateway.relay.summaries import usage_request
from tests.support.gateways import CHAT, chat
from tests.support.scripted import as_vllm
from tests.support.strategies import JSON
from tests.support.waiting import until

OPTIONS = st.none() | st.dictionaries(st.sampled_from(["include_usage", "other"]), JSON)


@given(
    st.dictionaries(st.text(st.characters(), max_size=4), JSON, max_size=4),
    st.fixed_dictionaries({}, optional={"stream_options": OPTIONS | JSON}),
    st.sampled_from([None, 1, "\t"]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
    st.sampled_from([5, 1 << 20]),
)
def test_the_edit_changes_the_request_for_usage_and_nothing_else(
    rest, options, indent, encoding, size
):
    request = {"stream": True, **options, **rest, "decoy": {"stream_options": "}"}}
    body = (json.dumps(request, indent=indent) + " \n").encode(encoding)
    fields = parse_body(body)
    edits = usage_request(fields)
    given = request.get("stream_options")
    if not edits:
        assert not isinstance(given, dict | None) or given["include_usage"] not in (None, False)
        return
    expected = json.loads(body) | {"stream_options": (given or {}) | {"include_usage": True}}
    # Compared as text, so that key order counts and NaN equals itself.
    edited = edit_body([body[at : at + size] for at in range(0, len(body), size)], edits)
    assert json.dumps(json.loads(b"".join(edited))) == json.dumps(expected)


def test_values_keep_their_own_spelling_when_a_key_is_replaced():
    body = b'{"n": 1.0E+2, "stream_options": null, "stream": true, "s": "\\u00e9\\/"}'
    fields = parse_body(body)
    (edited,) = edit_body([body], usage_request(fields))
    assert (
        edited
        == b'{"n":1.0E+2,"stream_options":{"include_usage":true},"stream":true,"s":"\\u00e9\\/"}'
    )


def test_utf_16_is_read_but_never_edited():
    body = '{"stream": true}'.encode("utf-16")
    assert parse_body(body) == {"stream": True}
    assert edit_body([body], {"a": 1}) is None


async def announce(stack, gateway, size, path=CHAT, key="k"):
    """Send only the head of a request."""
    reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
    stack.callback(lambda: writer.transport.abort())  # a writer that is collected closes
    writer.write(f"POST {path} HTTP/1.1\r\nx-api-key: {key}\r\n".encode())
    writer.write(b"content-length: %d\r\n\r\n" % size)
    return reader, writer


@pytest.mark.parametrize("limit", ["requests_per_minute", "tokens_per_minute"])
async def test_a_key_with_nothing_left_is_refused_before_its_body(engine, serve, stack, limit):
    gateway = await serve(await engine(), auth={"api_keys": [{"name": "a", "key": "k", limit: 1}]})
    assert (await gateway.chat(headers={"x-api-key": "k"})).status_code == 200
    reader, _ = await announce(stack, gateway, 48 << 20)
    assert await reader.readexactly(12) == b"HTTP/1.1 429"


@pytest.mark.parametrize(("key", "status"), [("wrong", 401), ("k", 413)])
async def test_so_is_a_large_body_for_an_admin_route(engine, serve, stack, key, status):
    gateway = await serve(await engine(), auth={"admin_key": "k"})
    reader, _ = await announce(stack, gateway, 1 << 20, "/admin/engines/a/drain", key)
    assert await reader.readexactly(12) == b"HTTP/1.1 %d" % status


async def test_an_upload_that_falls_silent_is_ended(engine, serve, stack, monkeypatch):
    monkeypatch.setattr(bodies, "IDLE_TIMEOUT", 0.05)
    reader, writer = await announce(stack, await serve(await engine()), 100)
    writer.write(b"{")
    assert await reader.readexactly(12) == b"HTTP/1.1 408"


TIGHT = {"max_body_size": 250_000, "body_memory": 700_000}


@pytest.fixture
async def gated(engine):
    """An engine that holds large requests until its `gate` is set."""

    async def script(exchange):
        if len(exchange.body) > 1000:
            await started.gate.wait()
        await as_vllm(exchange)

    started = await engine(script)
    started.gate = asyncio.Event()
    return started


async def test_uploads_wait_for_memory_and_all_get_their_turn(gated, serve, stack):
    gateway = await serve(gated, limits=TIGHT)
    for _ in range(5):
        await announce(stack, gateway, 250_000)  # these reserve nothing

    async def in_parts():
        body = json.dumps(chat("x" * 200_000)).encode()
        for at in range(0, len(body), 70_000):
            yield body[at : at + 70_000]
            await asyncio.sleep(0.01)

    replies = asyncio.gather(*(gateway.http.post(CHAT, content=in_parts()) for _ in range(12)))
    await until(lambda: gated.open)
    await asyncio.sleep(0.2)
    assert gated.open <= 3
    assert (await gateway.chat("A small request does not wait.")).status_code == 200
    gated.gate.set()
    assert {reply.status_code for reply in await replies} == {200}


async def test_the_wait_for_memory_ends_and_every_ending_frees_it(gated, serve, stack):
    gateway = await serve(gated, limits=TIGHT | {"queue_timeout": 0.1})
    for _ in range(4):
        assert (await gateway.chat("x" * 200_000, model="none")).status_code == 404
        _, writer = await announce(stack, gateway, 250_000)
        writer.write(b" " * 200_000)
        writer.close()
    await until(lambda: len(gateway.ended) == 8)
    held = []
    for count in (1, 2, 3):
        held.append(asyncio.create_task(gateway.chat("x" * 200_000)))
        await until(lambda count=count: gated.open == count)
    refused = await gateway.chat("x" * 200_000)
    assert (refused.status_code, refused.json()["error"]["code"]) == (503, "memory_full")
    assert refused.headers["retry-after"]
    gated.gate.set()
    await asyncio.gather(*held)
    assert (await gateway.chat("x" * 200_000)).status_code == 200


async def test_stalled_uploads_give_up_the_memory_that_others_wait_for(
    engine, serve, stack, monkeypatch
):
    monkeypatch.setattr(bodies, "GRACE", 0.05)
    gateway = await serve(await engine(), limits=TIGHT)
    for count in (1, 2, 3):
        _, writer = await announce(stack, gateway, 250_000)
        writer.write(b" " * 200_000)
        await until(lambda count=count: gateway.gateway.relay._memory.held == count * 200_000)
    assert (await gateway.chat("x" * 200_000)).status_code == 200
    await until(lambda: 408 in {call.status for call in gateway.ended})


def helpers():
    children = psutil.Process().children()
    return [
        each
        for each in children
        if each.status() != "zombie" and decoding.__name__ in each.cmdline()
    ]


async def test_a_heavy_body_is_decoded_elsewhere_to_the_same_effect(engine, serve):
    a = await engine()
    rule = {"name": "legal", "pattern": "(?i)whereas"}
    gateway = await serve(a, classifier={"workloads": [rule]})

    async def outcome(padding, text, headers=None, **fields):
        reply = await gateway.chat(text, headers, padding=padding, **fields)
        found = gateway.ended[-1].request
        routed = found and (found.workload, found.prompt_tokens, found.prefixes)
        return reply.status_code, reply.content, routed

    cases = [
        {"text": "Write a Python function that sorts a list."},
        {"text": "Whereas the parties agree", "stream": True, "stream_options": {}},
        {"text": "Hi", "headers": {"x-draftgate-workload": "nonsense"}},
        {"text": "Hi", "model": "none"},
        {"text": "Hi", "deep": json.loads("[" * 128 + "]" * 128)},
    ]
    light = [await outcome("x" * 200_000, **case) for case in cases]
    assert not helpers()
    for padding in ("x" * 1_000_000, [[]] * 5000):
        assert [await outcome(padding, **case) for case in cases] == light
        assert a.requests[-1].json["stream_options"] == {"include_usage": True}
        assert a.requests[-1].json["padding"] == padding
    (helper,) = helpers()
    helper.kill()
    await until(lambda: not psutil.pid_exists(helper.pid))
    assert await outcome([[]] * 5000, **cases[0]) == light[0]


async def test_what_would_swamp_the_helper_is_refused_but_not_text_that_looks_like_it(
    engine, serve
):
    gateway = await serve(await engine())
    many = decoding.MAX_CONTAINERS
    for body, code in [
        (b'{"a":"\\\\","b":[%b[]]}' % (b"[]," * many), "too_many_values"),
        (('{"b":[%s{}]}' % ("{}," * many)).encode("utf-16"), "too_many_values"),
        (b'{"prompt":[%b1]}' % (b"1," * (decoding.MAX_VALUES + 1)), "too_many_values"),
        (b'{"model":"%b"}' % (b"x" * 1_000_000), "body_too_large"),
    ]:
        reply = await gateway.http.post(CHAT, content=body)
        assert (reply.status_code, reply.json()["error"]["code"]) == (413, code)
    assert (await gateway.chat('"[{' * many)).status_code == 200

"""A sample of the traffic is written down, and nobody who is served can tell."""

import asyncio
import errno
import json
import re
import stat

import pytest

from gateway.capture import files, recorder
from gateway.config import load_config
from gateway.errors import UsageError
from tests.support.captures import MODEL, Capture
from tests.support.gateways import CHAT, chat, policy, write_policy
from tests.support.records import captured
from tests.support.scripted import answer, as_vllm
from tests.support.waiting import until

PROMPT, ANSWER = list(range(100, 150)), list(range(16))  # as many as the captured usage says
WHOLE = Capture("spec_chat").body
STREAM = Capture("spec_chat_stream_usage")
HELD_BACK = (
    b'data: {"choices":[{"index":0,"delta":{},"logprobs":null,"finish_reason":null,'
    b'"token_ids":null}]}\n\n'
)
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


def with_ids(reply, answer_ids=ANSWER):
    """`reply` as vLLM sends it when asked for ids. The last field gets all that are left."""

    def listed(ids):
        return b'token_ids":' + json.dumps(ids, separators=(",", ":")).encode()

    reply = reply.replace(b'prompt_token_ids":null', b"prompt_" + listed(PROMPT))
    count = reply.count(b'token_ids":null')
    shares = iter([*([each] for each in answer_ids[: count - 1]), answer_ids[count - 1 :]])
    return re.sub(rb'token_ids":null', lambda _: listed(next(shares)), reply)


async def giving_ids(exchange):
    if not exchange.json.get("return_token_ids"):
        await as_vllm(exchange)
    elif exchange.json.get("stream"):
        await exchange.stream([with_ids(STREAM.body)])
    else:
        await exchange.reply(with_ids(WHOLE))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "INTERVAL", 0.01)
    return tmp_path / "traffic"


@pytest.fixture
def capturing(engine, serve, folder):
    async def start(script=giving_ids, capture=(), **sections):
        a = await engine(script)
        section = {"directory": str(folder), "sample": 1, **dict(capture)}
        return a, await serve(a, capture=section, **sections)

    return start


async def settled(served, calls=1):
    """Capture's state, once it has dealt with so many calls."""

    def state():
        found = served.gateway.recorder.describe(served.gateway.workers.captures)
        return found["captured"] + sum(found["skipped"].values()) >= calls and found

    return await until(state)


async def test_capture_is_off_unless_the_policy_sets_it(engine, serve):
    a = await engine(giving_ids)
    gateway = await serve(a)
    await gateway.chat()
    assert a.requests[0].json == chat()
    assert (await gateway.http.get("/admin/state")).json()["capture"]["status"] == "off"


async def test_a_whole_reply_is_captured_and_the_client_sees_no_ids(capturing, folder):
    a, gateway = await capturing()
    body = b'{ "messages": [{"role":"user","content":"1.0E1 \\u00e9"}], "user": "ann" }'
    reply = await gateway.http.post(CHAT, content=body, headers={"x-draftgate-workload": "math"})
    assert a.requests[0].body == body[:-1] + b',"return_token_ids":true}'
    assert reply.content == WHOLE

    await settled(gateway)
    [record] = captured(folder)
    assert (record["prompt_token_ids"], record["token_ids"]) == (PROMPT, ANSWER)
    assert (record["model"], record["workload"], record["engine"]) == (MODEL, "math", "a")
    assert record["acceptance"]["per_position"] == [4, 4, 4]
    assert record["request"] == {"messages": [{"role": "user", "content": "1.0E1 é"}]}
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())]
    assert modes == [0o700, 0o600]
    state = await gateway.http.get("/admin/state")
    assert state.json()["capture"]["captured"] == 1 and "1.0E1" not in state.text


@pytest.mark.parametrize("piece", [7, 300, 10**6])
async def test_a_stream_loses_the_ids_and_the_events_that_came_only_for_them(
    capturing, folder, piece
):
    first, *rest = STREAM.events
    sent = with_ids(b"".join([first, HELD_BACK, HELD_BACK, *rest]))
    pieces = [sent[at : at + piece] for at in range(0, len(sent), piece)]
    _, gateway = await capturing(lambda exchange: exchange.stream(pieces))
    assert (await gateway.chat(stream=True)).content == STREAM.without_usage
    await settled(gateway)
    assert [record["token_ids"] for record in captured(folder)] == [ANSWER]


async def test_text_that_looks_like_ids_is_left_alone(capturing, folder):
    text = json.dumps('{"token_ids":[1,2],"delta":{}}').encode()[1:-1]
    whole = WHOLE.replace(b"The quick", text)
    _, gateway = await capturing(answer(with_ids(whole)))
    assert (await gateway.chat()).content == whole
    await settled(gateway)
    assert captured(folder)[0]["token_ids"] == ANSWER


async def test_a_client_that_asks_for_ids_keeps_them(capturing, folder):
    real = Capture("spec_chat_stream_continuous_token_ids")
    a, gateway = await capturing(lambda exchange: exchange.stream(real.events))
    body = json.dumps(real.request).encode()
    assert (await gateway.http.post(CHAT, content=body)).content == real.body
    assert a.requests[0].body == body
    await settled(gateway)
    assert captured(folder)[0]["token_ids"][:3] == [504, 2365, 6354]


async def test_a_client_that_declines_ids_gets_none(capturing):
    a, gateway = await capturing()
    assert (await gateway.chat(return_token_ids=False)).content == WHOLE
    assert a.requests[0].json == chat(return_token_ids=True)


@pytest.mark.parametrize(
    ("headers", "fields"),
    [
        ({"authorization": "Bearer private"}, {}),
        ({"authorization": "Bearer private", "x-draftgate-capture": "on"}, {}),
        ({"x-draftgate-capture": "off"}, {}),
        ({"x-draftgate-capture": "Never"}, {}),
        ({}, {"store": False}),
    ],
)
async def test_keys_and_requests_can_opt_out(capturing, folder, headers, fields):
    keys = [{"name": "app", "key": "open"}, {"name": "hr", "key": "private", "capture": False}]
    a, gateway = await capturing(auth={"api_keys": keys})
    await gateway.chat(headers={"authorization": "Bearer open"} | headers, **fields)
    await gateway.chat(headers={"authorization": "Bearer open"})
    assert a.requests[0].json == chat(**fields)
    assert (await settled(gateway, 2))["skipped"] == {"opted_out": 1}
    assert [record["key"] for record in captured(folder)] == ["app"]


async def test_requests_that_give_no_single_sequence_of_text_go_untouched(capturing):
    cases = [
        (CHAT, chat(n=2)),
        (CHAT, chat(messages=IMAGE)),
        (CHAT, chat(include_reasoning=False)),
        (CHAT, chat(return_token_ids="no")),
        (CHAT, chat("\ud800")),
        ("/v1/completions", {"prompt": ["a", "b"]}),
        ("/v1/completions", {"prompt": "a", "echo": True}),
        ("/v1/responses", {"input": "a", "background": True}),
        ("/v1/messages", chat()),
    ]
    a, gateway = await capturing(as_vllm)
    for path, request in cases:
        await gateway.http.post(path, content=json.dumps(request))
    assert [(each.path, each.json) for each in a.requests] == cases
    assert (await settled(gateway))["skipped"] == {"unsupported": len(cases)}


async def test_only_the_share_and_the_workloads_asked_for_are_sampled(capturing, monkeypatch):
    a, gateway = await capturing(capture={"sample": 0.25, "workloads": "Code"})
    for draw, workload in [(0.24, "code"), (0.26, "code"), (0.24, "chat")]:
        monkeypatch.setattr(recorder, "random", lambda draw=draw: draw)
        await gateway.chat(headers={"x-draftgate-workload": workload})
    assert ["return_token_ids" in each.json for each in a.requests] == [True, False, False]


@pytest.mark.parametrize("reply", [WHOLE, with_ids(WHOLE, ANSWER[1:])], ids=["none", "too few"])
async def test_ids_that_do_not_add_up_to_the_usage_are_dropped(capturing, folder, reply):
    _, gateway = await capturing(answer(reply))
    assert (await gateway.chat()).content == WHOLE
    assert (await settled(gateway))["skipped"] == {"incomplete_ids": 1}
    assert not captured(folder)


async def test_cut_streams_and_hang_ups_are_not_captured(capturing):
    async def unfinished(exchange):
        await exchange.begin_stream()
        await exchange.chunk(with_ids(b"".join(STREAM.events[:-1])))
        if "cut" in exchange.body.decode():
            exchange.drop()
        else:
            await exchange.hung_up()

    _, gateway = await capturing(unfinished)
    async with gateway.http.stream("POST", CHAT, json=chat(stream=True)) as reply:
        await anext(reply.aiter_raw())
    cut = await gateway.chat("cut", stream=True)
    assert "stream_cut" in cut.text and 'token_ids":[' not in cut.text
    assert (await settled(gateway, 2))["skipped"] == {"unfinished": 2}


async def test_a_retry_is_captured_once_with_the_ids_of_the_engine_that_answered(
    engine, serve, folder
):
    async def failing_first(exchange):
        if len(a.requests) + len(b.requests) == 1:
            await exchange.reply(b'{"error":"boom","token_ids":[5]}', 500)
        else:
            await giving_ids(exchange)

    a, b = await engine(failing_first), await engine(failing_first)
    gateway = await serve(a, b, capture={"directory": str(folder), "sample": 1})
    assert (await gateway.chat(stream=True)).content == STREAM.without_usage
    assert a.requests[0].body == b.requests[0].body
    await settled(gateway)
    assert [record["token_ids"] for record in captured(folder)] == [ANSWER]


async def test_a_full_disk_stops_capture_with_a_warning_until_there_is_room(
    capturing, folder, monkeypatch
):
    def full(path, flags):
        raise OSError(errno.ENOSPC, "No space left on device")

    a, gateway = await capturing()
    with monkeypatch.context() as patch:
        patch.setattr(files, "_open_private", full)
        await gateway.chat()
        assert (await settled(gateway))["skipped"] == {"not_written": 1}
    state = (await gateway.http.get("/admin/state")).json()
    assert state["capture"]["status"] == "stopped"
    assert any("No space left" in warning for warning in state["warnings"])
    assert (await gateway.chat()).content == WHOLE
    assert a.requests[-1].json == chat()

    gateway.gateway.recorder._next_look = 0  # the pause is over
    await until(lambda: gateway.gateway.recorder.sample)
    await gateway.chat()
    assert (await settled(gateway, 2))["status"] == "on"
    assert len(captured(folder)) == 1 and not gateway.gateway.warnings.get("capture")


@pytest.mark.parametrize("fault", [{"min_free_space": "1EB"}, {"directory": "/dev/null/traffic"}])
async def test_a_folder_that_cannot_be_used_is_reported_before_any_request(capturing, fault):
    _, gateway = await capturing(capture=fault)
    assert "Capture has stopped" in await until(lambda: gateway.gateway.warnings.get("capture"))
    assert (await gateway.chat()).content == WHOLE


async def test_a_disk_that_hangs_holds_up_no_request(capturing, monkeypatch):
    loop, hanging, freed = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()

    def hang(*_):
        loop.call_soon_threadsafe(hanging.set)
        asyncio.run_coroutine_threadsafe(freed.wait(), loop).result(30)

    monkeypatch.setattr(files.Files, "write", hang)
    monkeypatch.setattr(recorder, "MAX_BACKLOG", 1000)
    _, gateway = await capturing()
    await hanging.wait()
    assert [(await gateway.chat()).content for _ in range(5)] == [WHOLE] * 5
    assert (await settled(gateway))["skipped"]["not_written"] >= 1
    freed.set()


async def test_a_reload_switches_capture_on_and_off(engine, serve, folder, tmp_path):
    a = await engine(giving_ids)
    gateway = await serve(a)
    for capture in ({"directory": "traffic", "sample": 1}, None):
        path = write_policy(tmp_path, policy([a], capture=capture))
        gateway.gateway.reconfigure(load_config(path))
        await gateway.chat()
        await settled(gateway)
    assert ["return_token_ids" in each.json for each in a.requests] == [True, False]
    assert len(captured(folder)) == 1


async def test_a_stopping_gateway_writes_what_it_still_holds(capturing, folder, stack, monkeypatch):
    monkeypatch.setattr(recorder, "INTERVAL", 600)
    _, gateway = await capturing()
    await gateway.chat()
    await stack.aclose()
    assert len(captured(folder)) == 1


@pytest.mark.parametrize(
    ("section", "complaint"),
    [
        ({"sample": 0.1}, "capture.directory: missing"),
        ({"directory": "d", "sample": 5}, "capture.sample"),
        ({"directory": "d", "workloads": ["cod"]}, "no workload named 'cod'"),
    ],
)
def test_a_mistake_in_the_section_is_named(tmp_path, section, complaint):
    path = write_policy(tmp_path, policy([{"url": "127.0.0.1:1"}], capture=section))
    with pytest.raises(UsageError, match=complaint):
        load_config(path)

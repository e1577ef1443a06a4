"""An engine that is not serving loses its traffic whatever it answers, and a sound one keeps it."""

import asyncio
import json
from itertools import count

import anthropic
import openai
import pytest

from engines.wire import health
from gateway.relay import attempts, lifecycle
from policies.admission import breakers
from policies.admission.breakers import SECOND_OPINION_AFTER, TRIP_AFTER
from tests.support.captures import FOLDER, MODEL, Capture
from tests.support.gateways import CHAT, chat
from tests.support.scripted import answer, as_vllm, drop, hang, replay
from tests.support.waiting import until

IN_ORDER = {"policy": "static", "weights": {"chat": {"a": 1}}}  # a, while it can be had
METRICS = (FOLDER / "spec_metrics.txt").read_bytes()
ROLE, TOKEN, *_ = Capture("spec_chat_stream").events
DONE = b"data: [DONE]\n\n"
KEEP_ALIVE = b": keep-alive\n\n"
ABORT = b'data: {"choices":[{"index":0,"delta":{"content":""},"finish_reason":"abort"}]}\n\n'


def error(code, message="No."):
    return {"error": {"message": message, "type": "x", "param": None, "code": code}}


def event(data):
    return b"data: %b\n\n" % json.dumps(data).encode()


FULL = error(503, "The engine is currently busy and cannot accept new requests.")
NOT_SERVING = {
    "429": answer(b"Too Many Requests", 429),
    "HTML 404": answer(b"<html>Not Found</html>", 404),
    "HTML 400": answer(b"<html>Bad Request</html>", 400),
    "HTML 200": answer(b"<html>Sign in</html>"),
    "empty 200": answer({}),
    "no choices": answer({"id": "1", "object": "chat.completion", "choices": []}),
    "problem in a 200": answer({"type": "about:blank", "title": "Maintenance"}),
    "envelope": answer({"id": "7f", "code": 503, "data": []}),
    "ticket": answer({"id": "7f", "status": "queued"}),
    "endless headers": lambda exchange: exchange.write(
        b"HTTP/1.1 200 OK\r\nx: " + b"y" * (2 << 20)
    ),
    "stream of no answer": lambda exchange: exchange.stream([ROLE, DONE]),
    "redirect": answer(b"", 302),
    "wrong key": answer({"error": "Unauthorized"}, 401),
    "lost model": answer(error(404), 404),
    "no route": answer({"detail": "Not Found"}, 404),
    "faulted": answer(error(503, "The engine has faulted."), 503),
}


async def warnings(gateway):
    return (await gateway.http.get("/admin/state")).json()["warnings"]


async def statuses(gateway):
    return {each["status"] for each in (await gateway.engines()).values()}


@pytest.mark.parametrize("kind", NOT_SERVING)
async def test_an_engine_that_turns_all_away_is_passed_over_and_named(engine, serve, kind):
    a = await engine(NOT_SERVING[kind])
    gateway = await serve(a, await engine(), routing=IN_ORDER, limits={"retries": 1})
    replies = [await gateway.chat() for _ in range(3 * TRIP_AFTER)]
    assert {reply.headers["x-draftgate-engine"] for reply in replies} == {"b"}
    assert len(a.requests) < 2 * TRIP_AFTER
    assert (await gateway.engines())["a"]["status"] == ("busy" if kind == "429" else "failing")
    assert "Engine a is not serving" in str(await warnings(gateway))


@pytest.mark.parametrize("kind", ["429", "HTML 404"])
async def test_the_adaptive_router_loses_no_request_to_such_an_engine(engine, serve, kind):
    a = await engine(NOT_SERVING[kind])
    gateway = await serve(a, *[await engine() for _ in range(3)])

    async def user():
        return {(await gateway.chat()).status_code for _ in range(30)}

    assert await asyncio.gather(*(user() for _ in range(8))) == [{200}] * 8
    assert len(a.requests) < 60
    assert "Engine a" in str(await warnings(gateway))


@pytest.mark.parametrize(
    ("path", "sound"),
    [
        ("/v1/embeddings", {"data": [{"embedding": [0.5]}]}),
        ("/tokenize", {"count": 0, "tokens": []}),
        ("/detokenize", {"prompt": ""}),
    ],
)
async def test_a_proxys_own_200_is_no_answer_on_any_route(engine, serve, path, sound):
    proxies = [await engine(answer(body)) for body in (b"", b"OK", {"status": "ok", "data": None})]
    gateway = await serve(*proxies, await engine(answer(sound)), limits={"retries": 3})
    assert (await gateway.http.post(path, json={"input": "Hi"})).json() == sound


async def test_a_stream_whose_answer_is_empty_is_served(engine, serve):
    events = [ROLE, ABORT.replace(b"abort", b"stop"), DONE]
    gateway = await serve(await engine(lambda exchange: exchange.stream(events)))
    assert (await gateway.chat(stream=True)).content == b"".join(events)


async def test_a_body_too_large_for_the_engines_proxy_is_the_requests_fault(engine, serve):
    gateway = await serve(await engine(answer(b"<html>Too Large</html>", 413)))
    assert {(await gateway.chat()).status_code for _ in range(2 * TRIP_AFTER)} == {413}
    assert await statuses(gateway) == {"up"}


async def test_a_request_longer_than_it_looks_moves_to_a_longer_context(engine, serve):
    too_long = replay("err_context_too_long_stream")
    a, b, c = await engine(too_long), await engine(too_long), await engine(context=8192)
    gateway = await serve(a, b, c, routing=IN_ORDER)
    assert (await gateway.chat()).headers["x-draftgate-engine"] == "c"
    c.script = too_long
    reply = await gateway.chat()
    assert (reply.status_code, len(b.requests)) == (400, 0)
    assert "maximum context length" in reply.text
    assert await statuses(gateway) == {"up"}


@pytest.mark.parametrize(("status", "first"), [(400, 400), (501, 200)])
async def test_an_engine_that_faults_every_request_is_found_out(engine, serve, status, first):
    a = await engine(answer(error(status), status))
    gateway = await serve(a, await engine(), routing=IN_ORDER)
    replies = [(await gateway.chat()).status_code for _ in range(SECOND_OPINION_AFTER + 10)]
    assert replies == [first] * SECOND_OPINION_AFTER + [200] * 10
    assert (await gateway.engines())["a"]["status"] == "failing"


async def test_retries_find_the_one_sound_engine_among_many_that_fail_alike(engine, serve):
    broken = [await engine(answer(error(500), 500)) for _ in range(3)]
    routing = {"policy": "static", "weights": {"chat": {"a": 1, "b": 1, "c": 1}}}
    gateway = await serve(*broken, await engine(), routing=routing)
    assert [(await gateway.chat()).status_code for _ in range(9)][1:] == [200] * 8


@pytest.mark.parametrize(
    "full", [answer(FULL, 503), lambda exchange: exchange.stream([event(FULL), DONE])]
)
async def test_a_full_engine_is_busy_and_a_full_pool_says_when_to_come_back(engine, serve, full):
    a, b = await engine(full), await engine()
    gateway = await serve(a, b, routing=IN_ORDER, limits={"retries": 0})
    for _ in range(TRIP_AFTER):
        assert (await gateway.chat(stream=True)).headers["x-draftgate-engine"] == "b"
    assert (await gateway.engines())["a"]["status"] == "busy"
    b.script = full
    reply = await gateway.chat(stream=True)
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "engines_busy")
    assert reply.headers["retry-after"] == "1"
    a.script = b.script = as_vllm
    assert (await gateway.chat()).status_code == 200


async def test_a_sleeping_engine_hands_back_its_requests_until_it_wakes(engine, serve):
    async def fall_asleep(exchange):
        a.metrics = METRICS.replace(b'"awake"} 1.0', b'"awake"} 0.0')
        await hang(exchange)

    a = await engine(fall_asleep)
    a.metrics = METRICS
    gateway = await serve(a, await engine(), routing=IN_ORDER, limits={"stall_timeout": 600})
    assert (await gateway.chat()).headers["x-draftgate-engine"] == "b"
    assert (await gateway.engines())["a"]["problem"] == "it is asleep"
    assert not gateway.gateway.fleet.upstreams["a"].wedged
    a.metrics = METRICS
    await gateway.status_of("a", "up")


def aborted(name, finished, given_up):
    assert finished in Capture(name).body
    return Capture(name).path, answer(Capture(name).body.replace(finished, given_up))


@pytest.mark.parametrize(
    ("path", "script"),
    [
        aborted("spec_chat", b'"finish_reason":"', b'"finish_reason":"abort","x":"'),
        aborted("spec_completions", b'"finish_reason":"', b'"finish_reason": "abort","x":"'),
        aborted("spec_messages", b'"stop_reason":"end_turn",', b""),
        aborted("spec_responses", b'"status":"', b'"status":"cancelled","x":"'),
        aborted("spec_responses", b'"output_tokens":16', b'"output_tokens":0'),
        (CHAT, lambda exchange: exchange.stream([ROLE, ABORT, DONE])),
        (CHAT, lambda exchange: exchange.stream([KEEP_ALIVE, ROLE])),
    ],
)
async def test_a_request_given_up_before_any_token_was_sent_is_retried(engine, serve, path, script):
    gateway = await serve(await engine(script), await engine(), routing=IN_ORDER)
    reply = await gateway.http.post(path, json=chat())
    assert (reply.status_code, reply.headers["x-draftgate-engine"]) == (200, "b")


async def test_a_stream_given_up_after_a_token_raises_in_the_sdks(engine, serve):
    a, b = await engine(lambda x: x.stream([ROLE, TOKEN, ABORT, DONE])), await engine()
    gateway = await serve(a, b, routing=IN_ORDER)
    with pytest.raises(openai.APIError, match="gave the request up"):
        async for _ in await gateway.sdk().chat.completions.create(**chat(), stream=True):
            pass
    events = [e.replace(b'"end_turn"', b"null") for e in Capture("spec_messages_stream").events]
    a.script = lambda exchange: exchange.stream(events)
    claude = anthropic.AsyncAnthropic(base_url=gateway.url, api_key="none", max_retries=0)
    with pytest.raises(anthropic.APIError, match="gave the request up"):
        async for _ in await claude.messages.create(**chat(max_tokens=9), stream=True):
            pass
    await until(gateway.idle)
    assert (b.requests, (await gateway.engines())["a"]["workloads"]["chat"]["requests"]) == ([], 0)


@pytest.mark.parametrize(
    ("opening", "beat", "metrics"),
    [
        ([], KEEP_ALIVE, METRICS),
        ([], KEEP_ALIVE, None),
        ([], event({"type": "heartbeat"}), METRICS),
        ([ROLE, TOKEN], KEEP_ALIVE, METRICS),
        ([ROLE, TOKEN], event({"choices": [{"delta": {"content": ""}}]}), METRICS),
    ],
    ids=count(),
)
async def test_heartbeats_are_no_sign_of_life(engine, serve, opening, beat, metrics, monkeypatch):
    monkeypatch.setattr(health, "BLIND_STALLS", 1000)
    monkeypatch.setattr(attempts, "OPENING_HOLD", 0.1)

    async def wedged(exchange):
        await exchange.begin_stream()
        for piece in opening:
            await exchange.chunk(piece)
        while True:
            await exchange.chunk(beat)
            await asyncio.sleep(0.05)

    a = await engine(wedged)
    a.metrics = metrics
    gateway = await serve(a, await engine(), routing=IN_ORDER, limits={"stall_timeout": 0.5})
    reply = await gateway.chat(stream=True)
    assert reply.headers["x-draftgate-engine"] == ("a" if opening else "b")
    assert (b"stream_cut" in reply.content) == bool(opening)
    await until(lambda: gateway.gateway.fleet.upstreams["a"].wedged)


@pytest.mark.parametrize("kind", ["429", "HTML 404", "HTML 200"])
async def test_a_proxys_answer_for_a_wedged_engine_is_no_token(engine, serve, kind):
    a = await engine(lambda x: (on_chat if x.path == CHAT else NOT_SERVING[kind])(x))
    on_chat = hang
    a.metrics = METRICS
    gateway = await serve(a, await engine(), routing=IN_ORDER, limits={"stall_timeout": 0.5})
    assert (await gateway.chat()).headers["x-draftgate-engine"] == "b"
    if kind != "429":  # the proxy passes nothing but chat
        await until(lambda: gateway.gateway.fleet.upstreams["a"].wedged)
        on_chat = as_vllm
        await gateway.status_of("a", "up")


async def test_without_counters_an_unstreamed_request_waits_longer(engine, serve, monkeypatch):
    monkeypatch.setattr(health, "BLIND_STALLS", 2)
    limits = {"stall_timeout": 0.5}
    gateway = await serve(await engine(hang), await engine(), routing=IN_ORDER, limits=limits)
    assert (await gateway.chat()).headers["x-draftgate-engine"] == "b"
    (call,) = await until(lambda: gateway.ended)
    assert call.ended - call.started > 1


async def test_a_response_that_was_only_announced_fails_over_from_a_wedged_engine(engine, serve):
    async def wedged(exchange):
        await exchange.begin_stream()
        await exchange.chunk(b"".join(Capture("spec_responses_stream").events[:2]))
        await hang(exchange)

    a, b = await engine(wedged), await engine(replay("spec_responses_stream"))
    a.metrics = METRICS
    gateway = await serve(a, b, routing=IN_ORDER, limits={"stall_timeout": 1.2})
    reply = await gateway.http.post("/v1/responses", json={"input": "Hi", "stream": True})
    assert reply.content == Capture("spec_responses_stream").body


async def test_a_stored_response_that_failed_is_no_failure_of_its_engine(engine, serve):
    failed = {"id": "resp_a", "status": "failed", "error": {"code": "server_error"}}
    gateway = await serve(await engine(answer(failed)))
    for _ in range(TRIP_AFTER):
        assert (await gateway.http.get("/v1/responses/resp_a")).json() == failed
    assert await statuses(gateway) == {"up"}


async def test_a_few_errors_among_embeddings_leave_the_engine_up(engine, serve):
    def mostly(exchange):
        return exchange.reply(*((error(500), 500) if len(a.requests) % 3 == 0 else ({"data": []},)))

    a = await engine(mostly)
    gateway = await serve(a)
    for _ in range(6 * TRIP_AFTER):
        await gateway.http.post("/v1/embeddings", json={"model": MODEL, "input": "Hi"})
    assert (await statuses(gateway), await warnings(gateway)) == ({"up"}, [])


@pytest.mark.parametrize(("script", "status"), [(answer(error(500), 500), 500), (drop, 502)])
@pytest.mark.parametrize("engines", [2, 5])
async def test_a_request_that_fails_alike_everywhere_costs_no_engine_its_traffic(
    engine, serve, script, status, engines
):
    gateway = await serve(*[await engine(script) for _ in range(engines)])
    assert {(await gateway.chat()).status_code for _ in range(3 * TRIP_AFTER)} == {status}
    assert (await statuses(gateway), await warnings(gateway)) == ({"up"}, [])


async def test_nor_does_a_flood_of_them_that_uses_up_the_retries(engine, serve, monkeypatch):
    monkeypatch.setattr(breakers, "RETRY_RESERVE", 1)
    monkeypatch.setattr(lifecycle, "_PROBE_WAIT", 0.001)
    gateway = await serve(*[await engine(answer(error(500), 500)) for _ in range(2)])
    assert {(await gateway.chat()).status_code for _ in range(6 * TRIP_AFTER)} == {500}
    assert (await statuses(gateway), await warnings(gateway)) == ({"up"}, [])


@pytest.mark.parametrize("everywhere", [True, False])
async def test_errors_after_a_token_are_the_requests_fault_if_all_engines_have_them(
    engine, serve, everywhere
):
    def cut(exchange):
        return exchange.stream([ROLE, TOKEN, event(error(500)), DONE])

    engines = await engine(cut), await engine(cut if everywhere else as_vllm)
    gateway = await serve(*engines, routing={"policy": "round_robin"})
    for _ in range(4 * TRIP_AFTER):
        await gateway.chat(stream=True)
    assert await statuses(gateway) == ({"up"} if everywhere else {"up", "failing"})


@pytest.mark.parametrize("engines", [1, 2])
async def test_any_number_of_bad_requests_leave_the_engines_up(engine, serve, engines):
    gateway = await serve(*[await engine(answer(error(400), 400)) for _ in range(engines)])
    assert {(await gateway.chat()).status_code for _ in range(60)} == {400}
    assert (await statuses(gateway), await warnings(gateway)) == ({"up"}, [])


async def test_an_engine_that_lacks_a_newer_route_is_not_blamed(engine, serve):
    a, b = await engine(NOT_SERVING["no route"]), await engine(replay("spec_messages"))
    gateway = await serve(a, b, routing=IN_ORDER)
    for _ in range(2 * TRIP_AFTER):
        assert (await gateway.http.post("/v1/messages", json=chat())).status_code == 200
    assert await statuses(gateway) == {"up"}


async def test_a_slow_metrics_page_does_not_make_a_long_answer_a_stall(engine, serve):
    """The batch is full, so the request for one token waits too."""
    pages = []

    async def slow_page(exchange):
        await asyncio.sleep(1.2 if a.open else 0)
        pages.append(a.open)
        await exchange.reply(b"vllm:generation_tokens_total %d\n" % len(pages))

    async def long_answer(exchange):
        if exchange.path != CHAT:
            return await hang(exchange)
        await until(lambda: sum(map(bool, pages)) >= 3)
        return await as_vllm(exchange)

    a = await engine(long_answer)
    a.metrics = slow_page
    gateway = await serve(a, limits={"stall_timeout": 0.8})
    assert (await gateway.chat()).status_code == 200
    assert await statuses(gateway) == {"up"}

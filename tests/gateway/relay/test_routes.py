"""The routes beside chat, and what clients do on the way in: aliases, compression, pages."""

import asyncio
import gzip
import json
import random
import re

import pytest
from starlette.requests import Request

from engines.wire.dialects import DIALECTS
from gateway.relay.bodies import replay
from gateway.relay.compression import zstd
from tests.support.captures import MODEL
from tests.support.gateways import CHAT, chat
from tests.support.programs import CPU_VLLM
from tests.support.scripted import answer
from tests.support.waiting import until

KEYS = {"api_keys": [{"name": "app", "key": "k", "tokens_per_minute": 10**6}], "admin_key": "root"}
KEY = {"authorization": "Bearer k"}
USED = {"id": "x", "usage": {"prompt_tokens": 77}}
COMPRESS = {"gzip": gzip.compress, "zstd": zstd.compress}
# Folders of vLLM whose routes change the engine or describe its process.
ADMIN = re.compile(r"cli|launchers|rl/|serve/(checkpoint|dev|elastic_ep|fault_tol|lora|profile)")
OWN_OR_CLOSED = {
    *("/v1/models", "/v1/responses/{response_id}", "/v1/responses/{response_id}/cancel"),
    *("/health", "/health_generate", "/ping", "/load", "/kv_event_sources", "/docs"),
}


def test_the_table_has_every_client_route_of_vllm_and_no_other():
    source = CPU_VLLM.parent / "vllm-0.35.0/vllm/entrypoints"
    if not source.is_dir():
        pytest.skip("scripts/install-vllm-source has not run")
    routes = {
        (method.upper(), path)
        for file in source.rglob("*.py")
        if not ADMIN.match(str(file.relative_to(source)))
        for method, path in re.findall(r'@\w+\.(post|get)\(\s*"([^"]+)"', file.read_text())
        if path not in OWN_OR_CLOSED
    }
    assert routes == {(each.method, each.path) for each in DIALECTS.values()}


async def test_every_route_needs_a_key_and_is_relayed_and_charged(engine, serve):
    reply = USED | {"choices": [{}], "usage": {"prompt_tokens": 77, "completion_tokens": 3}}
    a = await engine(answer(reply))
    gateway = await serve(a, auth=KEYS)
    for dialect in DIALECTS.values():
        body = {"files": {"file": b"RIFF"}} if dialect.is_form else {"json": chat()}
        send = [dialect.method, f"{dialect.path}?beta=true"]
        assert (await gateway.http.request(*send, **body)).status_code == 401
        spent = gateway.gateway.access.quotas["app"].tokens.spent
        assert (await gateway.http.request(*send, **body, headers=KEY)).json() == reply
        assert [a.requests[-1].method, a.requests[-1].path] == send
        await until(gateway.idle)
        charged = gateway.gateway.access.quotas["app"].tokens.spent - spent
        assert (charged == 80) == dialect.runs_model, dialect.path
    for path in ("/sleep", "/v1/load_lora_adapter", "/inference/v1/abort_requests", "/pause"):
        assert (await gateway.http.post(path, json=chat(), headers=KEY)).status_code == 404
    assert len(a.requests) == len(DIALECTS)


@pytest.mark.parametrize(("body", "status"), [({"input_tokens": 5}, 200), ({"status": "ok"}, 502)])
async def test_a_count_is_told_from_a_proxys_own_200(engine, serve, body, status):
    gateway = await serve(await engine(answer(body)))
    assert (await gateway.http.post("/v1/messages/count_tokens", json=chat())).status_code == status


async def test_a_rerank_pays_in_advance_for_its_query_with_each_document(engine, serve):
    gateway = await serve(await engine(answer(USED)))
    await gateway.http.post("/v1/rerank", json={"query": "q" * 4000, "documents": ["d"] * 50})
    await until(lambda: gateway.ended)
    assert gateway.ended[0].size.deposit == pytest.approx(50_000, rel=0.01)


async def test_a_form_goes_to_its_model_under_an_alias_with_its_file_whole(engine, serve):
    whisper = await engine(answer({"text": "hi"}), model="whisper")
    gateway = await serve(await engine(), whisper, routing={"aliases": {"whisper-1": "whisper"}})
    sound, path = random.Random(0).randbytes(700_000), "/v1/audio/transcriptions"
    for name in ("whisper", "whisper-1"):
        reply = await gateway.sdk().audio.transcriptions.create(model=name, file=("a.wav", sound))
        sent = whisper.requests[-1]
        headers = [(b"content-type", sent.headers["content-type"].encode())]
        async with Request({"type": "http", "headers": headers}, replay(sent.body)).form() as form:
            assert (reply.text, form["model"], await form["file"].read()) == (
                "hi",
                "whisper",
                sound,
            )
    for bad in ({"json": {}}, {"files": [("file", b"x")] * 300}):
        assert (await gateway.http.post(path, **bad)).json()["error"]["code"] == "invalid_form"


async def test_an_alias_reaches_its_model_and_opens_no_other(engine, serve):
    a, b = await engine(), await engine(model="claude-real")
    keys = [{"name": "app", "key": "k", "models": [MODEL]}]
    aliases = {"claude-*": MODEL, "gpt": MODEL, "claude-other": "claude-real"}
    gateway = await serve(a, b, routing={"aliases": aliases}, auth={"api_keys": keys})
    for name, text in (("gpt", "Hi"), ("claude-sonnet-4-5", "long " * 100_000)):
        assert (await gateway.chat(text, KEY, model=name, stream=True)).status_code == 200
        assert a.requests[-1].json["model"] == MODEL
    for name in ("claude-real", "claude-other"):
        assert (await gateway.chat(headers=KEY, model=name)).status_code == 403
    assert [each.id async for each in gateway.sdk("k").models.list()] == [MODEL, "gpt"]
    assert (await gateway.sdk("k").models.retrieve("claude-x")).id == "claude-x"


async def test_an_adapter_is_served_as_soon_as_an_engine_has_it(engine, serve):
    a, b = await engine(), await engine()
    gateway = await serve(a, b, limits={"probe_interval": 60})
    misses = await asyncio.gather(*(gateway.chat(model="lora") for _ in range(20)))
    assert {reply.status_code for reply in misses} == {404}
    b.cards.append({"id": "lora", "parent": MODEL})
    assert (await gateway.chat(model="lora")).headers["x-draftgate-engine"] == "b"
    b.cards.pop()
    assert [each.id async for each in gateway.sdk().models.list()] == [MODEL]


@pytest.mark.parametrize("encoding", COMPRESS)
async def test_a_compressed_body_is_inflated_within_the_size_limit(engine, serve, encoding):
    a, compress = await engine(), COMPRESS[encoding]
    gateway = await serve(a, limits={"max_body_size": "1MiB"})

    async def send(*pieces):
        async def upload():
            for piece in pieces:
                yield piece

        headers = {"content-encoding": encoding.upper()}
        reply = await gateway.http.post(CHAT, content=upload(), headers=headers)
        return reply.status_code, reply.json().get("error", {}).get("code")

    for text in ("Hi", random.Random(0).randbytes(300_000).hex(), "a" * 900_000):
        body = json.dumps(chat(text)).encode()
        whole = compress(body)
        for pieces in (
            [whole],
            [whole[:9], whole[9:]],
            [compress(body[:20]) + compress(body[20:])],
        ):
            assert await send(*pieces) == (200, None)
            assert a.requests[-1].body == body
    assert "content-encoding" not in a.requests[-1].headers
    assert await send(compress(b" " * (2 << 20))) == (413, "body_too_large")
    for damaged in (whole[:-3], whole + b"more junk", body[:99], b""):
        assert await send(damaged) == (400, "invalid_compression")


async def test_only_listed_pages_are_let_in_and_only_with_a_key(engine, serve):
    page, allow = {"origin": "https://chat.example"}, "access-control-allow-origin"
    a = await engine()
    closed = await serve(a, auth=KEYS)
    assert allow not in (await closed.chat(headers=page | KEY)).headers
    gateway = await serve(a, auth=KEYS, server={"allowed_origins": "HTTPS://Chat.example:443/"})
    asking = page | {"access-control-request-headers": "authorization,x-stainless-os"}
    preflight = await gateway.http.options(CHAT, headers=asking)
    assert (preflight.status_code, preflight.headers[allow]) == (204, page["origin"])
    assert preflight.headers["access-control-allow-headers"] == "authorization,x-stainless-os"
    replies = [
        await gateway.chat(headers=page | KEY),
        await gateway.chat(headers=page | KEY, stream=True),
        await gateway.http.get("/v1/models", headers=page | KEY),
        await gateway.chat(headers=page),
    ]
    assert [each.status_code for each in replies] == [200, 200, 200, 401]
    assert {each.headers[allow] for each in replies} == {page["origin"]}
    others = [
        await gateway.chat(headers=KEY),
        await gateway.http.options(CHAT, headers={"origin": "https://other.example"}),
        await gateway.http.get("/admin/state", headers=page | {"authorization": "Bearer root"}),
    ]
    assert not any(allow in each.headers for each in others)

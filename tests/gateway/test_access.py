import asyncio

import anthropic
import openai
import pytest

from gateway.access import Access
from gateway.config import load_config
from gateway.errors import ApiError
from tests.support.captures import MODEL
from tests.support.gateways import chat, policy, write_policy
from tests.support.scripted import hang, replay
from tests.support.waiting import until

APP, ADMIN = {"authorization": "Bearer sk-app"}, {"authorization": "Bearer sk-admin"}


def auth(**limits):
    keys = [{"name": "app", "key": "sk-app", **limits}, {"name": "other", "key": "sk-other"}]
    return {"api_keys": keys, "admin_key": "sk-admin"}


async def test_only_a_listed_key_gets_in_and_the_engine_gets_its_own(engine, serve):
    a = await engine()
    gateway = await serve({"url": a.url, "api_key": "sk-engine"}, auth=auth())
    for key in ("sk-ap", "sk-admin"):
        with pytest.raises(openai.AuthenticationError):
            await gateway.sdk(key).chat.completions.create(**chat())
    assert (await gateway.http.get("/v1/models")).status_code == 401
    assert (await gateway.http.get("/health")).status_code == 200
    assert not a.requests
    await gateway.sdk("sk-app").chat.completions.create(**chat())
    assert a.requests[0].headers["authorization"] == "Bearer sk-engine"


async def test_the_anthropic_sdks_header_carries_a_key_too(engine, serve):
    gateway = await serve(await engine(replay("spec_messages")), auth=auth())
    claude = anthropic.AsyncAnthropic(base_url=gateway.url, api_key="sk-app", max_retries=0)
    assert "fox" in (await claude.messages.create(**chat(max_tokens=20))).content[0].text


async def test_admin_routes_take_the_admin_key_alone_and_show_no_secret(engine, serve):
    gateway = await serve({"url": (await engine()).url, "api_key": "sk-engine"}, auth=auth())
    await gateway.chat("a private prompt", headers=APP)
    for path in ("/admin/state", "/admin/requests"):
        assert (await gateway.http.get(path, headers=APP)).status_code == 401
        reply = await gateway.http.get(path, headers=ADMIN)
        assert reply.status_code == 200
        assert "sk-" not in reply.text and "private" not in reply.text


async def test_a_key_is_kept_to_its_models(engine, serve):
    gateway = await serve(await engine(), await engine(model="big"), auth=auth(models=MODEL))
    assert [model.id async for model in gateway.sdk("sk-app").models.list()] == [MODEL]
    assert (await gateway.chat(headers=APP, model="big")).status_code == 403
    assert "big" not in (await gateway.chat(headers=APP, model="nope")).text
    assert (await gateway.chat(headers=APP, model=None)).headers["x-draftgate-engine"] == "a"


async def test_a_rule_pins_a_key(engine, serve):
    routing = {"rules": [{"keys": "app", "pin": "b"}]}
    gateway = await serve(await engine(), await engine(), auth=auth(), routing=routing)
    replies = [await gateway.chat(headers=APP) for _ in range(10)]
    assert {reply.headers["x-draftgate-engine"] for reply in replies} == {"b"}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("limit", [{"requests_per_minute": 2}, {"tokens_per_minute": 70}])
async def test_a_key_over_its_limit_gets_a_429_and_others_do_not(engine, serve, limit, stream):
    gateway = await serve(await engine(), auth=auth(**limit))  # each reply takes 66 tokens
    replies = [await gateway.chat(headers=APP, stream=stream) for _ in range(3)]
    assert [reply.status_code for reply in replies] == [200, 200, 429]
    assert 1 <= int(replies[2].headers["retry-after"]) <= 60
    assert next(iter(limit)) in replies[2].json()["error"]["message"]
    assert (await gateway.chat(headers={"authorization": "Bearer sk-other"})).status_code == 200


async def test_a_hang_up_returns_a_keys_concurrency(engine, serve):
    a = await engine(hang)
    gateway = await serve(a, auth=auth(max_concurrency=1))
    first = asyncio.create_task(gateway.chat(headers=APP))
    await until(lambda: a.open)
    assert (await gateway.chat(headers=APP)).status_code == 429
    first.cancel()
    await until(gateway.idle)
    a.script = replay("spec_chat")
    assert (await gateway.chat(headers=APP)).status_code == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://pages.example"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        {"origin": "http://rebound.example:8000", "host": "rebound.example:8000"},
    ],
)
async def test_a_web_page_cannot_use_an_open_gateway(engine, serve, headers):
    gateway = await serve(await engine())
    assert (await gateway.http.post("/admin/engines/a/drain", headers=headers)).status_code == 403
    assert (await gateway.chat(headers=headers)).status_code == 403
    assert (await gateway.engines())["a"]["status"] == "up"


async def test_its_own_page_and_a_listed_host_can(engine, serve):
    gateway = await serve(await engine(), server={"allowed_hosts": "gateway.example"})
    for headers in ({"origin": gateway.url}, {"host": "Gateway.example"}):
        assert (await gateway.http.get("/admin/state", headers=headers)).status_code == 200


@pytest.mark.parametrize(
    "sections",
    [{"server": {"host": "0.0.0.0"}}, {"auth": {"api_keys": [{"name": "app", "key": "k"}]}}],
)
def test_admin_routes_are_closed_without_their_key_unless_all_is_open_on_loopback(
    tmp_path, sections
):
    path = write_policy(tmp_path, policy([{"url": "127.0.0.1:1"}], **sections))
    access = Access(load_config(path))
    with pytest.raises(ApiError, match="admin_key"):
        access.admin({})
    assert access.exposed == ("server" in sections)

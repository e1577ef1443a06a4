"""Requests are sized and charged truly, on every route."""

import json

import pytest

from engines.wire.dialects import CHAT, COMPLETIONS, EMBEDDINGS, MESSAGES, RESPONSES
from gateway.relay.sizes import size_of
from policies.admission.quotas import Bucket, Quota
from tests.support.captures import Capture
from tests.support.gateways import chat
from tests.support.scripted import answer
from tests.support.waiting import until

TEXT, IDS = "word" * 8000, [1] * 8000
TURNS = [{"role": "user", "content": TEXT}]
KEYS = {"api_keys": [{"name": "app", "key": "sk-app", "tokens_per_minute": 100_000}]}
APP = {"authorization": "Bearer sk-app"}


@pytest.mark.parametrize(
    ("dialect", "fields", "tokens", "sequences", "context"),
    [
        (COMPLETIONS, {"prompt": [TEXT] * 8}, 64000, 8, (4001, 24001)),
        (COMPLETIONS, {"prompt": ["Hi", TEXT]}, 8001, 2, (4001, 24001)),
        (COMPLETIONS, {"prompt": IDS, "max_tokens": "9"}, 8000, 1, (8009, 8009)),
        (COMPLETIONS, {"prompt": [[1], IDS], "n": 3.0}, 8001, 6, (8001, 8001)),
        (COMPLETIONS, {"prompt": TEXT, "messages": "x", "input": "x"}, 8000, 1, (4001, 24001)),
        (COMPLETIONS, {"prompt_embeds": ["A" * 81920] * 2}, 20, 2, (6, 31)),
        (CHAT, {"messages": TURNS, "prompt": ["x"] * 9, "n": "4"}, 8000, 4, (4001, 24001)),
        (CHAT, {"messages": TURNS, "documents": [{"text": TEXT}]}, 16000, 1, (8001, 48001)),
        (CHAT, {"messages": [{"content": [{"video_url": {"url": "u"}}]}]}, 256, 1, (129, 769)),
        (RESPONSES, {"input": TEXT, "messages": "x", "max_tokens": 5}, 8000, 1, (4001, 24001)),
        (MESSAGES, {"messages": [{"content": [{"thinking": TEXT}]}]}, 8000, 1, (4001, 24001)),
        (EMBEDDINGS, {"input": [IDS] * 3}, 24000, 1, (8000, 8000)),
        (EMBEDDINGS, {"input": ["Hi", TEXT]}, 8001, 1, (4000, 24000)),
        (EMBEDDINGS, {"messages": TURNS}, 8000, 1, (4000, 24000)),
    ],
)
def test_all_prompts_are_counted_and_the_longest_must_fit(
    dialect, fields, tokens, sequences, context
):
    size = size_of(fields, dialect, 0)
    assert (size.prompt_tokens, size.sequences) == (tokens, sequences)
    assert (size.least_context, size.most_context) == context


@pytest.mark.parametrize(
    ("path", "fields"),
    [("/v1/completions", {"prompt": [TEXT] * 8}), ("/v1/embeddings", {"input": ["Hi", TEXT]})],
)
async def test_several_prompts_go_where_the_longest_fits(engine, serve, path, fields):
    short, long = await engine(context=4096), await engine(context=32768)
    gateway = await serve(short, long, routing={"policy": "round_robin"})
    for _ in range(4):
        await gateway.http.post(path, json=fields)
    assert (len(short.requests), len(long.requests)) == (0, 4)


async def charged(engine, serve, path, fields, reply):
    gateway = await serve(await engine(answer(reply), context=8192), auth=KEYS)
    assert (await gateway.http.post(path, json=fields, headers=APP)).status_code == 200
    quota = gateway.gateway.access.quotas["app"]
    await until(lambda: not quota.in_flight)
    return quota.tokens.spent


async def test_a_cached_prompt_is_charged_whole_on_messages(engine, serve):
    usage = {"input_tokens": 8, "output_tokens": 2}
    usage |= {"cache_read_input_tokens": 4000, "cache_creation_input_tokens": 992}
    reply = json.loads(Capture("spec_messages").body) | {"usage": usage}
    assert await charged(engine, serve, "/v1/messages", chat(max_tokens=9), reply) == 5002


@pytest.mark.parametrize(
    "usage",
    [
        {"prompt_tokens": 5, "completion_tokens": 60_000_000},
        {"prompt_tokens": 5, "completion_tokens": 5000},
        {"prompt_tokens": 60_000_000, "completion_tokens": 5},
        None,
    ],
)
async def test_a_usage_that_cannot_be_true_is_replaced_by_an_estimate(engine, serve, usage):
    reply = json.loads(Capture("spec_chat").body) | {"usage": usage}
    assert await charged(engine, serve, CHAT.path, chat(max_tokens=20), reply) == 2 + 20


@pytest.mark.parametrize("fields", [{"prompt": [TEXT] * 8}, {"prompt": "Hi", "n": 256}])
def test_a_burst_of_large_requests_cannot_outrun_a_keys_limit(fields):
    quota, size = Quota(tokens=Bucket(100_000)), size_of(fields, COMPLETIONS, 0)
    assert sum(quota.admit(size.deposit, now=0) is None for _ in range(40)) == 2

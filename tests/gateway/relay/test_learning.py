"""The gateway learns from whatever the engine gives it, and says from what."""

import json

import pytest

from tests.support.captures import FOLDER, MODEL, Capture
from tests.support.scripted import answer, replay
from tests.support.waiting import until

CODE = {"x-draftgate-workload": "code"}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3}


async def code_on(gateway, name="a"):
    await until(gateway.idle)
    return (await gateway.engines())[name]["workloads"]["code"]


@pytest.mark.parametrize("stream", [False, True])
async def test_acceptance_comes_from_the_reply(engine, serve, stream):
    gateway = await serve(await engine())
    for _ in range(5):
        await gateway.chat(headers=CODE, stream=stream)
    code = await code_on(gateway)
    assert (code["requests"], code["weight"], code["source"]) == (5, 1, "per_request")
    assert code["tokens_per_step"] == pytest.approx(15 / 4)
    assert (code["acceptance_rate"], code["per_position"]) == (1, [1, 1, 1])


async def test_without_the_flag_a_streams_chunks_count_the_steps(engine, serve):
    events = Capture("spec_chat_stream_usage").events
    usage = json.loads(events[-2][6:])
    del usage["metrics"]
    events[-2] = b"data: %b\n\n" % json.dumps(usage).encode()
    gateway = await serve(await engine(lambda exchange: exchange.stream(events)))
    await gateway.chat(headers=CODE, stream=True)
    code = await code_on(gateway)
    assert (code["source"], code["tokens_per_step"]) == ("stream_chunks", pytest.approx(15 / 4))


async def test_without_either_the_engines_counters_give_the_level(engine, serve):
    def counters(replies):
        totals = {"drafts": 5, "draft_tokens": 15, "accepted_tokens": 10}
        lines = [f"vllm:spec_decode_num_{name}_total {n * replies}" for name, n in totals.items()]
        return "\n".join([*lines, f"vllm:generation_tokens_total {16 * replies}\n"]).encode()

    async def script(exchange):
        a.metrics = counters(len(a.requests))
        await exchange.reply(json.loads(Capture("spec_chat").body) | {"metrics": None})

    async def learned():
        await gateway.chat(headers=CODE)
        state = (await gateway.engines())["a"]
        return len(a.requests) > 20 and state["source"] == "engine_metrics"

    a = await engine(script)
    a.metrics = counters(0)
    gateway = await serve(a)
    await until(learned)
    assert (await code_on(gateway))["tokens_per_step"] == pytest.approx(3, rel=0.25)


@pytest.mark.parametrize(
    "name",
    ["spec_chat_n2", "spec_chat_stop_string_stream_usage", "spec_messages", "spec_responses"],
)
async def test_a_reply_with_no_acceptance_still_teaches_its_timings(engine, serve, name):
    capture = Capture(name)
    gateway = await serve(await engine(replay(name)))
    await gateway.http.post(capture.path, json=capture.request, headers=CODE)
    code = await code_on(gateway)
    assert (code["requests"], code["source"], code["acceptance_rate"]) == (1, "timings", None)


async def test_nonsense_figures_reach_the_client_but_not_the_estimates(engine, serve):
    reply = json.loads(Capture("spec_chat").body)
    reply["metrics"]["speculative_decoding"]["num_accepted_draft_tokens"] = 10**9
    reply["metrics"]["generation_time_ms"] = float("nan")
    gateway = await serve(await engine(answer(reply)))
    assert (await gateway.chat(headers=CODE)).content == json.dumps(reply).encode()
    code = await code_on(gateway)
    assert (code["source"], code["acceptance_rate"]) == ("timings", None)


@pytest.mark.parametrize(("declared", "kept"), [({}, False), ({"speculative": NGRAM}, True)])
async def test_estimates_outlive_a_restart_only_if_the_setting_is_declared(
    engine, serve, declared, kept
):
    a = await engine()
    a.metrics = b"process_start_time_seconds 1\nvllm:spec_decode_num_drafts_total 0\n"
    gateway = await serve({"url": a.url, **declared})
    await gateway.chat(headers=CODE)
    a.metrics = a.metrics.replace(b"seconds 1", b"seconds 2")
    await until(lambda: gateway.gateway.fleet.upstreams["a"].monitor.counters.started == "2")
    assert ((await code_on(gateway))["tokens_per_step"] is not None) == kept


async def test_a_declared_setting_that_the_engine_contradicts_is_a_warning(engine, serve):
    a = await engine()
    a.metrics = (FOLDER / "nospec_metrics.txt").read_bytes()
    gateway = await serve({"url": a.url, "speculative": NGRAM})
    assert "says ngram-3" in (await gateway.engines())["a"]["warnings"][0]


async def test_a_recent_request_can_be_explained(engine, serve):
    gateway = await serve(await engine(), await engine())
    for _ in range(8):
        reply = await gateway.chat("What is the integral of x^2 from 0 to 3?")
    found = (await gateway.http.get(f"/admin/requests/{reply.headers['x-request-id']}")).json()
    assert (found["workload"], found["model"]) == ("math", MODEL)
    assert found["engine"] == reply.headers["x-draftgate-engine"]
    assert "integral" not in json.dumps(found)
    assert (await gateway.http.get("/admin/requests/unknown")).status_code == 404


async def test_users_define_workloads_by_rule(engine, serve):
    workloads = [{"name": "SQL", "pattern": "(?i)select .* from"}, {"name": "batch"}]
    gateway = await serve(await engine(), classifier={"workloads": workloads})
    assert (await gateway.chat("SELECT 1 FROM t")).headers["x-draftgate-workload"] == "sql"
    await gateway.chat(headers={"x-draftgate-workload": "batch"})
    await until(gateway.idle)
    assert (await gateway.engines())["a"]["workloads"]["batch"]["requests"] == 1

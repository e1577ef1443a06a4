"""Routing follows live acceptance, and outlives an engine."""

import asyncio
import os
import signal

import httpx

from tests.support.gateways import CHAT, chat
from tests.support.waiting import until, wait_for

SOURCE = """def total_{0}(orders):
    result = {1}
    for order in orders:
        if order.{0} is not None:
            result += order.{0} * order.quantity
    return result
"""


def copying(number):
    code = SOURCE.format(("price", "weight", "volume", "tax")[number % 4], number)
    return f"Repeat this Python code exactly.\n```python\n{code}```"


async def test_copied_code_is_measured_above_two_tokens_a_step_and_moves_to_ngram(pool, serve):
    undeclared = [{"name": each["name"], "url": each["url"]} for each in pool.entries()]
    gateway = await serve(*undeclared, limits={"probe_interval": 1})
    for engine in undeclared:
        await gateway.status_of(engine["name"], "up")

    chosen = []
    for number in range(40):
        reply = await gateway.chat(
            copying(number), max_tokens=48, temperature=0, stream=number % 2 == 0
        )
        assert (reply.status_code, reply.headers["x-draftgate-workload"]) == (200, "code")
        chosen.append(reply.headers["x-draftgate-engine"])

    code = {name: each["workloads"]["code"] for name, each in (await gateway.engines()).items()}
    assert code["plain"]["tokens_per_step"] == 1
    for name in ("ngram-3", "ngram-8"):
        assert code[name]["tokens_per_step"] > 2
        assert code[name]["source"] == "per_request"
    assert code["ngram-3"]["weight"] + code["ngram-8"]["weight"] > 0.8  # 0.67 if it were even
    assert chosen[20:].count("plain") <= 3


async def test_killing_an_engine_loses_no_request_that_had_not_begun_to_answer(pool):
    async with httpx.AsyncClient(base_url=pool.url, timeout=300) as http:

        async def busiest():
            engines = await asyncio.to_thread(pool.engines)
            held = sum(engine["in_flight"] for engine in engines.values())
            return held == 9 and max(engines.values(), key=lambda engine: engine["in_flight"])

        def ask(number, **fields):
            request = chat(f"Tell story number {number}.", ignore_eos=True, **fields)
            return asyncio.create_task(http.post(CHAT, json=request))

        under_way = [ask(number, max_tokens=64) for number in range(9)]
        victim = await until(busiest)
        os.kill(victim["pid"], signal.SIGKILL)
        later = [ask(number, max_tokens=4, stream=True) for number in range(6)]

        for reply in await asyncio.gather(*under_way):
            assert reply.json()["usage"]["completion_tokens"] == 64
        for reply in await asyncio.gather(*later):
            assert reply.text.endswith("data: [DONE]\n\n") and '"error"' not in reply.text

    def back():
        engine = pool.engines()[victim["name"]]
        return engine["healthy"] and engine["pid"] != victim["pid"]

    await asyncio.to_thread(wait_for, back, timeout=400)
    assert not any(engine["in_flight"] for engine in pool.engines().values())

import asyncio

from tests.support.scripted import as_vllm
from tests.support.waiting import until


def gated(gate):
    async def script(exchange):
        await gate.acquire()
        await as_vllm(exchange)

    return script


async def send_in_order(gateway, count):
    """Start `count` requests, each once the one before is on an engine or in the queue."""
    service, tasks = gateway.gateway, []
    for number in range(count):
        tasks.append(asyncio.create_task(gateway.chat(number=number)))
        await until(lambda: service.fleet.in_flight("a") + service.dispatcher.queued == len(tasks))
    return tasks


async def test_the_queue_is_served_in_order_and_is_bounded(engine, serve):
    gate = asyncio.Semaphore(0)
    a = await engine(gated(gate))
    gateway = await serve(a, limits={"max_in_flight": 1, "queue_size": 3})
    tasks = await send_in_order(gateway, 4)
    refused = await gateway.chat()
    assert (refused.status_code, refused.headers["retry-after"], a.open) == (429, "1", 1)
    for _ in tasks:
        gate.release()
    assert {reply.status_code for reply in await asyncio.gather(*tasks)} == {200}
    assert [request.json["number"] for request in a.requests] == [0, 1, 2, 3]


async def test_a_request_that_waits_too_long_gets_a_503(engine, serve):
    a = await engine(gated(asyncio.Semaphore(0)))
    gateway = await serve({"url": a.url, "max_in_flight": 1}, limits={"queue_timeout": 0.1})
    (first,) = await send_in_order(gateway, 1)
    late = await gateway.chat()
    assert (late.status_code, late.json()["error"]["code"]) == (503, "queue_timeout")
    assert "retry-after" in late.headers
    first.cancel()


async def test_a_client_that_leaves_the_queue_never_reaches_an_engine(engine, serve):
    gate = asyncio.Semaphore(0)
    a = await engine(gated(gate))
    gateway = await serve(a, limits={"max_in_flight": 1})
    first, second = await send_in_order(gateway, 2)
    second.cancel()
    await until(lambda: gateway.gateway.dispatcher.queued == 0)
    gate.release()
    await first
    await until(gateway.idle)
    assert len(a.requests) == 1


async def test_a_drained_engine_finishes_its_requests_and_gets_no_more(engine, serve):
    gate = asyncio.Semaphore(0)
    routing = {"policy": "static", "weights": {"chat": {"a": 1}}}
    gateway = await serve(await engine(gated(gate)), await engine(), routing=routing)
    (first,) = await send_in_order(gateway, 1)
    drained = (await gateway.http.post("/admin/engines/a/drain")).json()
    assert (drained["status"], drained["in_flight"]) == ("drained", 1)
    assert (await gateway.chat()).headers["x-draftgate-engine"] == "b"
    gate.release()
    gate.release()
    assert (await first).status_code == 200
    await gateway.http.post("/admin/engines/a/resume")
    assert (await gateway.chat()).headers["x-draftgate-engine"] == "a"
    assert (await gateway.http.post("/admin/engines/z/drain")).status_code == 404

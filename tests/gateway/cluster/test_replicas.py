"""Gateways that share a real Redis."""

import asyncio
import contextlib
import time
from urllib.parse import quote

import pytest

from gateway.cluster.state import presence, redis_store
from gateway.cluster.state.lease import Lease
from gateway.cluster.state.redis_store import RedisStore
from gateway.config import load_config
from gateway.errors import UsageError
from gateway.tasks import background
from tests.support.gateways import policy, write_policy
from tests.support.redis import redis_server
from tests.support.scripted import hang
from tests.support.waiting import until

MATH = {"x-draftgate-workload": "math"}
PREFIX = "draftgate:{default}:v1:"
ADMIN = {"authorization": "Bearer admin"}
APP = {"authorization": "Bearer app"}


@pytest.fixture
def replicas(serve, redis):
    async def start(count, *engines, **sections):
        sections.setdefault("state", {"redis_url": redis.url})
        started = [await serve(*engines, **sections) for _ in range(count)]
        for each in started:
            await until(lambda each=each: sharing(each)["peers"] >= count - 1)
        return started

    return start


def sharing(replica):
    return replica.gateway.sharing.describe()


def upstream(replica, name="a"):
    return replica.gateway.fleet.upstreams[name]


def learned(replica):
    return replica.gateway.router.engines["a"].requests["math"]


async def estimate(replica):
    return (await replica.engines())["a"]["workloads"]["math"]["tokens_per_step"]


async def teach(replica, count=3):
    for _ in range(count):
        assert (await replica.chat(headers=MATH)).status_code == 200


async def told_redis(replica):
    """Wait for two exchanges to end, since the first may have begun already."""
    backend = replica.gateway.sharing._backend
    for _ in range(2):
        await until(lambda last=backend._heard_at: backend._heard_at > last)


def keyed(**limits):
    return {"api_keys": [{"name": "app", "key": "app", **limits}], "admin_key": "admin"}


async def test_what_one_replica_learns_reaches_the_others_within_two_seconds(engine, replicas):
    first, *others = await replicas(3, await engine())
    await teach(first, 5)
    await until(lambda: [learned(each) for each in others] == [5, 5], timeout=2)
    assert {await estimate(each) for each in others} == {await estimate(first)} != {None}
    state = (await first.http.get("/admin/state")).json()
    assert state["sharing"].items() >= {"backend": "redis", "connected": True, "peers": 2}.items()


async def test_a_newcomer_begins_warm_from_the_snapshot_alone(engine, replicas, redis):
    a = await engine()
    (first,) = await replicas(1, a)
    await teach(first)
    await redis.client.flushall()
    await until(lambda: redis.client.exists(PREFIX + "snapshot"))
    await redis.client.delete(PREFIX + "batches")
    (newcomer,) = await replicas(1, a)
    assert await estimate(newcomer) == await estimate(first) is not None


async def test_load_is_shared_and_a_dead_replicas_expires(engine, replicas, monkeypatch):
    monkeypatch.setattr(redis_store, "PRESENCE_TERM", 1.0)
    first, second = await replicas(2, await engine(hang))
    requests = [asyncio.create_task(first.chat(n=n)) for n in (1, 4)]
    await until(lambda: upstream(second).engine.load.elsewhere == 5)  # the router counts sequences
    assert (await second.engines())["a"]["in_flight"] == 2
    monkeypatch.setattr(first.gateway.sharing._backend, "step", lambda: asyncio.sleep(0))
    await until(
        lambda: (upstream(second).engine.load.elsewhere, sharing(second)["peers"]) == (0, 0)
    )
    for request in requests:
        request.cancel()


async def test_a_rate_limit_holds_across_replicas_and_for_a_newcomer(engine, replicas):
    a, auth = await engine(), keyed(requests_per_minute=2)
    first, second = await replicas(2, a, auth=auth)
    assert [(await first.chat(headers=APP)).status_code for _ in range(2)] == [200, 200]
    await until(lambda: second.gateway.access.quotas["app"].requests.wait(time.monotonic()))
    (newcomer,) = await replicas(1, a, auth=auth)
    assert [(await each.chat(headers=APP)).status_code for each in (second, newcomer)] == [429, 429]


async def test_a_concurrency_limit_holds_across_replicas(engine, replicas):
    first, second = await replicas(2, await engine(hang), auth=keyed(max_concurrency=1))
    quota, request = second.gateway.access.quotas["app"], first.chat(headers=APP)
    holding = asyncio.create_task(request)
    await until(lambda: quota.elsewhere == 1)
    assert (await second.chat(headers=APP)).status_code == 429
    holding.cancel()
    await until(lambda: quota.elsewhere == 0)


async def test_the_last_drain_or_resume_wins_whatever_the_clocks_say(engine, replicas, monkeypatch):
    a = await engine()
    first, second = await replicas(2, a)
    await first.http.post("/admin/engines/a/drain")
    await second.status_of("a", "drained")
    (newcomer,) = await replicas(1, a)
    await newcomer.status_of("a", "drained")

    class SlowClock:
        monotonic, time = time.monotonic, staticmethod(lambda: 1.0)

    monkeypatch.setattr(presence, "time", SlowClock)
    await second.http.post("/admin/engines/a/resume")
    for each in (first, second, newcomer):
        await each.status_of("a", "up")


async def test_replicas_agree_on_the_run_of_an_engine_without_metrics(engine, replicas):
    a = await engine()
    (first,) = await replicas(1, a)
    before = upstream(first).engine.identity
    await a.stop()
    await first.status_of("a", "down")
    await a.start()
    await first.status_of("a", "up")
    await told_redis(first)
    (newcomer,) = await replicas(1, a)
    await teach(newcomer)
    await until(lambda: learned(first) == 3)
    assert upstream(newcomer).engine.identity == upstream(first).engine.identity != before


async def test_a_namesake_at_another_loopback_port_is_another_engine(engine, replicas):
    setting = {"speculative": {"method": "ngram"}}
    (first,) = await replicas(1, {"url": (await engine()).url, **setting})
    (second,) = await replicas(1, {"url": (await engine()).url, **setting})
    await teach(first)
    await first.http.post("/admin/engines/a/drain")
    await until(lambda: second.gateway.sharing._backend._inbox.seen)
    await until(lambda: second.gateway.sharing.peers.tell("").drains)
    assert (learned(second), upstream(second).drained) == (0, False)


async def test_an_observation_waits_for_an_engine_that_joins_here_later(engine, replicas, tmp_path):
    a, b = await engine(), await engine()
    (first,), (late,) = await replicas(1, a), await replicas(1, {"name": "b", "url": b.url})
    await teach(first, 1)
    await until(lambda: late.gateway.sharing._backend._inbox.seen)
    late.gateway.reconfigure(load_config(write_policy(tmp_path, policy([a]))))
    await until(lambda: learned(late) == 1)


async def test_namespaces_keep_pools_apart(engine, replicas, redis):
    a = await engine()
    ours = await replicas(2, a)
    (theirs,) = await replicas(1, a, state={"redis_url": redis.url, "namespace": "other"})
    await teach(ours[0])
    await until(lambda: learned(ours[1]) == 3)
    assert (learned(theirs), sharing(theirs)["peers"]) == (0, 0)
    assert (
        await ours[0].gateway.sharing.lease.acquire()
        and await theirs.gateway.sharing.lease.acquire()
    )


@pytest.mark.parametrize("fault", ["down", "frozen"])
async def test_requests_are_served_through_an_outage_and_nothing_is_lost(
    engine, replicas, redis, fault, monkeypatch
):
    monkeypatch.setattr(redis_store, "TIMEOUT", 0.5)
    first, second = await replicas(2, await engine())
    await teach(first)
    with redis.frozen():
        if fault == "down":
            await redis.kill()
        await until(
            lambda: "redis" in first.gateway.warnings and "redis" in second.gateway.warnings
        )
        await teach(first), await teach(second)
        assert not sharing(first)["connected"] and not await first.gateway.sharing.lease.acquire()
    if fault == "down":
        await redis.start()
    await until(lambda: (learned(first), learned(second)) == (9, 9))
    await until(lambda: not first.gateway.warnings and sharing(first)["peers"] == 1)


async def test_a_gateway_starts_without_redis_and_joins_when_it_appears(engine, serve, redis):
    await redis.kill()
    a, state = await engine(), {"redis_url": redis.url}
    first, second = await serve(a, state=state), await serve(a, state=state)
    await teach(first), await teach(second)
    await redis.start()
    await until(lambda: (learned(first), learned(second)) == (6, 6))


@pytest.mark.parametrize("damaged", [b"{", b'{"version": 9}', b'{"version": 1, "data": []}'])
@pytest.mark.parametrize("when", ["before the start", "while it runs"])
async def test_a_damaged_snapshot_is_set_aside(engine, replicas, redis, damaged, when):
    if when == "before the start":
        await redis.client.set(PREFIX + "snapshot", damaged)
    (replica,) = await replicas(1, await engine())
    if when == "while it runs":
        await redis.client.set(PREFIX + "snapshot", damaged)
    await teach(replica)
    (key,) = await until(lambda: redis.client.keys("*:set-aside-*"))
    assert await redis.client.get(key) == damaged
    await until(lambda: key.decode() in str(replica.gateway.warnings))
    await until(lambda: redis.client.exists(PREFIX + "snapshot"))


async def test_damaged_keys_and_entries_do_not_stop_sharing(engine, replicas, redis):
    await redis.client.set(PREFIX + "presences", "not a hash")
    await redis.client.lpush(PREFIX + "snapshot", "not a string")
    await redis.client.xadd(PREFIX + "batches", {"batch": b"\xc1 not a batch"})
    first, second = await replicas(2, await engine())
    await redis.client.hset(PREFIX + "presences", "stranger", "not a presence")
    await teach(first)
    await until(lambda: learned(second) == 3)
    assert len(await redis.client.keys("*:set-aside-*")) == 2
    assert first.gateway.warnings.keys() == {"redis key", "redis batch"}


async def test_the_password_is_used_and_never_shown(engine, serve, stack, tmp_path, caplog):
    server = await stack.enter_async_context(redis_server(tmp_path, "op/en@sesame"))
    a, shown = await engine(), ""
    for password, connected in (("op/en@sesame", True), ("wrong-sesame", False)):
        url = f"redis://:{quote(password, safe='')}@127.0.0.1:{server.port}/1"
        replica = await serve(a, state={"redis_url": url})
        assert sharing(replica)["connected"] is connected
        shown += (await replica.http.get("/admin/state")).text + repr(replica.gateway.config)
    assert "invalid username-password" in shown and "sesame" not in shown + caplog.text


@pytest.mark.parametrize(
    "url",
    [
        "127.0.0.1:6379",
        "http://:sesame@127.0.0.1",
        "redis://:ses/ame@127.0.0.1",
        "redis://user:1/sesame@127.0.0.1",
        "redis://:sesame@127.0.0.1/first",
        "redis://:sesame@127.0.0.1?colour=red",
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(tmp_path, url):
    path = write_policy(tmp_path, policy([{"model": "m"}], state={"redis_url": url}))
    with pytest.raises(UsageError, match=r"state\.redis_url: expected a URL like") as caught:
        load_config(path)
    assert url not in str(caught.value) and "ses" not in str(caught.value).split("redis_url")[1]


async def test_a_step_can_be_cancelled_at_any_moment(redis):
    store = RedisStore(redis.url, "pool", "a")

    async def forever():
        while True:
            await store.snapshot()

    for turns in range(40):
        await store.snapshot()  # connects again
        task = asyncio.create_task(forever())
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await until(task.done, timeout=5)
    await store.close()


@pytest.fixture
def leases(redis, stack):
    def make(*names, term=10.0):
        stores = [RedisStore(redis.url, "pool", name) for name in names]
        for store in stores:
            stack.push_async_callback(store.close)
        return [Lease(store, term) for store in stores]

    return make


async def test_without_redis_the_lease_is_always_granted():
    lease = Lease()
    assert not lease.held and await lease.acquire() and lease.held
    await lease.release()
    assert not lease.held and await lease.acquire()


async def test_one_replica_holds_the_lease_until_it_lets_go(leases):
    rivals = leases("a", "b", "c")
    granted = await asyncio.gather(*(each.acquire() for each in rivals))
    assert granted == [each.held for each in rivals] and sum(granted) == 1
    holder = rivals.pop(granted.index(True))
    await rivals[0].release()
    assert await holder.acquire() and not await rivals[0].acquire()
    await holder.release()
    assert await rivals[0].acquire() and not holder.held


async def test_the_lease_is_renewed_and_lapses_with_its_holder(leases):
    holder, rival = leases("a", "b", term=1.0)
    assert await holder.acquire()
    async with background(holder.run):
        deadline = time.monotonic() + 1.5
        while time.monotonic() < deadline:
            assert not await rival.acquire()
            await asyncio.sleep(0.05)
    await until(rival.acquire)
    assert not holder.held


async def test_emptying_redis_does_not_make_a_second_holder(leases, redis):
    holder, rival = leases("a", "b")
    assert await holder.acquire() and not await rival.acquire()
    await redis.client.flushall()
    assert not await rival.acquire()
    assert await holder.acquire() and not await rival.acquire()


async def test_sharing_follows_a_failover_that_leaves_the_old_connections_open(
    engine, replicas, redis, stack, tmp_path
):
    (tmp_path / "second").mkdir()
    promoted = await stack.enter_async_context(redis_server(tmp_path / "second"))
    primary = redis

    async def carry(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                writer.write(data)

    async def forward(reader, writer):
        back, forth = await asyncio.open_connection("127.0.0.1", primary.port)
        await asyncio.gather(carry(reader, forth), carry(back, writer))

    address = await stack.enter_async_context(await asyncio.start_server(forward, "127.0.0.1"))
    state = {"redis_url": f"redis://127.0.0.1:{address.sockets[0].getsockname()[1]}"}
    first, second = await replicas(2, await engine(), state=state)
    primary = promoted
    await redis.client.replicaof("127.0.0.1", promoted.port)
    await teach(first)
    await until(lambda: learned(second) == 3)
    await until(lambda: promoted.client.exists(PREFIX + "batches"))


async def test_a_password_given_apart_from_the_url_needs_no_escaping(
    engine, serve, stack, tmp_path
):
    password = "a/b+c@d#e?f%41 :="
    server = await stack.enter_async_context(redis_server(tmp_path, password))
    state = {"redis_url": f"redis://127.0.0.1:{server.port}", "redis_password": password}
    assert sharing(await serve(await engine(), state=state))["connected"]

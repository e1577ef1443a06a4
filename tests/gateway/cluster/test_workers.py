"""`--workers N`, as real processes."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
from collections import Counter

import httpx
import psutil
import pytest

from tests.support import fake_vllm
from tests.support.captures import MODEL, Capture
from tests.support.gateways import CHAT, DRAFTGATE, GatewayProcess, chat, policy, write_policy
from tests.support.processes import gone
from tests.support.redis import redis_server
from tests.support.waiting import until, wait_for

MATH = {"x-draftgate-workload": "math", "authorization": "Bearer app"}
ADMIN = {"authorization": "Bearer admin"}


def connect(gateway):
    """A client that keeps one connection, and the pid of the worker that holds it."""
    client = httpx.Client(base_url=gateway.url, verify=False, trust_env=False, timeout=30)
    stream = client.get("/health").extensions["network_stream"]
    ours = stream.get_extra_info("client_addr")
    for pid in gateway.state()["workers"]:
        if any(tuple(each.raddr) == ours for each in psutil.Process(pid).net_connections()):
            return client, pid
    raise AssertionError("no worker holds the connection")


def one_client_each(gateway):
    """In the order of `workers`, so the lead's is first."""
    pids, clients = gateway.state()["workers"], {}
    while len(clients) < len(pids):
        client, pid = connect(gateway)
        if clients.setdefault(pid, client) is not client:
            client.close()
    return [clients[pid] for pid in pids]


def requests_learned(gateway):
    return sum(each["workloads"]["math"]["requests"] for each in gateway.engines().values())


@pytest.fixture(scope="module")
def trio(tmp_path_factory):
    """Three workers and two launched engines."""
    folder = tmp_path_factory.mktemp("trio")
    keys = [{"name": "app", "key": "app"}, {"name": "few", "key": "few", "requests_per_minute": 2}]
    contents = policy(
        [{"model": MODEL}] * 2,
        launch={"command": fake_vllm.COMMAND, "log_directory": "logs"},
        auth={"api_keys": keys, "admin_key": "admin"},
        limits={"probe_interval": 0.2},
        capture={"directory": "traffic", "sample": 1, "workloads": ["code"]},
    )
    path = write_policy(folder, contents)
    with GatewayProcess(folder, "--config", path, "--workers", 3, admin_key="admin") as gateway:
        gateway.wait_healthy()
        wait_for(lambda: len(gateway.state()["workers"]) == 3)
        gateway.folder, gateway.path, gateway.contents = folder, path, contents
        yield gateway
    assert gateway.process.returncode == 0 and "Traceback" not in gateway.log


@pytest.fixture
def clients(trio):
    clients = one_client_each(trio)
    for client in clients:
        wait_for(lambda client=client: client.get("/ready").status_code == 200)
    yield clients
    for client in clients:
        client.close()


def ask(client, **headers):
    return client.post(CHAT, json=chat(), headers=MATH | headers)


def test_each_engine_is_launched_once_and_every_worker_uses_it(trio, clients):
    before = requests_learned(trio)
    assert [ask(client).status_code for client in clients * 2] == [200] * 6
    assert requests_learned(trio) == before + 6
    for name in "ab":
        (start,) = (trio.folder / f"logs/{name}.log").read_text().splitlines()
        assert "PROMETHEUS_MULTIPROC_DIR" not in json.loads(start)["env"]


def test_the_capture_counts_cover_every_worker(trio, clients):
    for client in clients:
        ask(client, **{"x-draftgate-workload": "code", "x-draftgate-capture": "off"})
    assert trio.state()["capture"]["skipped"] == {"opted_out": 3}


def test_connections_are_spread_over_the_workers(trio):
    opened = [httpx.Client(verify=False, trust_env=False) for _ in range(150)]
    for client in opened:
        client.get(f"{trio.url}/health")
    held = Counter(
        pid
        for pid in trio.state()["workers"]
        for each in psutil.Process(pid).net_connections()
        if each.raddr and each.laddr.port == trio.port
    )
    for client in opened:
        client.close()
    assert len(held) == 3 and min(held.values()) >= 25  # four standard deviations under the mean


def test_any_worker_answers_for_the_whole_gateway(trio, clients):
    names = [f"request-{number}" for number in range(6)]
    for name, client in zip(names, clients * 2, strict=True):
        ask(client, **{"x-request-id": name})
    for client in clients:
        assert client.get("/admin/state").status_code == 401
        recent = client.get("/admin/requests?limit=6", headers=ADMIN).json()["requests"]
        assert [each["id"] for each in recent] == names[::-1]
        for name in names[:3]:
            assert client.get(f"/admin/requests/{name}", headers=ADMIN).json()["id"] == name
        assert client.get("/admin/requests/unknown", headers=ADMIN).status_code == 404
        assert "draftgate_requests_total" in client.get("/metrics", headers=ADMIN).text


def test_a_drain_through_one_worker_holds_in_all(clients):
    def only(name):
        replies = [ask(client) for client in clients * 3]
        return {reply.headers.get("x-draftgate-engine") for reply in replies} == {name}

    for drained, left in ("ab", "ba"):
        clients[2].post(f"/admin/engines/{drained}/drain", headers=ADMIN).raise_for_status()
        wait_for(lambda left=left: only(left))
        clients[1].post(f"/admin/engines/{drained}/resume", headers=ADMIN).raise_for_status()


def test_a_rate_limit_is_for_all_workers_together(trio, clients):
    assert [ask(clients[1], authorization="Bearer few").status_code for _ in range(2)] == [200, 200]
    trio.state()  # the lead has now heard of them, and a drain makes it tell the others at once
    clients[2].post("/admin/engines/a/resume", headers=ADMIN)
    clients[2].get("/admin/state", headers=ADMIN)
    assert [ask(each, authorization="Bearer few").status_code for each in clients] == [429] * 3


def test_a_reload_reaches_every_worker_and_a_new_worker_ignores_a_bad_file(trio, clients):
    trio.contents["auth"]["api_keys"].append({"name": "new", "key": "new"})
    write_policy(trio.folder, trio.contents)
    trio.process.send_signal(signal.SIGHUP)
    for client in clients:
        wait_for(lambda client=client: ask(client, authorization="Bearer new").status_code == 200)
    trio.path.write_text("engines: [")
    wait_for(lambda: trio.state()["warnings"])
    killed = trio.state()["workers"][1]
    os.kill(killed, signal.SIGKILL)
    wait_for(lambda: len(set(trio.state().get("workers", ())) - {killed}) == 3)
    for client in one_client_each(trio):
        with contextlib.closing(client):
            assert ask(client, authorization="Bearer new").status_code == 200
    assert "was killed by signal 9, and starts again" in trio.log


def test_a_second_gateway_cant_take_a_share_of_the_port(trio):
    flags = ["--engine", trio.engines()["a"]["url"], "--port", str(trio.port), "--workers", "2"]
    second = subprocess.run([DRAFTGATE, "serve", *flags], capture_output=True, timeout=60)
    assert second.returncode == 2 and b"can't listen" in second.stderr


def test_a_killed_lead_leaves_no_process_and_no_folder(tmp_path):
    (scratch := tmp_path / "tmp").mkdir()
    path = write_policy(tmp_path, policy([{"model": MODEL}], launch={"command": fake_vllm.COMMAND}))
    flags = ["--config", path, "--workers", 2]
    with GatewayProcess(tmp_path, *flags, env={"TMPDIR": str(scratch)}) as gateway:
        gateway.wait_healthy()
        descendants = psutil.Process(gateway.process.pid).children(recursive=True)
        assert len(gateway.state()["workers"]) == 2 and list(scratch.iterdir())
        gateway.stop(signal.SIGKILL)
        wait_for(lambda: all(gone(each.pid) for each in descendants))
    assert not list(scratch.iterdir())


async def test_sigterm_drains_a_worker_and_its_last_lessons_reach_redis(
    engine, serve, stack, tmp_path
):
    release = asyncio.Event()

    async def slowly(exchange):
        await release.wait()
        await exchange.reply(Capture("spec_chat").body)

    a, redis = await engine(slowly), await stack.enter_async_context(redis_server(tmp_path))
    state = {"redis_url": redis.url}
    peer, path = await serve(a, state=state), write_policy(tmp_path, policy([a], state=state))
    with GatewayProcess(tmp_path, "--config", path, "--workers", 2) as gateway:
        await asyncio.to_thread(gateway.wait_healthy)
        lead, worker = await asyncio.to_thread(one_client_each, gateway)
        reply = asyncio.create_task(asyncio.to_thread(ask, worker))
        await until(lambda: peer.gateway.fleet.in_flight("a") == 1)
        gateway.process.send_signal(signal.SIGTERM)
        await until(lambda: "draining 1 requests" in gateway.log)
        assert gateway.process.poll() is None
        release.set()
        assert (await reply).status_code == 200
        await until(lambda: gateway.process.poll() == 0)
        lead.close(), worker.close()
    await until(lambda: peer.gateway.router.engines["a"].requests["math"] == 1)

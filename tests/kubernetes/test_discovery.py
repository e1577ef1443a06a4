"""Pods as engines, under traffic."""

import asyncio
from functools import partial

import pytest
from lightkube import KubeConfig

from tests.kubernetes.conftest import MTP, is_whole, traffic
from tests.support.gateways import CHAT, GatewayProcess, chat
from tests.support.situations import DENSE
from tests.support.tuning import waits_for
from tests.support.waiting import until

pytestmark = pytest.mark.kubernetes

LONG = chat(model=DENSE, stream=True, simulated={"workload": "math", "output_tokens": 800})


async def pods_of(gateway):
    engines = (await gateway.engines()).values()
    return {each["name"].removeprefix("main.") for each in engines if each["status"] == "up"}


async def has_pods(gateway, count):
    async def reached():
        return len(pods := await pods_of(gateway)) == count and pods

    return await until(reached, 40)


def mount_service_account(site, monkeypatch):
    """The files and variables that a kubelet gives a pod, though in another folder."""
    authority = site.plane.authority.read_text()
    for name, text in {
        "token": site.token,
        "namespace": site.namespace,
        "ca.crt": authority,
    }.items():
        (site.folder / name).write_text(text)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", site.plane.url.rpartition(":")[2])
    mounted = partial(KubeConfig.from_service_account, site.folder)
    monkeypatch.setattr(KubeConfig, "from_service_account", mounted)
    monkeypatch.delenv("KUBECONFIG")


async def test_pods_come_and_go_and_no_request_fails(install, monkeypatch):
    site = await install(2, gpus=4, engine={"speculative": MTP, "liveLength": False})
    mount_service_account(site, monkeypatch)
    async with site.gateway() as gateway, traffic(gateway) as answered:
        for engine in (await gateway.engines()).values():
            assert (engine["speculative"], engine["model"], engine["gpus"]) == (MTP, DENSE, [0])
            assert engine["deployment"] == site.target
        await site.patch({"spec": {"replicas": 4}})
        pods = await has_pods(gateway, 4)
        await until(lambda: len(set(answered)) == 4)

        # The engine still answers its probes, so only the pod's status can take it out.
        site.kubelet.unready.add(sick := min(pods))
        assert sick not in await has_pods(gateway, 3)
        site.kubelet.unready.clear()
        await has_pods(gateway, 4)

        async with gateway.http.stream("POST", CHAT, json=LONG) as reply:
            engine = reply.headers["x-draftgate-engine"]
            await site.http.delete(f"{site.core}/pods/{engine.removeprefix('main.')}")
            await until(lambda: engine not in gateway.gateway.fleet.upstreams)
            assert engine.removeprefix("main.") in site.kubelet.emulators
            assert is_whole((await reply.aread()).decode())

        await site.patch({"spec": {"replicas": 1}})
        await site.runs("mtp-4")
        await has_pods(gateway, 1)
        assert gateway.gateway.warnings == {}


async def test_every_worker_learns_of_the_pods(install, tmp_path):
    site = await install(1)
    path = site.policy_file()
    with GatewayProcess(tmp_path, "--config", path, "--workers", 2) as gateway:
        (name,) = await asyncio.to_thread(gateway.wait_healthy)

        def ask():
            headers = {"connection": "close"}  # each connection goes to either worker
            reply = gateway.http.post(CHAT, json=chat(model=DENSE, max_tokens=1), headers=headers)
            return reply.headers.get("x-draftgate-engine")

        async def always_answered():
            return {await asyncio.to_thread(ask) for _ in range(20)} == {name}

        await until(always_answered)


async def test_a_gateway_without_rights_or_credentials_says_so(install, monkeypatch):
    site = await install(1, mode="auto", engine={"tune": "false"})

    async def warning(gateway, topic):
        return await until(lambda: gateway.gateway.warnings.get(topic))

    async with site.gateway() as gateway:
        await waits_for(gateway, "no annotation draftgate/tune")
        assert "nothing can be changed" in await warning(gateway, "tuning")
    site.policy["engines"][0]["kubernetes"]["namespace"] = "default"
    async with site.gateway() as gateway:
        assert "pods is forbidden" in await warning(gateway, "kubernetes")
    site.kubeconfig.write_text("token: [a-secret")
    async with site.gateway() as gateway:
        assert (await warning(gateway, "kubernetes")).endswith("it is not a kubeconfig.")

"""One control plane for all these tests. Each installs the chart in a namespace of its own."""

import asyncio
import contextlib
import json
import secrets

import httpx
import pytest
import yaml

from engines.launch.process import free_port
from gateway.kubernetes.objects import is_rolled_out, own_annotation
from gateway.tuning.changes.records import TRIAL
from tests.support.control_plane import CHART, ControlPlane
from tests.support.gateways import CHAT, chat, served, write_policy
from tests.support.kubelet import ENGINE_KEY, Kubelet
from tests.support.situations import DENSE
from tests.support.waiting import until

MTP = {"method": "mtp", "num_speculative_tokens": 4}
# Fewer requests could be spread over the batch sizes too thinly for any to count as measured.
QUICK = {"candidates": [MTP], "cooldown": 0.2, "trial_requests": 24, "trial_uptime": 0.01}


@pytest.fixture(scope="session")
def plane(tmp_path_factory):
    plane = ControlPlane(tmp_path_factory.mktemp("kubernetes"))
    try:
        plane.start()
        yield plane
    finally:
        plane.stop()


class Site:
    """A release of the chart, whose gateway has only the rights of the chart's service account."""

    def __init__(self, plane, http, folder):
        self.plane, self.http, self.folder = plane, http, folder
        self.namespace = f"test-{secrets.token_hex(3)}"
        self.target = f"{self.namespace}/vllm-main"
        self.core = f"/api/v1/namespaces/{self.namespace}"
        self.path = f"/apis/apps/v1/namespaces/{self.namespace}/deployments/vllm-main"

    async def tool(self, name, *args, **options):
        args = ("--namespace", self.namespace, *args)
        return await asyncio.to_thread(self.plane.tool, name, *args, **options)

    async def helm(self, *args, **options):
        return await self.tool("helm", *args, "draftgate", CHART, "-f", self.values, **options)

    async def install(self, replicas, tuning, engine, values):
        defaults = {"model": DENSE, "args": ["--time-scale=0.4"], "port": free_port()}
        deployment = {"name": "main", "replicas": replicas, "liveLength": False} | engine
        defaults["minReadySeconds"] = 0
        contents = {
            "gateway": {"replicas": 1},
            "redis": {"enabled": False},
            "engines": {"defaults": defaults, "deployments": [deployment]},
            "policy": {"limits": {"probe_interval": 0.2}, "tuning": QUICK | tuning},
        }
        self.values = write_policy(self.folder, contents | values, "values.json")
        await self.helm("install", "--create-namespace")
        request = await self.http.post(f"{self.core}/serviceaccounts/draftgate/token", json={})
        self.token, path = request.json()["status"]["token"], self.folder / "kubeconfig"
        self.kubeconfig = self.plane.write_kubeconfig(path, self.token, self.namespace)
        self.policy = yaml.safe_load(
            (await self.get("configmaps/draftgate"))["data"]["policy.yaml"]
        )
        self.policy["auth"] = {"engine_key": ENGINE_KEY}  # on loopback, clients need no key

    def policy_file(self, state=None, **tuning):
        """Each has a state directory of its own, as each pod of the gateway does."""
        sections = {"tuning": tuning, "state": state or {}}
        changed = {name: self.policy[name] | keys for name, keys in sections.items()}
        return write_policy(self.folder, self.policy | changed, f"{secrets.token_hex(3)}.yaml")

    @contextlib.asynccontextmanager
    async def gateway(self, **changes):
        async with served(self.policy_file(**changes)) as gateway:
            try:
                yield gateway
            except AssertionError as error:
                error.add_note(json.dumps(gateway.gateway.tuner.report()))
                raise

    async def get(self, path):
        return (await self.http.get(f"{self.core}/{path}")).raise_for_status().json()

    async def deployment(self):
        return (await self.http.get(self.path)).raise_for_status().json()

    async def patch(self, patch):
        headers = {"content-type": "application/strategic-merge-patch+json"}
        (await self.http.patch(self.path, json=patch, headers=headers)).raise_for_status()

    async def limit_pods(self, count):
        """A quota, which counts terminating pods too. The gateway's own is allowed for."""
        await self.tool("kubectl", "create", "quota", "pods", f"--hard=pods={count + 1}")

        async def counted():
            return (await self.get("resourcequotas/pods"))["status"].get("used")

        await until(counted, 60)

    async def args(self):
        return (await self.deployment())["spec"]["template"]["spec"]["containers"][0]["args"]

    async def events(self):
        found = (await self.get("events"))["items"]
        own = [each for each in found if each["source"].get("component") == "draftgate"]
        return [
            e["reason"] for e in sorted(own, key=lambda e: int(e["metadata"]["resourceVersion"]))
        ]

    async def runs(self, *labels, timeout=60):
        """Wait until these are the pods, all of them ready, and nothing is left of any trial."""

        async def reached():
            running = [each.options.setting.label for each in self.kubelet.emulators.values()]
            if sorted(running) != sorted(labels) or len(self.kubelet.pods) != len(labels):
                return False
            deployment = await self.deployment()
            whole = deployment["spec"]["replicas"] == len(labels) and is_rolled_out(deployment)
            return whole and not own_annotation(deployment, TRIAL)

        await until(reached, timeout)


@pytest.fixture
async def install(plane, stack, tmp_path, monkeypatch):
    """`await install(2, mode="auto")` returns a site whose two engines are ready."""

    async def start(replicas, gpus=None, engine=None, values=None, manifest=None, **tuning):
        http = await stack.enter_async_context(plane.client(httpx.AsyncClient))
        site = Site(plane, http, tmp_path)
        await site.install(replicas, tuning, engine or {}, values or {})
        if manifest:
            await site.tool("kubectl", "apply", "-f", "-", text=json.dumps(manifest))
        monkeypatch.setenv("KUBECONFIG", str(site.kubeconfig))
        kubelet = Kubelet(http, site.namespace, gpus or replicas)
        site.kubelet = await stack.enter_async_context(kubelet.running())
        await site.runs(*["mtp-4" if "speculative" in (engine or {}) else "plain"] * replicas)
        return site

    return start


@contextlib.asynccontextmanager
async def traffic(gateway, users=4):
    """Yields the engines that have answered so far, and fails unless every answer is whole."""
    engines, done = [], asyncio.Event()

    async def user(stream):
        body = chat(model=DENSE, stream=stream, simulated={"workload": "math", "output_tokens": 40})
        while not done.is_set():
            reply = await gateway.http.post(CHAT, json=body)
            assert reply.status_code == 200, reply.text
            assert not stream or is_whole(reply.text), reply.text
            engines.append(reply.headers["x-draftgate-engine"])

    await until(lambda: gateway.gateway.fleet.ready)
    everyone = asyncio.gather(*(user(number == 0) for number in range(users)))
    try:
        yield engines
    finally:
        done.set()
        await everyone


def is_whole(stream):
    events = [line.removeprefix("data: ") for line in stream.split("\n") if line]
    return events[-1] == "[DONE]" and not any("error" in json.loads(each) for each in events[:-1])

"""A gateway that gets no request, beside a balancer that stands in for llm-d."""

import asyncio
import contextlib
from collections import Counter

import httpx
import pytest
import yaml

from engines.launch.process import free_port
from gateway.kubernetes.objects import is_ready
from tests.kubernetes.conftest import QUICK
from tests.support.control_plane import CHART
from tests.support.gateways import CHAT, chat
from tests.support.kubelet import ENGINE_KEY
from tests.support.situations import DENSE
from tests.support.tuning import decided, order, report, story, waits_for
from tests.support.waiting import until

pytestmark = [pytest.mark.kubernetes, pytest.mark.timeout(400)]


def decode_pods(port, replicas):
    """Laid out as llm-d's are: a routing sidecar, and vLLM on another port."""
    labels = {"llm-d.ai/role": "decode"}
    sidecar = {"name": "routing-proxy", "image": "sidecar", "restartPolicy": "Always"}
    vllm = {"name": "vllm", "image": "llm-d", "command": ["vllm", "serve"]}
    vllm["args"] = [DENSE, "--port", str(port), "--time-scale=0.4"]
    pod = {"initContainers": [sidecar], "containers": [vllm]}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "vllm-main", "annotations": {"draftgate/tune": "true"}},
        "spec": {
            "replicas": replicas,
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod},
        },
    }


@contextlib.asynccontextmanager
async def balanced(kubelet, port, users=4):
    """Sends each request to the ready pod that has fewest. Yields the pods that have answered."""
    answered, open_on, done = [], Counter(), asyncio.Event()
    body = chat(model=DENSE, simulated={"workload": "math", "output_tokens": 40})

    async def user(http):
        while not done.is_set():
            ready = {name: pod for name, pod in kubelet.pods.items() if is_ready(pod)}
            name = min(ready, key=lambda each: open_on[each])
            open_on[name] += 1
            url = f"http://{ready[name]['status']['podIP']}:{port}{CHAT}"
            (await http.post(url, json=body)).raise_for_status()
            open_on[name] -= 1
            answered.append(name)

    headers = {"authorization": f"Bearer {ENGINE_KEY}", "connection": "close"}
    async with httpx.AsyncClient(
        headers=headers, verify=False, trust_env=False, timeout=60
    ) as http:
        everyone = asyncio.gather(*(user(http) for _ in range(users)))
        try:
            yield answered
        finally:
            done.set()
            await everyone


async def test_a_gateway_with_no_traffic_tunes_a_deployment_once_a_person_approves(install):
    values, port = yaml.safe_load((CHART / "values-llm-d.yaml").read_text()), free_port()
    values["policy"]["engines"][0]["kubernetes"]["port"] = port
    values["policy"]["tuning"] = QUICK | {"mode": "approve", "extra_gpu": True}
    values["policy"]["limits"] = {"probe_interval": 0.2}
    site = await install(2, gpus=3, values=values, manifest=decode_pods(port, 2))
    async with site.gateway() as gateway, balanced(site.kubelet, port) as answered:
        await waits_for(gateway, f"approval to try mtp-4 on {site.target}")
        assert story(gateway) == [] and len(site.kubelet.pods) == 2
        await order(gateway, "approve", engine="vllm-main")
        assert (await decided(gateway, "keep"))["evidence"]["gain"] > 1.2
        await site.runs("mtp-4", "mtp-4")  # the canary gave its GPU to the rollout
        await until(lambda: not report(gateway)["trial"])
        assert "vllm-main-canary" in answered and gateway.ended == []

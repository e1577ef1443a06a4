"""Real vLLM on the CPU: the pool of examples/cpu.yaml, started once for all of these tests."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import httpx
import psutil
import pytest

from tests.support.gateways import CHAT, ROOT, GatewayProcess, chat
from tests.support.programs import cpu_vllm_env


@dataclass(frozen=True)
class Pool:
    url: str  # of the gateway that launched the engines

    def engines(self):
        state = httpx.get(f"{self.url}/admin/state", timeout=30).json()
        return {engine["name"]: engine for engine in state["engines"]}

    def entries(self):
        """The engines as entries of a policy file, for a test that needs a gateway of its own."""
        keys = ("name", "url", "speculative")
        return [{key: engine[key] for key in keys} for engine in self.engines().values()]


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the markers
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(ROOT / "tests/real"):
            item.add_marker(pytest.mark.vllm)
            item.add_marker(pytest.mark.timeout(900))


@pytest.fixture(scope="session")
def pool(tmp_path_factory):
    """Set QUICKSTART_URL to use a running `scripts/quickstart`, and save its start-up time."""
    if url := os.environ.get("QUICKSTART_URL"):
        yield Pool(url)
        return
    folder, config = tmp_path_factory.mktemp("pool"), ROOT / "examples/cpu.yaml"
    with GatewayProcess(folder, "--config", config, env=cpu_vllm_env()) as gateway:
        engines = gateway.wait_healthy(timeout=600)
        with ThreadPoolExecutor() as threads:
            list(threads.map(_warm_up, [engine["url"] for engine in engines.values()]))
        yield Pool(gateway.url)
        descendants = psutil.Process(gateway.process.pid).children(recursive=True)
        assert gateway.stop() == 0
    _, alive = psutil.wait_procs(descendants, timeout=10)
    assert not [each for each in alive if each.status() != psutil.STATUS_ZOMBIE]


def _warm_up(url):
    request = chat("Repeat: one two three one two three one two three", max_tokens=12)
    httpx.post(url + CHAT, json=request, timeout=300).raise_for_status()

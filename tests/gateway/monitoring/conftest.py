import pytest

from gateway.monitoring import service as monitoring
from gateway.monitoring.savings import service as savings
from policies.settings import Setting
from tests.support.monitoring import DRAFTING, PLAIN, emulated, send_each_workload, send_mix
from tests.support.waiting import until


@pytest.fixture(autouse=True)
def _quick_history(monkeypatch):
    monkeypatch.setattr(monitoring, "INTERVAL", 0.2)
    monkeypatch.setattr(monitoring, "FLUSH_INTERVAL", 0.05)
    monkeypatch.setattr(savings, "LOOK", 0.05)
    monkeypatch.setattr(savings, "WINDOW", 0.3)


@pytest.fixture
def busy(stack, serve):
    """`await busy()` is a gateway whose engines, a (plain) and b, have served every workload."""

    async def start(**sections):
        engines = [await emulated(stack, each, cached_tokens=True) for each in (PLAIN, DRAFTING)]
        gateway = await serve(*engines, routing={"policy": "round_robin"}, **sections)
        await send_mix(gateway)
        return gateway

    return start


@pytest.fixture
def judged(busy):
    """As `busy`, with a measured gain."""

    async def start():
        gateway = await busy()

        async def measured():
            state = (await gateway.http.get("/admin/overview")).json()
            found = state["overall"]["basis"], state["overall"]["payoff"]
            return found == ("measured", "pays") or await send_each_workload(gateway, 4)

        await until(measured, 60)
        return gateway

    return start


@pytest.fixture
async def lengths(stack, serve):
    """Engines: a is plain, b live, c pinned at 2, and the plugin of d stands aside."""
    live = Setting("dflash", 7, live=True)
    engines = [await emulated(stack, each) for each in (PLAIN, live, live)]
    aside = await emulated(stack, PLAIN, plugin=True)
    rules = [{"workloads": "math", "max_length": 0}]  # so that b times steps with no draft
    gateway = await serve(*engines, aside, routing={"policy": "round_robin", "rules": rules})
    (await gateway.http.post("/admin/engines/c/length", json={"length": 2})).raise_for_status()
    await send_mix(gateway, rounds=12)
    await until(lambda: gateway.gateway.fleet.upstreams["b"].length.draft_latency)
    return gateway

import pytest

from gateway.monitoring import service as monitoring
from tests.support.monitoring import DRAFTING, PLAIN, emulated, send_mix


@pytest.fixture(autouse=True)
def _quick_history(monkeypatch):
    monkeypatch.setattr(monitoring, "INTERVAL", 0.2)
    monkeypatch.setattr(monitoring, "FLUSH_INTERVAL", 0.05)


@pytest.fixture
def busy(stack, serve):
    """`await busy()` is a gateway whose engines, a (plain) and b, have served every workload."""

    async def start(**sections):
        engines = [await emulated(stack, each, cached_tokens=True) for each in (PLAIN, DRAFTING)]
        gateway = await serve(*engines, routing={"policy": "round_robin"}, **sections)
        await send_mix(gateway)
        return gateway

    return start

"""The replica benchmark's meter."""

from types import SimpleNamespace

from engines.emulator.options import Options
from engines.emulator.server import emulate
from loadtests import replicas
from loadtests.replicas_rig import MODEL


async def test_only_tokens_made_within_the_window_count(monkeypatch):
    lengths = []
    ask = replicas._ask

    async def noted(client, rng):
        lengths.append(await ask(client, rng))
        return lengths[-1]

    monkeypatch.setattr(replicas, "_ask", noted)
    async with emulate(Options(MODEL, time_scale=0.02)) as engine:
        rate = await replicas.throughput([SimpleNamespace(url=engine.url)], 4, 0.3, seconds=1)
    assert 0 < rate < sum(lengths)

import contextlib
import os
import signal
from itertools import count

import pytest
from hypothesis import HealthCheck, settings

from tests.support.gateways import ROOT, policy, served, write_policy
from tests.support.scripted import ScriptedEngine

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

# A shell starts a background job with Ctrl-C ignored, which the tests' programs would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    """Tests that share a costly fixture run in one worker, and the longest groups start first."""
    first = ["pool", "real", "kubernetes"]

    def kind(item):
        folder = item.path.relative_to(ROOT / "tests").parts[0]
        return "pool" if folder == "real" and "pool" in item.fixturenames else folder

    for item in items:
        group = kind(item) if kind(item) in ("pool", "kubernetes") else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))
    items.sort(key=lambda item: first.index(kind(item)) if kind(item) in first else len(first))


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "no-kubeconfig"))  # never a real cluster's
    for name in [name for name in os.environ if name.startswith("DRAFTGATE_")]:
        monkeypatch.delenv(name)


@pytest.fixture
async def stack():
    async with contextlib.AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def engine(stack):
    """`await engine(script)` starts a scripted engine."""

    async def start(*args, **options):
        started = await ScriptedEngine(*args, **options).start()
        stack.push_async_callback(started.stop)
        return started

    return start


@pytest.fixture
def serve(stack, tmp_path):
    """`await serve(a, b, routing={...})` starts a gateway in front of engines a and b."""
    numbers = count()

    async def start(*engines, **sections):
        sections["limits"] = {"probe_interval": 0.05} | sections.get("limits", {})
        path = write_policy(tmp_path, policy(engines, **sections), f"policy-{next(numbers)}.yaml")
        return await stack.enter_async_context(served(path))

    return start

"""The demo's policy: emulated engines, launched and supervised as real ones are."""

import sys
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from engines.launch import catalog
from engines.simulator.pools import mixed
from engines.simulator.profiles import profile
from gateway.config import Config
from gateway.config.schema import VERSION
from gateway.errors import UsageError
from policies.settings import Setting

_DRAIN_TIMEOUT = 2  # seconds; no answer here is worth waiting for
_TTFT = 2  # seconds


def find_target(name: str) -> catalog.Target:
    if target := catalog.find(name):
        return target
    known = ", ".join(catalog.TARGETS)
    raise UsageError(f"no published figures for {name!r}; the targets are {known}")


def demo_config(
    target: catalog.Target,
    engines: int,
    time_scale: float,
    folder: Path,
    live: bool = False,
    **sections: Any,
) -> Config:
    """Reads no file and no DRAFTGATE_* variable, so it can't touch a real gateway's state."""
    entries = []
    for index, published in enumerate(mixed(target.model, engines), 1):
        method = target.method(published.method)
        # A live engine is launched at the longest published length.
        length = profile(target.model, Setting(published.method, live=True)).length
        setting = method.setting(length if live else published.length) if method else Setting()
        entry = {"model": target.model, "speculative": setting.to_config()}
        entries.append({"name": f"sim-{index}", "live_length": live and bool(method), **entry})
    # -P keeps a folder named `engines` in the working directory from hiding the package.
    command = [sys.executable, "-P", "-m", "engines.emulator"]
    policy = {
        "version": VERSION,
        "engines": entries,
        "launch": {
            "command": command,
            "args": ["--time-scale", str(time_scale)],
            "env": {"OMP_NUM_THREADS": "1", "VLLM_API_KEY": ""},
        },
        "slos": [{"name": "demo", "ttft": _TTFT * max(time_scale, 1)}],
        "state": {"directory": folder},
        **sections,
    }
    policy["server"] = {"drain_timeout": _DRAIN_TIMEOUT, **sections.get("server", {})}
    try:
        return Config.model_validate(policy)
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None

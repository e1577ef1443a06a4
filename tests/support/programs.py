"""The real programs that some tests need. `scripts/test` installs them."""

import os
import shutil
from pathlib import Path

import pytest

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
CPU_VLLM = Path(os.environ.get("CPU_VLLM_HOME") or _CACHE / "draftgate/cpu-vllm")
KUBERNETES = Path(os.environ.get("KUBERNETES_HOME") or CPU_VLLM.with_name("kubernetes")) / "bin"


def require(program):
    """The program's path. Without it the test is skipped, except in CI, where it fails."""
    found = shutil.which(program)
    if not found:
        reason = f"{program} is not installed; scripts/test installs it where it has the rights"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return found


def cpu_vllm_env():
    """What to add to the environment so that `vllm` is the CPU build."""
    require(CPU_VLLM / "bin/vllm")
    return {"PATH": f"{CPU_VLLM / 'bin'}{os.pathsep}{os.environ['PATH']}"}

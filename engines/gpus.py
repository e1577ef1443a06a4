"""The memory of AMD GPUs, as `amd-smi` reports it."""

import json
import subprocess
import tempfile
from dataclasses import dataclass
from typing import Any

TIMEOUT = 5.0  # seconds

_COMMAND = ("amd-smi", "metric", "--mem-usage", "--json")
_MB = {"B": 2**-20, "KB": 2**-10, "MB": 1, "GB": 2**10}


@dataclass(frozen=True, slots=True)
class GpuMemory:
    used_mb: int
    total_mb: int


def read_gpu_memory(timeout: float = TIMEOUT) -> dict[int, GpuMemory]:
    """Memory by GPU index; empty where `amd-smi` is absent or fails.

    This blocks for up to `timeout` seconds, so call it in a thread from an event loop.
    """
    try:
        # A file and no second wait: on a wedged GPU, amd-smi can outlast even SIGKILL.
        with tempfile.TemporaryFile() as output:
            process = subprocess.Popen(
                _COMMAND, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.DEVNULL
            )
            try:
                process.wait(timeout)
            finally:
                process.kill()
            output.seek(0)
            return parse_gpu_memory(output.read(1 << 20).decode(errors="replace"))
    except (OSError, subprocess.TimeoutExpired):
        return {}


def parse_gpu_memory(text: str) -> dict[int, GpuMemory]:
    """Read either shape of amd-smi's JSON. A GPU whose figures are "N/A" is left out."""
    lines = text.splitlines()
    # Warnings, such as a missing group membership, come before the JSON.
    start = next((n for n, line in enumerate(lines) if line.lstrip()[:1] in ("[", "{")), 0)
    try:
        data, _ = json.JSONDecoder().raw_decode("\n".join(lines[start:]).lstrip())
    except (ValueError, RecursionError):
        return {}
    entries = data.get("gpu_data") if isinstance(data, dict) else data
    found = {}
    for entry in entries if isinstance(entries, list) else ():
        try:
            usage = entry["mem_usage"]
            found[int(entry["gpu"])] = GpuMemory(_mb(usage["used_vram"]), _mb(usage["total_vram"]))
        except (KeyError, TypeError, ValueError, OverflowError):
            continue
    return found


def _mb(figure: Any) -> int:
    if isinstance(figure, dict):
        return round(float(figure["value"]) * _MB[figure.get("unit", "MB")])
    return round(float(figure))

"""Checks that an engine's weights and its longest request fit in its GPUs' memory."""

import re
from collections.abc import Iterator
from dataclasses import replace

from engines.launch import catalog, memory
from engines.launch.checkpoints import Checkpoint
from engines.launch.command import Launch
from engines.launch.flags import number, text
from engines.launch.memory import Footprint, gb, loaded
from engines.launch.preflight import ERROR, NOTE, WARNING, Finding
from engines.launch.preflight.devices import devices_used, memory_share, spans_nodes
from engines.launch.preflight.machine import Machine

_UNLOADED = 0.05  # of a checkpoint, at most: MTP layers or a vision tower that go unused
_TOO_LARGE = "serve a quantized copy, or run it on several hosts: see docs/guides/kubernetes.md"


def check_fit(
    launch: Launch, target: Checkpoint, draft: Checkpoint, machine: Machine
) -> Iterator[Finding]:
    flags, known = launch.flags, catalog.listed(launch.model)
    if spans_nodes(launch) or "--cpu-offload-gb" in flags or target.missing:
        return
    if known and known.weights and not catalog.is_path(launch.model):
        target = replace(target, weights=known.weights)
    gpus = len(devices_used(launch))
    if not target.weights:
        if launch.gpus and not (known and gpus >= known.gpus):
            why = target.unchecked or "its weights are not here; `check --online` asks the hub"
            message = f"whether {launch.model} fits was not checked: {why}"
            yield Finding(NOTE, launch.name, ("model",), message)
        return

    weights = loaded(target)
    if "--quantization" in flags and "quantization_config" not in (target.config or {}):
        weights /= 2 if "fp8" in text(flags, "--quantization") else 4  # while it loads
    kv_bytes = 1 if "fp8" in text(flags, "--kv-cache-dtype") else 2
    footprint = Footprint(target, weights + loaded(draft), kv_bytes)
    if not footprint.has_experts:  # which data-parallel ranks share out
        gpus = max(gpus // (number(flags, "--data-parallel-size") or 1), 1)
    share = memory_share(launch)
    each, what = machine.gpu_memory or memory.MI300X, "GPU" if machine.gpu_memory else "MI300X"
    room = each * (share if 0 < share <= 1 else memory.USABLE)

    if footprint.weights > gpus * room:
        # With no GPU in sight, the file may be meant for larger ones.
        most = gpus * (machine.gpu_memory or memory.MI355X) * (share or 1)
        needed = footprint.gpus(each)
        fix = f"give it {needed} GPUs" if needed else _TOO_LARGE
        if needed and needed <= gpus:
            fix = "raise --gpu-memory-utilization"
        cause = f"its weights take {gb(footprint.weights)}, and vLLM gets {gb(gpus * room)}"
        level = ERROR if footprint.weights * (1 - _UNLOADED) > most else WARNING
        yield Finding(level, launch.name, ("gpus",), f"{cause} of {gpus} {what}; {fix}")
    elif (tokens := footprint.kv_tokens(gpus, room)) < (context := _context(launch, footprint)):
        message = (
            f"the KV cache of {gpus} {what} holds about {tokens:,.0f} tokens, and vLLM needs room "
            f"for one request of {context:,}; lower --max-model-len, or give it more GPUs"
        )
        yield Finding(WARNING, launch.name, ("gpus",), message)


def _context(launch: Launch, footprint: Footprint) -> int:
    """0 for `auto` and -1, with which vLLM takes what fits."""
    if not (given := text(launch.flags, "--max-model-len")):
        return footprint.context
    match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?)([kKmM]?)", given)
    scale = {"": 1, "k": 10**3, "K": 1 << 10, "m": 10**6, "M": 1 << 20}
    return round(float(match[1]) * scale[match[2]]) if match else 0

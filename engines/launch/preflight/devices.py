"""Checks which GPUs each engine takes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import prod

from engines.launch.command import PARALLEL_FLAGS, Launch
from engines.launch.flags import number, text
from engines.launch.preflight import ERROR, NOTE, WARNING, Finding
from engines.launch.preflight.machine import Machine

_HIP, _CUDA, _ROCR = "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
_SHARE = "--gpu-memory-utilization"
_OTHER_NODES = ("--nnodes", "--data-parallel-size-local", "--distributed-executor-backend")


def devices_given(launch: Launch) -> tuple[int, ...]:
    """The GPUs that the engine is confined to. Empty if it isn't, or not by index."""
    listed = next((launch.env[name] for name in (_HIP, _CUDA, _ROCR) if name in launch.env), "")
    visible = launch.gpus if launch.gpus and _HIP not in launch.env else _indexes(listed)
    chosen = _indexes(text(launch.flags, "--device-ids"))  # these count among the visible ones
    if visible and chosen:
        return tuple(visible[at] for at in chosen if at < len(visible))
    return visible or chosen


def _indexes(listed: str) -> tuple[int, ...]:
    words = [word.strip() for word in listed.split(",")]
    return tuple(map(int, words)) if all(word.isdecimal() for word in words) else ()


def devices_used(launch: Launch) -> tuple[int, ...]:
    """The GPUs that it loads on: with no word on them, the first ones."""
    return devices_given(launch) or tuple(range(min(_world_size(launch)[0] or 1, 64)))


def _world_size(launch: Launch) -> tuple[int | None, str]:
    """How many GPUs its flags ask for, and the first such flag."""
    sizes = {flag: size for flag in PARALLEL_FLAGS if (size := number(launch.flags, flag))}
    return (prod(sizes.values()) if sizes else None), next(iter(sizes), "")


def spans_nodes(launch: Launch) -> bool:
    return any(text(launch.flags, each) not in ("", "mp") for each in _OTHER_NODES)


def check_engine(launch: Launch, machine: Machine) -> Iterator[Finding]:
    gpus, name = devices_given(launch), launch.name
    if len(set(gpus)) < len(gpus):
        yield Finding(ERROR, name, ("gpus",), "a GPU is listed twice; list each once")
    if machine.gpus and (absent := sorted(set(gpus) - machine.gpus)):
        message = f"HIP has no GPU {absent[0]} here, only {_listed(sorted(machine.gpus))}"
        yield Finding(WARNING, name, ("gpus",), message)
    size, flag = _world_size(launch)
    if gpus and size and size != len(gpus) and not spans_nodes(launch):
        message = (
            f"{name} has {len(gpus)} GPU(s) and its flags ask for {size}; remove {flag}, "
            "and draftgate sets the tensor parallelism from `gpus`"
        )
        yield Finding(ERROR if size > len(gpus) else WARNING, name, ("args", flag), message)
    for variable in (_HIP, _CUDA) if launch.gpus else ():
        wanted = ",".join(map(str, launch.gpus))
        if launch.env.get(variable, wanted).replace(" ", "") != wanted:
            message = f"this contradicts `gpus` of {name}; remove it, as `gpus` sets {_HIP}"
            yield Finding(ERROR, name, ("env", variable), message)
    if launch.gpus and _ROCR in launch.environment():
        message = f"{_ROCR} is set, so `gpus` counts within its list, not as HIP does; unset it"
        yield Finding(WARNING, name, ("env", _ROCR), message)


def check_overlap(launches: Sequence[Launch], machine: Machine) -> Iterator[Finding]:
    """Engines may share a GPU only if each is given a share of its memory, and the shares fit."""
    has_gpus = machine.amd or machine.nvidia
    tenants: defaultdict[tuple[str | None, int], list[Launch]] = defaultdict(list)
    for launch in launches:
        # Below a list of its own, an engine's GPU 0 is not another's.
        below = launch.env.get(_ROCR) if launch.gpus or _HIP in launch.env else None
        for gpu in set(devices_used(launch) if has_gpus else devices_given(launch)):
            tenants[below, gpu].append(launch)
    reported = set()
    for (_, gpu), sharing in tenants.items():
        shares = [memory_share(each) for each in sharing]
        last = sharing[-1]
        if len(sharing) < 2 or last.name in reported or (all(shares) and sum(shares) <= 1 + 1e-9):
            continue
        reported.add(last.name)
        names = _listed([each.name for each in sharing])
        fix = f"give each its own `gpus`, or a {_SHARE} such that they add up to 1 or less"
        yield Finding(ERROR, last.name, ("gpus",), f"GPU {gpu} is taken by {names}; {fix}")
    unplaced = [each for each in launches if not devices_given(each)]
    if not has_gpus and len(launches) > 1 and unplaced and not _set_up_for_cpu(unplaced[0]):
        message = "an engine without `gpus` takes the first GPU; on GPUs, give each its own"
        yield Finding(NOTE, unplaced[0].name, ("gpus",), message)


def memory_share(launch: Launch) -> float:
    """0 where it has none, and vLLM takes nearly all."""
    try:
        return float(text(launch.flags, _SHARE))
    except ValueError:
        return 0


def _set_up_for_cpu(launch: Launch) -> bool:
    return any(name.startswith("VLLM_CPU_") for name in launch.env)


def _listed(items: Sequence[object]) -> str:
    *others, last = map(str, items)
    return f"{', '.join(others)} and {last}" if others else last

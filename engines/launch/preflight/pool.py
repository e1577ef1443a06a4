"""Runs every check on a pool."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from engines.launch.checkpoints import Checkpoint, Reference, find_locally, find_on_hub
from engines.launch.command import Launch
from engines.launch.preflight import ERROR, NOTE, WARNING, Finding, devices, options
from engines.launch.preflight.drafts import Pairing
from engines.launch.preflight.fit import check_fit
from engines.launch.preflight.live import check_live
from engines.launch.preflight.machine import Machine, find_installation, is_simulated, this_machine
from engines.launch.preflight.outputs import PoolEntry, check_outputs


def check_pool(
    members: Sequence[PoolEntry], machine: Machine | None = None, online: bool = False
) -> list[Finding]:
    """Everything found, engine by engine. Only `online` uses the network."""
    launches = [member.launch for member in members if member.launch]
    findings = list(check_outputs(members))
    for member in members:
        if member.setting and not member.launch:  # it runs, whatever the file says of it
            slips = options.check_names(member.name, member.setting, None)
            findings += [replace(each, level=WARNING) for each in slips if each.level == ERROR]
    if launches:
        findings += _check_launches(launches, machine or this_machine(), online)
    order = {member.name: at for at, member in enumerate(members)}
    return sorted(dict.fromkeys(findings), key=lambda each: order[each.engine])


def check_settings(launches: list[Launch], online: bool = False) -> list[Finding]:
    """What is wrong with the settings alone, for engines that would not run side by side."""
    found = list(_check_launches(launches, this_machine(), online)) if launches else []
    for launch in launches:
        found += check_outputs([PoolEntry(launch.name, launch.setting)])
    return [each for each in found if each.key[0] == "speculative"]


def check_launch(launch: Launch, machine: Machine | None = None) -> list[Finding]:
    """The offline checks of one engine by itself."""
    return list(_check_launches([launch], machine or this_machine(), online=False))


def _check_launches(launches: list[Launch], machine: Machine, online: bool) -> Iterator[Finding]:
    hub = _ask_hub(launches) if online else {}
    on_gpus, unseen = [], []
    misfits: dict[str, Finding] = {}
    for launch in launches:
        vllm = find_installation(launch)
        yield from options.check_names(launch.name, launch.setting, vllm)
        yield from options.check_config_file(launch)
        yield from devices.check_engine(launch, machine)
        if machine.rocm:
            yield from options.check_backends(launch)
        target, draft = (_find(each, launch, hub) for each in _references(launch))
        yield from check_live(launch, vllm, target)
        # The simulated engine loads no checkpoint, and like a CPU build takes no GPU by itself.
        if not is_simulated(launch):
            yield from Pairing(launch, target, draft).check()
            unseen += [launch] if launch.setting.speculates and not vllm else []
        if launch.gpus or not (is_simulated(launch) or (vllm and vllm.on_cpu)):
            on_gpus.append(launch)
            for each in () if is_simulated(launch) else check_fit(launch, target, draft, machine):
                misfits.setdefault(each.message, each)  # once for engines that are alike
    yield from misfits.values()
    yield from devices.check_overlap(on_gpus, machine)
    if unseen:
        message = (
            f"no vLLM was found behind `{unseen[0].command[0]}`, so methods and keys were checked "
            "against those of vLLM 0.32 and 0.35"
        )
        yield Finding(NOTE, unseen[0].name, ("command",), message)


def _references(launch: Launch) -> tuple[Reference, Reference | None]:
    target = Reference(launch.model, *launch.flags.get("--revision", ())[:1])
    if not launch.setting.drafter:
        return target, None
    draft, config = Reference(launch.setting.drafter), launch.setting.to_config() or {}
    return target, replace(draft, revision=str(config.get("revision") or draft.revision))


def _find(
    reference: Reference | None, launch: Launch, hub: Mapping[Reference, Checkpoint]
) -> Checkpoint:
    if reference is None:
        return Checkpoint()
    return hub.get(reference) or find_locally(reference, launch.environment())


def _ask_hub(launches: Sequence[Launch]) -> dict[Reference, Checkpoint]:
    return find_on_hub(
        reference
        for launch in launches
        for reference in _references(launch)
        if reference and find_locally(reference, launch.environment()) == Checkpoint()
    )

"""Checks that the plugin can steer an engine's draft length, and would not just stand aside."""

import re
from collections.abc import Iterator
from pathlib import Path

from engines.launch.checkpoints import Checkpoint, dig
from engines.launch.command import Launch
from engines.launch.flags import number
from engines.launch.preflight import ERROR, WARNING, Finding, Level
from engines.launch.preflight.machine import Installation
from engines.plugin.graphs import SCHEDULE_KEY

LIVE_KEY = ("live_length",)

_SINCE = (0, 32)  # the oldest vLLM whose scheduler has the plugin's hooks
_ONLY_V2_SINCE = (0, 35)
# From `_get_v2_model_runner_unsupported_features` of vLLM 0.32.
_V1_METHODS = ("suffix", "medusa", "mlp_speculator", "custom_class")
_CONTAINERS = ("docker", "podman", "nerdctl", "ssh", "kubectl")  # they don't pass variables on
_OR_OFF = "or remove `live_length`"


def check_live(launch: Launch, vllm: Installation | None, target: Checkpoint) -> Iterator[Finding]:
    for level, message in _hazards(launch, vllm, target) if launch.setting.live else ():
        yield Finding(level, launch.name, LIVE_KEY, message)


def _hazards(
    launch: Launch, vllm: Installation | None, target: Checkpoint
) -> Iterator[tuple[Level, str]]:
    flags, config = launch.flags, launch.setting.to_config() or {}
    if vllm and vllm.release and vllm.release < _SINCE:
        yield ERROR, f"the plugin needs vLLM 0.32, and this is {vllm.version}; upgrade, {_OR_OFF}"
    if (number(flags, "--data-parallel-size") or 1) > 1:
        cause = "data-parallel ranks that chose their lengths apart could deadlock"
        yield ERROR, f"{cause}; give each rank an engine of its own, {_OR_OFF}"
    if (number(flags, "--pipeline-parallel-size") or 1) > 1:
        cause = "under pipeline parallelism steps overlap, and can't be timed"
        yield ERROR, f"{cause}; use tensor parallelism, {_OR_OFF}"
    if "--scheduler-cls" in flags:
        yield ERROR, f"the plugin is a scheduler class too; remove --scheduler-cls, {_OR_OFF}"
    if "--diffusion-config" in flags or "Diffusion" in str(dig(target.config, "architectures")):
        yield ERROR, "a diffusion model has a scheduler of its own; remove `live_length`"
    if vllm and vllm.on_cpu:
        if _is_hybrid(target):
            cause = "on a CPU, a shorter draft can corrupt a hybrid model's state"
            yield ERROR, f"{cause}; remove `live_length`"
    elif _on_v1_runner(launch, vllm):
        if _is_hybrid(target):
            cause = "on vLLM's V1 model runner, a step with no drafts can corrupt a hybrid model"
            yield ERROR, f"{cause}; use the V2 runner (VLLM_USE_V2_MODEL_RUNNER=1), {_OR_OFF}"
        elif "--enforce-eager" not in flags:
            cause = "this engine uses vLLM's V1 model runner, where a changing length costs it"
            yield WARNING, f"{cause} its full graphs; compare it with a fixed length"
    if SCHEDULE_KEY in config:
        cause = "the plugin overrides this schedule, and only its lengths get graphs"
        yield WARNING, f"{cause}; remove `{SCHEDULE_KEY}`"
    isolated = any(Path(word).name in _CONTAINERS for word in launch.command)
    if isolated and "PYTHONPATH" not in " ".join(launch.command):
        fix = "add the options that `draftgate plugin` prints to `launch.command`"
        yield WARNING, f"PYTHONPATH will not reach the engine, so it won't find the plugin; {fix}"


def _on_v1_runner(launch: Launch, vllm: Installation | None) -> bool:
    if vllm and vllm.release and vllm.release >= _ONLY_V2_SINCE:
        return False
    if chosen := launch.environment().get("VLLM_USE_V2_MODEL_RUNNER"):
        return chosen == "0"
    return bool(vllm and launch.setting.method in _V1_METHODS)


def _is_hybrid(target: Checkpoint) -> bool:
    """Whether some of its layers keep a recurrent state, as Mamba and linear attention do."""
    return bool(re.search(r"mamba|linear_att|hybrid_override_pattern", str(target.decoder)))

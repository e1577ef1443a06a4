"""What becomes of a trained drafter: a sweep that judges it, or a candidate for the tuner."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from engines.launch import catalog
from engines.launch.preflight.machine import this_machine
from engines.training import runner
from engines.training.dataset import EVAL_PROMPTS
from engines.training.models import (
    read_json,
)
from engines.training.stages import Training
from gateway.config import Config
from gateway.config.editing import add_candidate
from gateway.config.schema import VERSION
from policies.settings import Setting

SWEEP_POLICY = "sweep.yaml"

_SEQUENTIAL_LENGTH = 3  # the trainer unrolls EAGLE-3 and MTP this far by default
_BLOCK_LENGTH = 7  # fits the smaller of the trainer's default blocks, which is 8


def show_candidate(training: Training) -> None:
    files = ("--config", training.out / SWEEP_POLICY, "--out", training.out / "sweep.csv")
    sweep = ("draftgate", "sweep", "--prompts", training.data / EVAL_PROMPTS, *files)
    print("\n# Judge the drafter by its speed on the held-out prompts, not by its loss:")
    print(shlex.join(map(str, sweep)))
    print("\n# Or add it to the policy file, for the tuner to try on live traffic:")
    print(_as_policy({"tuning": {"candidates": [_candidate(training)]}}), end="")


def offer(training: Training, path: Path, config: Config) -> None:
    add_candidate(path, _candidate(training))
    print(f"\nAdded it to {path}, which a running gateway reloads.")
    if not config.tuning.candidates:
        print("The tuner now tries only listed settings and the engines' own, not other lengths.")
    if not config.tuning.acts:
        print("It gets its trial once `tuning.mode` is `auto` or `approve`.")
    print("`draftgate tuning status` shows the trial, or what it waits for.")


def _candidate(training: Training) -> dict[str, Any]:
    method = _trained(training)
    candidate = method.setting(0).to_config() or {}
    return candidate | {"lengths": list(method.lengths), "target": training.engine.model}


def write_sweep_policy(training: Training, config: Config | None) -> None:
    """The new drafter beside all that it must beat: no drafter, the pool's, and its own start."""
    engine, method = training.engine, _trained(training)
    usual = _BLOCK_LENGTH if method.name in catalog.BLOCK_METHODS else _SEQUENTIAL_LENGTH
    length = min(usual, method.max_length or usual)
    launches = config.launches if config else []
    pool = [each.setting for each in launches if each.model == engine.model]
    names = {setting: f"pool-{number}" for number, setting in enumerate(pool, 1)}
    if training.drafter or method.name == "mtp":
        start = replace(method, checkpoint=training.drafter.name if training.drafter else None)
        names[start.setting(length)] = "start"
    names |= {Setting(): "plain", method.setting(length): "trained"}
    common = {"model": engine.model, "gpus": engine.gpus}
    policy = {
        "version": VERSION,
        "engines": [
            {"name": name, **common, "speculative": setting.to_config()}
            | ({"live_length": True} if setting.live else {})
            for setting, name in names.items()
        ],
        "launch": {"command": engine.command, "args": engine.args, "env": dict(engine.env)},
    }
    path = training.out / SWEEP_POLICY
    path.touch(mode=0o600)  # `launch.env` may hold a token
    path.write_text(_as_policy(policy), "utf-8")


def _trained(training: Training) -> catalog.Method:
    """The target's recipe for the method, with the new drafter and the lengths that it allows."""
    name, checkpoint = training.method, runner.result(training)
    is_block = name in catalog.BLOCK_METHODS
    lengths = catalog.bare_method(name).lengths
    known = catalog.recipe(training.engine.model).method(name)
    options = known.options if known else catalog.DRAFT_ATTENTION if this_machine().amd else {}
    method = catalog.Method(name, str(checkpoint), lengths, None, options)
    if not is_block or not checkpoint.is_dir():
        return method
    config = read_json(str(checkpoint), "config.json")
    # A block's first position holds the last known token, and may or may not propose one.
    most = config["block_size"] - (not config.get("sample_from_anchor"))
    fitting = tuple(length for length in lengths if length <= most) or (most,)
    return replace(method, lengths=fitting, max_length=most)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _as_policy(sections: dict[str, Any]) -> str:
    text = yaml.dump(sections, Dumper=_Dumper, sort_keys=False, default_flow_style=None, width=1e6)
    return text.replace("${", "$${")  # or it would be read as a variable

"""Reads how a pod's spec runs vLLM, and rewrites it for another setting."""

import json
import re
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, takewhile
from math import prod
from pathlib import PurePosixPath
from typing import Self

from engines.launch import flags
from engines.launch.command import (
    ACCEPTANCE_FLAG,
    BATCH_FLAGS,
    PARALLEL_FLAGS,
    TIMINGS_FLAG,
    batch_limit,
    rank_limit,
    with_plugin,
)
from engines.plugin import install, protocol
from engines.plugin.graphs import SCHEDULE_KEY, is_capture_schedule
from gateway.config.engines import Speculative
from gateway.kubernetes.objects import Json, at
from policies.settings import Setting

MAX_GPUS = 1024  # of one pod

_SHELLS = ("sh", "bash", "ash", "dash", "zsh")
_SERVER = re.compile(r"(^|/)vllm$|^vllm\.entrypoints\.")
_REFERENCE = re.compile(r"\$\$|\$\((\w+)\)")
_SHELL_REFERENCE = re.compile(r"\$\{?(\w+)\}?")


def _is_vllms(word: str) -> bool:
    """Whether a word of a command is one of vLLM's flags, and not Python's `-m` or `-u`."""
    return word.startswith("-") and len(word) > 2


@dataclass(frozen=True)
class VllmContainer:
    spec: Json

    @classmethod
    def of(cls, pod_spec: Json) -> Self:
        """The container that looks most like vLLM. Sidecars may stand before it."""

        def likeness(container: Json) -> tuple[bool, bool, bool]:
            own = cls(container)
            named = "vllm" in container["name"] + container.get("image", "")
            return any(map(_SERVER.search, own._words)), bool(own._gpu_limit), named

        return cls(max(pod_spec["containers"], key=likeness))

    @property
    def models(self) -> tuple[str, ...]:
        """The names that it serves, and then its checkpoint's. Empty if the spec hides them."""
        first = [word for word in self._arguments[:1] if not word.startswith("-")]
        names = [*self._flags.get("--served-model-name", ()), *self._flags.get("--model", first)]
        return tuple(name for name in dict.fromkeys(names) if "$" not in name)

    @property
    def served_models(self) -> tuple[str, ...]:
        served = self._flags.get("--served-model-name")
        return tuple(name for name in self.models if not served or name in served)

    @property
    def gpus(self) -> int:
        parallel = prod(max(flags.number(self._flags, flag) or 1, 1) for flag in PARALLEL_FLAGS)
        return min(self._gpu_limit or parallel, MAX_GPUS)

    @property
    def batch_limit(self) -> int | None:
        return batch_limit(self._flags)

    @cached_property
    def setting(self) -> Setting | None:
        """None if it may be given elsewhere: in a file, a Secret or the image."""
        found = self._flags
        if found.keys().isdisjoint(flags.SPECULATION):
            hidden = "--config" in found or any(word.startswith("$") for word in self._loose)
            return None if hidden or not self._is_vllm else Setting()
        try:
            if not (config := flags.speculation(found)):
                return Setting()
            live = flags.text(found, "--scheduler-cls") == protocol.SCHEDULER
            schedule, length = config.get(SCHEDULE_KEY), config.get("num_speculative_tokens", 0)
            if live and schedule and is_capture_schedule(schedule, length):
                del config[SCHEDULE_KEY]
            setting = Speculative.model_validate(config).setting
        except (ValueError, TypeError, LookupError, RecursionError):
            return None
        return None if "$" in json.dumps(config) else replace(setting, live=live)

    @property
    def obstacle(self) -> str | None:
        """Why `with_setting` can't be trusted."""
        if self._script is not None:
            return "vLLM's arguments are inside a shell script; list them under `args`"
        if self.setting is None or not self._is_vllm:
            return "its speculative config can't be read; give it as a flag under `args`"
        return None

    def with_setting(self, setting: Setting) -> Json:
        """The container's name and changed fields, as a strategic merge patch takes them."""
        command, found = self.spec.get("command", []), self._flags
        start = next((i for i, word in enumerate(command) if _is_vllms(word)), len(command))
        config, added = setting.to_config(), []
        dropped = {*flags.SPECULATION, ACCEPTANCE_FLAG}
        if setting.live:
            graphs = "--enforce-eager" not in found
            config, more = with_plugin(setting, rank_limit(found), graphs)
            added = list(more[len(install.FLAGS) :])  # it has the plugin's own already
            dropped |= set(added) & set(BATCH_FLAGS)
        if config:
            added += ["--speculative-config", json.dumps(config)]
            # Older releases have neither flag, and vLLM refuses this one without speculation.
            if found.keys() & {TIMINGS_FLAG, ACCEPTANCE_FLAG}:
                added += [ACCEPTANCE_FLAG, flags.text(found, ACCEPTANCE_FLAG) or "summary"]
        args = flags.without([*command[start:], *self.spec.get("args", ())], dropped)
        moved = {"command": command[:start]} if command[start:] else {}
        return {"name": self.spec["name"], **moved, "args": [*args, *added]}

    @property
    def _is_vllm(self) -> bool:
        """Another program may start vLLM with flags of its own."""
        named = any(map(_SERVER.search, self._words))
        return named or bool(self.spec.get("args") and not self.spec.get("command"))

    @property
    def _gpu_limit(self) -> int:
        limits = at(self.spec, "resources", "limits", default={})
        counts = (str(count) for name, count in limits.items() if name.endswith("/gpu"))
        return sum(int(count) for count in counts if count.isdecimal())

    @property
    def _script(self) -> str | None:
        words = [*self.spec.get("command", ()), *self.spec.get("args", ())]
        if not words or PurePosixPath(words[0]).name not in _SHELLS:
            return None
        return next((word for word in words[1:] if " " in word), "")

    @cached_property
    def _words(self) -> list[str]:
        """With the variables filled in whose values the spec has."""
        env = {
            e["name"]: e.get("value", "") for e in self.spec.get("env", ()) if "valueFrom" not in e
        }

        def fill(match: re.Match[str]) -> str:
            return str(env.get(match[1], match[0])) if match[1] else "$"

        if self._script is None:
            words = [*self.spec.get("command", ()), *self.spec.get("args", ())]
            return [_REFERENCE.sub(fill, word) for word in words]
        lines = _REFERENCE.sub(fill, self._script).replace("\\\n", " ")
        script = re.sub(r"(?m)^\s*#.*", "", lines)
        command = re.search(r"(vllm\s+serve|vllm\.entrypoints\.).*", script, re.S)
        try:
            words = flags.split(command[0]) if command else []
        except ValueError:
            return []
        return [_SHELL_REFERENCE.sub(fill, word) for word in words]

    @cached_property
    def _arguments(self) -> list[str]:
        """What follows `vllm serve`, which an image's entry point may stand for."""
        words = self._words
        program = takewhile(lambda word: not _is_vllms(word), words)
        start = next((i + 1 for i, word in enumerate(program) if _SERVER.search(word)), None)
        if start is None:
            start = len(self.spec.get("command", ()))
        return words[start + (words[start : start + 1] == ["serve"]) :]

    @property
    def _loose(self) -> list[str]:
        """Words of a script that are neither the model nor a flag's value, like `$EXTRA_ARGS`."""
        words = self._arguments if self._script is not None else []
        return [word for before, word in pairwise(words) if before[:1] != "-"]

    @cached_property
    def _flags(self) -> flags.Flags:
        return flags.parse(self._arguments)

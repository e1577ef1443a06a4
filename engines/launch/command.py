"""How to start one engine: its command line and its environment."""

import json
import os
import shlex
import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from engines.launch.flags import Flags, full_name, number, parse, without
from engines.plugin import install, protocol
from engines.plugin.graphs import SCHEDULE_KEY
from policies.settings import Setting

TIMINGS_FLAG = "--enable-per-request-metrics"
ACCEPTANCE_FLAG = "--per-request-spec-decode-metrics"
FEEDBACK_FLAGS = frozenset({TIMINGS_FLAG, ACCEPTANCE_FLAG})

BATCH_FLAGS = ("--max-num-active-seqs", "--max-num-seqs")  # the first that is set holds
# An engine takes as many GPUs as the product of these.
PARALLEL_FLAGS = (
    *("--tensor-parallel-size", "--pipeline-parallel-size", "--data-parallel-size"),
    "--prefill-context-parallel-size",
)


class LengthGoal(NamedTuple):
    """The plugin's options, by the names that its route takes."""

    objective: str = "throughput"
    tpot_limit: float | None = None  # seconds

    @property
    def variables(self) -> dict[str, str]:
        limit = {protocol.TPOT_LIMIT: str(self.tpot_limit)} if self.tpot_limit else {}
        return {protocol.OBJECTIVE: self.objective} | limit


@dataclass(frozen=True, slots=True)
class Launch:
    name: str
    model: str
    log: Path
    setting: Setting = field(default_factory=Setting)
    command: tuple[str, ...] = ("vllm",)
    args: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    gpus: tuple[int, ...] = ()
    port: int | None = None  # None: any free one
    api_key: str | None = field(default=None, repr=False)
    startup_timeout: float = 3600  # seconds
    config_file: str = field(default="", repr=False)  # what `--config` named, when it was read
    # What a live engine aims at. A running one can be told, so a change is no other launch.
    goal: LengthGoal = field(default=LengthGoal(), compare=False)

    @property
    def flags(self) -> Flags:
        """Those that the user set, in `args` or in the file."""
        return parse(self.args, self.config_file)

    def argv(self, port: int | str, feedback: Collection[str] = FEEDBACK_FLAGS) -> list[str]:
        """The command line, with those of the `feedback` flags that apply."""
        argv = [*self.command, "serve", self.model, "--host", "127.0.0.1", "--port", str(port)]
        flags = self.flags
        if len(self.gpus) > 1 and not flags.keys() & PARALLEL_FLAGS:
            argv += ["--tensor-parallel-size", str(len(self.gpus))]
        config, args = self.setting.to_config(), list(self.args)
        if self.setting.live:
            eager = "--enforce-eager" in flags
            config, more = with_plugin(self.setting, rank_limit(flags), graphs=not eager)
            args = [*without(args, set(more) & set(BATCH_FLAGS)), *more]
        if config:
            argv += ["--speculative-config", json.dumps(config)]
        # vLLM refuses to start with either flag when its statistics are off.
        wanted = () if "--disable-log-stats" in flags else set(feedback) - flags.keys()
        if TIMINGS_FLAG in wanted:
            argv.append(TIMINGS_FLAG)
        if ACCEPTANCE_FLAG in wanted and self.setting.speculates:
            argv += [ACCEPTANCE_FLAG, "summary"]
        return [*argv, *args]

    def environment(self) -> dict[str, str]:
        env = {
            name: value for name, value in os.environ.items() if not name.startswith("DRAFTGATE_")
        }
        if self.gpus:
            # On ROCm, vLLM raises if an inherited CUDA_VISIBLE_DEVICES differs from the HIP one.
            env.pop("CUDA_VISIBLE_DEVICES", None)
        env |= self._own_environment()
        if self.api_key:
            env["VLLM_API_KEY"] = self.api_key
        # vLLM runs tools, such as ninja, that are installed beside it.
        if self.executable:
            env["PATH"] = os.pathsep.join([str(self.executable.parent), env.get("PATH", "")])
        return env

    def display(self) -> str:
        """A line for a shell, with values that look like secrets hidden."""
        words = [
            f"{name}={'***' if looks_secret(name) else shlex.quote(value)}"
            for name, value in self._own_environment().items()
        ]
        argv = self.argv(self.port or "PORT")
        for before, word in zip(["", *argv], argv, strict=False):
            flag, equals, _ = word.partition("=")
            if equals and looks_secret(flag):
                words.append(f"{flag}=***")
            else:
                hidden = before.startswith("--") and "=" not in before and looks_secret(before)
                words.append("***" if hidden else shlex.quote(word))
        return " ".join(words)

    @property
    def executable(self) -> Path | None:
        """None if the command is not installed."""
        found = shutil.which(self.command[0], path=self.env.get("PATH"))
        return Path(found).absolute() if found else None

    @property
    def served_models(self) -> list[str]:
        return self.flags.get("--served-model-name") or [self.model]

    @property
    def batch_limit(self) -> int | None:
        return batch_limit(self.flags)

    @property
    def plugin(self) -> Path:
        """Where a live engine finds the plugin, whatever environment its vLLM is in."""
        return self.log.absolute().with_name(install.ARCHIVE)

    def _own_environment(self) -> dict[str, str]:
        devices = {"HIP_VISIBLE_DEVICES": ",".join(map(str, self.gpus))} if self.gpus else {}
        env = devices | dict(self.env)
        if self.setting.live:
            others = env.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
            env |= self.goal.variables
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(self.plugin), others]))
        return env


def rank_limit(flags: Flags) -> int | None:
    return next(filter(None, (number(flags, flag) for flag in BATCH_FLAGS)), None)


def batch_limit(flags: Flags) -> int | None:
    """`--max-num-seqs` holds for each data-parallel rank behind the engine's port."""
    ranks = number(flags, "--data-parallel-size") or 1
    if flags.keys() & {"--data-parallel-external-lb", "--data-parallel-rank"}:
        ranks = 1
    elif flags.keys() & {"--data-parallel-hybrid-lb", "--data-parallel-start-rank"}:
        ranks = number(flags, "--data-parallel-size-local") or ranks
    return max((rank_limit(flags) or 0) * ranks, 0) or None


def with_plugin(
    setting: Setting, max_num_seqs: int | None, graphs: bool = True
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """The speculative config and the flags of a live engine. A schedule of its own is kept."""
    config = setting.to_config() or {}
    if not graphs or SCHEDULE_KEY in config:
        return config, install.FLAGS
    plan = install.capture_plan(setting.length, max_num_seqs)
    return config | {SCHEDULE_KEY: plan.schedule}, (*install.FLAGS, *plan.flags)


def looks_secret(name: str) -> bool:
    return (
        full_name(name.replace("_", "-")).upper().endswith(("TOKEN", "KEY", "SECRET", "PASSWORD"))
    )

"""The commands that train a drafter, in order. Their flags are those of `speculators` 0.9."""

import json
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from engines.launch.command import Launch
from engines.launch.flags import parse, without
from engines.launch.process import local_url
from engines.training import TrainingError
from engines.training.dataset import TRAIN
from engines.training.models import DecoderShape, Drafter, read_drafter
from policies.settings import Setting

TRAINER_STAGE = "train"
LAYERS_FLAG = "--target-layer-ids"
OWN_FLAGS = (
    *("--verifier-name-or-path", "--speculator-type", "--from-pretrained", "--data-path"),
    *("--save-path", "--hidden-states-path", "--vllm-endpoint", "--on-missing", "--total-seq-len"),
)

# The trainer's own rate is for new weights. A tenth of it is a guess for those that are good.
_FINE_TUNING_RATE = 1e-4
_CHECKPOINT_INTERVAL = 0.25  # epochs; it resumes only from these, not from where it was stopped


@dataclass(frozen=True, slots=True)
class Stage:
    name: str
    argv: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)
    needs_server: bool = False

    def display(self) -> str:
        variables = [f"{name}={shlex.quote(value)}" for name, value in self.env.items()]
        return " ".join([*variables, shlex.join(self.argv)])


@dataclass(frozen=True, slots=True)
class Training:
    data: Path
    out: Path
    method: str
    engine: Launch  # a plain engine of the target, on the GPUs that make hidden states
    port: int
    drafter: Drafter | None  # None: new weights, or for MTP the target's own head
    layers: Sequence[int | str]  # whose states the server gives; the last is the target's last
    offline: bool = False
    gpus: tuple[int, ...] = (1,)  # the trainer's
    seq_length: int = 8192  # tokens of a sample, at most, and of a batch
    epochs: int = 3
    command: str = "speculators"
    trainer_args: tuple[str, ...] = ()

    @property
    def endpoint(self) -> str:
        return f"{local_url(self.port)}/v1"

    @property
    def checkpoints(self) -> Path:
        return self.out / "checkpoints"

    @property
    def chosen(self) -> Path:
        """A link to the checkpoint with the lowest validation loss."""
        return self.checkpoints / "checkpoint_best"

    @property
    def stitched(self) -> Path:
        return self.out / "stitched"

    @property
    def scratch(self) -> Path:
        """For what would otherwise leave users' text in shared caches. Emptied after each run."""
        return self.out / "scratch"

    def log(self, name: str) -> Path:
        return self.out / "logs" / f"{name}.log"

    def fitted_to(self, target: DecoderShape) -> Self:
        """With what only the checkpoints can tell. Raises Unreadable."""
        drafter = read_drafter(self.drafter.name, self.method, target) if self.drafter else None
        return replace(
            self,
            drafter=drafter,
            layers=_server_layers(self.method, target, drafter, self.trainer_args),
            seq_length=min(self.seq_length, (target.context or self.seq_length + 1) - 1),
        )

    def server(self) -> Launch:
        """vLLM, writing the hidden states of each prompt to a file."""
        layers = {"hf_config": {"eagle_aux_hidden_state_layer_ids": list(self.layers)}}
        extract = {"method": "extract_hidden_states", "num_speculative_tokens": 1}
        connector = {
            "kv_connector": "ExampleHiddenStatesConnector",
            "kv_role": "kv_producer",
            "kv_connector_extra_config": {"shared_storage_path": str(self.scratch / "states")},
        }
        own = {
            "--kv-transfer-config": [json.dumps(connector)],
            "--max-model-len": [str(self.seq_length + 1)],  # each sample gets one more token
            "--served-model-name": [self.engine.model],  # the trainer asks for it by this name
            "--disable-log-stats": [],
        }
        args = without(self.engine.args, own)
        args += [word for flag, values in own.items() for word in (flag, *values)]
        setting = Setting.from_config(extract | {"draft_model_config": layers})
        env = dict(self.engine.env)
        if "VLLM_API_KEY" in env or "VLLM_API_KEY" in os.environ:
            env["VLLM_API_KEY"] = ""  # the trainer can't send one
        server = replace(self.engine, setting=setting, args=tuple(args), env=env)
        return replace(server, port=self.port, log=self.log("server"))

    def stages(self) -> list[Stage]:
        stages = [self._convert(self.drafter)] if self.drafter and self.drafter.foreign else []
        stages += [self._adapt(self.drafter)] if self.drafter and self.method != "mtp" else []
        stages.append(self._prepare())
        stages += [self._generate()] if self.offline else []
        stages.append(self._train())
        return stages + ([self._stitch()] if self.method == "mtp" else [])

    def _convert(self, drafter: Drafter) -> Stage:
        # The trainer's --from-pretrained takes only its own format.
        key = ("eagle_" if self.method == "eagle3" else "") + "aux_hidden_state_layer_ids"
        argv = (
            *(self.command, "convert", drafter.name, "--algorithm", self.method),
            *("--verifier", self.engine.model, "--output-path", str(self.out / "converted")),
            *("--algorithm-kwargs", json.dumps({key: list(self.layers[:-1])})),
        )
        return Stage("convert", argv)

    def _adapt(self, drafter: Drafter) -> Stage:
        loadable = str(self.out / "converted") if drafter.foreign else drafter.name
        paths = (loadable, drafter.name, self.engine.model, str(self.out / "start"))
        return Stage("adapt", (sys.executable, "-m", "engines.training.adapt", *paths))

    def _prepare(self) -> Stage:
        argv = (
            *(self.command, "prepare-data", "--model", self.engine.model),
            *("--data", str(self.data / TRAIN), "--output", str(self.out / "prepared")),
            *("--seq-length", str(self.seq_length), "--overwrite"),
            "--no-skip-token-freq",  # a reduced draft vocabulary is chosen from these counts
            *self._trust,
        )
        return Stage("prepare-data", argv, {"HF_DATASETS_CACHE": str(self.scratch / "datasets")})

    def _generate(self) -> Stage:
        argv = (
            *(self.command, "generate-offline-data", "--endpoint", self.endpoint),
            *("--preprocessed-data", str(self.out / "prepared")),
            *("--output", str(self.out / "hidden-states"), "--fail-on-error"),
        )
        return Stage("generate-offline-data", argv, needs_server=True)

    def _train(self) -> Stage:
        offline = ("--hidden-states-path", str(self.out / "hidden-states"), "--on-missing", "raise")
        online = ("--vllm-endpoint", self.endpoint, "--on-missing", "generate")
        argv = (
            *self._trainer(),
            *("--verifier-name-or-path", self.engine.model, "--speculator-type", self.method),
            *("--data-path", str(self.out / "prepared"), "--save-path", str(self.checkpoints)),
            *("--log-dir", str(self.out / "logs"), "--total-seq-len", str(self.seq_length)),
            *("--epochs", str(self.epochs), "--checkpoint-freq", str(_CHECKPOINT_INTERVAL)),
            *(offline if self.offline else online),
            *self._start(),
            *self._trust,
            *self.trainer_args,
        )
        env = {"HIP_VISIBLE_DEVICES": ",".join(map(str, self.gpus))}
        return Stage(TRAINER_STAGE, argv, env, needs_server=not self.offline)

    def _trainer(self) -> tuple[str, ...]:
        if len(self.gpus) == 1:
            return self.command, "train"
        torchrun = str(Path(self.command).with_name("torchrun"))  # of the same environment
        processes = ("--standalone", "--nproc-per-node", str(len(self.gpus)))
        return torchrun, *processes, "-m", "--", "speculators.train"

    def _start(self) -> tuple[str, ...]:
        rate = ("--lr", str(_FINE_TUNING_RATE))
        if self.drafter:
            weights = self.drafter.name if self.method == "mtp" else str(self.out / "start")
            return "--from-pretrained", weights, *rate
        if self.method == "mtp":
            return rate
        # Or vLLM would mask the full layers, which were trained without a mask. See `adapt`.
        has_full = "--full-attention-indices" in parse(self.trainer_args)
        mask = ("--sliding-window-non-causal",) if has_full and self.method != "eagle3" else ()
        return *mask, LAYERS_FLAG, *map(str, self.layers[:-1])

    def _stitch(self) -> Stage:
        paths = (str(self.chosen), self.engine.model, "--output-path", str(self.stitched))
        return Stage("stitch-mtp", (self.command, "stitch-mtp", *paths))

    @property
    def _trust(self) -> tuple[str, ...]:
        flag = "--trust-remote-code"
        return (flag,) if flag in self.engine.flags else ()


def _server_layers(
    method: str, target: DecoderShape, drafter: Drafter | None, trainer_args: Sequence[str]
) -> tuple[int, ...]:
    """The drafter's inputs, and then the last layer, from which the trainer gets its labels."""
    if method == "mtp":
        return (target.depth,)
    asked = parse(trainer_args).get(LAYERS_FLAG, [])
    if asked and (drafter or not all(word.isdecimal() for word in asked)):
        raise TrainingError(f"{LAYERS_FLAG} takes numbers of layers, and needs --from-scratch")
    inputs = tuple(map(int, asked)) or (drafter and drafter.layers) or target.default_layers
    layers = (*inputs, target.depth)
    if list(layers) != sorted(set(layers)) or layers[0] < 0:
        raise TrainingError(
            f"a drafter that reads layers {list(inputs)} cannot be trained: they must rise, and "
            f"stay below the target's last, {target.depth}. Use --from-scratch, and choose them "
            f"with --trainer-args '{LAYERS_FLAG} ...'."
        )
    return layers

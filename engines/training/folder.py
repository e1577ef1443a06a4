"""A training's folder: what it is for, which stages are done, and how much disk it will take."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from engines.files import replacing
from engines.launch import catalog
from engines.training import TrainingError
from engines.training.models import DecoderShape, weights_size
from engines.training.stages import Stage, Training

VERSION = 1
NAME = "training.json"

_PREPARED_BYTES = 32  # a token: id and mask as 64-bit integers, in the data set and in its cache
_WEIGHT_BYTES = 2  # checkpoints are saved as bfloat16
_MOMENTS = 2  # that the optimizer saves for each trained weight, at most
_LOADER_WORKERS = 12  # the trainer's default; each holds one sample's states at a time
_NEW_BLOCK_DEPTH = 5  # the trainer's default for DFlash and DSpark; others get one layer


class _Entries(msgspec.Struct):
    version: int
    purpose: dict[str, Any] = {}
    done: dict[str, list[str]] = {}  # each stage's arguments


class Progress:
    def __init__(self, training: Training, data_digest: str) -> None:
        """Raises TrainingError if the folder holds anything but this same training."""
        self._training = training
        self._path = training.out / NAME
        # What is on disk would be wrong for another of any of these.
        purpose = {
            "set of samples": data_digest,
            "model": training.engine.model,
            "method": training.method,
            "drafter to start from": training.drafter.name if training.drafter else None,
            "choice of layers": list(training.layers),
            "sequence length": training.seq_length,
        }
        self._entries = self._read() or _Entries(VERSION, purpose)
        for name, value in purpose.items():
            if self._entries.purpose.get(name) != value:
                message = f"{training.out} holds a training with another {name}"
                raise TrainingError(f"{message}. Delete it, or choose another --out.")

    def remaining(self) -> list[Stage]:
        """The first stage that is not done as it is now asked for, and all after it."""
        stages = self._training.stages()
        while stages and self._entries.done.get(stages[0].name) == self._arguments(stages[0]):
            del stages[0]
        return stages

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Take the folder for this process, to run the remaining stages."""
        out = self._training.out
        out.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = os.open(out, os.O_RDONLY)
        try:
            try:
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise TrainingError(f"another training is running in {out}") from None
            except OSError:
                pass  # this file system can't lock
            out.chmod(0o700)  # the trainer's files hold users' text, and are readable by all
            for stage in self.remaining():
                self._entries.done.pop(stage.name, None)
            self._save()
            yield
        finally:
            os.close(folder)

    def finish(self, stage: Stage) -> None:
        self._entries.done[stage.name] = self._arguments(stage)
        self._save()

    def _arguments(self, stage: Stage) -> list[str]:
        return [word for word in stage.argv[1:] if word != self._training.endpoint]

    def _read(self) -> _Entries | None:
        out = self._training.out
        try:
            if not out.exists() or not any(out.iterdir()):
                return None
            entries = msgspec.json.decode(self._path.read_bytes(), type=_Entries)
        except FileNotFoundError:
            raise TrainingError(f"{out} holds other files; choose another --out") from None
        except (OSError, ValueError) as error:
            raise TrainingError(f"cannot read {self._path}: {error}") from None
        if entries.version > VERSION:
            raise TrainingError(f"{self._path} has version {entries.version}; upgrade draftgate")
        return entries

    def _save(self) -> None:
        with replacing(self._path) as file:
            file.write(msgspec.json.format(msgspec.json.encode(self._entries)))


def estimate(training: Training, target: DecoderShape, lengths: Sequence[int]) -> dict[str, int]:
    """Bytes at the peak, by what takes them, but for downloads. `lengths` are the samples'."""
    dtype = training.engine.flags.get("--dtype")
    token = len(training.layers) * target.width * (4 if dtype in (["float32"], ["float"]) else 2)
    in_flight = sorted(lengths)[-_LOADER_WORKERS * len(training.gpus) :]
    trained = _WEIGHT_BYTES * _trained_parameters(training, target)
    weights = trained + _WEIGHT_BYTES * 2 * target.vocabulary * target.width  # embeddings and head
    sizes = {
        "prepared data": _PREPARED_BYTES * sum(lengths),
        "hidden states": token * sum(lengths if training.offline else in_flight),
        # One for each epoch, and one that the trainer saves if it is interrupted.
        "checkpoints": (training.epochs + 1) * (weights + _MOMENTS * trained),
    }
    if training.drafter and training.drafter.foreign:
        sizes["converted drafter"] = weights
    if training.method == "mtp":
        sizes["copy of the target"] = weights_size(training.engine.model)
    return sizes


def room(out: Path) -> int:
    """Bytes that a training in `out` may take: those free, and those that it has taken already."""
    existing = next(each for each in (out, *out.parents) if each.exists())
    taken = sum(path.lstat().st_size for path in out.rglob("*"))
    return shutil.disk_usage(existing).free + taken


def _trained_parameters(training: Training, target: DecoderShape) -> int:
    shape = training.drafter.shape if training.drafter else None
    new_depth = _NEW_BLOCK_DEPTH if training.method in catalog.BLOCK_METHODS else 1
    depth, width = shape.depth if shape else new_depth, target.width
    layer = 4 * width * width + 3 * width * (shape or target).mlp_width
    projection = len(training.layers) * width * width
    return depth * layer + projection

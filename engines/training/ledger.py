"""The record of what a training's folder is for, and of the steps that are done."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from typing import Any

import msgspec

from engines.training import TrainingError
from engines.training.steps import Step, Training

VERSION = 1
NAME = "training.json"


class _Entries(msgspec.Struct):
    version: int
    purpose: dict[str, Any] = {}
    done: dict[str, list[str]] = {}  # each step's arguments


class Ledger:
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

    def remaining(self) -> list[Step]:
        """The first step that is not done as it is now asked for, and all after it."""
        steps = self._training.steps()
        while steps and self._entries.done.get(steps[0].name) == self._arguments(steps[0]):
            del steps[0]
        return steps

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Take the folder for this process, to run the remaining steps."""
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
            for step in self.remaining():
                self._entries.done.pop(step.name, None)
            self._save()
            yield
        finally:
            os.close(folder)

    def finish(self, step: Step) -> None:
        self._entries.done[step.name] = self._arguments(step)
        self._save()

    def _arguments(self, step: Step) -> list[str]:
        return [word for word in step.argv[1:] if word != self._training.endpoint]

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
        draft = self._path.with_suffix(".new")
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(self._entries)))
        draft.replace(self._path)

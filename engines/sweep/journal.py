"""What a sweep keeps, and the file that lets it resume: its conditions, then a line a record.

No prompt's or answer's text is among it.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Literal

import msgspec
from msgspec import Struct

from engines.sweep import SweepError
from policies.lengths.control import FIXED, LIVE
from policies.requests import Acceptance
from policies.settings import Setting

FORMAT_VERSION = 1  # of the journal and of the CSV
UNKNOWN = "unknown"  # a running engine's method, or hardware, that nobody named
GREEDY_CHECK = 0  # the concurrency of a round that is run only to compare its answers

Source = Literal["per_request", "engine_metrics", "stream_chunks", ""]


class Conditions(Struct, frozen=True):
    """What must stay the same for rounds to be compared. It opens the journal."""

    target: str
    prompts: str  # a digest of them all
    max_tokens: int
    temperature: float | None  # None: each prompt's own
    requests: int | None  # in a round; None: it follows from the concurrency
    repeats: int
    format_version: int = FORMAT_VERSION


class EngineRecord(Struct, frozen=True, tag="engine"):
    """A subject as it was found once it ran."""

    name: str
    identity: str
    speculative: dict[str, Any] | None
    hardware: str
    simulated: bool
    kv_cache_tokens: int | None
    length_mode: str = FIXED
    longest: int = 0  # of the live engine that it ran in, if it did
    url: str | None = None  # of an engine that was running already

    @property
    def setting(self) -> Setting:
        return Setting.from_config(self.speculative, live=self.length_mode == LIVE)


class RequestRecord(Struct, frozen=True, omit_defaults=True):
    prompt: int  # its place among the workload's prompts
    prompt_tokens: int
    tokens: int
    first_token: float  # seconds after sending
    decode_time: float  # seconds from the first token to the last
    steps: int | None = None
    acceptance: Acceptance | None = None
    # Digests of a greedy answer and of its start, after `ids:` or `text:` for what was digested.
    output: str | None = None
    opening: str | None = None


class Round(Struct, frozen=True, tag="round"):
    name: str  # the subject's
    workload: str
    dataset: str
    concurrency: int
    repeat: int
    seconds: float
    answers: list[RequestRecord]
    refused: int = 0  # requests
    refusal: str = ""  # the engine's words for the first of them
    counted: Acceptance | None = None  # by the engine's /metrics
    other_traffic: bool = False  # the engine made tokens for someone else meanwhile
    gpu_memory_mb: int | None = None

    @property
    def key(self) -> tuple[str, str, int, int]:
        return self.name, self.workload, self.concurrency, self.repeat

    @property
    def tokens(self) -> int:
        return sum(answer.tokens for answer in self.answers)


Record = EngineRecord | Round


_WAY_OUT = "Choose another --out, or discard the earlier results with --force."
_records: msgspec.json.Decoder[Record] = msgspec.json.Decoder(Record)


class Journal:
    def __init__(self, path: Path, file: BinaryIO, conditions: Conditions) -> None:
        self.path = path
        self.conditions = conditions
        self.engines: dict[str, EngineRecord] = {}
        self.failures: dict[str, str] = {}  # by subject; not kept, since a new run tries again
        self.rounds: dict[tuple[str, str, int, int], Round] = {}
        self._file = file
        self._resume()

    def add(self, record: Record) -> None:
        self._append(record)
        self._absorb(record)

    def require_same(self, name: str, identity: str, hardware: str | None = None) -> None:
        """Refuse a subject that is not the one whose rounds are kept under its name."""
        earlier = self.engines.get(name)
        if earlier is None or not any(key[0] == name for key in self.rounds):
            return
        if earlier.identity != identity:
            change = "another speculative config, command, flags or environment"
        elif hardware not in (None, earlier.hardware):
            change = f"the hardware {earlier.hardware!r}, not {hardware!r}"
        else:
            return
        raise SweepError(f"{self.path} has results of {name} with {change}. {_WAY_OUT}")

    def _resume(self) -> None:
        self._file.seek(0)
        data = self._file.read()
        # Whatever follows the last newline was being written when the sweep was cut off.
        *lines, torn = data.split(b"\n")
        if len(lines) == 1:  # nothing was measured, so nothing can be mixed up
            lines, torn = [], data
        for number, line in enumerate(lines, 1):
            try:
                if number == 1:
                    self._compare(line)
                else:
                    self._absorb(_records.decode(line))
            except (ValueError, RecursionError) as error:
                if number == 1 or number < len(lines):
                    message = f"{self.path}:{number} is damaged ({error}). {_WAY_OUT}"
                    raise SweepError(message) from None
                torn += line + b"\n"  # a power cut can keep a line's end and lose its middle
        self._file.truncate(len(data) - len(torn))
        if not lines:
            self._append(self.conditions)

    def _compare(self, line: bytes) -> None:
        earlier = msgspec.json.decode(line, type=dict)
        if (version := earlier.get("format_version")) != FORMAT_VERSION:
            raise SweepError(
                f"{self.path} has format {version!r}, and this draftgate reads {FORMAT_VERSION}. "
                + _WAY_OUT
            )
        changes = [
            "other prompts" if name == "prompts" else _option(name, earlier.get(name))
            for name, value in msgspec.structs.asdict(self.conditions).items()
            if earlier.get(name) != value
        ]
        if changes:
            raise SweepError(f"{self.path} was measured with {' and '.join(changes)}. {_WAY_OUT}")

    def _absorb(self, record: Record) -> None:
        if isinstance(record, EngineRecord):
            self.engines[record.name] = record
        else:
            self.rounds[record.key] = record

    def _append(self, record: Record | Conditions) -> None:
        try:
            self._file.write(msgspec.json.encode(record) + b"\n")
            self._file.flush()
            os.fsync(self._file.fileno())
        except OSError as error:
            raise SweepError(f"cannot write {self.path}: {error.strerror}") from None


def _option(name: str, value: object) -> str:
    flag = f"--{name.replace('_', '-')}"
    return f"no {flag}" if value is None else f"{flag} {value}"


@contextmanager
def open_journal(path: Path, conditions: Conditions, fresh: bool = False) -> Iterator[Journal]:
    """Continue the journal at `path`, or begin it. One sweep holds it at a time."""
    try:
        file = path.open("a+b")
    except OSError as error:
        raise SweepError(f"cannot write {path}: {error.strerror}") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SweepError(f"another sweep is writing {path}; choose another --out") from None
        if fresh:
            file.truncate(0)
        yield Journal(path, file, conditions)

"""The capture directory, which any number of gateways may share.

Each writer appends only to files of its own, and holds none open, so any writer may delete any
file. A file's name gives the time of its first record, and the whole file goes when that one
expires. Everything here blocks, so none of it may run on the event loop.
"""

import contextlib
import errno
import fcntl
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

from gateway.config.sections import CaptureConfig

PATTERN = "capture-*.jsonl"

_NAME = re.compile(r"capture-(\d{8}T\d{6}\.\d{6}Z)-[0-9a-f]{8}\.jsonl")
_STAMP = "%Y%m%dT%H%M%S.%fZ"
_PARTS = 16  # a file takes this part of the size cap or of the retention time, at most
_DAY = 86400  # seconds
_JUMP = 10.0  # seconds; NTP corrects a running clock by far less
_JUMP_LASTS = 3600.0  # seconds


class SteadyClock:
    """The time of day, except that a jump is believed only once it has lasted an hour.

    Files are named and expired by it, and a clock that is briefly wrong must not delete them.
    """

    def __init__(self) -> None:
        self._offset = self._latest = time.time() - time.monotonic()
        self._jumped = time.monotonic()  # for all it knows, just before the start

    @property
    def settled(self) -> bool:
        return time.monotonic() - self._jumped >= _JUMP_LASTS

    def now(self) -> float:
        elapsed = time.monotonic()
        offset = time.time() - elapsed
        if abs(offset - self._latest) > _JUMP:
            self._jumped = elapsed
        self._latest = offset
        if self.settled:
            self._offset = offset
        return elapsed + self._offset


class Files:
    def __init__(self, config: CaptureConfig) -> None:
        assert config.directory is not None
        self.config = config
        self.directory = config.directory
        self.size = 0  # bytes of all writers' files, at the last look
        self._retention = config.retention_days * _DAY
        self._current: Path | None = None
        self._begun = 0.0

    def write(self, lines: Sequence[bytes], now: float, settled: bool = True) -> None:
        """Delete what is too old or too much, and add `lines`. Raises OSError.

        Unless the clock has `settled`, only the time that the files themselves vouch for counts.
        """
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._turn():
            self._prune(0, now, settled)
            self._require_room(sum(map(len, lines)))
            for batch in _batches(lines, self.config.max_size // _PARTS):
                self._prune(len(batch), now, settled)
                self._append(batch, now)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        folder = os.open(self.directory, os.O_RDONLY)
        try:
            # Where the file system can't lock, writers may pass the cap by a batch each.
            with contextlib.suppress(OSError):
                fcntl.flock(folder, fcntl.LOCK_EX)
            yield
        finally:
            os.close(folder)

    def _prune(self, coming: int, now: float, settled: bool) -> None:
        files, written = [], []
        for path in sorted(self.directory.iterdir()):
            if named := _NAME.fullmatch(path.name):
                with contextlib.suppress(FileNotFoundError):
                    status = path.stat()
                    files.append((path, named[1], status.st_size))
                    written.append(status.st_mtime + _JUMP_LASTS)
        if not settled:  # the last hour's files may have been written by the same wrong clock
            now = max((each for each in written if each < now), default=now)
        expired = _stamp(max(now - self._retention, 0))
        self.size = sum(size for _, _, size in files)
        for path, begun, size in files:
            if begun > expired and self.size + coming <= self.config.max_size:
                return
            path.unlink(missing_ok=True)
            self.size -= size

    def _require_room(self, coming: int) -> None:
        if not os.access(self.directory, os.W_OK):
            raise OSError(errno.EACCES, "it is not writable")
        if shutil.disk_usage(self.directory).free - coming < self.config.min_free_space:
            reserve = self.config.min_free_space.human_readable(decimal=True)
            reason = f"the disk is full, with under {reserve} free (capture.min_free_space)"
            raise OSError(errno.ENOSPC, reason)

    def _append(self, batch: bytes, now: float) -> None:
        path = self._file_for(len(batch), now)
        self._current = None  # if this fails, nothing more may follow the torn line
        with open(path, "ab", opener=_open_private) as file:
            file.write(batch)
        self._current = path
        self.size += len(batch)

    def _file_for(self, coming: int, now: float) -> Path:
        if self._current and now - self._begun < self._retention / _PARTS:
            with contextlib.suppress(FileNotFoundError):
                if self._current.stat().st_size + coming <= self.config.max_size // _PARTS:
                    return self._current
        self._begun = max(now, self._begun + 1e-5)  # so that names sort in the order of writing
        return self.directory / f"capture-{_stamp(self._begun)}-{secrets.token_hex(4)}.jsonl"


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _stamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime(_STAMP)


def _batches(lines: Sequence[bytes], limit: int) -> Iterator[bytes]:
    """Whole lines, joined into pieces of up to `limit` bytes. A longer line goes alone."""
    batch = bytearray()
    for line in lines:
        if batch and len(batch) + len(line) > limit:
            yield bytes(batch)
            batch.clear()
        batch += line
    if batch:
        yield bytes(batch)

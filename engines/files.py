"""How all of draftgate reads and shows users' text, and writes files."""

import contextlib
import io
import json
import os
import secrets
import stat
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO


class UsageError(Exception):
    """The operator's input is wrong. The message names the cause and, if it can, the fix."""


def read_bounded(path: Path, limit: int) -> bytes:
    """Refuses a file of over `limit` bytes without reading all of it: it may have no end."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise UsageError(f"{path}: can't be read: {error.strerror}") from None
    if len(data) > limit:
        size = f"{limit >> 20} MiB" if limit >> 20 else f"{limit >> 10} KiB"
        raise UsageError(f"{path}: larger than the limit of {size}")
    return data


def open_text(source: bytes | BinaryIO, errors: str = "strict") -> "io.TextIOWrapper[Any]":
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark. Line ends stay as they are."""
    raw: Any = io.BytesIO(source) if isinstance(source, bytes) else source
    file = io.BufferedReader(raw)
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), errors, newline="")


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666, sync: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` in one step, unless the block raises."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with open(draft, "xb", opener=partial(os.open, mode=mode)) as file:
            yield file
            file.flush()
            if sync:
                os.fsync(file)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def end_torn_line(descriptor: int) -> None:
    """Call before appending lines. A crash or a full disk can leave the last one unfinished."""
    status = os.fstat(descriptor)
    if stat.S_ISREG(status.st_mode) and status.st_size:
        # Opened again, since it may be open for writing alone, as standard output is.
        with contextlib.suppress(OSError), Path(f"/dev/fd/{descriptor}").open("rb") as file:
            if os.pread(file.fileno(), 1, status.st_size - 1) not in (b"\n", b""):
                os.write(descriptor, b"\n")


def printable(text: str) -> str:
    """With control codes and lone surrogates spelled out, for a terminal or a file."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)

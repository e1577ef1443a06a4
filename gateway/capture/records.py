"""The format of capture files: JSON Lines, one record for each request."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec

from gateway.errors import UsageError
from policies.requests import Acceptance

VERSION = 1

TokenIds = Annotated[list[Annotated[int, msgspec.Meta(ge=0)]], msgspec.Meta(min_length=1)]


class Record(msgspec.Struct, frozen=True, kw_only=True):
    version: int
    time: float  # seconds since 1970, when the reply ended
    id: str  # the reply's x-request-id
    key: str | None = None  # the API key's name
    model: str
    workload: str
    engine: str | None = None
    speculative: dict[str, Any] | None = None  # the engine's setting, where it is known
    steps: int | None = None  # decode steps after the first token
    acceptance: Acceptance | None = None
    request: dict[str, Any]
    prompt_token_ids: TokenIds
    token_ids: TokenIds


class _Versioned(msgspec.Struct):
    version: int


@dataclass(slots=True)
class Damage:
    """The lines that could not be read."""

    torn: int = 0  # last lines that a writer had not finished
    unreadable: list[str] = field(default_factory=list)  # the others: where, and why


_decode = msgspec.json.Decoder(Record).decode
_decode_version = msgspec.json.Decoder(_Versioned).decode


def read_records(path: Path, damage: Damage) -> Iterator[Record]:
    try:
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not (text := line.removeprefix(codecs.BOM_UTF8).strip()):
                    continue
                try:
                    _require_known(_decode_version(text).version, path)
                    yield _decode(text)
                except (ValueError, RecursionError) as error:
                    if not line.endswith(b"\n"):
                        damage.torn += 1
                        return  # or the rest of a line being written would be read as another
                    damage.unreadable.append(f"{path}, line {number} is no record: {error}")
    except FileNotFoundError:
        return  # a running gateway has just expired it
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def _require_known(version: int, path: Path) -> None:
    if version > VERSION:
        raise UsageError(f"{path} holds records of version {version}; upgrade draftgate to read it")

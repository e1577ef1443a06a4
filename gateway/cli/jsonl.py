"""Reads users' requests, bare or labelled: as JSON Lines or a list, and ShareGPT's in either."""

import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TextIO, TypeVar

from engines.files import open_text
from gateway.errors import UsageError
from policies.requests import canonical_name

MAX_LINE = 64 * 2**20  # characters
_MAX_WEIGHT = 1000
_PROMPT_FIELDS = ("messages", "prompt", "input")
_WRAPPERS = ("request", "body")  # the second is that of OpenAI's batch files
_SHAREGPT_ROLES = {"system": "system", "human": "user", "user": "user"}
_SHAREGPT_OTHERS = re.compile("gpt|assistant|bing|bard|model|bot|tool|function|observation")
_BETWEEN = re.compile(r"[\s,]*")
_PIECE = 1 << 20  # characters of a list that are read at a time

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Row:
    """A request, and whatever labels its line gave it."""

    line: int  # from 1
    request: dict[str, Any]
    workload: str | None = None
    source: str | None = None
    lang: str | None = None
    copies: bool | None = None
    weight: float = 1.0  # in training


def read_rows(path: Path | str) -> Iterator[Row]:
    return parse_lines(path, _parse)


def parse_lines(path: Path | str, parse: Callable[[int, str], T | None]) -> Iterator[T]:
    """Yield what `parse` makes of each line that is not blank, or each item of a JSON list.

    `-` is standard input. The first ValueError becomes a UsageError that gives the line's number.
    """
    is_stdin = str(path) == "-"
    name = "standard input" if is_stdin else str(path)
    try:
        with nullcontext(sys.stdin.buffer) if is_stdin else Path(path).open("rb") as file:
            for number, line in _records(file):
                try:
                    row = parse(number, text) if (text := _checked(line)) else None
                except ValueError as error:
                    raise UsageError(f"{name}, line {number}: {error}") from None
                if row:
                    yield row
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeError as error:
        raise UsageError(f"{name} is damaged: {error}") from None


def _records(file: BinaryIO) -> Iterator[tuple[int, str]]:
    """Each one's text, after the number of the line on which it starts."""
    # Undecodable bytes become surrogates, so that the error can name their line.
    text = open_text(file, "surrogateescape")
    try:
        if re.match(r"\s*\[\s*\{", text.buffer.peek()[:256].decode(text.encoding, "ignore")):
            yield from _items(text)
        else:
            yield from enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), 1)
    finally:
        if not file.closed:
            text.detach().detach()  # closing is for whoever opened the file


def _items(text: TextIO) -> Iterator[tuple[int, str]]:
    """A piece at a time, since ShareGPT's list has 670 MB. A bad item is the last."""
    opening, _, held = text.read(_PIECE).partition("[")
    line, at = 1 + opening.count("\n"), 0
    while True:
        start = gap.end() if (gap := _BETWEEN.match(held, at)) else at
        line, at = line + held.count("\n", at, start), start
        if held.startswith("]", at):
            if rest := (held[at + 1 :] + text.read(_PIECE)).strip():
                yield line, f"]{rest}"
            return
        try:
            _, end = json.JSONDecoder().raw_decode(held, at)
        except (ValueError, RecursionError):
            more = text.read(max(_PIECE, len(held) - at)) if len(held) - at <= MAX_LINE else ""
            held, at = held[at:] + more, 0
            if not more:
                yield line, held[:MAX_LINE].strip() or "["
                return
        else:
            yield line, held[at:end]
            line, at = line + held.count("\n", at, end), end


def _checked(line: str) -> str:
    if len(line) > MAX_LINE:
        raise ValueError(f"longer than {MAX_LINE:,} characters")
    try:
        line.encode()
    except UnicodeEncodeError:
        raise ValueError("not UTF-8 text; save the file as UTF-8") from None
    # Files joined with `cat` have byte order marks in the middle.
    return line.removeprefix("\ufeff").rstrip()


def _parse(number: int, line: str) -> Row | None:
    value = _decode(line)
    if not isinstance(value, dict):
        raise ValueError("expected one JSON object a line")
    if "conversations" in value:
        if not (messages := _opening(value.pop("conversations"))):
            return None
        value = {"messages": messages, "workload": value.get("workload")}
    request = next((value[name] for name in _WRAPPERS if name in value), value)
    if not isinstance(request, dict) or not any(name in request for name in _PROMPT_FIELDS):
        raise ValueError('expected a request with "messages", "prompt" or "input"')
    if not isinstance(request.get("messages", []), list):
        raise ValueError('"messages" must be a list')
    labels = {name: value.pop(name, None) for name in ("workload", "source", "lang")}
    for name, label in labels.items():
        if not isinstance(label, str | None):
            raise ValueError(f'"{name}" must be a string')
    if not isinstance(copies := value.pop("copies", None), bool | None):
        raise ValueError('"copies" must be true or false')
    weight = value.pop("weight", 1)
    if type(weight) not in (int, float) or not 1 / _MAX_WEIGHT <= weight <= _MAX_WEIGHT:
        raise ValueError(f'"weight" must be a number from {1 / _MAX_WEIGHT} to {_MAX_WEIGHT}')
    workload = canonical_name(labels["workload"] or "") or None
    return Row(number, request, workload, labels["source"], labels["lang"], copies, weight)


def _opening(turns: Any) -> list[dict[str, str]]:
    """A ShareGPT conversation up to the first thing that its human said, if there is any.

    The published file has conversations with no human turn, so those are no error.
    """
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise ValueError('"conversations" must be a list of turns')
    messages = []
    for turn in turns:
        speaker = str(turn.get("from", turn.get("role")))[:80].strip().lower()
        role, said = _SHAREGPT_ROLES.get(speaker), turn.get("value", turn.get("content"))
        if not role and not _SHAREGPT_OTHERS.search(speaker):
            raise ValueError(f'a turn is from {speaker!r}; expected "human", "gpt" or "system"')
        if role and isinstance(said, str) and said.strip():
            messages.append({"role": role, "content": said.encode(errors="replace").decode()})
            if role == "user":
                return messages
    return []


def _decode(line: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON: {error.msg} (column {error.colno})") from None
    except RecursionError:
        raise ValueError("nested too deeply") from None

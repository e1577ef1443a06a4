"""Adds a candidate to a policy file, and leaves its comments, layout and variables as they are."""

import json
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from engines.files import open_text, read_bounded, replacing
from gateway.config.document import MAX_BYTES
from gateway.config.tuning import MAX_CANDIDATES
from gateway.errors import UsageError


def add_candidate(path: Path, candidate: Mapping[str, Any]) -> None:
    """Does nothing if it is listed already."""
    file = open_text(read_bounded(path, MAX_BYTES))
    text = file.read()
    candidate = json.loads(json.dumps(candidate).replace("${", "$${"))  # or it is a variable
    try:
        wanted = _load(text)
        tuning = wanted["tuning"] = dict(wanted.get("tuning") or {})
        listed = tuning.get("candidates") or []
        if candidate in listed:
            return
        if len(listed) >= MAX_CANDIDATES:
            raise UsageError(f"{path} has {MAX_CANDIDATES} candidates, the most; remove one")
        tuning["candidates"] = [candidate, *listed]
        edited = _inserted(text, candidate)
        if _load(edited) != wanted:
            raise ValueError
    except (yaml.YAMLError, ValueError, TypeError):
        raise UsageError(f"cannot edit `tuning` in {path}; paste the lines above") from None
    with replacing(path.resolve(), stat.S_IMODE(path.stat().st_mode)) as out:
        out.write(edited.encode(file.encoding))


def _load(text: str) -> dict[str, Any]:
    return dict(yaml.safe_load(text.replace("\t", " ")))


def _inserted(text: str, candidate: Any) -> str:
    """JSON is YAML too, so one spelling suits both kinds of file."""
    node: Any = yaml.compose(text.replace("\t", " "), yaml.SafeLoader)
    keys = ["tuning", "candidates"]
    while keys and isinstance(node, yaml.MappingNode):
        if not (found := [value for key, value in node.value if key.value == keys[0]]):
            break
        node, keys = found[0], keys[1:]
    value: Any = [candidate]
    for key in reversed(keys):
        value = {key: value}
    whole = json.dumps(value, ensure_ascii=False)
    start, end = node.start_mark.index, node.end_mark.index
    if not isinstance(node, yaml.CollectionNode) or not node.value:
        return f"{text[:start]} {whole}{text[end:]}"
    if node.flow_style:
        return f"{text[: start + 1]}{whole[1:-1]}, {text[start + 1 :]}"
    entry = whole[1:-1] if keys else f"- {whole[1:-1]}"
    newline = "\r\n" if "\r\n" in text else "\n"
    return f"{text[:start]}{entry}{newline}{' ' * node.start_mark.column}{text[start:]}"

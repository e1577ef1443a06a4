"""Turns a policy file's bytes into plain data, and finds the line of a key in it."""

import os
import re
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from engines.files import open_text, read_bounded, replacing
from gateway.config.fields import Mistake
from gateway.errors import UsageError

MAX_BYTES = 1 << 20
MAX_VALUES = 100_000  # after aliases are expanded
MAX_DEPTH = 32

_REFERENCE = re.compile(r"\$(\$?)\{([^}]*)\}")
_TAG = "tag:yaml.org,2002:"
_QUOTED = re.compile(r"(?:(?<=alias )|(?<=anchor )|(?<=tag )|(?<=handle ))['\"].*")  # by PyYAML
HIDDEN = "…"


def shown(word: str) -> str:
    """A word of the file, for a message: errors reach the log, and a slip can put a key there."""
    return word if re.fullmatch(r"[a-z_]{1,32}|[A-Z_]{1,48}|[A-Z][a-z]+", word) else HIDDEN


class _Loader(yaml.SafeLoader):
    """Reads scalars as JSON would, so `off` stays a word and `0123` a string."""

    yaml_implicit_resolvers = {
        first: [pair for pair in pairs if pair[0] in (_TAG + "null", _TAG + "merge")]
        for first, pairs in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"`{shown(key.value)}` appears twice; keep one"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
                key.tag = _TAG + "str"
        return node


for _kind, _pattern in {
    "bool": "true|True|TRUE|false|False|FALSE",
    "int": r"-?(0|[1-9][0-9]{0,30})",
    "float": r"-?(0|[1-9][0-9]*)\.[0-9]+([eE][-+]?[0-9]+)?",
}.items():
    _Loader.add_implicit_resolver(_TAG + _kind, re.compile(f"^({_pattern})$"), None)


class Document:
    def __init__(self, path: Path) -> None:
        self.path = path
        text = _read(path)
        if text.lstrip().startswith("{"):
            text = text.replace("\t", " ")  # JSON may be indented with tabs, YAML may not
        try:
            loader = _Loader(text)
            self._root = loader.get_single_node()
            self._data = loader.construct_document(self._root) if self._root else None
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            hint = "; indent with spaces, not tabs" if "\\t" in str(error.problem) else ""
            if (at := text.find("\xa0")) >= 0:
                where = text.count("\n", 0, at) + 1
                hint += f"; line {where} has a no-break space, so try an ordinary one there"
            problem = _QUOTED.sub(HIDDEN, str(error.problem))
            raise UsageError(f"{path}:{line}: not valid YAML: {problem}{hint}") from None
        except yaml.YAMLError as error:
            raise UsageError(f"{path}: not valid YAML: {str(error).splitlines()[0]}") from None
        except (ValueError, LookupError, AttributeError):
            raise UsageError(f"{path}: not valid YAML: a value does not fit its !!tag") from None
        except RecursionError:
            raise UsageError(f"{path}: nested deeper than {MAX_DEPTH} levels") from None
        if not isinstance(self._data, dict):
            raise UsageError(f"{path}: expected the keys `version: 1` and `engines:` at the top")

    def data(self) -> dict[str, Any]:
        """The contents, with `${VARIABLE}` and `${file:PATH}` filled in. Raises Mistake."""
        values = count()

        def expand(value: Any, key: tuple[str | int, ...]) -> Any:
            if next(values) > MAX_VALUES or len(key) > MAX_DEPTH:
                limits = f"{MAX_VALUES:,} values or {MAX_DEPTH} levels"
                raise Mistake(f"the file expands to more than {limits}", *key[:1])
            if isinstance(value, dict):
                return {name: expand(each, (*key, name)) for name, each in value.items()}
            if isinstance(value, list):
                return [expand(each, (*key, index)) for index, each in enumerate(value)]
            if isinstance(value, str):
                return _REFERENCE.sub(lambda match: self._resolve(match, key), value)
            return value

        return dict(expand(self._data, ()))

    def _resolve(self, match: re.Match[str], key: Sequence[str | int]) -> str:
        escaped, reference = match.groups()
        if escaped:
            return match[0][1:]
        if reference.startswith("file:"):
            try:
                return _read(self.path.parent / Path(reference[5:]).expanduser()).strip()
            except UsageError as error:
                raise Mistake(str(error), *key) from None
        name, has_default, default = reference.partition(":-")
        if not os.environ.get(name) and not has_default:
            name = name if re.fullmatch(r"[A-Z_][A-Z0-9_]*", name) else HIDDEN
            raise Mistake(f"the variable {name} is not set or is empty; export it first", *key)
        return os.environ.get(name) or default

    def line(self, key: Sequence[str | int]) -> int:
        """The line of `key`, or of the nearest key above it that the file has."""
        node, line = self._root, 0
        for step in key:
            if isinstance(node, yaml.MappingNode):
                found = [(name, value) for name, value in node.value if name.value == step]
            elif isinstance(node, yaml.SequenceNode):
                found = [(item, item) for index, item in enumerate(node.value) if index == step]
            else:
                break
            if not found:
                break
            line, node = found[-1][0].start_mark.line, found[-1][1]
        return line + 1


def _read(path: Path) -> str:
    raw = read_bounded(path, MAX_BYTES)
    try:
        return open_text(raw).read()
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}:{line}: not UTF-8 text; save the file as UTF-8") from None


def write_whole(path: Path, data: bytes) -> None:
    try:
        with replacing(path) as file:
            file.write(data)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None

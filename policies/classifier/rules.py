"""Workloads that users define."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from policies.classifier.prompts import Prompt
from policies.requests import WORKLOADS, canonical_name

MAX_WORKLOADS = 16  # user-defined; each has its own estimates and metric series
_MAX_PROGRAM = 500  # RE2 instructions; matching takes at worst their number times the bytes
_MAX_PROGRAMS = 1000  # of all rules together, since a request may try each
_NAME = re.compile(r"[a-z][a-z0-9_]{0,31}")  # safe in a header, a metric label and a file name


@dataclass(frozen=True, slots=True)
class WorkloadRule:
    """Names the workload of requests that meet all of its conditions.

    With no condition it matches nothing, and only lets clients put the name in the header.
    """

    name: str
    headers: Mapping[str, str] = field(default_factory=dict, hash=False)
    keys: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    pattern: str | None = None  # sought in the excerpts of the system prompt and the latest turn
    _search: Callable[[bytes], object] | None = field(init=False, repr=False, compare=False)
    size: int = field(init=False, repr=False, compare=False)  # the pattern's, in instructions

    def __post_init__(self) -> None:
        name = canonical_name(self.name)
        if not _NAME.fullmatch(name):
            raise ValueError(
                f"the workload name {self.name!r} must be 1 to 32 ASCII letters, digits or "
                "underscores, starting with a letter"
            )
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "headers", {k.lower(): v for k, v in self.headers.items()})
        search, size = (None, 0) if self.pattern is None else _compile(self.pattern, name)
        object.__setattr__(self, "_search", search)
        object.__setattr__(self, "size", size)

    def matches(
        self, prompt: Prompt, model: object, headers: Mapping[str, str], key: str | None
    ) -> bool:
        if (self.keys and key not in self.keys) or (self.models and model not in self.models):
            return False
        if any(headers.get(name) != value for name, value in self.headers.items()):
            return False
        if self._search is None:
            return bool(self.keys or self.models or self.headers)
        texts = (prompt.latest, prompt.system)
        return any(text and self._search(text.encode(errors="replace")) for text in texts)


def workloads_of(rules: Sequence[WorkloadRule]) -> tuple[str, ...]:
    """The built-in names and then the rules' own. Raises ValueError if the rules are too many."""
    names = tuple(dict.fromkeys([*WORKLOADS, *(rule.name for rule in rules)]))
    if (defined := len(names) - len(WORKLOADS)) > MAX_WORKLOADS:
        raise ValueError(f"{defined} workloads are defined; the limit is {MAX_WORKLOADS}")
    if (size := sum(rule.size for rule in rules)) > _MAX_PROGRAMS:
        raise ValueError(
            f"the patterns are too large together ({size} instructions; the limit is "
            f"{_MAX_PROGRAMS}): shorten the longest, or match a header in its place"
        )
    return names


def _compile(pattern: str, name: str) -> tuple[Callable[[bytes], object], int]:
    if not pattern:
        raise ValueError(f"the pattern of workload {name} is empty")
    import re2  # type: ignore[import-untyped]  # most gateways have no pattern

    options = re2.Options()
    options.log_errors = False
    options.never_capture = True
    try:
        compiled = re2.compile(pattern.encode(errors="replace"), options)
    except re2.error as error:
        reason = error.args[0]
        reason = reason.decode(errors="replace") if isinstance(reason, bytes) else reason
        raise ValueError(
            f"the pattern of workload {name} is not valid RE2, which has no lookaround and no "
            f"backreferences: {reason}"
        ) from None
    if compiled.programsize > _MAX_PROGRAM:
        raise ValueError(
            f"the pattern of workload {name} is too large ({compiled.programsize} instructions; "
            f"the limit is {_MAX_PROGRAM}): shorten its counted repeats and Unicode classes"
        )
    return compiled.search, compiled.programsize

"""The names that traffic is sorted under."""

from dataclasses import dataclass
from enum import IntFlag

MATH = "math"
CODE = "code"
CHAT = "chat"
TOOL_USE = "tool_use"
WORKLOADS = (MATH, CODE, CHAT, TOOL_USE)


class Traits(IntFlag):
    """What moves acceptance within a workload."""

    NONE = 0
    COPIES = 1  # the answer will repeat much of the prompt
    NON_ENGLISH = 2
    HOT = 4  # sampled at a high temperature


@dataclass(frozen=True, slots=True)
class Label:
    """The classifier's verdict on one request."""

    workload: str
    traits: Traits = Traits.NONE


def canonical_name(text: str) -> str:
    """Spell a name as draftgate does, so that `Tool-Use` and `tool use` are `tool_use`."""
    return "_".join(text.lower().replace("-", " ").split())

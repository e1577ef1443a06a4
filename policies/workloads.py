"""The names that traffic is sorted under."""

from enum import IntFlag

import msgspec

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


class Label(msgspec.Struct, frozen=True, gc=False):
    """The classifier's verdict on one request."""

    workload: str
    traits: Traits = Traits.NONE


def canonical_name(text: str) -> str:
    """Spell a name as draftgate does, so that `Tool-Use` and `tool use` are `tool_use`."""
    return "_".join(text.lower().replace("-", " ").split())

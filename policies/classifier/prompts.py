"""Reads the parts that matter from a request of any of the four APIs.

The body is a client's, so any value may have any type and any size. Nothing here raises, and
nothing looks at more than a fixed number of turns, content parts or characters.
"""

from collections.abc import Mapping
from typing import Any

import msgspec

from policies.requests import CODE, TOOL_USE

EXCERPT = 1536  # characters kept of one text
_FIRST_TURNS = 4  # searched for the system prompt
_LAST_TURNS = 8  # searched for the latest exchange
_PARTS = 8  # read of one turn's content, half from each end
_ROLE = 16  # characters; more than any role has

_SYSTEM_ROLES = ("system", "developer")
_RESULT_ROLES = ("tool", "function")
_RESULT_TYPES = ("tool_result", "function_call_output", "custom_tool_call_output")


class Prompt(msgspec.Struct, frozen=True, gc=False):
    """Excerpts of a request's texts."""

    latest: str = ""  # the latest user turn, or a completion's prompt
    earlier: str = ""  # the user turn before it, and the reply to that
    system: str = ""
    workload: str | None = None  # where the request's structure settles it


def read_prompt(request: Mapping[str, Any]) -> Prompt:
    turns = request.get("messages") or request.get("input")
    system = _text(request.get("system") or request.get("instructions"))
    workload = TOOL_USE if _offers_tools(request) else None
    if not isinstance(turns, list):
        if workload is None and _text(request.get("suffix")):
            workload = CODE  # filling in the middle is what editors ask for
        return Prompt(_text(turns or request.get("prompt")), "", system, workload)
    system = system or _system_prompt(turns[:_FIRST_TURNS])
    recent = [turn for turn in turns[-_LAST_TURNS:] if isinstance(turn, dict)]
    if recent and _is_tool_result(recent[-1]):
        workload = TOOL_USE
    latest, earlier = _latest_exchange(recent)
    return Prompt(latest, earlier, system, workload)


def excerpt(text: str, size: int = EXCERPT) -> str:
    """The start and the end, which is where people say what they want."""
    if len(text) <= size:
        return text
    return f"{text[: size // 2]}\n{text[1 - size // 2 :]}"


def _offers_tools(request: Mapping[str, Any]) -> bool:
    for offer, choice in (("tools", "tool_choice"), ("functions", "function_call")):
        tools = request.get(offer)
        if tools and isinstance(tools, list):
            chosen = request.get(choice)
            if (chosen.get("type") if isinstance(chosen, dict) else chosen) != "none":
                return True
    return False


def _is_tool_result(turn: dict[str, Any]) -> bool:
    if _role(turn) in _RESULT_ROLES or turn.get("type") in _RESULT_TYPES:
        return True
    content = turn.get("content")
    return isinstance(content, list) and any(
        isinstance(part, dict) and part.get("type") in _RESULT_TYPES for part in content[:_PARTS]
    )


def _system_prompt(turns: list[Any]) -> str:
    texts = [
        _text(turn.get("content"))
        for turn in turns
        if isinstance(turn, dict) and _role(turn) in _SYSTEM_ROLES
    ]
    return excerpt("\n".join(texts))


def _latest_exchange(turns: list[dict[str, Any]]) -> tuple[str, str]:
    latest = reply = ""
    for turn in reversed(turns):
        role = _role(turn)
        if role == "user" and not latest:
            latest = _text(turn.get("content"))
        elif role == "assistant" and latest and not reply:
            reply = excerpt(_text(turn.get("content")), EXCERPT // 4)
        elif role == "user" and (question := _text(turn.get("content"))):
            return latest, f"{excerpt(question, EXCERPT // 4)}\n{reply}"
    return latest, reply


def _role(turn: dict[str, Any]) -> str:
    role = turn.get("role")
    return role[:_ROLE].strip().lower() if isinstance(role, str) else ""


def _text(content: Any) -> str:
    """The text of a string, a list of content parts or a batch of prompts."""
    if isinstance(content, str):
        return excerpt(content)
    if not isinstance(content, list):
        return ""
    if len(content) > _PARTS:
        content = content[: _PARTS // 2] + content[-_PARTS // 2 :]
    texts = [part.get("text") if isinstance(part, dict) else part for part in content]
    return excerpt("\n".join([excerpt(text) for text in texts if isinstance(text, str)]))

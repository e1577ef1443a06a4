"""Turns /v1/messages and /v1/responses requests into chat requests, as vLLM does."""

from typing import Any

import msgspec

Fields = dict[str, Any]

_BILLING = "x-anthropic-billing-header"
_SHARED = ("model", "temperature", "stream", "cache_salt", "vllm_xargs", "min_tokens", "simulated")


class _Turn(msgspec.Struct):
    role: str
    content: str | list[Fields]


class _Messages(msgspec.Struct):
    messages: list[_Turn]
    system: str | list[Fields] = ""
    tools: list[Fields] | None = None
    tool_choice: Fields | None = None


class _Responses(msgspec.Struct):
    input: str | list[Fields]
    instructions: str | None = None
    tools: list[Fields] | None = None
    tool_choice: str | Fields | None = None


def from_messages(fields: Fields) -> Fields:
    """Raises ValueError for a request of the wrong shape."""
    request = msgspec.convert(fields, _Messages)
    messages: list[Fields] = []
    for turn in (_Turn("system", request.system), *request.messages):
        blocks = turn.content if isinstance(turn.content, list) else [{"text": turn.content}]
        if turn.role == "system":
            blocks = [each for each in blocks if not str(each.get("text")).startswith(_BILLING)]
        if text := "".join(map(_text, blocks)):
            is_result = any(block.get("type") == "tool_result" for block in blocks)
            messages.append({"role": "tool" if is_result else turn.role, "content": text})
    choice = request.tool_choice or {}
    kind = {"any": "required", "none": "none"}.get(str(choice.get("type")))
    return _shared(fields, request.tools, "input_schema", choice.get("name"), kind) | {
        "messages": messages,
        "max_tokens": fields.get("max_tokens"),
        "stop": fields.get("stop_sequences"),
    }


def from_responses(fields: Fields) -> Fields:
    """Raises ValueError for a request of the wrong shape."""
    request = msgspec.convert(fields, _Responses)
    items = request.input if isinstance(request.input, list) else [{"content": request.input}]
    messages = [{"role": "system", "content": request.instructions}] if request.instructions else []
    for item in items:
        is_result = str(item.get("type")).endswith("_output")
        role = "tool" if is_result else item.get("role", "user")
        messages.append({"role": role, "content": _text(item)})
    choice = request.tool_choice
    name, kind = (choice.get("name"), None) if isinstance(choice, dict) else (None, choice)
    return _shared(fields, request.tools, "parameters", name, kind) | {
        "messages": messages,
        "max_tokens": fields.get("max_output_tokens"),
        "return_token_ids": fields.get("enable_response_messages"),
    }


def _shared(
    fields: Fields, tools: list[Fields] | None, schema: str, chosen: Any, choice: str | None
) -> Fields:
    functions = [
        {"function": {"name": tool["name"], "parameters": tool.get(schema)}}
        for tool in tools or ()
        if "name" in tool  # the others are built in, such as web search
    ]
    return {name: fields[name] for name in _SHARED if name in fields} | {
        "tools": functions,
        "tool_choice": {"function": {"name": chosen}} if chosen else choice,
    }


def _text(value: Any) -> str:
    if isinstance(value, list):
        return "".join(map(_text, value))
    if not isinstance(value, dict):
        return value if isinstance(value, str) else ""
    if "input" in value:  # a tool's arguments
        return msgspec.json.encode(value["input"]).decode()
    return _text([value.get(name) for name in ("text", "content", "output", "arguments")])

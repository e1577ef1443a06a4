"""Reads a reply as a strict client would. It shares no code with the relay that it checks."""

import json
from typing import Any

import msgspec


class BadReply(Exception):
    """The reply is an error, or is not whole."""


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: str | None = None


class _Call(msgspec.Struct):
    index: int | None = None
    id: str | None = None
    function: _Function = msgspec.field(default_factory=_Function)


class _Message(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None


class _ReplyChoice(msgspec.Struct):
    index: int = 0
    delta: _Message | None = None
    message: _Message | None = None
    text: str | None = None
    finish_reason: str | None = None


class _Counts(msgspec.Struct):
    completion_tokens: int | None = None


class _Part(msgspec.Struct):
    choices: list[_ReplyChoice] | None = None
    usage: _Counts | None = None
    error: Any = None


_decoder = msgspec.json.Decoder(_Part)


class Transcript:
    def __init__(self, streamed: bool) -> None:
        self.streamed = streamed
        self.outputs = 0  # events that carried output
        self.counted: int | None = None  # output tokens, where the server reports usage
        self._pending = b""
        self._text: list[str] = []
        self._calls: dict[int, tuple[_Call, list[str]]] = {}
        self._finished = self._done = False

    @property
    def tokens(self) -> int:
        return self.outputs if self.counted is None else self.counted

    def feed(self, data: bytes) -> None:
        self._pending += data
        if self.streamed:
            *lines, self._pending = self._pending.split(b"\n")
            for line in lines:
                self._read_line(line)

    def close(self) -> dict[str, Any]:
        """The assistant's message, in the form that the next turn sends back."""
        if not self.streamed:
            self._read(self._pending)
        elif not self._done and self._pending.split() != [b"data:", b"[DONE]"]:
            raise BadReply("cut stream: it ended without [DONE]")
        if not self._finished:
            raise BadReply(f"cut {'stream' if self.streamed else 'reply'}: no finish_reason")
        message: dict[str, Any] = {"role": "assistant", "content": "".join(self._text)}
        if calls := [_whole_call(*each) for each in self._calls.values()]:
            message["tool_calls"] = calls
        return message

    def _read_line(self, line: bytes) -> None:
        if line.startswith(b"data:"):
            if (data := line[5:].strip()) == b"[DONE]":
                self._done = True
            elif data:
                self._read(data)

    def _read(self, data: bytes) -> None:
        try:
            part = _decoder.decode(data)
        except (ValueError, RecursionError):
            raise BadReply("the reply is not an OpenAI completion") from None
        if part.error:
            raise BadReply(f"{'cut stream' if self.streamed else 'error'}: {_reason(part.error)}")
        if part.usage:
            self.counted = part.usage.completion_tokens
        for choice in part.choices or ():
            said = choice.delta or choice.message or _Message(choice.text)
            thought = said.reasoning or said.reasoning_content
            self.outputs += bool(said.content or said.tool_calls or thought)
            self._finished |= bool(choice.finish_reason)
            if choice.index == 0:
                self._note(said)

    def _note(self, said: _Message) -> None:
        self._text.append(said.content or "")
        for place, call in enumerate(said.tool_calls or ()):
            index = place if call.index is None else call.index
            self._calls.setdefault(index, (call, []))[1].append(call.function.arguments or "")


def refusal(status: int, body: bytes) -> BadReply:
    try:
        return BadReply(f"HTTP {status}: {_reason(json.loads(body)['error'])}")
    except (ValueError, TypeError, KeyError, RecursionError):
        return BadReply(f"HTTP {status}")


def _reason(error: Any) -> str:
    return str(error.get("message") if isinstance(error, dict) else error)


def _whole_call(call: _Call, pieces: list[str]) -> dict[str, Any]:
    arguments = "".join(pieces)
    try:
        json.loads(arguments)
    except (ValueError, RecursionError):
        arguments = "{}"  # cut off by max_tokens; vLLM refuses a history that it can't parse
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}

"""Asks an engine for a request's token ids, and takes them out of the reply again.

`return_token_ids` changes vLLM's reply in two ways, and a tap undoes both in the bytes. The
fields `prompt_token_ids` and `token_ids` hold lists instead of null. And a step whose text a
parser holds back gets an event with an empty delta, where otherwise it gets none. A request whose
reply would change in any other way, or would not give one whole sequence, is not tapped.

/v1/responses has another option, which fills in the reply's `input_messages` and `output_messages`.
/v1/messages has none.
"""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from engines.wire.dialects import Dialect
from engines.wire.streams import EventStream

ASK = "return_token_ids"
ASK_RESPONSES = "enable_response_messages"

# Inside a JSON string every quote has a backslash, so no text can match these.
_IDS = re.compile(rb'("(prompt_)?token_ids": ?)\[([0-9, ]*)\]')
_HELD_BACK = re.compile(rb'"delta":\{\},"logprobs":null,"finish_reason":null,"token_ids":\[')
_EVENT_END = re.compile(rb"(?<=\n\n)|(?<=\n\r\n)")
_MESSAGES = re.compile(rb'"input_messages": ?\[')
_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking", "reasoning_text")
# With these, the ids are not those of one answer decoded here to a prompt of tokens.
_UNFIT_OPTIONS = ("echo", "use_beam_search", "prompt_embeds", "kv_transfer_params", "background")


class Tap:
    """The token ids of one call, as the text that the engine sent."""

    def __init__(self, body: list[bytes], *, hide: bool) -> None:
        self.body = body
        self.prompt = b""
        self.answer: list[bytes] = []
        self._hide = hide  # False if the client asked for the ids itself

    def whole(self, reply: bytes) -> bytes:
        """Returns the reply that the client should get."""
        self._forget()
        return self._sift(reply)

    def stream(self, dialect: Dialect, hide_usage: bool) -> EventStream:
        self._forget()
        return _TappedStream(self, dialect, hide_usage)

    def events(self, events: bytes) -> bytes:
        """Takes whole events, and returns those that the client should get."""
        if not self._hide or not _HELD_BACK.search(events):
            return self._sift(events)
        sifted = [(event, self._sift(event)) for event in _EVENT_END.split(events)]
        return b"".join(after for before, after in sifted if not _HELD_BACK.search(before))

    @property
    def size(self) -> int:
        return sum(map(len, (*self.body, self.prompt, *self.answer)))

    def _forget(self) -> None:
        """Each attempt starts afresh."""
        self.prompt, self.answer = b"", []

    def _sift(self, data: bytes) -> bytes:
        hidden = _IDS.sub(self._take, data)
        return hidden if self._hide else data

    def _take(self, found: re.Match[bytes]) -> bytes:
        name, of_prompt, ids = found.groups()
        if of_prompt:
            self.prompt = ids
        elif ids:
            self.answer.append(ids)
        return name + b"null"


class _Rendered(msgspec.Struct):
    tokens: msgspec.Raw


class ResponsesTap(Tap):
    def events(self, events: bytes) -> bytes:
        return (
            b"".join(map(self._event, _EVENT_END.split(events)))
            if _MESSAGES.search(events)
            else events
        )

    def _event(self, event: bytes) -> bytes:
        head, _, data = event.partition(b"data: ")
        with contextlib.suppress(ValueError, KeyError):
            if _MESSAGES.search(data):
                fields = _members(data)
                fields["response"] = msgspec.Raw(self._sift(bytes(fields["response"])))
                return b"%bdata: %b\n\n" % (head, msgspec.json.encode(fields))
        return event

    def _sift(self, data: bytes) -> bytes:
        try:
            fields = _members(data)
            both = fields["input_messages"], fields["output_messages"]
        except (ValueError, KeyError):
            return data
        with contextlib.suppress(ValueError):  # gpt-oss gives messages in place of ids
            (prompt,), (answer,) = (
                msgspec.json.decode(each, type=list[_Rendered]) for each in both
            )
            self.prompt, self.answer = bytes(prompt.tokens)[1:-1], [bytes(answer.tokens)[1:-1]]
        hidden = fields | {"input_messages": None, "output_messages": None}
        return msgspec.json.encode(hidden) if self._hide else data


class _TappedStream(EventStream):
    def __init__(self, tap: Tap, dialect: Dialect, hide_usage: bool) -> None:
        super().__init__(dialect, hide_usage)
        self._tap = tap

    def feed(self, data: bytes) -> bytes:
        return self._tap.events(super().feed(data))


def can_tap(fields: Mapping[str, Any], ask: str = ASK) -> bool:
    """Whether a request gives one sequence of text, ids and all."""
    if any(fields.get(name) not in (None, False) for name in _UNFIT_OPTIONS):
        return False
    if fields.get("n") not in (None, 1) or not isinstance(fields.get(ask), bool | None):
        return False
    if fields.get("include_reasoning") not in (None, True):
        return False  # vLLM withholds the ids, since they would give the reasoning away
    turns, bare = ("messages", "prompt") if ask == ASK else ("input", "input")
    if type(messages := fields.get(turns)) is list:
        return all(map(_is_text, messages))
    prompt = fields.get(bare)
    if type(prompt) is list:
        return len(prompt) == 1 or (bool(prompt) and type(prompt[0]) is int)
    return type(prompt) is str


def _is_text(message: Any) -> bool:
    """The ids of an image or a sound are placeholders, from which nothing can be learned."""
    if type(message) is not dict:
        return False
    content = message.get("content") or message.get("output")
    return type(content) is not list or all(
        type(part) is str or (type(part) is dict and part.get("type") in _TEXT_PARTS)
        for part in content
    )

"""Writes the replies and events of /v1/messages and /v1/responses. Neither reports acceptance."""

import json
import time
from itertools import count
from secrets import token_hex
from typing import Any

from engines.emulator.options import Options
from engines.emulator.pacer import PendingChoice
from engines.emulator.replies import Fields, event, timings
from engines.emulator.requests import EmulatedRequest, PromptText, token_id


def _named(kind: str, **fields: object) -> bytes:
    return b"event: %b\n%b" % (kind.encode(), event({"type": kind, **fields}))


class MessageWriter:
    def __init__(self, options: Options, prompt: PromptText, request_id: str) -> None:
        self._options, self._prompt = options, prompt
        self._call = {"type": "tool_use", "id": f"chatcmpl-tool-{token_hex(8)}"}
        self._head = {
            "id": f"chatcmpl-{request_id or token_hex(8)}",
            "type": "message",
            "role": "assistant",
            "model": options.names[0],
        }

    def whole(self, choices: list[PendingChoice]) -> Fields:
        (choice,) = choices
        answer = choice.answer
        text = "".join(answer.tokens)
        block: Fields = {"type": "text", "text": text}
        if answer.tool and answer.finish_reason != "length":
            block = self._call | {"name": answer.tool, "input": json.loads(text)}
        ending = {name: value for name, value in _ending(choice).items() if value}
        return self._head | {"content": [block], **ending, "usage": self._usage(choice)}

    def opening(self) -> bytes:
        return b""

    def piece(self, choice: PendingChoice, start: int, end: int) -> bytes:
        tool, text, events = choice.answer.tool, "".join(choice.answer.tokens[start:end]), b""
        if not start:
            usage = {"input_tokens": self._prompt.tokens, "output_tokens": 0}
            empty: dict[str, Any] = {
                "content": [],
                "stop_reason": None,
                "stop_sequence": None,
                "usage": usage,
            }
            call: dict[str, Any] = self._call | {"name": tool, "input": {}}
            block = call if tool else {"type": "text", "text": ""}
            events = _named("message_start", message=self._head | empty)
            events += _named("content_block_start", content_block=block, index=0)
        delta = {"type": "text_delta", "text": text}
        if tool:
            delta = {"type": "input_json_delta", "partial_json": text}
        return events + _named("content_block_delta", delta=delta, index=0) if text else events

    def ending(self, choices: list[PendingChoice]) -> bytes:
        (choice,) = choices
        return (
            _named("content_block_stop", index=0)
            + _named("message_delta", delta=_ending(choice), usage=self._usage(choice))
            + _named("message_stop")
        )

    def _usage(self, choice: PendingChoice) -> Fields:
        usage = {"input_tokens": self._prompt.tokens, "output_tokens": choice.made}
        if self._options.cached_tokens:
            usage["cache_read_input_tokens"] = cached = choice.sequence.cached_tokens
            usage["input_tokens"] -= cached
        return usage


def _ending(choice: PendingChoice) -> Fields:
    answer = choice.answer
    reason = "tool_use" if answer.tool else "stop_sequence" if answer.stop_string else "end_turn"
    reason = "max_tokens" if answer.finish_reason == "length" else reason
    return {"stop_reason": reason, "stop_sequence": answer.stop_string}


class ResponseWriter:
    def __init__(self, options: Options, request: EmulatedRequest, prompt: PromptText) -> None:
        self._options, self._request, self._prompt = options, request, prompt
        self._numbers = count()
        self._id = token_hex(8)
        self._place = {"item_id": f"msg_{self._id}", "output_index": 0}
        self._empty: Fields = {
            "id": f"resp_{self._id}",
            "created_at": int(time.time()),
            "incomplete_details": None,
            "model": options.names[0],
            "object": "response",
            "output": [],
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "max_output_tokens": request.limit,
            "status": "in_progress",
            "usage": None,
            "input_messages": None,
            "output_messages": None,
        }

    def whole(self, choices: list[PendingChoice]) -> Fields:
        (choice,) = choices
        answer, options, prompt = choice.answer, self._options, self._prompt
        fields = self._empty | {"output": [self._item(choice, done=True)], "status": "completed"}
        if answer.finish_reason == "length":
            fields["status"] = "incomplete"
            fields["incomplete_details"] = {"reason": "max_output_tokens"}
        fields["usage"] = {
            "input_tokens": prompt.tokens,
            "input_tokens_details": {"cached_tokens": choice.sequence.cached_tokens},
            "output_tokens": choice.made,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": prompt.tokens + choice.made,
        }
        if options.timings:
            fields["metrics"] = timings(choice, options.time_scale) | {"speculative_decoding": None}
        if self._request.return_token_ids:
            ids = [token_id(token.encode()) for token in answer.tokens]
            fields["input_messages"] = _rendered(prompt.text.decode(), prompt.token_ids)
            fields["output_messages"] = _rendered("".join(answer.tokens), ids)
        return fields

    def opening(self) -> bytes:
        return b"".join(
            self._event(kind, response=self._empty) for kind in ("created", "in_progress")
        )

    def piece(self, choice: PendingChoice, start: int, end: int) -> bytes:
        tool, text, events = choice.answer.tool, "".join(choice.answer.tokens[start:end]), b""
        if not start:
            events = self._event("output_item.added", item=self._item(choice), output_index=0)
            events += b"" if tool else self._of_text("content_part.added", part=_part(""))
        if text and tool:
            events += self._event("function_call_arguments.delta", delta=text, **self._place)
        elif text:
            events += self._of_text("output_text.delta", delta=text, logprobs=[])
        return events

    def ending(self, choices: list[PendingChoice]) -> bytes:
        (choice,) = choices
        tool, text = choice.answer.tool, "".join(choice.answer.tokens)
        if tool:
            call = {"name": tool, "arguments": text, **self._place}
            events = self._event("function_call_arguments.done", **call)
        else:
            events = self._of_text("output_text.done", text=text, logprobs=[])
            events += self._of_text("content_part.done", part=_part(text))
        events += self._event("output_item.done", item=self._item(choice, True), output_index=0)
        return events + self._event("completed", response=self.whole(choices))

    def _item(self, choice: PendingChoice, done: bool = False) -> Fields:
        tool, text = choice.answer.tool, "".join(choice.answer.tokens) if done else ""
        item = {"id": self._place["item_id"], "status": "completed" if done else "in_progress"}
        if tool:
            call = {"call_id": f"call_{self._id}", "name": tool, "arguments": text}
            return {"type": "function_call", **item, **call}
        return {"type": "message", **item, "role": "assistant", "content": [_part(text)] * done}

    def _of_text(self, kind: str, **fields: object) -> bytes:
        return self._event(kind, content_index=0, **self._place, **fields)

    def _event(self, kind: str, **fields: object) -> bytes:
        return _named(f"response.{kind}", **fields, sequence_number=next(self._numbers))


def _part(text: str) -> Fields:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _rendered(text: str, tokens: list[int]) -> list[Fields]:
    return [{"message": text, "tokens": tokens, "type": "raw_message_tokens"}]

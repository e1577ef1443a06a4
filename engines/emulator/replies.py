"""Writes replies, a stream's events, /metrics and /v1/models, field for field as vLLM does."""

import time
from itertools import pairwise
from secrets import token_hex
from typing import Any

from msgspec.json import encode

from engines.emulator.options import VLLM_VERSION, Options
from engines.emulator.pacer import PendingChoice
from engines.emulator.requests import EmulatedRequest, PromptText, StreamOptions, token_id
from policies.requests import Acceptance

DONE = b"data: [DONE]\n\n"

_FINGERPRINT = f"vllm-{VLLM_VERSION}-simulated"
_UNUSED_IN_MESSAGE = dict.fromkeys(("refusal", "annotations", "audio", "function_call"))
_PLACEHOLDER = "\0"

Fields = dict[str, Any]


def event(fields: Fields) -> bytes:
    return b"data: %b\n\n" % encode(fields)


class ReplyWriter:
    def __init__(
        self,
        options: Options,
        request: EmulatedRequest,
        prompts: list[PromptText],
        chat: bool,
        request_id: str,
    ) -> None:
        self._options, self._request, self._prompts, self._chat = options, request, prompts, chat
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{request_id or token_hex(8)}",
            "object": kind if chat else "text_completion",
            "created": int(time.time()),
            "model": options.names[0],
        }
        asked = request.stream_options or StreamOptions()
        self._with_usage = bool(asked.include_usage)
        self._running_usage = self._with_usage and bool(asked.continuous_usage_stats)
        self._frames: dict[int, tuple[bytes, bytes]] = {}

    def whole(self, choices: list[PendingChoice]) -> Fields:
        fields = self._head | {
            "choices": [self._whole_choice(choice) for choice in choices],
            "service_tier": None,
            "system_fingerprint": _FINGERPRINT,
            "usage": self._usage(choices),
        }
        if self._chat:
            ids = self._prompt_ids(choices[0])
            fields |= {"prompt_logprobs": None, "prompt_token_ids": ids, "prompt_text": None}
        unused = {"kv_transfer_params": None, "ec_transfer_params": None}
        return fields | unused | {"metrics": self._metrics(choices)}

    def opening(self) -> bytes:
        """The events that come before the engine has begun."""
        return b""

    def piece(self, choice: PendingChoice, start: int, end: int) -> bytes:
        """The events for one step's tokens."""
        tokens = choice.answer.tokens
        if end < len(tokens) and (frame := self._frames.get(choice.index)):
            return frame[0] + encode("".join(tokens[start:end])) + frame[1]
        opening = b"" if start else self._open(choice)
        return opening + event(self._chunk(choice, "".join(tokens[start:end]), start, end))

    def ending(self, choices: list[PendingChoice]) -> bytes:
        if not self._with_usage:
            return DONE
        fields = {"choices": [], "usage": self._usage(choices), "system_fingerprint": _FINGERPRINT}
        return (
            event(self._head | _without_nulls(fields | {"metrics": self._metrics(choices)})) + DONE
        )

    def _open(self, choice: PendingChoice) -> bytes:
        if not self._running_usage and not self._request.return_token_ids:
            # Every chunk but the last then differs only in its text, which saves encoding it.
            chunk = event(self._chunk(choice, _PLACEHOLDER, 0, 0))
            before, _, after = chunk.rpartition(encode(_PLACEHOLDER))
            self._frames[choice.index] = before, after
        if not self._chat:
            return b""

        def opening(delta: Fields) -> Fields:
            fields = {"index": choice.index, "delta": delta, "logprobs": None}
            chunk = self._head | {"choices": [fields | {"finish_reason": None}]}
            return chunk | self._usage_so_far(choice, 0)

        prompt = {"prompt_token_ids": self._prompt_ids(choice), "prompt_text": None}
        events = event(opening({"role": "assistant", "content": ""}) | prompt)
        if choice.answer.tool:
            call = _call({"name": choice.answer.tool}) | {"index": 0}
            events += event(opening({"content": None, "tool_calls": [call]}))
        return events

    def _chunk(self, choice: PendingChoice, text: str, start: int, end: int) -> Fields:
        answer = choice.answer
        last = end == len(answer.tokens)
        fields: Fields = {"index": choice.index}
        if not self._chat:
            fields["text"] = text
        elif answer.tool:
            call = {"index": 0, "function": {"arguments": text}}
            fields["delta"] = {"content": None, "tool_calls": [call]}
        else:
            fields["delta"] = {"content": text} if text else {}
        fields |= {"logprobs": None, "finish_reason": answer.finish_reason if last else None}
        if last or not self._chat:
            fields["stop_reason"] = answer.stop_string if last else None
        if not self._chat:
            fields["prompt_token_ids"] = None if start else self._prompt_ids(choice)
        fields["token_ids"] = self._token_ids(answer.tokens[start:end])
        chunk = self._head | {"choices": [fields]} | self._usage_so_far(choice, end)
        if last and not self._with_usage:
            chunk["system_fingerprint"] = _FINGERPRINT
        return chunk

    def _whole_choice(self, choice: PendingChoice) -> Fields:
        answer = choice.answer
        text = "".join(answer.tokens)
        fields: Fields = {"index": choice.index}
        if self._chat:
            message = {"role": "assistant", "content": text, **_UNUSED_IN_MESSAGE}
            if answer.tool:
                calls = [_call({"name": answer.tool, "arguments": text})]
                message |= {"content": None, "tool_calls": calls}
            fields["message"] = message | {"reasoning": None}
        else:
            fields["text"] = text
        fields |= {
            "logprobs": None,
            "finish_reason": answer.finish_reason,
            "stop_reason": answer.stop_string,
            "token_ids": self._token_ids(answer.tokens),
        }
        if not self._chat:
            fields |= {"prompt_logprobs": None, "prompt_token_ids": self._prompt_ids(choice)}
        return fields | {"routed_experts": None}

    def _token_ids(self, tokens: list[str]) -> list[int] | None:
        if not self._request.return_token_ids:
            return None
        return [token_id(token.encode()) for token in tokens]

    def _prompt_ids(self, choice: PendingChoice) -> list[int] | None:
        if not self._request.return_token_ids:
            return None
        return self._prompts[choice.index // (self._request.n or 1)].token_ids

    def _usage_so_far(self, choice: PendingChoice, made: int) -> Fields:
        if not self._running_usage:
            return {}
        counts = _counts(choice.sequence.job.prompt_tokens, made)
        return {"usage": counts | {"completion_tokens_details": None}}

    def _usage(self, choices: list[PendingChoice]) -> Fields:
        prompt = sum(prompt.tokens for prompt in self._prompts)
        cached = {"cached_tokens": choices[0].sequence.cached_tokens}
        return _counts(prompt, sum(choice.made for choice in choices)) | {
            "prompt_tokens_details": cached if self._options.cached_tokens else None,
            "completion_tokens_details": None,
        }

    def _metrics(self, choices: list[PendingChoice]) -> Fields | None:
        options, choice = self._options, choices[0]
        speculates = options.acceptance and options.setting.speculates
        counted = speculates and not choice.answer.stop_string
        if len(choices) > 1 or not (options.timings or counted):
            return None
        times = timings(choice, options.time_scale)
        if not options.timings:
            times = dict.fromkeys(times)
        acceptance = _acceptance(choice.sequence.acceptance) if counted else None
        return times | {"speculative_decoding": acceptance}


def _call(function: Fields) -> Fields:
    return {"id": f"chatcmpl-tool-{token_hex(8)}", "type": "function", "function": function}


def _counts(prompt: int, made: int) -> Fields:
    return {"prompt_tokens": prompt, "total_tokens": prompt + made, "completion_tokens": made}


def timings(choice: PendingChoice, time_scale: float) -> Fields:
    sequence = choice.sequence
    assert sequence.scheduled is not None and sequence.first_token and sequence.finished
    moments = (sequence.arrived, sequence.scheduled, sequence.first_token, sequence.finished)
    queue, prefill, decode = (max(b - a, 0) * time_scale * 1000 for a, b in pairwise(moments))
    return {
        "time_to_first_token_ms": prefill,
        "generation_time_ms": decode,
        "queue_time_ms": queue,
        "mean_itl_ms": decode / (choice.made - 1) if choice.made > 1 else None,
        "tokens_per_second": choice.made * 1000 / (prefill + decode),
    }


def _acceptance(counts: Acceptance) -> Fields:
    reached = [counts.drafts, *counts.per_position, 0]
    return {
        "mean_acceptance_length": 1 + counts.accepted / max(counts.drafts, 1),
        "draft_acceptance_rate": counts.accepted / max(counts.drafted, 1),
        "acceptance_histogram": [more - most for more, most in pairwise(reached)],
        "num_spec_steps": counts.drafts,
        "num_accepted_draft_tokens": counts.accepted,
        "num_draft_tokens": counts.drafted,
        "num_spec_tokens": len(counts.per_position),
        "per_step_accepted": None,
        "per_step_drafted": None,
    }


def _without_nulls(fields: Fields) -> Fields:
    return {
        name: _without_nulls(value) if isinstance(value, dict) else value
        for name, value in fields.items()
        if value is not None
    }


def models_page(options: Options, started: float) -> dict[str, Any]:
    common = {
        "object": "model",
        "created": int(started),
        "owned_by": "vllm",
        "root": options.model,
        "parent": None,
        "max_model_len": options.context,
        "permission": [],
        "simulated": True,  # tells a load test to send the `simulated` field
    }
    return {"object": "list", "data": [{"id": name} | common for name in options.names]}

"""The APIs that vLLM speaks, and the few ways in which a relay must tell them apart."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True, slots=True)
class Dialect:
    path: str
    prompt_field: str | None = "messages"  # None where no one field holds the prompt
    max_tokens_fields: tuple[str, ...] = ("max_tokens",)  # the first that is set counts
    generates: bool = True
    usage_on_request: bool = False  # a stream ends with usage only if `stream_options` asks
    opening_events: int = 0  # events of each sequence before its first token
    early_events: int = 0  # events that come before the engine has begun on the request
    # Only events that hold one of these are parsed:
    markers: tuple[bytes, ...] = (b'"usage"', b'"error"', b'"abort"', b"[DONE]")
    last_events: tuple[str, ...] = ()  # `type`s that end a stream; none where [DONE] does
    # `type`s of events that hold no token, each counted with the unparsed event that it closes:
    frames: Mapping[str, int] = field(default_factory=dict, compare=False)
    method: str = "POST"
    runs_model: bool = True  # so the reply's usage is charged
    takes_n: bool = False
    lists: tuple[str, ...] = ()  # fields of which each entry makes a prompt
    is_form: bool = False  # the body is multipart/form-data
    priority_in_body: bool = False  # vLLM may ignore its priority header here
    answer: bytes = b""  # what every answer holds, where it has no id, usage or data

    def error_event(self, code: str, message: str) -> bytes:
        """The event that makes this API's official SDK raise."""
        error = {"message": message, "type": "server_error", "param": None, "code": code}
        if not self.last_events:
            return b"data: %b\n\n" % json.dumps({"error": error}).encode()
        event: dict[str, Any] = {"type": "error", "error": error | {"type": "api_error"}}
        if self.last_events == RESPONSES.last_events:
            event = error | {"type": "error", "error": error}
        return b"event: error\ndata: %b\n\n" % json.dumps(event).encode()


CHAT = Dialect(
    "/v1/chat/completions",
    max_tokens_fields=("max_completion_tokens", "max_tokens"),
    usage_on_request=True,
    opening_events=1,
    takes_n=True,
)
COMPLETIONS = Dialect("/v1/completions", "prompt", usage_on_request=True, takes_n=True)
RESPONSES = Dialect(
    "/v1/responses",
    "input",
    max_tokens_fields=("max_output_tokens",),
    early_events=2,
    markers=(b'.done"', b'"error"', b'"ping"', b'"response"'),
    last_events=("response.completed", "response.incomplete", "response.failed"),
    frames={
        f"response.{name}": events
        for events, names in (
            (1, ("created", "in_progress", "completed", "incomplete")),
            (1, ("output_text.done", "reasoning_text.done")),
            (2, ("output_item.done", "content_part.done", "reasoning_part.done")),
        )
        for name in names
    },
)
MESSAGES = Dialect(
    "/v1/messages",
    markers=(b'"usage"', b'"error"', b'"ping"', b'_stop"'),
    last_events=("message_stop",),
    frames={"message_start": 1, "content_block_stop": 2, "message_delta": 1, "message_stop": 1},
)
# Reading a stored response can replay its stream.
STORED = replace(
    RESPONSES,
    path="/v1/responses/{id}",
    prompt_field=None,
    generates=False,
    early_events=0,
    runs_model=False,
)
BATCH = Dialect(
    "/v1/chat/completions/batch",
    max_tokens_fields=CHAT.max_tokens_fields,
    takes_n=True,
    priority_in_body=True,
)
COHERE = Dialect("/cohere/v2/chat", priority_in_body=True)
GENERATE = Dialect(
    "/inference/v1/generate", "token_ids", takes_n=True, priority_in_body=True, answer=b'"choices"'
)


def _pooling(path: str, *lists: str) -> Dialect:
    """The model reads each entry of one of `lists`, or else the `input`, and generates nothing."""
    prompt = None if lists else "input"
    return Dialect(path, prompt, generates=False, lists=lists, priority_in_body=True)


def _without_model(path: str, answer: bytes = b"", method: str = "POST") -> Dialect:
    return Dialect(path, None, generates=False, runs_model=False, answer=answer, method=method)


def _audio(path: str) -> Dialect:
    return Dialect(path, None, generates=False, answer=b'"text"', is_form=True)


EMBEDDINGS = _pooling("/v1/embeddings")
_PAIRS = ("documents", "items", "queries", "text_1", "text_2", "data_1", "data_2")

# The engine's port also serves /sleep, /update_weights and more, so this is all that is relayed.
DIALECTS = {
    dialect.path: dialect
    for dialect in (
        *(CHAT, COMPLETIONS, RESPONSES, MESSAGES, BATCH, GENERATE),
        COHERE,
        *(EMBEDDINGS, _pooling("/pooling"), _pooling("/classify")),
        _pooling("/v2/embed", "texts", "images", "inputs"),
        *(_pooling(f"{version}/score", *_PAIRS) for version in ("", "/v1")),
        *(_pooling(f"{version}/rerank", "documents") for version in ("", "/v1", "/v2")),
        _pooling("/generative_scoring", "items"),
        _pooling("/v1/systemone", "questions"),
        replace(_pooling("/v1/decisions", "questions"), priority_in_body=False),
        _pooling("/invocations", "input", "prompt", *_PAIRS),  # SageMaker's door to the others
        *(_audio("/v1/audio/transcriptions"), _audio("/v1/audio/translations")),
        *(_without_model("/tokenize"), _without_model("/detokenize")),
        _without_model("/v1/messages/count_tokens", b'"input_tokens"'),
        *(
            _without_model(f"{each.path}/render", b'"token_ids"')
            for each in (CHAT, COMPLETIONS, RESPONSES, MESSAGES, COHERE)
        ),
        *(_without_model(f"{each.path}/derender", b'"choices"') for each in (CHAT, COMPLETIONS)),
        _without_model("/version", b'"version"', "GET"),
        _without_model("/tokenizer_info", b'"tokenizer_class"', "GET"),
    )
}

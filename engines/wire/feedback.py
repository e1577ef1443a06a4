"""Reads what a reply says about its own making, and drops what can't be true."""

import json
import re
from itertools import accumulate
from typing import Annotated, Any

import msgspec

from policies.requests import MAX_DRAFT_LENGTH, Acceptance, Outcome, Source

_MAX_COUNT = 1 << 26  # tokens; far beyond any context
_FASTEST = 50_000  # tokens a second of one sequence; tens of times the fastest seen on a GPU
_CLOCK_SLACK = 0.05  # seconds by which an engine's own timing may exceed ours
# Inside a JSON string every quote has a backslash, so no text can match this.
_ABORTED = re.compile(rb'"finish_reason": ?"(?:abort|error)"')
_ABSENT = msgspec.Raw()

_Count = Annotated[int, msgspec.Meta(ge=0, lt=_MAX_COUNT)]


class _Usage(msgspec.Struct, gc=False):
    """In the words of any of the APIs."""

    prompt_tokens: _Count | None = None
    completion_tokens: _Count | None = None
    input_tokens: _Count | None = None
    output_tokens: _Count | None = None
    cache_read_input_tokens: _Count | None = None
    cache_creation_input_tokens: _Count | None = None
    prompt_tokens_details: Any = None
    input_tokens_details: Any = None


class _Drafts(msgspec.Struct, gc=False):
    num_spec_steps: _Count
    num_draft_tokens: _Count
    num_accepted_draft_tokens: _Count
    acceptance_histogram: list[_Count]  # entry i: steps that accepted exactly i
    num_verified_draft_tokens: _Count | None = None  # fewer, under adaptive verification


class Feedback(msgspec.Struct, gc=False):
    """The parts of a reply, or of one event, that are not output. Any may be of any type."""

    id: Any = None
    type: Any = None
    object: Any = None
    usage: Any = None
    metrics: Any = None
    error: Any = None
    choices: list[msgspec.Raw] | None = None
    response: Any = None  # /v1/responses wraps its reply in events
    message: Any = None  # so does /v1/messages; old vLLM put an error's text here
    code: Any = None
    detail: Any = None  # FastAPI's own errors, such as for a route that an engine lacks
    status: Any = None  # of /v1/responses
    role: Any = None  # these three are of /v1/messages
    stop_reason: Any = None
    delta: Any = None
    data: msgspec.Raw = _ABSENT  # the output of embeddings, /tokenize and /detokenize
    tokens: msgspec.Raw = _ABSENT
    prompt: msgspec.Raw = _ABSENT

    def is_aborted(self, text: bytes) -> bool:
        """Whether the engine gave the request up, as it does to sleep. `text` was decoded."""
        if self.choices:
            return _ABORTED.search(text) is not None
        if self.type == "message_delta":  # /v1/messages has no word for it, so it gives no reason
            return type(self.delta) is dict and self.delta.get("stop_reason", "") is None
        if self.type == "message":
            return self.role == "assistant" and self.stop_reason is None
        # For most models /v1/responses says `completed`, which shows only if there is no token.
        status = self.status or _field(self.response, "status")
        tokens = _field(self.usage or _field(self.response, "usage"), "output_tokens")
        return bool(status == "cancelled" or (status == "completed" and tokens == 0))

    @property
    def failure(self) -> dict[str, Any] | None:
        error = self.error
        if self.type == "response.failed" and isinstance(self.response, dict):
            error = self.response.get("error") or "failed"
        elif not error and "error" in (self.type, self.object):
            error = {"message": self.message, "code": self.code}
        if not error:
            return None
        return error if isinstance(error, dict) else {"message": error}

    def absorb(self, event: "Feedback") -> None:
        """Add an event's figures to those of the stream so far."""
        inner = event.response or event.message
        inner = inner if isinstance(inner, dict) else {}
        self.id = self.id or inner.get("id")
        self.metrics = event.metrics or inner.get("metrics") or self.metrics
        if event.type == "response.function_call_arguments.done":
            self.stop_reason = "tool_use"
        elif event.type == "message_delta":
            self.stop_reason = _field(event.delta, "stop_reason")
        if isinstance(usage := event.usage or inner.get("usage"), dict):
            self.usage = (self.usage or {}) | usage

    def counts(
        self, most_prompt: int = _MAX_COUNT, most_output: int = _MAX_COUNT
    ) -> tuple[int | None, int | None, int | None]:
        """Prompt, output and cached tokens. All are None if the request can't have taken them."""
        try:
            usage = msgspec.convert(self.usage, _Usage)
        except ValueError:
            return None, None, None
        prompt, output = usage.prompt_tokens or None, usage.completion_tokens or usage.output_tokens
        cached = usage.cache_read_input_tokens
        if not prompt and usage.input_tokens is not None:  # /v1/messages leaves out the cache's
            prompt = usage.input_tokens + (cached or 0) + (usage.cache_creation_input_tokens or 0)
        if (prompt or 0) > most_prompt or (output or 0) > most_output:
            return None, None, None
        if details := usage.prompt_tokens_details or usage.input_tokens_details:
            cached = _field(details, "cached_tokens")
        credible = type(cached) is int and 0 <= cached <= (prompt or 0)
        return prompt, output, cached if credible else None


_decoder = msgspec.json.Decoder(Feedback)


def decode(body: bytes) -> Feedback:
    """Never raises: a body that can't be read reports nothing."""
    try:
        return _decoder.decode(body)
    except (ValueError, RecursionError):
        pass
    try:  # Python's parser also takes NaN and lone surrogates, which vLLM can send
        found = json.loads(body)
        fields = {name: found[name] for name in Feedback.__struct_fields__ if name in found}
        if type(fields.get("choices")) is not list:
            fields["choices"] = None
        return Feedback(**fields)
    except (ValueError, TypeError, RecursionError):
        return Feedback()


class Exchange(msgspec.Struct, gc=False):
    """What the gateway saw for itself of one exchange."""

    elapsed: float  # seconds
    sequences: int = 1
    plain: bool = False  # the engine is known not to speculate
    ttft: float | None = None  # seconds after sending; streams only
    token_events: int | None = None  # only where an event stands for a step
    most_prompt: int = _MAX_COUNT  # tokens that the request can have taken
    most_output: int = _MAX_COUNT


def outcome_of(feedback: Feedback, seen: Exchange) -> Outcome | None:
    """The best account that the reply allows, or None if it doesn't say how long it was."""
    prompt, tokens, cached = feedback.counts(seen.most_prompt, seen.most_output)
    if tokens is None:
        return None
    metrics = feedback.metrics if type(feedback.metrics) is dict else {}
    limit = (seen.elapsed * 1.05 + _CLOCK_SLACK) * 1000
    queue = _seconds(metrics.get("queue_time_ms"), limit)
    prefill = _seconds(metrics.get("time_to_first_token_ms"), limit) or None
    decode = _seconds(metrics.get("generation_time_ms"), limit) or None
    if decode is not None and decode < (tokens / seen.sequences - 1) / _FASTEST:
        decode = None
    timed_by_engine = decode is not None
    if decode is None and seen.ttft is not None:
        queue, prefill, decode = None, seen.ttft, seen.elapsed - seen.ttft

    source, steps, acceptance = Source.TIMINGS, None, None
    if seen.sequences == 1 and tokens > 1:
        counts = metrics.get("speculative_decoding")
        acceptance = _acceptance(counts, tokens) if counts else None
        if acceptance:
            # Not the engine's mean accepted length, which leaves out steps that had no draft.
            steps = max(tokens - 1 - acceptance.accepted, acceptance.drafts)
            source = Source.REPLY
        elif seen.plain:
            source, steps = Source.REPLY if timed_by_engine else Source.TIMINGS, tokens - 1
        elif seen.token_events and tokens / MAX_DRAFT_LENGTH <= seen.token_events - 1 < tokens + 1:
            # The end-of-text token can arrive in an event of its own, or with none.
            source, steps = Source.CHUNKS, min(seen.token_events, tokens) - 1
    return Outcome(
        output_tokens=tokens,
        elapsed=seen.elapsed,
        source=source,
        steps=steps,
        acceptance=acceptance,
        prompt_tokens=prompt,
        cached_tokens=cached,
        queue_time=queue,
        prefill_time=prefill,
        decode_time=decode,
    )


def _acceptance(counts: Any, tokens: int) -> Acceptance | None:
    try:
        read = msgspec.convert(counts, _Drafts)
    except ValueError:
        return None
    drafts, drafted, accepted, histogram, verified = msgspec.structs.astuple(read)
    if not 1 < len(histogram) <= MAX_DRAFT_LENGTH + 1:
        return None
    drafted = drafted if verified is None else verified
    length = len(histogram) - 1
    per_position = tuple(accumulate(histogram[:0:-1]))[::-1]
    adds_up = sum(histogram) == drafts and sum(per_position) == accepted
    # The last step's tokens are counted even where the reply's end cut them off.
    fits = accepted <= drafted <= drafts * length and drafts + accepted <= tokens + length
    return Acceptance(drafts, drafted, accepted, per_position) if adds_up and fits else None


def _field(holder: Any, name: str) -> Any:
    return holder.get(name) if type(holder) is dict else None


def _seconds(milliseconds: Any, most: float) -> float | None:
    credible = type(milliseconds) in (int, float) and 0 <= milliseconds <= most
    return milliseconds / 1000 if credible else None

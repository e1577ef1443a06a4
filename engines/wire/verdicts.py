"""Sorts an engine's replies into four kinds. The breaker, the router and retries all go by it.

The status alone does not settle the kind. A proxy in front of an engine has statuses of its own,
and vLLM reports some errors under a 200. So a request is at fault only if vLLM itself says so.
"""

import re
from enum import Enum, auto
from typing import Any

import msgspec

from engines.wire.dialects import CHAT, COMPLETIONS, STORED, Dialect
from engines.wire.feedback import Feedback


class Verdict(Enum):
    SERVED = auto()
    REFUSED = auto()  # the request is at fault
    BUSY = auto()  # the engine is sound, but full
    BROKEN = auto()


# Statuses with which vLLM faults a request. The gateway sends a valid key, and only models that
# the engine lists, so a 401, 403 or 404 is about the engine.
_REFUSALS = (400, 413, 415, 422, 501)
_TOO_LONG = re.compile(r"maximum (context|model) length|max_model_len")
# Errors of /v1/messages have no code, only a type. Early vLLM gave a type too.
_STATUS_OF_TYPE = {
    "BadRequestError": 400,
    "invalid_request_error": 400,
    "rate_limit_error": 429,
    "overloaded_error": 503,
}


def judge_reply(
    dialect: Dialect, status: int, content_type: bytes, feedback: Feedback, body: bytes = b""
) -> Verdict:
    """The kind of a reply that is not a stream."""
    error = feedback.failure
    if error and status == 200 and dialect is not STORED:  # which may be of a failed response
        return judge_error(error)
    if status == 200:
        is_answer = (
            _is_answer(dialect, feedback)
            or (dialect.answer and dialect.answer in body)
            or (not dialect.generates and b"octet-stream" in content_type)  # embeddings as bytes
        )
        return Verdict.SERVED if is_answer else Verdict.BROKEN
    if status == 429:
        return Verdict.BUSY
    if status == 404 and (error or feedback.detail) and _may_lack(dialect, feedback):
        return Verdict.REFUSED
    if error and status >= 500:
        return judge_error(error, status)
    return Verdict.REFUSED if status in _REFUSALS and (error or feedback.detail) else Verdict.BROKEN


def judge_error(error: dict[str, Any], status: int = 500) -> Verdict:
    """The kind of an error in vLLM's words, such as an event. Its own code overrules `status`."""
    code = error.get("code")
    if type(code) is not int or not 400 <= code < 600:
        code = _STATUS_OF_TYPE.get(str(error.get("type")), status)
    if code in _REFUSALS:
        return Verdict.REFUSED
    # vLLM also answers 503 while an engine that "has faulted" waits to be recovered.
    full = code == 429 or (code == 503 and "faulted" not in str(error.get("message")))
    return Verdict.BUSY if full else Verdict.BROKEN


def refused_under_speculation(error: dict[str, Any] | None) -> bool:
    """Whether an engine without speculation might take the request that got this error."""
    return error is not None and "with speculative decoding" in str(error.get("message")).lower()


def exceeds_context(error: dict[str, Any] | None) -> bool:
    """Whether an engine with a longer context might take the request that got this error."""
    return error is not None and _TOO_LONG.search(str(error.get("message"))) is not None


def _is_answer(dialect: Dialect, feedback: Feedback) -> bool:
    """A proxy's own 200 may well be JSON too, such as `{"status": "ok"}` or `{"data": null}`."""
    if dialect.usage_on_request and feedback.choices is not None:
        return bool(feedback.choices)
    is_envelope = feedback.code or (feedback.status and dialect.usage_on_request)
    if feedback.usage or (feedback.id and not is_envelope):
        return True
    content = feedback.data or feedback.tokens or feedback.prompt
    return not dialect.generates and bool(content) and content != msgspec.Raw(b"null")


def _may_lack(dialect: Dialect, feedback: Feedback) -> bool:
    """Whether a sound engine can lack what was asked for: a stored response, or a newer route."""
    if feedback.failure:
        return "response" in str(feedback.failure.get("param"))
    return dialect not in (CHAT, COMPLETIONS)

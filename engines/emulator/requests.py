"""Reads a request, and refuses it where vLLM would."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any
from zlib import crc32

import msgspec

from engines.emulator.options import Options
from engines.emulator.translations import Fields
from engines.simulator.cache import Prefixes
from policies.requests import CHAT, TOOL_USE, Label, Traits, canonical_name

_BYTES_PER_TOKEN = 4
_BLOCK = 512  # bytes between the points at which a cached prefix can end
_HOT = 0.8  # the temperature from which sampling counts as hot
_MAX_CHOICES = 128

Count = Annotated[int, msgspec.Meta(ge=1)]


class ApiRefusal(Exception):
    def __init__(
        self,
        message: str,
        param: str | None = None,
        status: int = 400,
        kind: str = "BadRequestError",
    ) -> None:
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": status}}
        kind = "not_found_error" if status == 404 else "invalid_request_error"
        self.anthropic = {"type": "error", "error": {"type": kind, "message": message}}


class Truth(msgspec.Struct):
    workload: str | None = None
    copies: bool | None = None
    lang: str | None = None
    output_tokens: Count | None = None


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Function(msgspec.Struct):
    name: str
    parameters: dict[str, Any] | None = None


class Tool(msgspec.Struct):
    function: Function


class EmulatedRequest(msgspec.Struct):
    """The fields of a chat or completions request that make a difference here."""

    model: str | None = None
    messages: list[dict[str, Any]] | None = None
    prompt: str | list[Any] | None = None
    tools: list[Tool] | None = None
    tool_choice: str | Tool | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    min_tokens: int = 0
    ignore_eos: bool = False
    n: Annotated[int, msgspec.Meta(ge=1, le=_MAX_CHOICES)] | None = None
    temperature: float | None = None
    seed: int | None = None
    min_p: float | None = None
    logit_bias: dict[str, float] | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    cache_salt: str | None = None
    vllm_xargs: dict[str, Any] | None = None
    simulated: Truth | None = None

    @property
    def label(self) -> Label:
        truth, traits = self.simulated or Truth(), Traits.NONE
        if truth.copies:
            traits |= Traits.COPIES
        if truth.lang and not truth.lang.lower().startswith("en"):
            traits |= Traits.NON_ENGLISH
        if (self.temperature or 0) >= _HOT:
            traits |= Traits.HOT
        fallback = TOOL_USE if self.tools else CHAT
        return Label(canonical_name(truth.workload or fallback), traits)

    @property
    def greedy(self) -> bool:
        return self.temperature == 0

    @property
    def limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def forbids_speculation(self) -> bool:
        return bool(self.logit_bias or (self.min_p and not self.greedy))


@dataclass(frozen=True, slots=True)
class PromptText:
    text: bytes
    prefixes: Prefixes

    @property
    def tokens(self) -> int:
        return max(-(-len(self.text) // _BYTES_PER_TOKEN), 1)

    @property
    def token_ids(self) -> list[int]:
        starts = range(0, self.tokens * _BYTES_PER_TOKEN, _BYTES_PER_TOKEN)
        return [token_id(self.text[start : start + _BYTES_PER_TOKEN]) for start in starts]


def token_id(text: bytes) -> int:
    return crc32(text) & 0x7FFF


_decoder = msgspec.json.Decoder(EmulatedRequest, strict=False)


def read_request(
    body: bytes, options: Options, translate: Callable[[Fields], Fields] | None = None
) -> EmulatedRequest:
    try:
        if translate:
            fields = translate(msgspec.json.decode(body, type=Fields))
            request = msgspec.convert(fields, EmulatedRequest, strict=False)
        else:
            request = _decoder.decode(body)
    except (ValueError, RecursionError) as error:
        field = str(error).partition("at `$.")[2].rstrip("`")
        raise _invalid(str(error), field) from None
    if request.stream_options and not request.stream:
        message = "Stream options can only be defined when `stream=True`."
        raise ApiRefusal(f"{message} (parameter=stream_options)", "stream_options")
    if request.model and request.model not in options.names:
        aliases = ", ".join(options.names)
        message = f"The model `{request.model}` does not exist. Valid aliases: {aliases}."
        raise ApiRefusal(message, "model", 404, "NotFoundError")
    if (value := request.temperature or 0) < 0:
        raise _out_of_range(f"temperature must be non-negative, got {value}.", "temperature", value)
    if request.limit and request.limit > options.context:
        message = (
            f"max_tokens={request.limit} cannot be greater than max_model_len={options.context}. "
            "Please request fewer output tokens."
        )
        raise _out_of_range(message, "max_tokens", request.limit)
    return request


def read_prompts(request: EmulatedRequest, chat: bool, context: int) -> list[PromptText]:
    """One prompt, or several where a completions request lists them."""
    encode = msgspec.json.encode
    if not (request.messages if chat else request.prompt):
        raise _invalid("Field required", "messages" if chat else "prompt")
    if chat:
        tools = [encode(request.tools)] if request.tools else []
        prompts = [_join([*tools, *map(encode, request.messages or ())], request.cache_salt)]
    else:
        given = request.prompt
        several = isinstance(given, list) and not isinstance(given[0], int)
        listed = given if isinstance(given, list) and several else [given]
        prompts = [_join([_prompt_text(each)], request.cache_salt) for each in listed]
    for prompt in prompts:
        _require_room(prompt.tokens, request.limit or 0, context)
    return prompts


def _prompt_text(prompt: Any) -> bytes:
    if isinstance(prompt, str):
        return prompt.encode()
    if not isinstance(prompt, list) or not all(type(token) is int for token in prompt):
        raise _invalid("Input should be text or token ids", "prompt")
    return b"".join((token & 0xFFFFFFFF).to_bytes(_BYTES_PER_TOKEN) for token in prompt)


def _join(parts: list[bytes], salt: str | None) -> PromptText:
    digest, size, prefixes = crc32((salt or "").encode()), 0, []
    for part in parts:
        for start in range(0, len(part), _BLOCK):
            block = part[start : start + _BLOCK]
            digest, size = crc32(block, digest), size + len(block)
            prefixes.append((size << 32 | digest, size // _BYTES_PER_TOKEN))
    return PromptText(b"".join(parts), tuple(prefixes))


def _require_room(tokens: int, output: int, context: int) -> None:
    opening = f"This model's maximum context length is {context} tokens. However,"
    if tokens >= context:
        message = (
            f"{opening} your prompt contains at least {tokens} input tokens, which exceeds this "
            "limit even without any output tokens. Please reduce the length of the input prompt."
        )
        raise _out_of_range(message, "input_tokens", tokens)
    if tokens + output > context:
        message = (
            f"{opening} you requested {output} output tokens and your prompt contains at least "
            f"{tokens} input tokens, for a total of at least {tokens + output} tokens."
        )
        raise _out_of_range(message, "input_tokens", tokens)


def _invalid(reason: str, field: str) -> ApiRefusal:
    param = f"body.{field}" if field else "body"
    return ApiRefusal(f"1 validation error:\n  {reason}", param, kind="Bad Request")


def _out_of_range(message: str, param: str, value: float) -> ApiRefusal:
    return ApiRefusal(f"{message} (parameter={param}, value={value})", param)

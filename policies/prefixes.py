"""A prompt's size and the hashes of its starts, without a tokenizer.

Two rules. A hash depends only on what comes before its cut, so a later turn repeats the hashes of
an earlier one. And the work is bounded: long texts are sampled, and of a long conversation only the
first and last turns are hashed, with the size so far standing in for those between. A false match
costs one prefill; it never changes an answer.
"""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any
from zlib import crc32

import msgspec

MAX_PREFIXES = 32

_BYTES_PER_TOKEN = 4  # the usual figure for English
_MEDIA_BYTES = 1024  # an image or a sound counts as 256 tokens, the least that models spend on one
_MEDIA_KEYS = ("image_url", "source", "input_audio", "audio_url", "video_url")
_ANSWER_TYPES = ("function_call", "custom_tool_call", "reasoning")  # of /v1/responses
_SAMPLE = 96  # characters hashed from each of the start, the body and the end of a long text
_HEAD = 2  # leading messages, always hashed: the system prompt and the first question
_TURNS = 3  # earlier ends of the conversation that are hashed
_LOOKBACK = 128  # messages searched for those ends
_TOOL_SAMPLES = 6
_MAX_DEPTH = 4  # of content inside content

# Where a bare prompt is cut, in characters. The grid is fixed so that a longer prompt repeats it.
_PROMPT_CUTS = (64, 128, 256, 512, *(int(1024 * 1.5**step) for step in range(22)))
# Where a leading message is cut, to find a shared document that is followed by differing questions.
_MESSAGE_CUTS = tuple(2048 * 3**step for step in range(7))

Cuts = list[tuple[int, int]]  # (hash, bytes up to the cut)
Prefixes = tuple[tuple[int, int], ...]  # (hash, tokens up to the cut)


def measure_prompt(body: Mapping[str, Any]) -> tuple[int, Prefixes]:
    """Estimate the tokens of a chat, completions, responses or messages body, and hash its starts.

    Never raises: whatever has an unexpected shape counts for nothing.
    """
    turns = body.get("messages") or body.get("input")
    return measure_turns(body, turns) if turns else measure_bare(body, body.get("prompt"))


def measure_turns(body: Mapping[str, Any], turns: Any) -> tuple[int, Prefixes]:
    """As `measure_prompt`, for the body's conversation and what a template puts before it."""
    cuts: Cuts = []
    digest, size = _seed(body), 0
    tools = body.get("tools") or body.get("functions")
    if type(tools) is list:
        digest, size = _measure_tools(tools, digest)
        cuts.append((digest, size))
    if system := body.get("system") or body.get("instructions"):
        digest, size = _add_leading(system, digest, size, cuts)
    if documents := body.get("documents"):
        digest, size = _add_leading(documents, digest, size, cuts)
    if type(turns) is list:
        size = _add_messages(turns, digest, size, cuts)
    elif type(turns) is str:
        size = _add_leading(turns, digest, size, cuts)[1]
    return _in_tokens(size, cuts)


def measure_bare(body: Mapping[str, Any], prompt: Any) -> tuple[int, Prefixes]:
    """As `measure_prompt`, for text or token ids with no template. Of several, for the first."""
    cuts: Cuts = []
    return _in_tokens(_add_prompt(prompt, _seed(body), cuts), cuts)


def measure_batch(prompts: list[Any]) -> tuple[int, int, int]:
    """How many bare prompts a list holds, their tokens in all, and those of the longest."""
    kind = type(prompts[0])
    if kind is not str and kind is not list:
        return 1, len(prompts), len(prompts)
    sizes = [
        len(prompt) if type(prompt) is list else -(-_size(prompt) // _BYTES_PER_TOKEN)
        for prompt in prompts
    ]
    return len(sizes), sum(sizes), max(sizes)


def _seed(body: Mapping[str, Any]) -> int:
    digest, salt = crc32(_encode(body.get("model"))), body.get("cache_salt")
    return crc32(_encode(salt), digest) if salt else digest  # vLLM shares no cache between salts


def _in_tokens(size: int, cuts: Cuts) -> tuple[int, Prefixes]:
    prefixes = [(digest, size // _BYTES_PER_TOKEN) for digest, size in cuts[-MAX_PREFIXES:]]
    return -(-size // _BYTES_PER_TOKEN), tuple(prefixes)


def _measure_tools(tools: list[Any], digest: int) -> tuple[int, int]:
    sampled = tools[:: len(tools) // _TOOL_SAMPLES + 1]
    encoded = _encode(sampled)
    size = len(encoded) * len(tools) // len(sampled)
    return crc32(encoded[:8192], digest ^ size & 0xFFFFFFFF), size


def _add_leading(message: Any, digest: int, size: int, cuts: Cuts) -> tuple[int, int]:
    text, own = _text(message), _size(message)
    if len(text) > _MESSAGE_CUTS[0]:
        _cut_text(text, _MESSAGE_CUTS, digest, size, cuts)
    size += own
    digest = _hash(text, digest + size)
    cuts.append((digest, size))
    return digest, size


def _add_messages(messages: list[Any], digest: int, size: int, cuts: Cuts) -> int:
    for message in messages[:_HEAD]:
        digest, size = _add_leading(message, digest, size, cuts)
    rest = messages[_HEAD:]
    if not rest:
        return size
    sizes = [
        len(text)
        if type(message) is dict
        and len(message) == 2
        and type(text := message.get("content")) is str
        and text.isascii()
        else _size(message)
        for message in rest
    ]
    totals = list(accumulate(sizes, initial=size))
    for end in _turn_ends(rest):
        cuts.append((_hash(_text(rest[end - 1]), digest + totals[end]), totals[end]))
    return totals[-1]


def _turn_ends(messages: list[Any]) -> list[int]:
    """How many of the messages this request holds, and how many the last few before it held."""
    ends = [len(messages)]
    answer_follows = False
    for index in range(len(messages) - 1, max(len(messages) - _LOOKBACK, 0) - 1, -1):
        is_answer = _is_answer(messages[index])
        if answer_follows and not is_answer:
            ends.append(index + 1)
            if len(ends) > _TURNS:
                break
        answer_follows = is_answer
    return ends[::-1]


def _is_answer(message: Any) -> bool:
    return type(message) is dict and (
        message.get("role") == "assistant" or message.get("type") in _ANSWER_TYPES
    )


def _add_prompt(prompt: Any, digest: int, cuts: Cuts) -> int:
    if type(prompt) is list and prompt and type(prompt[0]) in (str, list):
        prompt = prompt[0]
    if type(prompt) is str:
        _cut_text(prompt, _PROMPT_CUTS, digest, 0, cuts)
        return _size(prompt)
    if type(prompt) is not list:
        return 0
    for cut in _PROMPT_CUTS:
        tokens = cut // _BYTES_PER_TOKEN
        if tokens > len(prompt):
            break
        digest = crc32(_encode(prompt[tokens - 16 : tokens]), digest)
        cuts.append((digest, cut))
    return len(prompt) * _BYTES_PER_TOKEN


def _cut_text(text: str, grid: tuple[int, ...], digest: int, size: int, cuts: Cuts) -> None:
    width = _size(text) / max(len(text), 1)
    start = 0
    for cut in grid:
        if cut >= len(text):
            break
        sample = text[start : start + _SAMPLE] + text[max(cut - _SAMPLE, 0) : cut]
        digest = crc32(sample.encode(errors="replace"), digest)
        cuts.append((digest, size + int(cut * width)))
        start = cut


def _hash(text: str, seed: int) -> int:
    if len(text) > 16 * _SAMPLE:
        text = text[:_SAMPLE] + text[:: len(text) // _SAMPLE] + text[-_SAMPLE:]
    return crc32(text.encode(errors="replace"), seed & 0xFFFFFFFF)


def _size(value: Any, depth: int = 0) -> int:
    """About how many bytes of UTF-8 a message, a part or a text puts into the prompt."""
    kind = type(value)
    if kind is str:
        if value.isascii():
            return len(value)
        sample = value[:: len(value) // _SAMPLE + 1]
        return len(value) * len(sample.encode(errors="replace")) // len(sample)
    if depth > _MAX_DEPTH:
        return 0
    if kind is list:
        return sum([_size(item, depth + 1) for item in value])
    if kind is not dict:
        return 0
    inner = _inner(value)
    size = _MEDIA_BYTES if inner is None and _media(value) else _size(inner, depth + 1)
    if calls := value.get("tool_calls") or value.get("input"):
        size += len(_encode(calls))
    if thought := value.get("thinking") or value.get("reasoning") or value.get("reasoning_content"):
        size += _size(thought, depth + 1)
    return size


def _text(value: Any) -> str:
    """The text that tells a message from others."""
    for _ in range(_MAX_DEPTH):
        if type(value) is dict:
            value = _inner(value) or _media(value)
        if type(value) is list and value:
            if len(value) > 1:
                return _text_of_parts(value)
            value = value[0]
        if type(value) is str:
            return value
    return ""


def _text_of_parts(parts: list[Any]) -> str:
    texts = [_inner(part) or _media(part) for part in parts[:8] if type(part) is dict]
    return "".join([text[:8192] for text in texts if type(text) is str])


def _inner(item: dict[str, Any]) -> Any:
    return item.get("content") or item.get("text") or item.get("output") or item.get("arguments")


def _media(part: dict[str, Any]) -> Any:
    media = next(filter(None, map(part.get, _MEDIA_KEYS)), None)
    return media.get("url") or media.get("data") if type(media) is dict else media


def _encode(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value)
    except (ValueError, TypeError, OverflowError, RecursionError):  # lone surrogates, deep nesting
        return b""

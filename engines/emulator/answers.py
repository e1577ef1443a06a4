"""Makes up an answer, whole and in advance. The engine decides only when its tokens arrive."""

import json
from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate
from math import log
from random import Random
from typing import Any
from zlib import crc32

from engines.emulator.requests import EmulatedRequest, Function, PromptText, Tool
from engines.simulator.traffic import MEDIAN_OUTPUT, OUTPUT_SPREAD

_COMPLETION_LIMIT = 16  # tokens; the default of /v1/completions

_END_OF_TEXT = ""  # counted as a token, and never shown
_OPENING = ("Simulated", " text", ":")
_VOCABULARY = (
    "the a of and to in is that for with on as by it this from draft token step batch engine "
    "queue cache prompt answer model quick slow long short first next last each every takes "
    "gives holds reads makes waits runs ends then so but when while"
)
_WORDS = tuple(f" {word}" for word in _VOCABULARY.split())
_SAMPLE_VALUES = {"integer": 1, "number": 1.5, "boolean": True, "array": [], "object": {}}


@dataclass(frozen=True, slots=True)
class Answer:
    tokens: list[str]
    seed: int
    finish_reason: str
    stop_string: str | None = None
    tool: str | None = None  # the function called; the tokens are then its arguments


def compose(request: EmulatedRequest, prompt: PromptText, index: int, context: int) -> Answer:
    """The answer for choice `index`. A sampled one without a seed differs each time."""
    seed = crc32(prompt.text)
    if not request.greedy:
        draw = Random(None if request.seed is None else f"{seed} {request.seed} {index}")
        seed = draw.getrandbits(32)
    rng = Random(seed)
    default = context if request.messages else _COMPLETION_LIMIT
    limit = min(request.limit or default, context - prompt.tokens)
    length = round(rng.lognormvariate(log(MEDIAN_OUTPUT), OUTPUT_SPREAD))
    if request.simulated and request.simulated.output_tokens:
        length = request.simulated.output_tokens
    length = limit + 1 if request.ignore_eos else min(max(length, request.min_tokens, 1), limit + 1)
    tokens = [*_OPENING, *rng.choices(_WORDS, k=length)][:length]

    if function := _called(request):
        tokens = _arguments(function, tokens)
        ending = "stop" if isinstance(request.tool_choice, Tool) else "tool_calls"
        ending = "length" if len(tokens) > limit else ending
        return Answer(tokens[:limit], seed, ending, tool=function.name)
    if 1 < length <= limit:
        tokens[-1] = _END_OF_TEXT
    if stopped := _stop_early(tokens[:limit], request.stop, seed):
        return stopped
    return Answer(tokens[:limit], seed, "length" if length > limit else "stop")


def _called(request: EmulatedRequest) -> Function | None:
    """Left to choose, it calls the first tool, unless it has just been given a tool's result."""
    if not request.tools or not request.messages or request.tool_choice == "none":
        return None
    if isinstance(request.tool_choice, Tool):
        name = request.tool_choice.function.name
        named = (tool.function for tool in request.tools if tool.function.name == name)
        return next(named, request.tool_choice.function)
    answered = request.messages[-1].get("role") == "tool"
    return None if answered and request.tool_choice != "required" else request.tools[0].function


def _arguments(function: Function, words: list[str]) -> list[str]:
    """A JSON object with a value for each property. The first free text holds the `words`."""
    properties = (function.parameters or {}).get("properties")
    tokens, separator = ["{"], ""
    for name, schema in properties.items() if isinstance(properties, dict) else ():
        tokens.append(f"{separator}{json.dumps(name)}: ")
        value, separator = _sample(schema), ", "
        if value is None:
            tokens += ['"', *words, '"']
            words = words[:1]
        else:
            tokens.append(json.dumps(value))
    return [*tokens, "}"]


def _sample(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return None
    if isinstance(choices := schema.get("enum"), list) and choices:
        return choices[0]
    return _SAMPLE_VALUES.get(str(schema.get("type")))


def _stop_early(tokens: list[str], stop: str | list[str] | None, seed: int) -> Answer | None:
    if not stop:
        return None
    text = "".join(tokens)
    strings = [stop] if isinstance(stop, str) else stop
    found = [(text.find(string), string) for string in strings if string and string in text]
    if not found:
        return None
    start, string = min(found)
    ends = list(accumulate(map(len, tokens)))
    count = bisect_right(ends, start + len(string) - 1) + 1
    # The tokens that spell the stop string are made and counted, but not shown.
    starts = [0, *ends]
    kept = [text[starts[at] : min(ends[at], start)] for at in range(count)]
    return Answer(kept, seed, "stop", string)

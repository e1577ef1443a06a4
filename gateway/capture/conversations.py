"""Finds the requests that belong to one conversation, so that it is held out as a whole.

No request names its conversation, but every turn repeats the user's earlier messages. So a
conversation is known by its first user message. Where many requests start alike and then part, that
start is an application's template, such as worked examples, and the message after it counts.
System messages are left out, since they often hold the time of day.
"""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import msgspec

MAX_TURNS = 32  # the rest count as one
MAX_EDITS = 8  # a person rarely rewrites one message more often; a template goes on in more ways

Trail = tuple[bytes, ...]  # entry i: a hash of the turns up to i


def trail_of(request: Mapping[str, Any]) -> Trail:
    turns = _turns(request)
    if len(turns) > MAX_TURNS:
        turns[MAX_TURNS - 1 :] = [turns[MAX_TURNS - 1 :]]
    trail = [b""]
    for turn in turns:
        trail.append(digest(trail[-1] + msgspec.json.encode(turn, order="sorted")))
    return tuple(trail[1:])


def conversations(trails: Sequence[Trail]) -> list[bytes]:
    """The conversation of each trail."""
    sequels: defaultdict[bytes, set[bytes]] = defaultdict(set)
    for trail in trails:
        for before, after in pairwise(trail):
            sequels[before].add(after)
    templates = {start for start, ways in sequels.items() if len(ways) > MAX_EDITS}
    return [
        trail[max((at + 1 for at, start in enumerate(trail[:-1]) if start in templates), default=0)]
        for trail in trails
    ]


def digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=12).digest()


def _turns(request: Mapping[str, Any]) -> list[Any]:
    messages, prompt = request.get("messages"), request.get("prompt")
    if messages is None and prompt is None:  # /v1/responses
        messages = prompt = request.get("input")
    if isinstance(messages, list):
        asked = [each for each in messages if isinstance(each, dict) and each.get("role") == "user"]
        return [each.get("content") for each in asked] or [messages]
    if isinstance(prompt, list) and len(prompt) == 1:
        prompt = prompt[0]
    # A bare prompt has no turns, so its paragraphs stand in for them.
    return list(prompt.split("\n\n")) if isinstance(prompt, str) else [prompt]

"""The requests of the overhead benchmark, and the client that sends them."""

import asyncio
import contextlib
import json
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pydoc_data.topics import topics
from typing import Any

from engines.wire.client import Client, EngineError
from loadtests.overhead.paced import MODEL
from loadtests.peers import KEY

# Prose and code that every Python has: its own language reference.
_TEXT = " ".join(topics.values()).encode("ascii", "ignore").decode()
_TURN = 1900  # characters, which make a request of 2 KB


def request(rng: random.Random, size: int = 2000, **fields: Any) -> bytes:
    """A conversation of about `size` bytes, in turns of 2 KB, unlike any other."""
    turns = max(size // 2000, 1)
    starts = [rng.randrange(len(_TEXT) - _TURN) for _ in range(turns)]
    messages = [
        {
            "role": "user" if (turns - at) % 2 else "assistant",
            "content": f"{rng.getrandbits(32):x} {_TEXT[start : start + _TURN]}",
        }
        for at, start in enumerate(starts)
    ]
    return json.dumps({"model": MODEL, "messages": messages, "max_tokens": 16, **fields}).encode()


@dataclass(slots=True)
class Received:
    latencies: list[float] = field(default_factory=list)  # seconds, of complete replies
    events: int = 0
    errors: int = 0
    open: int = 0
    most_open: int = 0


async def send(url: str, bodies: Sequence[bytes], users: int, ramp: float = 0.0) -> Received:
    """Send each body once, `users` at a time, with the users starting over `ramp` seconds."""
    received, waiting = Received(), iter(bodies)

    async def user(index: int) -> None:
        await asyncio.sleep(ramp * index / users)
        for body in waiting:
            try:
                await _exchange(client, body, received)
            except EngineError:
                received.errors += 1

    with contextlib.closing(Client(url, KEY)) as client:
        async with asyncio.timeout(600):
            await asyncio.gather(*map(user, range(users)))
    return received


async def _exchange(client: Client, body: bytes, received: Received) -> None:
    began = time.perf_counter()
    reply = await client.open(
        b"POST", b"/v1/chat/completions", b"content-type: application/json\r\n", body
    )
    received.open += 1
    received.most_open = max(received.most_open, received.open)
    try:
        text = await reply.read_all()
    finally:
        received.open -= 1
        reply.release()
    streamed = text.startswith(b"data:")
    if reply.status != 200 or (streamed and not text.rstrip().endswith(b"[DONE]")):
        received.errors += 1
    else:
        received.latencies.append(time.perf_counter() - began)
        received.events += text.count(b"data:")

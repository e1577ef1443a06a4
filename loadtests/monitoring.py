"""The CPU time that counting and logging add to a request.

python -m loadtests.monitoring
"""

import logging
import tempfile
import time
from collections.abc import Callable
from logging.handlers import QueueHandler, QueueListener, WatchedFileHandler
from pathlib import Path
from queue import SimpleQueue
from random import Random

import msgspec
from starlette.types import Message

from engines.wire.dialects import CHAT
from gateway.config.sections import LoggingConfig
from gateway.monitoring.counts import Tally
from gateway.monitoring.request_log import RequestLog, entry_of
from gateway.relay.calls import Call, Result
from policies.requests import WORKLOADS, Acceptance, Outcome, Request, Source

ENGINES = [f"engine-{number}" for number in range(8)]
CALLS, ROUNDS = 10_000, 7


async def _send(message: Message) -> None:
    """No benchmarked call replies."""


def ended_call(rng: Random) -> Call:
    """A streamed answer from an engine that drafts 7 tokens."""
    call = Call({"headers": []}, CHAT, _send)
    call.request = Request(call.id, "google/gemma-4-31B-it", rng.choice(WORKLOADS))
    call.engine, call.attempts, call.status, call.streamed = rng.choice(ENGINES), 1, 200, True
    call.answered = call.started + rng.expovariate(10)
    call.ended, call.result = call.answered + (decode := rng.expovariate(0.3)), Result.OK
    counts = Acceptance(60, 420, 240, (55, 48, 40, 33, 27, 21, 16))
    call.outcome = Outcome(301, decode, Source.REPLY, 60, counts, 500, 128, decode_time=decode)
    return call


def count(calls: list[Call]) -> None:
    tally = Tally()
    tally.follow(ENGINES, 0)
    for call in calls:
        tally.add(call)


def log(calls: list[Call]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        request_log = RequestLog()
        request_log.configure(LoggingConfig(file=Path(folder, "requests.jsonl")))
        for call in calls:
            request_log.add(entry_of(call))
        request_log.close()
        assert not request_log.dropped


def log_through_queue(calls: list[Call]) -> None:
    """The standard library's way, with a file that may be rotated as the spool's may."""
    with tempfile.TemporaryDirectory() as folder:
        queue: SimpleQueue[logging.LogRecord] = SimpleQueue()
        file = WatchedFileHandler(Path(folder, "requests.jsonl"))
        logger, listener = logging.Logger("requests"), QueueListener(queue, file)
        logger.addHandler(QueueHandler(queue))
        listener.start()
        for call in calls:
            logger.info(msgspec.json.encode(entry_of(call)).decode())
        listener.stop()
        file.close()


def microseconds(work: Callable[[list[Call]], None], calls: list[Call]) -> float:
    """The least of several rounds, for a call. Threads' time is included."""
    rounds = []
    for _ in range(ROUNDS):
        began = time.process_time()
        work(calls)
        rounds.append(time.process_time() - began)
    return min(rounds) / len(calls) * 1e6


def main() -> None:
    rng = Random(0)
    calls = [ended_call(rng) for _ in range(CALLS)]
    for name, work in (
        ("metrics and history", count),
        ("request log, to a file", log),
        ("the same through logging.QueueHandler", log_through_queue),
    ):
        print(f"{name}: {microseconds(work, calls):.1f} µs of CPU a request")


if __name__ == "__main__":
    main()

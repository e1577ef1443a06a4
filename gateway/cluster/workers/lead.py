"""The lead's side: starts the other workers, keeps them informed, and replaces any that end."""

import asyncio
import contextlib
import logging
import os
import pickle
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from starlette.types import ASGIApp

from engines.launch.process import exit_reason
from gateway.cluster.state.sharing import Sharing
from gateway.cluster.workers import tunnel
from gateway.cluster.workers.channel import (
    INTERVAL,
    Answering,
    Channel,
    LeadUpdate,
    WorkerStatus,
    WorkerUpdate,
)
from gateway.config import Config
from gateway.pool.endpoints import Endpoint
from gateway.pool.fleet import Fleet
from gateway.tasks import background, spawn

log = logging.getLogger("draftgate")

SILENCE = 30.0  # seconds without an update after which a worker is replaced; 4 times that to start
_START_TIMEOUT = 30.0  # seconds that the lead waits for the others before it serves
_ANSWER_TIMEOUT = 1.0  # seconds
_LONGEST_BACKOFF = 30.0  # seconds


class Worker:
    """One run of one worker process."""

    def __init__(
        self, sharing: Sharing, side: str, process: subprocess.Popen[bytes], channel: Channel
    ) -> None:
        self.process = process
        self.channel = channel
        self.latest: WorkerUpdate | None = None
        self.silent = 0.0  # seconds, counted in the lead's ticks so that its own stalls don't count
        self._sharing = sharing
        self._side = side
        self._unsent = sharing.learning.open(side)
        self._config: Config | None = None
        self._endpoints: list[Endpoint] | None = None
        self._loaded = -1

    @property
    def serving(self) -> bool:
        return bool(self.latest and self.latest.serving)

    def update(self, config: Config, endpoints: list[Endpoint], stops: int) -> None:
        if not self.channel.ready:
            return
        learning = self._sharing.learning
        update = LeadUpdate(self._sharing.peers.tell(self._side), list(self._unsent), stops)
        self._unsent.clear()
        if self._config is not config:
            self._config, update.config = config, pickle.dumps(config)
        if self._endpoints != endpoints:
            self._endpoints = update.endpoints = endpoints
        if self._loaded != learning.loaded:
            self._loaded = learning.loaded
            update.snapshot, update.observations = learning.snapshot(), []
        self.channel.send(update)

    async def follow(self, answering: Answering) -> int:
        """Take its updates until it ends. Returns its exit status."""
        sharing = self._sharing
        try:
            while isinstance(update := await self.channel.receive(answering), WorkerUpdate):
                self.latest, self.silent = update, 0.0
                sharing.peers.hear(self._side, {str(self.process.pid): update.presence})
                sharing.learning.hear(self._side, update.observations)
            deadline = time.monotonic() + 5  # for it to write out its logs
            while self.process.poll() is None and time.monotonic() < deadline:
                await asyncio.sleep(0.02)
        finally:
            del sharing.learning.unsent[self._side]
            sharing.peers.hear(self._side, {})
            self.channel.abort()
            self.process.kill()
        return self.process.wait()


class Workers:
    """All of a gateway's workers, as its lead sees them. With one worker, there are no others."""

    def __init__(
        self,
        config: Config,
        sharing: Sharing,
        fleet: Fleet,
        launched: Callable[[], list[Endpoint]],
        own_status: Callable[[], WorkerStatus],
    ) -> None:
        self.config = config
        self._sharing, self._fleet = sharing, fleet
        self._launched, self._own_status = launched, own_status
        self._workers: dict[int, Worker] = {}  # by number; the lead is 1
        self._past_captures: Counter[str] = Counter()  # of workers that have ended
        self._stops = 0
        self._stopping = asyncio.Event()

    @contextlib.asynccontextmanager
    async def running(
        self, app: ASGIApp, address: Sequence[Any], variables: dict[str, str]
    ) -> AsyncIterator[None]:
        """Enter once the others serve `address`. After `stop`, leave once they have drained."""
        server, loop = self.config.server, asyncio.get_running_loop()
        if server.workers == 1:
            yield
            return

        async def answering(topic: str, details: Any) -> Any:
            return await tunnel.answer(app, *details)

        def started() -> bool:
            serving = sum(worker.serving for worker in self._workers.values())
            return serving == server.workers - 1 or self._stops > 0

        self._fleet.on_change.append(partial(loop.call_soon, self._send_updates))
        start = partial(self._start, address, variables)
        numbers = range(2, server.workers + 1)
        supervisors = [
            spawn(partial(self._supervise, number, start, answering)) for number in numbers
        ]
        try:
            async with background(self._tick):
                await _wait_until(started, _START_TIMEOUT)
                yield
                await asyncio.wait(supervisors, timeout=server.drain_timeout + 5)
        finally:
            for supervisor in supervisors:
                supervisor.cancel()
            await asyncio.wait(supervisors)

    def stop(self) -> None:
        """As `HttpServer.stop`, in each of the others."""
        self._stops += 1
        self._stopping.set()
        self._send_updates()

    @property
    def pids(self) -> list[int]:
        """Of the others that serve."""
        return [worker.process.pid for worker in self._workers.values() if worker.serving]

    @property
    def queued(self) -> int:
        return sum(each.queued for each in self._statuses())

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(text for each in self._statuses() for text in each.warnings))

    @property
    def captures(self) -> Counter[str]:
        return sum((Counter(each.captures) for each in self._statuses()), self._past_captures)

    async def catch_up(self) -> None:
        """Have the others report now."""
        await self.ask("report", None)

    def _statuses(self) -> list[WorkerStatus]:
        others = [worker.latest.status for worker in self._workers.values() if worker.latest]
        return [self._own_status(), *others]

    async def ask(self, topic: str, details: object) -> list[Any]:
        """The others' answers, less those that are empty or late."""
        channels = [worker.channel for worker in self._workers.values() if worker.serving]
        asked = [channel.ask(topic, details, _ANSWER_TIMEOUT) for channel in channels]
        return [answer for answer in await asyncio.gather(*asked) if answer]

    def _send_updates(self) -> None:
        for worker in self._workers.values():
            worker.update(self.config, self._launched(), self._stops)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(INTERVAL)
            self._send_updates()
            for number, worker in self._workers.items():
                worker.silent += INTERVAL
                if worker.silent > SILENCE * (1 if worker.serving else 4):
                    log.error("worker %d has been silent for %.0f s", number, worker.silent)
                    worker.silent = 0.0
                    worker.process.kill()

    async def _supervise(
        self, number: int, start: Callable[[int], Awaitable[Worker]], answering: Answering
    ) -> None:
        backoff = 0.0
        while not self._stops:
            worker = self._workers[number] = await start(number)
            try:
                self._send_updates()
                status = await worker.follow(answering)
            finally:
                del self._workers[number]
                self._past_captures.update(worker.latest.status.captures if worker.latest else {})
            if not self._stops:
                backoff = 0.1 if worker.latest else min(2 * backoff + 1, _LONGEST_BACKOFF)
                log.error("worker %d %s, and starts again", number, exit_reason(status))
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._stopping.wait(), backoff)

    async def _start(
        self, address: Sequence[Any], variables: dict[str, str], number: int
    ) -> Worker:
        ours, theirs = socket.socketpair()
        with theirs:
            channel = await Channel.over(ours)
            arguments = map(str, (theirs.fileno(), *address[:2]))
            # -P: a folder named `gateway` in the working directory is not ours. The session is new
            # so that Ctrl-C reaches the lead alone, which passes it on once.
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "gateway.worker", *arguments],
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        return Worker(self._sharing, f"worker {number}", process, channel)


async def _wait_until(condition: Callable[[], bool], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.02)

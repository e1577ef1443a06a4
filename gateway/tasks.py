"""Background work that must not stop silently."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Generic, TypeVar

log = logging.getLogger("draftgate")

BACKLOG_DELAY = 0.02  # seconds; about one step of an engine

T = TypeVar("T")
Job = Callable[[], Awaitable[None]]


def spawn(job: Job) -> asyncio.Task[None]:
    """Run `job` until it returns or is cancelled. If it raises, log that and run it again."""

    async def persist() -> None:
        while True:
            try:
                return await job()
            except Exception:
                log.exception("%s failed, and starts again", getattr(job, "__qualname__", job))
                await asyncio.sleep(1)

    return asyncio.create_task(persist())


@contextlib.asynccontextmanager
async def background(*jobs: Job) -> AsyncIterator[None]:
    tasks = [spawn(job) for job in jobs]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class Backlog(Generic[T]):
    """Hands each item to every job, a moment later and together with the items that follow it.

    A job's code and data then stay in the processor's cache from one item to the next.
    """

    def __init__(self, jobs: Sequence[Callable[[T], None]]) -> None:
        self._jobs = jobs
        self._items: list[T] = []
        self._timer: asyncio.TimerHandle | None = None

    def add(self, item: T, more_coming: bool) -> None:
        self._items.append(item)
        if not more_coming:
            self._work()
        elif not self._timer:
            self._timer = asyncio.get_running_loop().call_later(BACKLOG_DELAY, self._work)

    def _work(self) -> None:
        if self._timer:
            self._timer.cancel()
        items, self._items, self._timer = self._items, [], None
        for job in self._jobs:
            for item in items:
                try:
                    job(item)
                except Exception:
                    log.exception("%s failed", getattr(job, "__qualname__", job))

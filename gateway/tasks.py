"""Background work that must not stop silently."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable

log = logging.getLogger("draftgate")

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

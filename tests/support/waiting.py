import asyncio
import inspect
import time


async def until(condition, timeout=20):
    """Wait for `condition()`, which may be async, to be true, and return its value."""
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        assert time.monotonic() < deadline, f"not true within {timeout} s: {condition}"
        await asyncio.sleep(0.02)


def wait_for(condition, timeout=30):
    """`until`, for tests that are not async."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"not true within {timeout} s: {condition}"
        time.sleep(0.05)
    return value

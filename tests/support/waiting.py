"""Waiting for a condition, never for a fixed time."""

import asyncio
import inspect
import time

TIMEOUT_S = 30
POLL_S = 0.01


async def eventually(condition, timeout_s=TIMEOUT_S):
    """Returns the first true value of `condition()`, which may be async."""
    deadline = time.monotonic() + timeout_s
    while True:
        value = condition()
        if value := (await value if inspect.isawaitable(value) else value):
            return value
        assert time.monotonic() < deadline, f"still false after {timeout_s} s: {condition}"
        await asyncio.sleep(POLL_S)


def wait_until(condition, timeout_s=TIMEOUT_S):
    """`eventually`, for a test that has no event loop."""
    return asyncio.run(eventually(condition, timeout_s))

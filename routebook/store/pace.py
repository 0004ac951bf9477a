"""Shares the event loop: splits long work into short slices, and waits by polling."""

import asyncio
import math
from collections.abc import Callable
from time import perf_counter

_SLICE_S = 0.003
_POLL_S = 0.01


class Pace:
    def __init__(self) -> None:
        self._resumed = perf_counter()

    async def yield_if_due(self, rest: float = 0) -> None:
        """If a slice is over, yield the loop, and sleep for `rest` times the slice's length."""
        if (worked_s := perf_counter() - self._resumed) > _SLICE_S:
            await asyncio.sleep(rest * min(worked_s, 10 * _SLICE_S))
            self._resumed = perf_counter()


async def wait_until(condition: Callable[[], bool], timeout_s: float = math.inf) -> bool:
    """Poll until the condition holds. Return False if the time runs out first."""
    give_up_at = perf_counter() + timeout_s
    while not condition():
        if perf_counter() > give_up_at:
            return False
        await asyncio.sleep(_POLL_S)
    return True

"""Splits long work into short slices, because a coordinator may share the event loop."""

import asyncio
from time import perf_counter

_SLICE_S = 0.003


class Pace:
    def __init__(self) -> None:
        self._resumed = perf_counter()

    async def yield_if_due(self, rest: float = 0) -> None:
        """If a slice is over, yield the loop, and sleep for `rest` times the slice's length."""
        if (worked_s := perf_counter() - self._resumed) > _SLICE_S:
            await asyncio.sleep(rest * min(worked_s, 10 * _SLICE_S))
            self._resumed = perf_counter()

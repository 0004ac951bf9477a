"""Long work in short slices, because a coordinator may share the event loop."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from time import perf_counter

from routebook.broker.bus import Bus, Stored
from routebook.replay.sources import LiveLog
from routebook.store.batches import Chain

_SLICE_S = 0.003
_PAGE_BYTES = 64 * 1024


class Pace:
    def __init__(self) -> None:
        self._resumed = perf_counter()

    async def breathe(self, rest: float = 0) -> None:
        """After each slice, leaves the loop to others for `rest` times a slice's length."""
        if (worked_s := perf_counter() - self._resumed) > _SLICE_S:
            await asyncio.sleep(rest * min(worked_s, 10 * _SLICE_S))
            self._resumed = perf_counter()


class PacedLog(LiveLog):
    """The live log around one task, in pages so small that a walk over it holds up nobody."""

    def __init__(self, bus: Bus, task_id: str, sequence: int | None, rest: float) -> None:
        sequences = {} if sequence is None else {task_id: sequence}
        super().__init__(bus, sequences=sequences, page_bytes=_PAGE_BYTES)
        self._rest = rest

    async def pages(self, after: Chain) -> AsyncGenerator[list[Stored], None]:
        pace = Pace()
        async with aclosing(super().pages(after)) as pages:
            async for page in pages:
                yield page
                await pace.breathe(self._rest)

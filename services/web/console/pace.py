"""Long work in short slices, because a coordinator may share the event loop."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from routebook.broker.bus import Bus, Stored
from routebook.replay.sources import LiveLog
from routebook.store.batches import Chain
from routebook.store.pace import Pace

_PAGE_BYTES = 64 * 1024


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

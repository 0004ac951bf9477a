"""Fills the table from the live log: its end first and for ever, and its past behind that."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing, suppress
from functools import partial
from time import monotonic

from routebook.broker.bus import Bus, Stored, retry_forever
from routebook.broker.consumer import follow
from routebook.schemas.errors import DamagedLog
from routebook.schemas.events import Decided, Erased, Finished, Received, Wiped
from routebook.schemas.limits import MIB
from routebook.services.web.console.pace import Pace
from routebook.services.web.console.revisions import Revisions
from routebook.services.web.console.table import Stretch, TaskTable
from routebook.store.batches import decode_batch

_FIRST_SPAN = 16  # batches
_STRETCH_BYTES = 48 * MIB
_BUSY_TASKS_PER_S = 50
_REST_WHEN_BUSY = 9  # the past then takes a tenth of the loop's time
_CATCH_UP_S = 0.5


class Follower:
    def __init__(self, bus: Bus, on_erasure: Callable[[], None]) -> None:
        self._bus, self._stream, self._on_erasure = bus, bus.names.log_stream, on_erasure
        self.table, self.revisions = TaskTable(), Revisions()
        self.damage: str | None = None
        self._began_at: int | None = None  # the end of the log at the start
        self._unread = 0  # batches before those in the table
        self._position = 0
        self._advanced = asyncio.Event()
        self._busy_until = 0.0

    @property
    def loaded(self) -> float:
        """The share of the past that has been read."""
        if self._began_at is None:
            return 0.0
        return 1 - self._unread / self._began_at if self._unread else 1.0

    @property
    def is_busy(self) -> bool:
        """Whether tasks are coming so fast that a coordinator needs the loop."""
        return monotonic() < self._busy_until

    async def run(self) -> None:
        end = await retry_forever(partial(self._bus.last_sequence, self._stream))
        self._began_at = self._unread = self._position = end
        async with asyncio.TaskGroup() as group:
            group.create_task(self._read_past())
            await self._read_on()

    async def catch_up(self) -> bool:
        """Waits a moment for what is in the log now. False if that did not come."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_CATCH_UP_S):
                end = await self._bus.last_sequence(self._stream)
                while self._position < end:
                    self._advanced.clear()
                    await self._advanced.wait()
                return True
        return False

    async def _read_on(self) -> None:
        pace, table = Pace(), self.table
        second, tasks = 0, 0
        async with aclosing(follow(self._bus, self._stream, self._position)) as pages:
            async for page in pages:
                for stored in page:
                    tasks += self._read(stored, table.newest)
                    self._position = stored.sequence
                    await pace.breathe()
                self._advanced.set()
                if tasks > _BUSY_TASKS_PER_S:
                    self._busy_until = monotonic() + 1
                if second != int(monotonic()):
                    second, tasks = int(monotonic()), 0
                    table.cut()

    async def _read_past(self) -> None:
        """A stream reads only forwards, so the past comes in stretches, the latest first."""
        span = _FIRST_SPAN
        while self._unread:
            after = max(0, self._unread - span)
            stretch, size_bytes = await self._read_stretch(after)
            self.table.prepend(stretch)
            self.table.cut()
            self._unread = after
            span = max(1, min(8 * span, span * _STRETCH_BYTES // max(1, size_bytes)))

    async def _read_stretch(self, after: int) -> tuple[Stretch, int]:
        stretch, size_bytes, pace = Stretch(self.table.codes), 0, Pace()
        async with aclosing(follow(self._bus, self._stream, after)) as pages:
            async for page in pages:
                for stored in page:
                    if stored.sequence <= self._unread:
                        self._read(stored, stretch)
                        size_bytes += len(stored.data)
                        await pace.breathe(_REST_WHEN_BUSY * self.is_busy)
                if page[-1].sequence >= self._unread:
                    break
        return stretch, size_bytes

    def _read(self, stored: Stored, stretch: Stretch) -> int:
        """Returns how many tasks the batch received."""
        received = 0
        try:
            for event in decode_batch(stored.sequence, stored.data).events:
                kind = type(event)
                if kind is Received or kind is Decided or kind is Finished:
                    stretch.take(event)
                    received += kind is Received
                elif kind is Erased or kind is Wiped:
                    self._on_erasure()
                elif kind in Revisions.EVENTS:
                    self.revisions.take(stored.sequence, event)
        except (DamagedLog, OverflowError):
            self.damage = f"Position {stored.sequence} of the log cannot be read."
        return received

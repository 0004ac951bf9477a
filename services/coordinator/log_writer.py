"""Group commit: the events that are queued while one append is in flight become the next."""

import asyncio
import secrets
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import NamedTuple

import msgspec

from routebook.broker.bus import Bus
from routebook.schemas.events import Event, Signed, SnapshotTaken
from routebook.schemas.limits import KIB, MIB
from routebook.store.batches import Chain
from routebook.store.writer import Appender

Effect = Callable[[int], None]  # run after the commit, with the batch's position

_BATCH_BYTES = 512 * KIB
_BACKLOG_BYTES = 8 * MIB
_LINGER_S = 0.01

_encode = msgspec.json.Encoder().encode


class PendingBatch(NamedTuple):
    events: list[Event]
    encoded: list[bytes]
    effects: list[Effect]


class LogWriter:
    def __init__(self, bus: Bus, chain: Chain) -> None:
        self._bus, self.chain = bus, chain
        self.writer = secrets.token_hex(8)  # this leader's name in the log
        self.appender = Appender(bus, chain, self.writer)
        self.emitted = 0  # events queued so far
        self.last_to_sign = 0  # the last position that holds more than a signature
        self._committed = 0
        self._pending: deque[tuple[Event, bytes, Effect | None]] = deque()
        self._pending_bytes = 0
        self._waiters: deque[tuple[int, asyncio.Future[None]]] = deque()
        self._due = asyncio.Event()
        self._linger: asyncio.TimerHandle | None = None
        self._appending = asyncio.Lock()
        self.is_paused = False

    @property
    def is_idle(self) -> bool:
        return self._committed == self.emitted

    def queue(self, event: Event, effect: Effect | None) -> None:
        """Queue an event. One without an effect waits a moment, to share the next disk flush."""
        data = _encode(event)
        self._pending.append((event, data, effect))
        self._pending_bytes += len(data)
        self.emitted += 1
        if effect:
            self._due.set()
        elif not self._linger:
            self._linger = asyncio.get_running_loop().call_later(_LINGER_S, self._lingered)

    async def next_batch(self) -> PendingBatch:
        """Wait until an append is due, and take as many queued events as fit in one message."""
        pending, batch, size_bytes = self._pending, PendingBatch([], [], []), 0
        while not (self._due.is_set() and pending):
            self._due.clear()
            await self._due.wait()
        while pending and (not size_bytes or size_bytes + len(pending[0][1]) <= _BATCH_BYTES):
            event, data, effect = pending.popleft()
            size_bytes += len(data)
            batch.events.append(event)
            batch.encoded.append(data)
            if effect:
                batch.effects.append(effect)
            if isinstance(event, SnapshotTaken):  # it must end its batch
                break
        self._pending_bytes -= size_bytes
        if not pending:
            self._due.clear()
        return batch

    async def append(self, batch: PendingBatch) -> None:
        """Commit the batch. Callers of `committed` resume once this method's caller yields."""
        async with self._appending:
            await self.appender.append(batch.encoded)
        self._committed += len(batch.events)
        if any(not isinstance(event, Signed) for event in batch.events):
            self.last_to_sign = self.chain.position
        while self._waiters and self._waiters[0][0] <= self._committed:
            _, waiter = self._waiters.popleft()
            if not waiter.done():
                waiter.set_result(None)

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Make no append during the block."""
        async with self._appending:
            self.is_paused = True
            try:
                yield
            finally:
                self.is_paused = False

    async def committed(self) -> None:
        if not self.is_idle:
            waiter = asyncio.get_running_loop().create_future()
            self._waiters.append((self.emitted, waiter))
            self._due.set()
            await waiter

    async def wait_for_capacity(self) -> None:
        """Wait while too much is queued."""
        if self._pending_bytes > _BACKLOG_BYTES:
            await self.committed()

    async def confirm_leading(self) -> None:
        """Raise `Deposed` if another coordinator has written to the log."""
        end = await self._bus.last_sequence(self._bus.names.log_stream)
        await self.committed()
        await self.appender.check_last_writer(end)

    def _lingered(self) -> None:
        self._linger = None
        self._due.set()

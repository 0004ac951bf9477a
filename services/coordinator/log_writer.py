"""Steps the machine and commits what it emits, in groups."""

import asyncio
from collections import deque
from collections.abc import Callable

import msgspec

from routebook.broker.bus import Bus
from routebook.routing.decide import Needs
from routebook.routing.inputs import Arrival, Input, Outcome
from routebook.routing.machine import Machine
from routebook.routing.state import State
from routebook.schemas.clock import monotonic_ms, now_ms
from routebook.schemas.events import Adopted, Event, Received, Signed, SnapshotTaken
from routebook.schemas.limits import KIB, MIB
from routebook.store.batches import Chain
from routebook.store.task_index import TaskIndex
from routebook.store.writer import Appender

Effect = Callable[[int], None]  # run after the commit, with the batch's position

_BATCH_BYTES = 512 * KIB
_BACKLOG_BYTES = 8 * MIB
_LINGER_S = 0.01

_encode = msgspec.json.Encoder().encode


class LogWriter:
    """`state` runs ahead of the log, so nothing may leave the process except as an Effect."""

    def __init__(self, bus: Bus, state: State, chain: Chain, index: TaskIndex, writer: str) -> None:
        self.index = index  # of what is committed; `state.used` holds only the ids that are not
        self.bus, self.state, self.chain, self.writer = bus, state, chain, writer
        self.appender = Appender(bus, chain, writer)
        self.machine = Machine(state, now_ms(), monotonic_ms())
        self.effect_of: Callable[[Event], Effect | None] = lambda event: None
        self.on_want: Callable[[str, Needs], None] = lambda task_id, want: None
        self.emitted = 0
        self.last_news = 0  # the last position that holds more than a signature
        self._last_unused = ""  # the id that the index last said is free
        self._committed = 0
        self._pending: deque[tuple[Event, bytes, Effect | None]] = deque()
        self._pending_bytes = 0
        self._waiters: deque[tuple[int, asyncio.Future[None]]] = deque()
        self._due = asyncio.Event()
        self._linger: asyncio.TimerHandle | None = None

    def submit(self, given: Input) -> list[Event]:
        events = self._step(given)
        for event in events:
            data, effect = _encode(event), self.effect_of(event)
            self._pending.append((event, data, effect))
            self._pending_bytes += len(data)
            if effect:
                self._due.set()
        self.emitted += len(events)
        # What nobody waits for lingers a moment, to share the next disk flush.
        if events and not self._linger:
            self._linger = asyncio.get_running_loop().call_later(_LINGER_S, self._lingered)
        for task_id, want in self.machine.take_wants():
            self.on_want(task_id, want)
        return events

    def is_used(self, task_id: str) -> bool:
        """Whether a task or a Result has ever had this id."""
        if task_id in self.state.used or task_id in self.state.tasks:
            return True
        # A task's arrival asks twice. Only a step can use an id, and each step clears this.
        if task_id != self._last_unused and task_id in self.index:
            return True
        self._last_unused = task_id
        return False

    def _step(self, given: Input) -> list[Event]:
        """The machine does no I/O, so it is told in `state.used` of an id that the index knows."""
        used = self.state.used
        task_id = given.task if isinstance(given, Arrival | Outcome) else ""
        is_lent = bool(task_id) and task_id not in used and self.is_used(task_id)
        self._last_unused = ""
        if is_lent:
            used[task_id] = None
        events = self.machine.step(given, now_ms(), monotonic_ms())
        if is_lent:
            del used[task_id]
        return events

    async def committed(self) -> None:
        """Waits until all that has been emitted so far is in the log."""
        if self._committed < self.emitted:
            waiter = asyncio.get_running_loop().create_future()
            self._waiters.append((self.emitted, waiter))
            self._due.set()
            await waiter

    async def confirm_leading(self) -> None:
        """Raises `Deposed`."""
        end = await self.bus.last_sequence(self.bus.names.log_stream)
        await self.committed()
        await self.appender.check_last_writer(end)

    @property
    def is_idle(self) -> bool:
        return self._committed == self.emitted

    async def room(self) -> None:
        if self._pending_bytes > _BACKLOG_BYTES:
            await self.committed()

    async def run(self) -> None:
        """Events made while one append is in flight become the next. Raises `Deposed`."""
        while True:
            await self._due.wait()
            self._due.clear()
            if batch := self._cut():
                self.index.check()  # these events rest on its answers
                await self.appender.append([data for _, data, _ in batch])
                self._after_commit(batch)

    def _lingered(self) -> None:
        self._linger = None
        self._due.set()

    def _cut(self) -> list[tuple[Event, bytes, Effect | None]]:
        batch, size_bytes, pending = [], 0, self._pending
        while pending and (not size_bytes or size_bytes + len(pending[0][1]) <= _BATCH_BYTES):
            batch.append(pending.popleft())
            size_bytes += len(batch[-1][1])
            if isinstance(batch[-1][0], SnapshotTaken):
                break
        self._pending_bytes -= size_bytes
        if pending:
            self._due.set()
        return batch

    def _after_commit(self, batch: list[tuple[Event, bytes, Effect | None]]) -> None:
        self._committed += len(batch)
        events = [event for event, _, _ in batch]
        self.index.apply(events, self.chain)
        for event in events:
            if type(event) is Received or type(event) is Adopted:
                self.state.used.pop(event.task, None)
        if any(not isinstance(event, Signed) for event in events):
            self.last_news = self.chain.position
        for _, _, effect in batch:
            if effect:
                effect(self.chain.position)
        while self._waiters and self._waiters[0][0] <= self._committed:
            _, waiter = self._waiters.popleft()
            if not waiter.done():
                waiter.set_result(None)

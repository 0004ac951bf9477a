"""Publishes Decisions: number n at sequence n of their stream, so each is stored exactly once.

If a foreign message takes a Decision's sequence, the log gives that Decision a new number.
"""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import NamedTuple

import msgspec

from routebook.broker.bulk import ONE_FLUSH_FROM, publish_in_sequence
from routebook.broker.bus import Conflict, Stored, retry_forever
from routebook.broker.consumer import each_message
from routebook.broker.streams import PADDING, pad_stream
from routebook.routing.decisions import decision_of, note_of
from routebook.routing.fold import fold
from routebook.routing.registry import Registry
from routebook.schemas.clock import now_ms
from routebook.schemas.errors import Unreachable
from routebook.schemas.events import Decided, DecisionMoved
from routebook.schemas.subjects import key_of
from routebook.services.coordinator.leader import Leader
from routebook.services.coordinator.log_writer import Effect
from routebook.store.damage import decision_in
from routebook.store.reader import read_log
from routebook.store.states import nearest_state

_WINDOW = 256
_GATHER_S = 0.04
_PENDING_IN_MEMORY = 20_000  # past this they are read from the log again

logger = logging.getLogger("routebook")

_encode = msgspec.json.Encoder().encode


class _Pending(NamedTuple):
    number: int
    event: Decided
    position: int
    registry: Registry  # the revision that was in force

    def is_in(self, message: Stored) -> bool:
        stored, event = decision_in(message), self.event
        logged = event.task, event.attempt, self.position
        return stored is not None and (stored.full_id, stored.attempt, stored.position) == logged


class DecisionPublisher:
    def __init__(self, leader: Leader) -> None:
        self._leader, self._bus, self._state = leader, leader.bus, leader.state
        self._pending: deque[_Pending] = deque(maxlen=_PENDING_IN_MEMORY)
        self._moving: dict[int, _Pending] = {}  # by the number that it had
        self._logged = self._inherited = leader.state.decisions
        self._published: int | None = None  # None: ask the stream
        self._checked: int | None = None  # no Decision up to this number lost its place
        self._takes_batches = False
        self._due = asyncio.Event()
        self._progress = asyncio.Condition()
        self._due.set()

    def publish(self, event: Decided) -> Effect:
        registry = self._state.registry
        return lambda position: self._add(_Pending(event.number, event, position, registry))

    def publish_moved(self, event: DecisionMoved) -> Effect:
        return lambda _: self._add(self._moving.pop(event.was)._replace(number=event.number))

    def _add(self, pending: _Pending) -> None:
        self._pending.append(pending)
        self._logged = pending.number
        self._due.set()

    def recheck(self) -> None:
        """Ask the stream again where it ends. Call this when the server may have lost Decisions."""
        self._published = None
        self._due.set()

    async def published(self, number: int) -> None:
        async with self._progress:
            await self._progress.wait_for(lambda: (self._published or 0) >= number)

    async def wait_for_capacity(self) -> None:
        await self.published(self._logged - _PENDING_IN_MEMORY // 2)

    async def run(self) -> None:
        while True:
            await self._due.wait()
            self._due.clear()
            await retry_forever(self._catch_up)

    async def _catch_up(self) -> None:
        try:
            while True:
                if self._published is None:
                    self._published = await self._find_end()
                done = self._published
                async with self._progress:
                    self._progress.notify_all()
                while self._pending and self._pending[0].number <= done:
                    self._pending.popleft()
                if done >= self._logged:
                    return
                with suppress(Conflict):
                    await self._send_after(done)
        except BaseException:
            self._published = None
            raise

    async def _find_end(self) -> int:
        """Return the last number that needs no publishing, having moved displaced Decisions."""
        stream = await self._bus.info(self._bus.names.decision_stream)
        self._takes_batches = stream["config"].get("allow_atomic", False)
        end = stream["state"]["last_seq"]
        while True:
            last = min(end, self._logged)
            await self._move_displaced(last, end)
            self._checked = last
            if last == min(end, self._logged):
                return last

    async def _move_displaced(self, last: int, end: int) -> None:
        """Check the Decisions up to `last` whose publishing has not been confirmed."""
        displaced: list[_Pending] = []
        if self._checked is not None:
            displaced = await self._displaced(self._checked, last)
        else:  # the previous leader sent one window at a time
            while last > 0 and (found := await self._displaced(max(0, last - _WINDOW), last)):
                displaced, last = found + displaced, last - _WINDOW
        for pending in displaced:
            logger.warning(
                "message %d of %s is foreign, so the Decision with that number is stored later",
                pending.number,
                self._bus.names.decision_stream,
            )
            self._moving[pending.number] = pending
            number = max(self._state.decisions, end) + 1
            self._leader.submit(DecisionMoved(now_ms(), pending.event.task, number, pending.number))
        if displaced:
            await self._leader.committed()

    async def _displaced(self, after: int, last: int) -> list[_Pending]:
        if after >= last:
            return []
        stored: dict[int, Stored] = {}
        async with aclosing(
            each_message(self._bus, self._bus.names.decision_stream, after)
        ) as found:
            async for message in found:
                if message.sequence > last:
                    break
                stored[message.sequence] = message
        displaced = []
        async for pending in self._between(after, last):
            there = stored.get(pending.number)
            # An inherited Decision that is gone has been erased.
            if not (pending.is_in(there) if there else pending.number <= self._inherited):
                displaced.append(pending)
        return displaced

    async def _send_after(self, done: int) -> None:
        """Publish what has been logged. Raises `Conflict` if the stream holds something else."""
        last = self._logged
        group: list[_Pending] = []
        try:
            async with aclosing(self._between(done, last)) as decisions:
                async for pending in decisions:
                    if group and (len(group) == _WINDOW or pending.number != group[-1].number + 1):
                        done, group = await self._send(group, done), []
                    group.append(pending)
            if group:
                done = await self._send(group, done)
            if done < last:
                await self._skip_through(last)
                self._confirm(last)
        except Conflict:
            self._published = None
            raise

    async def _send(self, group: list[_Pending], done: int) -> int:
        """Store Decisions with consecutive numbers, and return the last number."""
        first, last, messages = group[0].number, group[-1].number, []
        if done < first - 1:
            await self._skip_through(first - 1)
        for _, event, position, registry in group:
            decision = decision_of(event, position, registry, await self._reasoning(event))
            messages.append((self._bus.names.decisions(event.route), _encode(decision)))
        atomic = self._takes_batches and len(group) >= ONE_FLUSH_FROM
        await publish_in_sequence(self._bus, messages, first - 1, atomic=atomic)
        self._confirm(last)
        # This is a burst, so wait a moment for the next Decisions to share one flush too.
        if atomic and self._logged - last < _WINDOW:
            await asyncio.sleep(_GATHER_S)
        return last

    def _confirm(self, number: int) -> None:
        self._checked = number
        if self._published is not None:
            self._published = number

    async def _skip_through(self, number: int) -> None:
        """Pass over numbers that belong to no Decision. A rebuilt stream does not have them yet."""
        names = self._bus.names
        if await self._bus.last_sequence(names.decision_stream) < number:
            await pad_stream(self._bus, names.decision_stream, names.decisions(PADDING), number)

    async def _reasoning(self, event: Decided) -> str:
        """Return the LLM's or the strategy's own words, which the log does not hold."""
        names, note = self._bus.names, note_of(event.observed)
        stored = await self._bus.get(names.note_stream, note.sequence) if note else None
        is_ours = stored and stored.subject.startswith(names.notes(key_of(event.task), ""))
        return stored.data.decode(errors="replace") if stored and is_ours else ""

    async def _between(self, after: int, last: int) -> AsyncGenerator[_Pending, None]:
        """Yield the logged Decisions with numbers above `after`, up to `last`."""
        if self._pending and self._pending[0].number <= after + 1:
            superseded = set(self._state.moved_decisions.values())
            for pending in list(self._pending):
                if after < pending.number <= last and pending.number not in superseded:
                    yield pending
        else:
            async with aclosing(self._from_log(after, last)) as decisions:
                async for pending in decisions:
                    yield pending

    async def _from_log(self, after: int, last: int) -> AsyncGenerator[_Pending, None]:
        moves = self._state.moved_decisions
        superseded, start = set(moves.values()), after
        for number in sorted(moves, reverse=True):
            if number > start:
                start = min(start, moves[number] - 1)
        state, chain = await nearest_state(self._bus, lambda snapshot: snapshot.decisions <= start)
        originals: dict[int, _Pending] = {}
        async with aclosing(read_log(self._bus, chain)) as batches:
            async for batch, _ in batches:
                for event in batch.events:
                    fold(state, event)
                    if isinstance(event, Decided):
                        pending = _Pending(event.number, event, batch.position, state.registry)
                    elif isinstance(event, DecisionMoved) and event.was in originals:
                        pending = originals.pop(event.was)._replace(number=event.number)
                    else:
                        continue
                    if pending.number in superseded:
                        originals[pending.number] = pending
                    elif after < pending.number <= last:
                        yield pending
                if state.decisions >= last:
                    return
                state.used.clear()
        raise Unreachable(f"the log cannot be read as far as Decision {last} yet")

"""Erases content, on request and by age. The log says where each task's messages are."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from routebook.broker.bus import Stored, retry_forever
from routebook.schemas.clock import now_ms
from routebook.schemas.errors import NotFound, Refused
from routebook.schemas.events import Decided, Duplicated, Erased, Event, Finished, Received, Wiped
from routebook.schemas.tasks import salvage_conversation
from routebook.services.coordinator.log_writer import Effect, LogWriter
from routebook.services.coordinator.publisher import DecisionPublisher
from routebook.store.batches import Chain, decode_batch
from routebook.store.keys import Keys
from routebook.store.reader import read_log
from routebook.store.results import find_result
from routebook.store.states import nearest_state
from routebook.store.wiping import wipe_task

_AT_ONCE = 16
_SEQUENCES_PER_EVENT = 10_000
_POLL_S = 0.5


@dataclass
class _Traces:
    """Where one task's messages are."""

    sequences: list[int] = field(default_factory=list)
    decisions: list[int] = field(default_factory=list)

    def note(self, event: Event) -> None:
        if isinstance(event, Received | Duplicated):
            self.sequences.append(event.sequence)
        elif isinstance(event, Decided):
            self.decisions.append(event.number)


class Eraser:
    def __init__(
        self, log: LogWriter, keys: Keys, decisions: DecisionPublisher, group: asyncio.TaskGroup
    ) -> None:
        self._log, self._bus, self._state = log, log.bus, log.state
        self._keys, self._decisions, self._group = keys, decisions, group
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._wiped = asyncio.Condition()

    def resume(self) -> None:
        for erased in self._state.erasing.values():
            self.wipe(erased)(0)

    def wipe(self, erased: Erased) -> Effect:
        def start(_: int) -> None:
            self._group.create_task(self._wipe(erased))

        return start

    async def erase_task(self, task_id: str) -> list[str]:
        await self._refuse_if_open(task_id)
        result = await find_result(self._bus, task_id, whole=False)
        start = await self._position_before(result.task_sequence if result else 0)
        found = await self._trace(start, task_id=task_id)
        await self._erase(task_id, found.get(task_id, _Traces()))
        return [task_id]

    async def erase_conversation(self, name: str) -> list[str]:
        found = await self._trace(Chain(), conversation=name)
        if not found:
            raise NotFound("no task belongs to that conversation")
        for task_id in found:
            await self._refuse_if_open(task_id)
        await asyncio.gather(*(self._erase(*entry) for entry in found.items()))
        return list(found)

    async def run(self) -> None:
        """Trails the log by `content_retention`, and erases each task that ended there."""
        await self._await_age(0)
        stream = await retry_forever(lambda: self._bus.info(self._bus.names.task_stream))
        oldest_kept = stream["state"]["first_seq"]
        start = await retry_forever(lambda: self._position_before(oldest_kept))
        open_then: dict[str, _Traces] = {}
        async with aclosing(read_log(self._bus, start, follow=True)) as batches:
            async for batch, _ in batches:
                for event in batch.events:
                    if isinstance(event, Received) and event.sequence >= oldest_kept:
                        open_then[event.task] = _Traces()
                    if not isinstance(event, Received | Duplicated | Decided | Finished):
                        continue
                    traces = open_then.get(event.task) or _Traces()
                    traces.note(event)
                    if isinstance(event, Finished):
                        open_then.pop(event.task, None)
                    if traces.sequences and event.task not in open_then:
                        await self._await_age(event.at)
                        await self._age_out(event.task, traces)

    async def _await_age(self, time_ms: int) -> None:
        while True:
            kept_ms = self._state.registry.settings.storage.content_retention_ms
            if kept_ms is not None and time_ms + kept_ms <= now_ms():
                return
            await asyncio.sleep(_POLL_S)

    async def _age_out(self, task_id: str, traces: _Traces) -> None:
        stream, last = self._bus.names.task_stream, traces.sequences[-1]
        is_there = await retry_forever(lambda: self._bus.get(stream, last))  # if not, erased before
        if is_there and task_id not in self._state.tasks:
            async with self._wiped:
                await self._wiped.wait_for(lambda: len(self._state.erasing) < _AT_ONCE)
            await self._log_erasure(task_id, traces, "retention")

    async def _erase(self, task_id: str, traces: _Traces) -> None:
        await self._log_erasure(task_id, traces, "request")
        await self._await_wiped(task_id)

    async def _log_erasure(
        self, task_id: str, traces: _Traces, reason: Literal["request", "retention"]
    ) -> None:
        for start in range(0, len(traces.sequences) or 1, _SEQUENCES_PER_EVENT):
            await self._await_wiped(task_id)
            sequences = tuple(traces.sequences[start : start + _SEQUENCES_PER_EVENT])
            self._log.submit(Erased(now_ms(), task_id, sequences, tuple(traces.decisions), reason))

    async def _await_wiped(self, task_id: str) -> None:
        async with self._wiped:
            await self._wiped.wait_for(lambda: task_id not in self._state.erasing)

    async def _wipe(self, erased: Erased) -> None:
        await self._decisions.published(max(erased.decisions, default=0))
        async with self._slots:
            await retry_forever(lambda: wipe_task(self._bus, erased))
        self._log.submit(Wiped(now_ms(), erased.task))
        async with self._wiped:
            self._wiped.notify_all()

    async def _refuse_if_open(self, task_id: str) -> None:
        if task_id in self._state.tasks and not await find_result(self._bus, task_id, whole=False):
            raise Refused(f"the task {task_id!r} is still open; wait for it, or cancel it first")
        while task_id in self._state.tasks:  # its Result is stored, and about to be read
            await asyncio.sleep(0.01)

    async def _position_before(self, task_sequence: int) -> Chain:
        return (await nearest_state(self._bus, lambda s: s.tasks_read < task_sequence))[1]

    async def _trace(
        self, start: Chain, *, task_id: str = "", conversation: str = ""
    ) -> dict[str, _Traces]:
        """Finds one task, or each turn of a conversation."""
        await self._log.committed()
        found = {task_id: _Traces()} if task_id else {}
        digest = self._keys.conversation(conversation)
        needle = msgspec.json.encode(task_id or digest)
        unfinished: set[str] = set()
        async for stored in self._log_from(start):
            data = stored.data
            may_matter = unfinished or needle in data or b'"Duplicated"' in data
            if not (may_matter or (conversation and _has_invalid_task(data))):
                continue
            for event in _events(stored):
                if isinstance(event, Received) and conversation:
                    if await self._is_turn(event, conversation, digest):
                        found[event.task] = _Traces()
                        unfinished.add(event.task)
                elif isinstance(event, Finished):
                    unfinished.discard(event.task)
                if isinstance(event, Received | Duplicated | Decided) and event.task in found:
                    found[event.task].note(event)
        return found

    async def _is_turn(self, event: Received, conversation: str, digest: str) -> bool:
        if event.request:
            return event.request.conversation == digest
        # The log knows nothing of an invalid task's fields, but its message may still name one.
        message = await retry_forever(
            lambda: self._bus.get(self._bus.names.task_stream, event.sequence)
        )
        return message is not None and salvage_conversation(message.data) == conversation

    async def _log_from(self, start: Chain) -> AsyncGenerator[Stored, None]:
        async with aclosing(read_log(self._bus, start)) as batches:
            async for _, stored in batches:
                yield stored


def _has_invalid_task(batch: bytes) -> bool:
    return batch.count(b'"type":"Received"') > batch.count(b'"request":{')


def _events(stored: Stored) -> list[Event]:
    return decode_batch(stored.sequence, stored.data).events

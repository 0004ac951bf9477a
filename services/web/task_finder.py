"""Finds a task by its id, whether it is still unread, open or finished."""

import asyncio
import codecs
from collections import OrderedDict
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass

import msgspec

from routebook.broker.bus import Bus, Stored
from routebook.broker.consumer import scan
from routebook.client.archived import is_archived_error
from routebook.schemas.messages import HoldReason, Result
from routebook.schemas.subjects import full_id
from routebook.schemas.tasks import WithId
from routebook.services.web.state_projection import StateProjection
from routebook.store.results import find_result

_FEW_MESSAGES = 16  # messages that are quicker to ask for one by one than through a consumer


_decode_id = msgspec.json.Decoder(WithId).decode


@dataclass
class FoundTask:
    sequence: int  # in the task stream; 0 if the task was erased
    started_at: int  # when a dispatcher took it; 0 if none has it
    result: Result | None


class TaskFinder:
    def __init__(self, bus: Bus, projection: StateProjection, producer: str | None) -> None:
        """With a `producer`, ids are that producer's own, and no other producer's task is found."""
        self._bus, self._projection, self._producer = bus, projection, producer
        # The ids and sequences of the tasks that no coordinator has read yet.
        self._unread = OrderedDict[str, int]()
        self._indexed = 0
        self._indexing = asyncio.Lock()

    async def find(self, task_id: str) -> FoundTask | None:
        """Look for an unread, then an open, then a finished task, so that none slips past."""
        task_id = full_id(self._producer, task_id)
        unread = await self._find_unread(task_id)
        opened = self._projection.state.tasks.get(task_id)
        if result := await find_result(self._bus, task_id):
            return FoundTask(result.task_sequence, 0, result)
        if opened:
            return FoundTask(opened.sequence, opened.started_at, None)
        return FoundTask(unread, 0, None) if unread else None

    def hold_of(self, task_id: str) -> HoldReason | None:
        """Return why the task, or a child of it, is held for a reviewer, if it is."""
        tasks = self._projection.state.tasks
        task = tasks.get(full_id(self._producer, task_id))
        children = task.split.children if task and task.split else ()
        family = (task, *(tasks.get(child.task) for child in children))
        return next((each.hold.reason for each in family if each and each.hold), None)

    def raise_if_archived(self, task_id: str) -> None:
        if self._projection.index.is_archived(full_id(self._producer, task_id)):
            raise is_archived_error(task_id)

    async def message(self, found: FoundTask) -> Stored | None:
        """Return the task's message, unless it has been erased."""
        if not found.sequence:
            return None
        return await self._bus.get(self._bus.names.task_stream, found.sequence)

    async def _find_unread(self, task_id: str) -> int:
        state = await self._projection.current()
        end = await self._bus.last_sequence(self._bus.names.task_stream)
        async with self._indexing:
            if (after := max(self._indexed, state.tasks_read)) < end:
                async with aclosing(self._messages(after, end)) as pages:
                    async for page in pages:
                        for stored in page:
                            self._index(stored)
            while self._unread and next(iter(self._unread.values())) <= state.tasks_read:
                self._unread.popitem(last=False)
            return self._unread.get(task_id, 0)

    def _index(self, stored: Stored) -> None:
        with suppress(ValueError, msgspec.DecodeError, RecursionError):
            task_id = _decode_id(stored.data.removeprefix(codecs.BOM_UTF8)).id
            _, sender = self._bus.names.split_sender(stored.subject)
            self._unread.setdefault(sender.full_id(task_id) if sender else task_id, stored.sequence)
        self._indexed = stored.sequence

    async def _messages(self, after: int, end: int) -> AsyncGenerator[list[Stored], None]:
        bus, stream = self._bus, self._bus.names.task_stream
        if end - after <= _FEW_MESSAGES:
            found = await asyncio.gather(*(bus.get(stream, at + 1) for at in range(after, end)))
            yield [stored for stored in found if stored]
            return
        async with aclosing(scan(bus, stream, after)) as pages:
            async for page in pages:
                yield page

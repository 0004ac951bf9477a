"""Finds an A2A task in NATS. It is a row of turns, each of them one Routebook task.

The ids follow from the first message, so the front door needs no store of its own, and a message
that is sent twice is published under one id, which runs once.
"""

import asyncio
import hashlib
import re
import uuid
from collections import OrderedDict
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from urllib.parse import unquote

from routebook.agents.answers import INTERRUPTED
from routebook.broker.bus import Bus, Stored
from routebook.broker.consumer import scan
from routebook.routing.state import State
from routebook.schemas.messages import Result, Task
from routebook.schemas.tasks import InvalidTask, parse_task
from routebook.services.web.state_projection import StateProjection
from routebook.store.results import find_result, store_note

MESSAGE_ID_HEADER = "routebook-message-id"
MOST_TURNS = 100

_ABANDONED = "abandoned"
_FEW = 16  # messages that are quicker to ask for one by one than through a consumer

_is_ours = re.compile(r"a2a-[0-9a-f]{24}").fullmatch
_leading_id = re.compile(rb'\{"id":"(a2a-[0-9a-f-]{24,30})"').match


def first_ids(message_id: str, context_id: str) -> tuple[str, str]:
    """The task's id and its context's. A context scopes the ids of its messages."""
    context_id = context_id or str(uuid.uuid5(uuid.NAMESPACE_OID, message_id))
    digest = hashlib.sha256(f"{len(context_id)} {context_id}{message_id}".encode())
    return f"a2a-{digest.hexdigest()[:24]}", context_id


def turn_id(task_id: str, number: int) -> str:
    return task_id if number == 1 else f"{task_id}-{number}"


@dataclass
class Turn:
    id: str
    number: int
    message_id: str
    task: Task
    received_at: int
    started_at: int = 0  # when a dispatcher took it, if one has
    result: Result | None = None
    abandoned_at: int = 0  # when the caller canceled instead of answering its question

    @property
    def asks(self) -> bool:
        return bool(self.result and self.result.status in INTERRUPTED and not self.abandoned_at)


class Erased(Exception):
    """The task's latest turn has been erased."""


class Turns:
    def __init__(self, bus: Bus, mirror: StateProjection) -> None:
        self._bus, self._mirror = bus, mirror
        # An index of the task stream past what a coordinator has read.
        self._unread = OrderedDict[str, int]()
        self._indexed = 0
        self._indexing = asyncio.Lock()

    async def of(self, task_id: str) -> list[Turn]:
        """Empty if there is no such task. Earlier turns that were erased are left out."""
        turns: list[Turn] = []
        if not _is_ours(task_id):
            return turns
        await self._mirror.current()
        erased = False
        for number in range(1, MOST_TURNS + 1):
            try:
                turn = await self.one(task_id, number)
            except Erased:
                erased = True
                continue
            if turn is None:
                break
            erased = False
            turns.append(turn)
            if not turn.asks:
                break
        if erased:
            raise Erased
        if turns and turns[-1].asks:
            names = self._bus.names
            subject = names.notes(turns[-1].id, _ABANDONED)
            if note := await self._bus.get(names.note_stream, subject):
                turns[-1].abandoned_at = note.time_ms
        return turns

    async def one(self, task_id: str, number: int) -> Turn | None:
        name, state = turn_id(task_id, number), self._mirror.state
        # In the order of a task's life, so that it cannot slip from one place to the next unseen.
        unread = await self._find_unread(name, state)
        opened = state.tasks.get(name)
        result = await find_result(self._bus, name)
        if result and result.status == "erased":
            raise Erased
        sequence = result.task_sequence if result else opened.sequence if opened else unread
        if not sequence:
            return None
        if not (stored := await self._bus.get(self._bus.names.task_stream, sequence)):
            raise Erased
        try:
            task = parse_task(stored.data)
        except InvalidTask:  # published under this id by some other client
            raise Erased from None
        message_id = unquote((stored.headers or {}).get(MESSAGE_ID_HEADER, name))
        started_at = opened.started_at if opened else 0
        return Turn(name, number, message_id, task, stored.time_ms, started_at, result)

    async def abandon(self, turn: Turn) -> None:
        """The turn has its Result, so the coordinator has nothing to cancel. A note says it."""
        await store_note(self._bus, turn.id, _ABANDONED, b"{}")

    async def _find_unread(self, name: str, state: State) -> int:
        end = await self._bus.last_sequence(self._bus.names.task_stream)
        async with self._indexing:
            if (after := max(self._indexed, state.tasks_read)) < end:
                async with aclosing(self._messages(after, end)) as pages:
                    async for page in pages:
                        for stored in page:
                            if found := _leading_id(stored.data):
                                self._unread.setdefault(found[1].decode(), stored.sequence)
                            self._indexed = stored.sequence
            while self._unread and next(iter(self._unread.values())) <= state.tasks_read:
                self._unread.popitem(last=False)
            return self._unread.get(name, 0)

    async def _messages(self, after: int, end: int) -> AsyncGenerator[list[Stored], None]:
        bus, stream = self._bus, self._bus.names.task_stream
        if end - after <= _FEW:
            found = await asyncio.gather(*(bus.get(stream, at + 1) for at in range(after, end)))
            yield [stored for stored in found if stored]
            return
        async with aclosing(scan(bus, stream, after)) as pages:
            async for page in pages:
                yield page

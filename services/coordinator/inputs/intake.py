"""Reads the task and result streams, each from where the log says that it has been read."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from itertools import islice

from msgspec.structs import replace

from routebook.broker.bus import Stored
from routebook.broker.consumer import follow, scan
from routebook.routing.inputs import Arrival, Outcome, Reread
from routebook.routing.requests import request_of, with_names_of
from routebook.schemas.clock import now_ms
from routebook.schemas.events import Closed
from routebook.schemas.subjects import full_id, id_of_message, split_id
from routebook.schemas.tasks import InvalidTask, parse_task, salvage_user_id
from routebook.services.coordinator.contents import Contents
from routebook.services.coordinator.effects.children import origin_of
from routebook.services.coordinator.inputs.admission import AdmissionControl
from routebook.services.coordinator.leader import Leader
from routebook.store.keys import Keys
from routebook.store.results import result_head_in

_REREAD_S = 0.1
_YIELD_EVERY_S = 0.05  # a page of costly tasks must not keep the leader from answering its standbys

logger = logging.getLogger("routebook")


class Intake:
    def __init__(
        self, leader: Leader, keys: Keys, contents: Contents, admission: AdmissionControl
    ) -> None:
        self._leader, self._bus, self._state = leader, leader.bus, leader.state
        self._keys, self._contents, self._admission = keys, contents, admission

    async def catch_up(self) -> None:
        """Read the stored Results before any new task, so that no task with a Result can run.

        After a repair, the tasks that the log had lost come first, to be matched with theirs.
        """
        bus, state = self._bus, self._state
        if state.tasks_read < state.in_doubt_through:
            async with aclosing(scan(bus, bus.names.task_stream, state.tasks_read)) as pages:
                async for page in pages:
                    await self._take_tasks(
                        [m for m in page if m.sequence <= state.in_doubt_through]
                    )
                    if page[-1].sequence >= state.in_doubt_through:
                        break
        async with aclosing(scan(bus, bus.names.result_stream, state.results_read)) as pages:
            async for page in pages:
                await self._take_results(page)
        for task_id, task in list(state.tasks.items()) if state.in_doubt_through else ():
            if task.closed == ("unknown", "log_lost"):
                self._leader.submit(Closed(now_ms(), task_id, *task.closed))

    async def read_tasks(self, wait_for_capacity: Callable[[], Awaitable[None]]) -> None:
        """Read tasks for ever. They stay in their stream while `wait_for_capacity` waits."""
        pages = follow(self._bus, self._bus.names.task_stream, self._state.tasks_read)
        async with aclosing(pages):
            async for page in pages:
                await self._take_tasks(page)
                await wait_for_capacity()
                await asyncio.sleep(0)

    async def read_results(self) -> None:
        pages = follow(self._bus, self._bus.names.result_stream, self._state.results_read)
        async with aclosing(pages):
            async for page in pages:
                await self._take_results(page)

    async def _take_tasks(self, page: list[Stored]) -> None:
        since, state = time.monotonic(), self._state
        for message in page:
            if message.sequence > state.tasks_read + 1:
                logger.warning(
                    "messages %d to %d of the task stream are gone unread; see `routebook verify`",
                    *(state.tasks_read + 1, message.sequence - 1),
                )
            self._leader.submit(self._arrival(message))
            if time.monotonic() - since > _YIELD_EVERY_S:
                await asyncio.sleep(0)
                since = time.monotonic()
        self._admission.spend(_size_bytes(page), tasks=len(page))
        await self._leader.log.wait_for_capacity()

    async def _take_results(self, page: list[Stored]) -> None:
        for message in page:
            if outcome := self._outcome(message):
                self._leader.submit(outcome)
        self._admission.spend(_size_bytes(page))
        await self._leader.log.wait_for_capacity()

    async def reread_requests(self) -> None:
        """Read again each undecided task that names something which was unknown when it came.

        Such a name is the sender's own text, so the log does not hold it.
        """
        waiting = self._leader.machine.lifecycle.to_reread
        while True:
            await asyncio.sleep(0 if waiting else _REREAD_S)
            for task_id in list(islice(waiting, 100)):
                if not (task := self._state.tasks.get(task_id)):
                    continue
                request, content = task.request, await self._contents.task(task.sequence)
                if content:
                    request = with_names_of(request, content, self._state.registry)
                self._leader.submit(Reread(task_id, request))

    def _arrival(self, message: Stored) -> Arrival:
        names, registry, request = self._bus.names, self._state.registry, None
        _, sender = names.split_sender(message.subject)
        sequence, time_ms = message.sequence, message.time_ms
        origin = origin_of(message, self._keys) if message.headers else None
        child_id = origin.child_id(self._keys) if origin else None
        try:
            task = parse_task(message.data)
        except InvalidTask as error:
            task_id = child_id or id_of_message(error.task_id, sequence, time_ms, sender)
            user_id = salvage_user_id(message.data)
        else:
            user_id = task.user_id
            task_id = child_id or id_of_message(task.id, sequence, time_ms, sender)
            route = names.route_of(message.subject)
            if route in registry.routes and task_id not in self._leader.used_ids:
                conversation = task.conversation and self._keys.conversation(
                    full_id(split_id(task_id)[0], task.conversation)
                )
                request = request_of(task, route, registry, conversation)
                self._contents.keep(message, task)
        digest, producer = self._keys.digest(task_id, message.data), sender and sender.name
        user = user_id and self._keys.user(full_id(split_id(task_id)[0], user_id))
        found = Arrival(task_id, sequence, time_ms, digest, request, producer, user)
        if origin:
            request = request and replace(request, is_child=True)
            return replace(found, request=request, parent=origin.parent, part=origin.part)
        return found

    def _outcome(self, message: Stored) -> Outcome | None:
        if not (head := result_head_in(self._bus.names, message)):
            logger.warning("message %d of the result stream is not a Result", message.sequence)
            return None
        if task := self._state.tasks.get(head.task_id):
            self._contents.drop(task.sequence)
        remote = head.remote if head.remote and head.remote.fits_in_log else None
        digest = self._keys.digest(head.task_id, message.data)
        code = head.error.code if head.error else None
        return Outcome(head.task_id, message.sequence, digest, head.status, remote, code)


def _size_bytes(page: list[Stored]) -> int:
    return sum([len(message.data) for message in page])

"""The asynchronous client."""

import asyncio
import inspect
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from typing import Unpack

import msgspec
from nats.aio.msg import Msg

from routebook.broker.bus import Bus, Stored
from routebook.broker.connection import NatsSettings, open_bus
from routebook.client.archived import raise_if_archived
from routebook.client.controls import Controls
from routebook.client.feeds import Feeds, Since
from routebook.client.outgoing import Outgoing, TaskFields, TaskLike, check_route_name, prepare
from routebook.client.publishing import Trace
from routebook.client.waiting import Waiters
from routebook.schemas.errors import DamagedLog, IdConflict, InvalidInput, TimedOut
from routebook.schemas.messages import Decision, Progress, Result, decode_decision
from routebook.schemas.subjects import key_of
from routebook.schemas.tasks import check_id, task_sha256
from routebook.store.late_answers import find_late_answer
from routebook.store.results import decode_result, find_result, whole_result

logger = logging.getLogger("routebook")

_decode_progress = msgspec.json.Decoder(Progress).decode


@asynccontextmanager
async def open_client(settings: NatsSettings) -> AsyncIterator["Client"]:
    async with open_bus(settings) as bus, aclosing(Client(bus)) as client:
        yield client


class Client(Controls):
    """One connection to one Routebook. Any number of coroutines may share it."""

    def __init__(self, bus: Bus) -> None:
        super().__init__(bus)
        self._waiters = Waiters(bus)
        self._feeds = Feeds(bus)

    async def aclose(self) -> None:
        await self._waiters.close()
        await self._feeds.close()

    async def ask(
        self,
        task: TaskLike = None,
        *,
        route: str | None = None,
        timeout: float | None = None,
        on_progress: Callable[[Progress], object] | None = None,
        trace: Trace = None,
        **fields: Unpack[TaskFields],
    ) -> Result:
        """Publish a task and return its Result, whatever its status.

        If the id has been used, this returns that task's Result, or raises IdConflict if that task
        had other content. After `timeout` seconds it raises TimedOut, and the task goes on.
        """
        outgoing = prepare(task, route, fields)
        if on_progress is None:
            return await self._wait(outgoing.task_id, timeout, outgoing, trace)
        async with self._subscribed_to_progress(outgoing.task_id, on_progress):
            return await self._wait(outgoing.task_id, timeout, outgoing, trace)

    async def publish(
        self,
        task: TaskLike = None,
        *,
        route: str | None = None,
        timeout: float | None = None,
        trace: Trace = None,
        **fields: Unpack[TaskFields],
    ) -> str:
        """Publish a task, and return its id once NATS has stored it."""
        outgoing = prepare(task, route, fields)
        try:
            async with asyncio.timeout(_checked(timeout)):
                await self._publisher.publish(outgoing, trace)
        except TimeoutError:
            raise _timed_out(outgoing.task_id, timeout, stored=False) from None
        return outgoing.task_id

    async def result(self, task_id: str, *, timeout: float | None = None) -> Result:
        """Wait for a task's Result, or return the stored one. With `timeout=0` it does not wait."""
        check_id(task_id)
        if timeout != 0:
            return await self._wait(task_id, timeout)
        if result := await find_result(self._bus, task_id):
            return result
        await raise_if_archived(self._bus, task_id)
        await self._waiters.raise_if_lost(key_of(task_id))
        raise _timed_out(task_id, timeout, stored=None)

    async def late_answer(self, task_id: str) -> Result | None:
        """Return an answer that came after its task had ended without one, such as `unknown`."""
        return await find_late_answer(self._bus, check_id(task_id))

    async def progress(self, task_id: str) -> AsyncGenerator[Progress, None]:
        """Yield what the agent streams from now on, until the task ends."""
        received: asyncio.Queue[Progress | None] = asyncio.Queue()
        async with self._subscribed_to_progress(check_id(task_id), received.put_nowait):
            finished = asyncio.create_task(self.result(task_id))
            finished.add_done_callback(lambda _: received.put_nowait(None))
            try:
                while progress := await received.get():
                    yield progress
                await finished
            finally:
                finished.cancel()

    def decisions(
        self,
        durable: str | None = None,
        *,
        route: str | None = None,
        since: Since = None,
        count: int | None = None,
    ) -> AsyncGenerator[Decision, None]:
        """Yield every stored Decision (or those `since` a time), then each new one, up to `count`.

        Under a `durable` name NATS keeps the position. A Decision counts as handled once the loop
        asks for the next, so the last one before a crash or a `break` is delivered again.
        """

        async def decode(message: Stored) -> Decision:
            decision = decode_decision(message.data)
            if not (decision.task_id and message.subject == names.decisions(decision.route)):
                raise ValueError
            return decision

        names = self._bus.names
        subject = names.decisions(check_route_name(route)) if route else None
        return self._feeds.read(names.decision_stream, subject, decode, durable, since, count)

    def results(
        self, durable: str | None = None, *, since: Since = None, count: int | None = None
    ) -> AsyncGenerator[Result, None]:
        """Like `decisions`, for Results. Erased ones are left out."""

        async def decode(message: Stored) -> Result | None:
            result = await self._whole(message.data)
            if not message.subject.endswith(key_of(result.task_id)):
                raise ValueError
            return None if result.status == "erased" else result

        return self._feeds.read(self._bus.names.result_stream, None, decode, durable, since, count)

    async def _wait(
        self, task_id: str, timeout: float | None, new: Outgoing | None = None, trace: Trace = None
    ) -> Result:
        key, stored = key_of(task_id), False if new else None
        future = await self._waiters.add(key, None if new and new.id_is_new else task_id)
        try:
            async with asyncio.timeout(_checked(timeout)):
                if new:
                    await self._publisher.publish(new, trace)
                    stored = True
                    self._waiters.mark_accepted(key)
                if not future.done() and not (new and new.id_is_new):
                    await self._waiters.look_up(key)
                result = await self._whole(await future)
        except TimeoutError:
            raise _timed_out(task_id, timeout, stored) from None
        finally:
            await self._waiters.remove(key, future)
        if new and not new.id_is_new:
            _check_same_task(new, result)
        return result

    async def _whole(self, data: bytes) -> Result:
        try:
            return await whole_result(self._bus, data)
        except DamagedLog:
            latest = await find_result(self._bus, decode_result(data).task_id, whole=False)
            if latest and latest.status == "erased":  # it was erased after its message was read
                return latest
            raise

    def _subscribed_to_progress(
        self, task_id: str, handle: Callable[[Progress], object]
    ) -> AbstractAsyncContextManager[object]:
        async def on_message(message: Msg) -> None:
            try:
                if inspect.isawaitable(handling := handle(_decode_progress(message.data))):
                    await handling
            except Exception:
                logger.exception("progress was dropped")

        return self._bus.listening(self._bus.names.progress(key_of(task_id)), on_message)


def _checked(timeout: float | None) -> float | None:
    if not isinstance(timeout, int | float | None):
        raise InvalidInput(f"timeout is {timeout!r}; give a number of seconds, or None")
    return timeout


def _check_same_task(task: Outgoing, result: Result) -> None:
    if result.task_sha256 is None and result.status != "invalid":
        return  # erased, so there is nothing to compare
    if result.task_sha256 != task_sha256(task.task, task.route):
        error = IdConflict(
            f"the id {task.task_id!r} was used for a task with other content or another route, "
            "so this one did not run; give it a new id"
        )
        error.task_id = task.task_id
        raise error


def _timed_out(task_id: str, timeout: float | None, stored: bool | None) -> TimedOut:
    error = TimedOut(
        f"the task {task_id!r} has no Result{f' after {timeout:g} s' if timeout else ''}; "
        + {
            True: "it goes on, and its Result can be fetched later",
            False: "NATS has not confirmed it, so send it again only under the same id",
            None: "it is still open, or the id is wrong",
        }[stored]
    )
    error.task_id = task_id
    return error

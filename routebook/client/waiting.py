"""Waits for Results.

The server repeats each Result on `stored.<key>` once it is in the stream. That is fast but not
certain, so the stream itself is asked as well: at a slow pace, and in full after a reconnect.
A wait ends with an error if the task or its Result turns out to have been deleted.
"""

import asyncio
import time
from collections.abc import Collection, Iterable
from contextlib import AsyncExitStack, suppress
from itertools import islice

import msgspec
from nats.aio.msg import Msg

from routebook.broker.bus import Bus, Denied, NoStream, abandon
from routebook.client.archived import archived_among, is_archived_error
from routebook.client.publishing import never_run
from routebook.schemas.errors import DamagedLog, Refused, RoutebookError, Unreachable
from routebook.schemas.messages import Status
from routebook.schemas.subjects import key_of
from routebook.store.results import find_result_message

# One subscription to all Results is cheaper than many, but hears other clients' Results too.
_OWN_SUBSCRIPTIONS = 16
_TICK_S = 0.1
_SWEEP_S = 2.0
_LOSS_CHECK_SHARE = 0.02  # the largest share of time spent looking for lost tasks
_LOOKUPS = 100  # at once, and in one sweep


class _WithIdAndStatus(msgspec.Struct, gc=False):
    task_id: str
    status: Status


_decode_head = msgspec.json.Decoder(_WithIdAndStatus).decode


class Waiters:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._prefix_length = len(bus.names.stored(""))
        self._futures: dict[str, list[asyncio.Future[bytes]]] = {}  # by key
        self._is_awaited = asyncio.Event()  # while there is a future; an idle client sets no timer
        self._subscriptions: dict[str, AsyncExitStack] = {}  # by key, or "*"
        self._unasked: dict[str, str] = {}  # ids that may be archived, by key
        self._must_poll = False  # this NATS user may not subscribe
        self._accepted: set[str] = set()  # keys of tasks that this client has published
        self._loss_check = asyncio.create_task(self._check_for_losses())
        self._sweeper = asyncio.create_task(self._sweep_forever())

    async def add(self, key: str, task_id: str | None = None) -> asyncio.Future[bytes]:
        """Return a future for the Result's message. The caller must `remove` it.

        Give `task_id` if that id may have been used before.
        """
        future: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        if not (self._must_poll or "*" in self._subscriptions or key in self._subscriptions):
            await self._subscribe(key if len(self._subscriptions) < _OWN_SUBSCRIPTIONS else "*")
        self._futures.setdefault(key, []).append(future)
        self._is_awaited.set()
        if task_id:
            self._unasked[key] = task_id
        return future

    async def remove(self, key: str, future: asyncio.Future[bytes]) -> None:
        abandon([future])
        self._futures[key].remove(future)
        if not self._futures[key]:
            del self._futures[key]
            if not self._futures:
                self._is_awaited.clear()
            self._accepted.discard(key)
            self._unasked.pop(key, None)
            if key in self._subscriptions:
                await self._subscriptions.pop(key).aclose()
            if not self._futures and "*" in self._subscriptions:
                await self._subscriptions.pop("*").aclose()

    def mark_accepted(self, key: str) -> None:
        self._accepted.add(key)

    async def raise_if_lost(self, key: str) -> None:
        """Raise `DamagedLog` if the task can never get a Result.

        This is for a caller that polls.
        """
        if (cause := (await self._causes_of_loss([key])).get(key)) and not (
            await find_result_message(self._bus, key)
        ):
            raise _lost(cause)

    async def look_up(self, key: str) -> None:
        """Look in the stream for a Result that may have come before the subscription."""
        try:
            await self._fetch(key)
        except NoStream:
            raise never_run(self._bus) from None
        except Unreachable:
            pass  # a later sweep asks again

    async def close(self) -> None:
        self._sweeper.cancel()
        self._loss_check.cancel()
        for key in self._futures:
            self._settle(key, Unreachable("the client was closed; the task goes on"))
        await asyncio.wait([self._sweeper, self._loss_check])

    async def _fetch(self, key: str) -> None:
        if stored := await find_result_message(self._bus, key):
            self._settle(key, stored.data)

    async def _subscribe(self, key: str) -> None:
        subject, stack = self._bus.names.stored(key), AsyncExitStack()
        denial: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        denial.add_done_callback(self._on_denial)
        await stack.enter_async_context(self._bus.receiving(subject, self._on_stored))
        stack.enter_context(self._bus.failing_if_denied(subject, denial))
        if key in self._subscriptions:  # another caller came in between
            await stack.aclose()
        else:
            self._subscriptions[key] = stack

    def _on_denial(self, denial: asyncio.Future[None]) -> None:
        self._must_poll = bool(denial.exception())

    def _on_stored(self, message: Msg) -> None:
        key = message.subject[self._prefix_length :]
        if key in self._futures and _is_result(key, message.data):
            self._settle(key, message.data)

    def _settle(self, key: str, outcome: bytes | RoutebookError) -> None:
        for future in self._futures.get(key, ()):
            if future.done():
                continue
            if isinstance(outcome, bytes):
                future.set_result(outcome)
            else:
                future.set_exception(outcome)

    async def _sweep_forever(self) -> None:
        reconnects, swept_at = self._bus.reconnects, time.monotonic()
        while True:
            await self._is_awaited.wait()
            await asyncio.sleep(_TICK_S)
            with suppress(Unreachable):
                if (seen := self._bus.reconnects) != reconnects or self._must_poll:
                    await self._sweep(list(self._futures))
                    reconnects = seen
                elif time.monotonic() - swept_at > _SWEEP_S:
                    swept_at = time.monotonic()
                    await self._sweep(self._next_keys())

    async def _check_for_losses(self) -> None:
        pause_s = _SWEEP_S
        while True:
            await self._is_awaited.wait()
            waiting = set(self._futures)  # a newer task may not have reached NATS yet
            await asyncio.sleep(pause_s)
            if waiting := waiting & self._futures.keys():
                await self._end_archived(waiting)
                started_at = time.monotonic()
                for key, cause in (await self._causes_of_loss(waiting)).items():
                    with suppress(RoutebookError):
                        await self._fetch(key)
                        self._settle(key, _lost(cause))
                pause_s = max(_SWEEP_S, (time.monotonic() - started_at) / _LOSS_CHECK_SHARE)

    async def _end_archived(self, keys: Collection[str]) -> None:
        asked = [self._unasked[key] for key in keys if key in self._unasked]
        if (archived := await archived_among(self._bus, asked)) is not None:
            for task_id in asked:
                self._unasked.pop(key_of(task_id), None)
            for task_id in archived:
                self._settle(key_of(task_id), is_archived_error(task_id))

    async def _causes_of_loss(self, keys: Collection[str]) -> dict[str, str]:
        from routebook.client.losses import why_lost  # it loads the log's reader

        try:
            return await why_lost(self._bus, keys, set(self._accepted))
        except RoutebookError:  # as for a user who may not read the log
            return {}

    def _next_keys(self) -> list[str]:
        """Return the keys that were looked up longest ago, and move them to the back."""
        keys = list(islice(self._futures, _LOOKUPS))
        self._futures.update({key: self._futures.pop(key) for key in keys})
        return keys

    async def _sweep(self, keys: Iterable[str]) -> None:
        awaited = (key for key in keys if key in self._futures)
        while some := list(islice(awaited, _LOOKUPS)):
            await asyncio.gather(*map(self._check, some))

    async def _check(self, key: str) -> None:
        try:
            await self._fetch(key)
        except NoStream:
            pass  # a cluster may say so while it elects a leader
        except Refused as error:
            if self._must_poll and isinstance(error, Denied):
                self._settle(key, Denied(f"{error}, and so cannot read Results; the task goes on"))


def _is_result(key: str, data: bytes) -> bool:
    """Whether a message is this key's Result. A producer's own keys lack the producer's name."""
    try:
        return key.endswith(key_of(_decode_head(data).task_id))
    except (ValueError, RecursionError):
        return False


def _lost(cause: str) -> DamagedLog:
    return DamagedLog(f"the task will get no Result: {cause}; see `routebook verify`")

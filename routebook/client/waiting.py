"""Waits for Results.

The server repeats each Result on `stored.<key>` once it is in the stream. That is fast but not
certain, so the stream itself is asked as well: at a slow pace, and in full after a reconnect.
"""

import asyncio
import time
from collections.abc import Iterable
from contextlib import AsyncExitStack, suppress
from itertools import islice

from nats.aio.msg import Msg

from routebook.broker.bus import Bus, Denied, NoStream
from routebook.client.publishing import never_run
from routebook.schemas.errors import Refused, RoutebookError, Unreachable
from routebook.store.results import find_result_message

# One subscription to all Results is cheaper than many, but hears other clients' Results too.
_OWN_SUBSCRIPTIONS = 16
_TICK_S = 0.1
_SWEEP_S = 2.0
_LOOKUPS = 100  # at once, and in one sweep


class Waiters:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._prefix_length = len(bus.names.stored(""))
        self._futures: dict[str, list[asyncio.Future[bytes]]] = {}  # by key
        self._subscriptions: dict[str, AsyncExitStack] = {}  # by key, or "*"
        self._deaf = False  # this NATS user may not subscribe
        self._backstop = asyncio.create_task(self._sweep_for_ever())

    async def add(self, key: str) -> asyncio.Future[bytes]:
        """A future for the Result's message. Always `remove` it."""
        future: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        if not (self._deaf or "*" in self._subscriptions or key in self._subscriptions):
            await self._subscribe(key if len(self._subscriptions) < _OWN_SUBSCRIPTIONS else "*")
        self._futures.setdefault(key, []).append(future)
        return future

    async def remove(self, key: str, future: asyncio.Future[bytes]) -> None:
        if not future.cancel() and not future.cancelled():
            future.exception()  # or asyncio would log an error that nobody came to read
        self._futures[key].remove(future)
        if not self._futures[key]:
            del self._futures[key]
            if key in self._subscriptions:
                await self._subscriptions.pop(key).aclose()
            if not self._futures and "*" in self._subscriptions:
                await self._subscriptions.pop("*").aclose()

    async def look_up(self, key: str) -> None:
        """For a Result that may have come before anyone listened."""
        try:
            await self._fetch(key)
        except NoStream:
            raise never_run(self._bus) from None
        except Unreachable:
            pass  # a later sweep asks again

    async def close(self) -> None:
        self._backstop.cancel()
        for key in self._futures:
            self._settle(key, Unreachable("the client was closed; the task goes on"))
        await asyncio.wait([self._backstop])

    async def _fetch(self, key: str) -> None:
        if stored := await find_result_message(self._bus, key):
            self._settle(key, stored.data)

    async def _subscribe(self, key: str) -> None:
        subject, stack = self._bus.names.stored(key), AsyncExitStack()
        denial: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        denial.add_done_callback(self._on_denial)
        await stack.enter_async_context(self._bus.listening(subject, self._on_stored))
        stack.enter_context(self._bus.failing_if_denied(subject, denial))
        if key in self._subscriptions:  # another caller came in between
            await stack.aclose()
        else:
            self._subscriptions[key] = stack

    def _on_denial(self, denial: asyncio.Future[None]) -> None:
        self._deaf = bool(denial.exception())

    async def _on_stored(self, message: Msg) -> None:
        self._settle(message.subject[self._prefix_length :], message.data)

    def _settle(self, key: str, outcome: bytes | RoutebookError) -> None:
        for future in self._futures.get(key, ()):
            if future.done():
                continue
            if isinstance(outcome, bytes):
                future.set_result(outcome)
            else:
                future.set_exception(outcome)

    async def _sweep_for_ever(self) -> None:
        reconnects, swept_at = self._bus.reconnects, time.monotonic()
        while True:
            await asyncio.sleep(_TICK_S)
            with suppress(Unreachable):
                if (seen := self._bus.reconnects) != reconnects or self._deaf:
                    await self._sweep(list(self._futures))
                    reconnects = seen
                elif time.monotonic() - swept_at > _SWEEP_S:
                    swept_at = time.monotonic()
                    await self._sweep(self._take_turn())

    def _take_turn(self) -> list[str]:
        """The keys that have gone longest without a look. They move to the back of the line."""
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
            if self._deaf and isinstance(error, Denied):
                self._settle(key, Denied(f"{error}, and so cannot read Results; the task goes on"))

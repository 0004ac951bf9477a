"""Follows the stream of Decisions or of Results, from a time or from a saved place."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing, suppress
from datetime import UTC, datetime, timedelta
from typing import TypeVar

import msgspec
import nats.errors
from nats.aio.msg import Msg

from routebook.broker.bus import Bus, NoStream
from routebook.broker.consumer import follow
from routebook.client.publishing import never_run
from routebook.schemas.errors import InvalidInput, Refused, Unreachable
from routebook.schemas.limits import MIB
from routebook.schemas.subjects import is_subject_name

T = TypeVar("T")
Since = datetime | timedelta | None

_NS = 10**9
_BATCH = 64
_PULL_S = 0.25  # closing waits this long at most
_SILENCE_S = 3
_ACK_WAIT_S = 10  # how long a reader that has died keeps its messages from the next
_HOLD_S = 3

logger = logging.getLogger("routebook")


def _moment(since: datetime | timedelta) -> datetime:
    moment = datetime.now(UTC) - since if isinstance(since, timedelta) else since.astimezone(UTC)
    # The server counts nanoseconds from 1970 in 64 bits.
    return min(max(moment, datetime(1971, 1, 1, tzinfo=UTC)), datetime(2200, 1, 1, tzinfo=UTC))


def _start(since: Since) -> dict[str, object]:
    if since is None:
        return {"deliver_policy": "all"}
    return {"deliver_policy": "by_start_time", "opt_start_time": _moment(since)}


async def sequence_before(bus: Bus, stream: str, since: Since) -> int:
    """The last sequence that was stored before a time. A read-only user can ask this too."""
    try:
        await bus.get(stream, 1)
    except NoStream:
        raise never_run(bus) from None
    if since is None:
        return 0
    since_ms = _moment(since).timestamp() * 1000 // 1
    before, at_most = 0, await bus.last_sequence(stream)
    while before < at_most:
        middle = (before + at_most + 1) // 2
        message = await bus.get(stream, middle, next_on=">")
        if message and message.time_ms < since_ms:
            before = message.sequence
        else:
            at_most = middle - 1
    return before


class Feeds:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        # An iterator that was left with `break` is finalised late, perhaps after the connection.
        self._durables: set[_Durable] = set()

    async def read(
        self,
        stream: str,
        subject: str | None,
        decode: Callable[[bytes], Awaitable[T | None]],
        durable: str | None,
        since: Since,
        count: int | None,
    ) -> AsyncGenerator[T, None]:
        """Yields what `decode` makes of each message, unless that is None."""
        after = await sequence_before(self._bus, stream, None if durable else since)
        async with AsyncExitStack() as stack:
            consumer = None
            if durable is None:
                messages = self._follow(stream, subject, after)
            else:
                # A loop that was just left may still be handing its messages back.
                for leaving in [other for other in self._durables if other.closed]:
                    await leaving.close()
                self._durables.add(consumer := _Durable(self._bus, stream, durable, subject, since))
                stack.callback(self._durables.discard, consumer)
                stack.push_async_callback(consumer.close)
                messages = consumer.messages()
            stack.push_async_callback(messages.aclose)
            yielded = 0
            while count is None or yielded < count:
                data = await anext(messages)
                try:
                    item = await decode(data)
                except (ValueError, RecursionError):
                    logger.warning("skipped a message in %s that Routebook did not write", stream)
                    item = None
                if item is not None:
                    yield item
                    yielded += 1
                if consumer:
                    await consumer.acknowledge()

    async def _follow(
        self, stream: str, subject: str | None, after: int
    ) -> AsyncGenerator[bytes, None]:
        async with aclosing(follow(self._bus, stream, after, subject)) as pages:
            async for page in pages:
                for message in page:
                    yield message.data

    async def close(self) -> None:
        for consumer in list(self._durables):
            await consumer.close()


class _Durable:
    """A named JetStream consumer. Readers that use one name share its messages."""

    def __init__(self, bus: Bus, stream: str, name: str, subject: str | None, since: Since) -> None:
        if not is_subject_name(name):
            raise InvalidInput(f"durable is {name!r}; use ASCII letters, digits, - and _")
        self._bus, self._stream, self._name = bus, stream, name
        self._subject, self._start = subject or "", _start(since)
        self._pull_subject = f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{name}"
        self._inbox = bus.connection.new_inbox()
        self._held: deque[Msg] = deque()
        self._asked = 0
        self._heard: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._stack = AsyncExitStack()
        self._closing = asyncio.Lock()
        self.closed = False

    async def messages(self) -> AsyncGenerator[bytes, None]:
        """Acknowledge each before asking for the next."""
        await self._declare()
        await self._stack.enter_async_context(self._bus.listening(self._inbox, self._on_message))
        self._stack.push_async_callback(self._hand_back)
        self._stack.callback(asyncio.create_task(self._keep_holding()).cancel)
        while True:
            yield await self._peek()

    async def close(self) -> None:
        self.closed = True
        async with self._closing:
            with suppress(nats.errors.Error, Unreachable, TimeoutError):
                async with asyncio.timeout(_SILENCE_S):
                    await self._stack.aclose()

    async def _peek(self) -> bytes:
        while self.closed or not self._held:
            if self.closed:
                raise Unreachable("the client was closed")
            self._heard = asyncio.get_running_loop().create_future()
            try:
                with self._bus.failing_if_denied(self._pull_subject, self._heard):
                    await self._pull()
                    async with asyncio.timeout(_SILENCE_S):
                        await self._heard
            except Refused:
                self._asked = 0
                raise
            except (TimeoutError, Unreachable):
                self._asked = 0
                await asyncio.sleep(0.1)
                with suppress(Unreachable):
                    await self._declare()
        return self._held[0].data

    async def acknowledge(self) -> None:
        with suppress(Unreachable):  # then it comes again
            await self._bus.tell(self._held.popleft().reply, b"+ACK")

    async def _declare(self) -> None:
        path = f"{self._stream}.{self._name}"
        try:
            config = (await self._bus.api(f"CONSUMER.INFO.{path}"))["config"]
        except Refused:
            config = {
                "durable_name": self._name,
                "filter_subject": self._subject,
                "ack_policy": "explicit",
                "ack_wait": _ACK_WAIT_S * _NS,
                **self._start,
            }
            body = {"stream_name": self._stream, "config": config}
            await self._bus.api(f"CONSUMER.CREATE.{path}", body)
        if config.get("filter_subject", "") != self._subject or config.get("deliver_subject"):
            raise InvalidInput(
                f"the durable {self._name} was made for another route or by another program; "
                "use another name"
            )

    async def _pull(self) -> None:
        if self._asked <= 0:
            self._asked = _BATCH
            size_bytes = max(8 * MIB, 2 * self._bus.connection.max_payload)
            pull = {"batch": _BATCH, "max_bytes": size_bytes, "expires": int(_PULL_S * _NS)}
            await self._bus.tell(self._pull_subject, msgspec.json.encode(pull), reply=self._inbox)

    async def _on_message(self, message: Msg) -> None:
        status = message.headers or {}
        if message.reply:
            self._held.append(message)
            self._asked -= 1
        elif status.get("Status") == "408" or "MaxBytes" in status.get("Description", ""):
            self._asked = 0
        else:
            return  # trouble, which `_peek` mends once it has heard nothing for a while
        if not self._heard.done():
            self._heard.set_result(None)

    async def _keep_holding(self) -> None:
        """A reader may take its time over a message without getting it twice."""
        while True:
            await asyncio.sleep(_HOLD_S)
            with suppress(Unreachable):
                for message in list(self._held):
                    await self._bus.tell(message.reply, b"+WPI")

    async def _hand_back(self) -> None:
        # The server may serve an open request even after we have left, and a message sent there
        # would come again only later, and out of order.
        while self._asked > 0:
            self._heard = asyncio.get_running_loop().create_future()
            await self._heard
        # With a reply, so that the next reader starts only once these are first in line.
        replies = [await self._bus.send(message.reply, b"-NAK") for message in self._held]
        await asyncio.gather(*replies, return_exceptions=True)
        await self._bus.connection.flush()

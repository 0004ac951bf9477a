"""Follows the stream of Decisions or of Results, from a time or from a saved position."""

import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing
from datetime import UTC, datetime, timedelta
from typing import TypeVar

from routebook.broker.bus import Bus, NoStream, Stored
from routebook.broker.consumer import DurableConsumer, follow
from routebook.client.publishing import never_run
from routebook.schemas.errors import InvalidInput
from routebook.schemas.subjects import is_subject_name

T = TypeVar("T")
Since = datetime | timedelta | None

logger = logging.getLogger("routebook")


def _moment(since: datetime | timedelta) -> datetime:
    if not isinstance(since, datetime | timedelta):
        raise InvalidInput(f"since is {since!r}; give a datetime, or a timedelta before now")
    moment = datetime.now(UTC) - since if isinstance(since, timedelta) else since.astimezone(UTC)
    # The server counts nanoseconds from 1970 in 64 bits.
    return min(max(moment, datetime(1971, 1, 1, tzinfo=UTC)), datetime(2200, 1, 1, tzinfo=UTC))


def _start(since: Since) -> dict[str, object]:
    if since is None:
        return {"deliver_policy": "all"}
    return {"deliver_policy": "by_start_time", "opt_start_time": _moment(since)}


async def sequence_before(bus: Bus, stream: str, since: Since) -> int:
    """Return the last sequence stored before a time. This works for a read-only user too."""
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
        self._durables: set[DurableConsumer] = set()

    async def read(
        self,
        stream: str,
        subject: str | None,
        decode: Callable[[Stored], Awaitable[T | None]],
        durable: str | None,
        since: Since,
        count: int | None,
    ) -> AsyncGenerator[T, None]:
        """Yield each message as `decode` returns it, unless that is None.

        `decode` raises ValueError for a foreign message, which is then reported and skipped.
        """
        if durable is not None and not is_subject_name(durable):
            raise InvalidInput(f"durable is {durable!r}; use ASCII letters, digits, - and _")
        after = await sequence_before(self._bus, stream, None if durable else since)
        async with AsyncExitStack() as stack:
            consumer = None
            if durable is None:
                messages = self._follow(stream, subject, after)
            else:
                # A loop that was just left may still be handing its messages back.
                for leaving in [other for other in self._durables if other.closed]:
                    await leaving.close()
                consumer = DurableConsumer(self._bus, stream, durable, subject, _start(since))
                self._durables.add(consumer)
                stack.callback(self._durables.discard, consumer)
                stack.push_async_callback(consumer.close)
                messages = consumer.messages()
            stack.push_async_callback(messages.aclose)
            yielded = 0
            while count is None or yielded < count:
                message = await anext(messages)
                try:
                    item = await decode(message)
                except (ValueError, RecursionError):
                    logger.warning(
                        "skipped message %d of %s: Routebook did not write it",
                        message.sequence,
                        stream,
                    )
                    item = None
                if item is not None:
                    yield item
                    yielded += 1
                if consumer:
                    await consumer.acknowledge()

    async def _follow(
        self, stream: str, subject: str | None, after: int
    ) -> AsyncGenerator[Stored, None]:
        async with aclosing(follow(self._bus, stream, after, subject)) as pages:
            async for page in pages:
                for message in page:
                    yield message

    async def close(self) -> None:
        for consumer in list(self._durables):
            await consumer.close()

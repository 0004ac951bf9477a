"""Stores many messages with as few disk flushes as the server allows, by using atomic batches."""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from routebook.broker.bus import Bus, Conflict, Headers, Reply, abandon
from routebook.schemas.errors import Refused, RoutebookError
from routebook.schemas.limits import KIB

Message = tuple[str, bytes]  # its subject and its data

ONE_FLUSH_FROM = 32  # messages; a batch costs the server as much as about 15 single ones

FENCE = "Nats-Expected-Last-Sequence"  # also marks every append to the log

_ONE_FLUSH_SINCE = (2, 15)  # earlier servers flush each message of an atomic batch
_UNGROUPED = 24  # messages that may await their acknowledgements before later ones are grouped
_GROUP_MESSAGES = 256
_BATCHED_BYTES = 64 * KIB  # the batch's headers could take a larger message over a size limit
_GROUP_WAIT_S = 0.25  # a lost acknowledgement must not hold up the next group for longer
_BATCH_PAUSE_S = 30.0  # after a batch has failed, as it does on a stream that allows none


def shares_flushes(bus: Bus) -> bool:
    """Whether the server stores an atomic batch with one flush."""
    version = bus.connection.connected_server_version
    return (version.major, version.minor) >= _ONE_FLUSH_SINCE


async def publish_in_sequence(
    bus: Bus, messages: Sequence[Message], after: int, *, atomic: bool
) -> None:
    """Store the messages, or raise `Conflict` unless the stream ends at sequence `after`.

    After an error, some of the messages may be stored.
    """
    if atomic:
        first, *others = messages
        batch = [(*first, {FENCE: str(after)}), *((*message, None) for message in others)]
        with suppress(Refused):  # a server may set limits of its own on batches
            return await _publish_batch(bus, batch)
    replies = []
    try:
        for last, (subject, data) in enumerate(messages, after):
            replies.append(await bus.send(subject, data, {FENCE: str(last)}))
        for reply in replies:
            bus.acknowledged(await reply)
    finally:
        abandon(replies)
    return None


async def _publish_batch(bus: Bus, messages: Sequence[tuple[str, bytes, Headers]]) -> None:
    """Store all of the messages or none of them."""
    batch = secrets.token_hex(8)
    for number, (subject, data, own_headers) in enumerate(messages, 1):
        headers = {"Nats-Batch-Id": batch, "Nats-Batch-Sequence": str(number)} | (own_headers or {})
        if number < len(messages):
            await bus.tell(subject, data, headers)
        else:
            reply = await bus.send(subject, data, headers | {"Nats-Batch-Commit": "1"})
    # An older server in the same cluster ignores the headers, and acknowledges the last message.
    if bus.batch_size(await reply) != len(messages):
        raise Refused("the stream's server does not know atomic batches")


class _Waiting(NamedTuple):
    message: tuple[str, bytes, Headers]
    # Its result is None if a batch stored the message, or else the reply to the message alone.
    sent: asyncio.Future[Reply | None]


class GroupCommit:
    """Stores messages in one stream, in order. Those that queue behind the disk share a flush.

    While the stream keeps up, each message is sent at once.
    """

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._ungrouped = 0
        self._queue: deque[_Waiting] = deque()
        self._sender: asyncio.Task[None] | None = None
        self._batches_from = 0.0  # a monotonic time

    async def publish(self, subject: str, data: bytes, headers: Headers = None) -> None:
        """Return once the message is stored. The errors are those of `Bus.publish`.

        The messages of a failed batch are sent again one by one, so they must be safe to repeat.
        """
        if self._sender or (self._ungrouped >= _UNGROUPED and self._may_batch()):
            sent: asyncio.Future[Reply | None] = asyncio.get_running_loop().create_future()
            self._queue.append(_Waiting((subject, data, headers), sent))
            self._sender = self._sender or asyncio.create_task(self._send_queue())
            if reply := await sent:
                self._bus.acknowledged(await reply)
            return
        self._ungrouped += 1
        try:
            await self._bus.publish(subject, data, headers)
        finally:
            self._ungrouped -= 1

    def _may_batch(self) -> bool:
        return shares_flushes(self._bus) and time.monotonic() >= self._batches_from

    async def _send_queue(self) -> None:
        queue = self._queue
        try:
            while queue:
                group = [queue.popleft() for _ in range(min(len(queue), _GROUP_MESSAGES))]
                group = [waiting for waiting in group if not waiting.sent.cancelled()]
                if await self._store_as_batch([waiting.message for waiting in group]):
                    for _, sent in group:
                        if not sent.cancelled():
                            sent.set_result(None)
                else:
                    await self._send_one_by_one(group)
        finally:
            self._sender = None

    async def _store_as_batch(self, messages: list[tuple[str, bytes, Headers]]) -> bool:
        if len(messages) < ONE_FLUSH_FROM or not self._may_batch():
            return False
        if any(len(data) > _BATCHED_BYTES for _, data, _ in messages):
            return False
        try:
            await _publish_batch(self._bus, messages)
        except RoutebookError as error:
            if not isinstance(error, Conflict):
                self._batches_from = time.monotonic() + _BATCH_PAUSE_S
            return False
        return True

    async def _send_one_by_one(self, group: list[_Waiting]) -> None:
        """Send each message, and then wait for the last reply while the next group gathers."""
        reply = None
        for message, sent in group:
            if not sent.cancelled():
                try:
                    reply = await self._bus.send(*message)
                except RoutebookError as error:
                    reply = asyncio.get_running_loop().create_future()
                    reply.set_exception(error)
                if sent.cancelled():
                    abandon([reply])
                else:
                    sent.set_result(reply)
        if reply and self._may_batch():
            await asyncio.wait([reply], timeout=_GROUP_WAIT_S)

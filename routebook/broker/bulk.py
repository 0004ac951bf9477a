"""Stores a batch of messages at known sequences, with as few disk flushes as the server allows."""

import secrets
from collections.abc import Sequence
from contextlib import suppress

from routebook.broker.bus import Bus, abandon
from routebook.schemas.errors import Refused

Message = tuple[str, bytes]  # its subject and its data

ONE_FLUSH_SINCE = (2, 15)  # earlier servers flush each message of an atomic batch
ONE_FLUSH_FROM = 32  # messages; a batch costs the server as much as about 15 single ones

FENCE = "Nats-Expected-Last-Sequence"  # also marks every append to the log


async def publish_in_sequence(
    bus: Bus, messages: Sequence[Message], after: int, *, atomic: bool
) -> None:
    """Store the messages, or raise `Conflict` unless the stream ends at sequence `after`.

    After an error, some of the messages may be stored.
    """
    if atomic:
        with suppress(Refused):  # a server may set limits of its own on batches
            return await _as_one_batch(bus, messages, after)
    return await _one_by_one(bus, messages, after)


async def _as_one_batch(bus: Bus, messages: Sequence[Message], after: int) -> None:
    batch = secrets.token_hex(8)
    for number, (subject, data) in enumerate(messages, 1):
        headers = {"Nats-Batch-Id": batch, "Nats-Batch-Sequence": str(number)}
        if number == 1:
            headers[FENCE] = str(after)
        if number < len(messages):
            await bus.tell(subject, data, headers)
        else:
            await bus.publish(subject, data, headers | {"Nats-Batch-Commit": "1"})


async def _one_by_one(bus: Bus, messages: Sequence[Message], after: int) -> None:
    replies = []
    try:
        for last, (subject, data) in enumerate(messages, after):
            replies.append(await bus.send(subject, data, {FENCE: str(last)}))
        for reply in replies:
            bus.acknowledged(await reply)
    finally:
        abandon(replies)

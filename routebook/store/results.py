"""Writes and reads Results and notes. A note holds text that must stay out of the log."""

import hashlib
from contextlib import suppress
from functools import partial
from typing import Annotated

import msgspec
from msgspec.structs import replace

from routebook.broker.bulk import GroupCommit
from routebook.broker.bus import Bus, Conflict, Stored, retry_forever
from routebook.broker.objects import get_object, put_object
from routebook.broker.streams import check_reached
from routebook.schemas.clock import now_ms, to_datetime
from routebook.schemas.errors import DamagedLog, Unreachable
from routebook.schemas.free_json import encode_exactly, float_or_decimal
from routebook.schemas.limits import ID_CHARS, MESSAGE_BYTES
from routebook.schemas.messages import BodyRef, Remote, Result, Status, Task
from routebook.schemas.subjects import Names, full_id, key_of
from routebook.schemas.tasks import task_sha256
from routebook.store.wiping import wipe_message, wipe_objects

_CREATE_ONCE = {"Nats-Expected-Last-Subject-Sequence": "0"}
_REFUSAL = "refusal"


class _ErrorCode(msgspec.Struct, gc=False):
    code: str = ""


class ResultHead(msgspec.Struct, gc=False):
    """The fields of a Result that the coordinator needs."""

    task_id: Annotated[str, msgspec.Meta(max_length=ID_CHARS)]
    status: Status
    remote: Remote | None = None
    error: _ErrorCode | None = None
    producer: str | None = None

    def __post_init__(self) -> None:
        self.task_id = full_id(self.producer, self.task_id)


_decode_head = msgspec.json.Decoder(ResultHead).decode
decode_result = msgspec.json.Decoder(Result, float_hook=float_or_decimal).decode


def stamp(result: Result, task: Task | None, route: str, sequence: int, received_at: int) -> Result:
    """Set the fields that every Result has about its task and its times, and return it."""
    finished_at = now_ms()
    result.route, result.task_sequence = route, sequence
    result.received_at, result.finished_at = to_datetime(received_at), to_datetime(finished_at)
    result.duration_ms = max(0, finished_at - received_at)
    if task:
        result.conversation, result.metadata = task.conversation, task.metadata
        result.task_sha256 = task_sha256(task, route)
    return result


async def as_message(bus: Bus, result: Result) -> bytes:
    data = encode_exactly(result)
    if len(data) <= MESSAGE_BYTES:
        return data
    bucket = bus.names.body_bucket
    name = await retry_forever(lambda: put_object(bus, bucket, key_of(result.full_id), data))
    body_ref = BodyRef(bucket, name, hashlib.sha256(data).hexdigest())
    result = replace(result, text="", artifacts=[], message=None, body_ref=body_ref)
    if len(message := encode_exactly(result)) <= MESSAGE_BYTES:
        return message
    # Metadata that nearly filled the task's own message, or an enormous error: the object has them.
    error = result.error and replace(result.error, message=result.error.message[:1000])
    return encode_exactly(
        replace(result, metadata=None, conversation=None, remote=None, error=error)
    )


async def store_result(bus: Bus, result: Result, group: GroupCommit | None = None) -> bool:
    """Store the Result unless the task has one. Results in one `group` may share a flush.

    Return True if this call is known to have done so.
    """
    subject, data = bus.names.results(key_of(result.full_id)), await as_message(bus, result)
    while True:
        try:
            await retry_forever(lambda: (group or bus).publish(subject, data, _CREATE_ONCE))
            await _notify_producer(bus, result, data)
            return True
        except Conflict:
            if not await retry_forever(lambda: _wipe_foreign(bus, subject)):
                await retry_forever(lambda: _wipe_unused_body(bus, decode_result(data)))
                return False


async def _notify_producer(bus: Bus, result: Result, data: bytes) -> None:
    """Send a Result to its producer, who may not subscribe to everyone's `stored` messages."""
    if result.producer:
        subject = bus.names.stored(key_of(result.task_id))
        with suppress(Unreachable):
            await bus.tell(bus.names.for_producer(result.producer, subject), data)


def result_head_in(names: Names, message: Stored) -> ResultHead | None:
    """Return the Result's head, or None if the message is not the Result for its subject."""
    try:
        head = _decode_head(message.data)
    except (ValueError, RecursionError):
        return None
    return head if message.subject == names.results(key_of(head.task_id)) else None


async def _wipe_foreign(bus: Bus, subject: str) -> bool:
    """Delete a foreign message on a Result's subject, which would keep its task open for ever."""
    stored = await bus.get(bus.names.result_stream, subject)
    if stored is None or result_head_in(bus.names, stored):
        return False
    await wipe_message(bus, bus.names.result_stream, stored.sequence)
    return True


async def _wipe_unused_body(bus: Bus, ours: Result) -> None:
    """Delete our Result's body if another Result was stored, so that it outlives no erasure."""
    if ours.body_ref:
        stored = await find_result(bus, ours.full_id, whole=False)
        if stored and stored.body_ref != ours.body_ref:
            await wipe_objects(bus, ours.body_ref.bucket, ours.body_ref.name)


async def whole_result(bus: Bus, data: bytes) -> Result:
    """Decode a Result's message, following `body_ref`."""
    result = decode_result(data)
    if not result.body_ref:
        return result
    body = await get_object(bus, result.body_ref.bucket, result.body_ref.name)
    if body is None:
        raise DamagedLog(f"the body of the Result of {result.full_id!r} is not in the object store")
    return replace(decode_result(body), body_ref=result.body_ref)


async def find_result_message(bus: Bus, key: str) -> Stored | None:
    """Return the Result's message, ignoring foreign messages that came after it."""
    stream, subject = bus.names.result_stream, bus.names.results(key)
    last = await bus.get(stream, subject)
    if not last or result_head_in(bus.names, last):
        return last
    first = await bus.get(stream, 1, next_on=subject)
    return first if first and result_head_in(bus.names, first) else None


async def find_result(bus: Bus, task_id: str, *, whole: bool = True) -> Result | None:
    if not (stored := await find_result_message(bus, key_of(task_id))):
        return None
    return await whole_result(bus, stored.data) if whole else decode_result(stored.data)


async def read_result(bus: Bus, task_id: str, through: int, *, whole: bool = True) -> Result | None:
    """Like `find_result`, but wait until the Results up to the sequence `through` can be found."""
    find = partial(find_result, bus, task_id, whole=whole)
    if result := await retry_forever(find):
        return result
    await retry_forever(partial(check_reached, bus, bus.names.result_stream, through))
    return await retry_forever(find)


async def store_note(bus: Bus, task_id: str, kind: str, data: bytes) -> int:
    return await retry_forever(lambda: bus.publish(bus.names.notes(key_of(task_id), kind), data))


async def store_note_once(bus: Bus, task_id: str, kind: str, data: bytes) -> bool:
    """Store the note unless one of its kind exists. Return whether the stored one is this data."""
    subject = bus.names.notes(key_of(task_id), kind)
    with suppress(Conflict):
        await retry_forever(lambda: bus.publish(subject, data, _CREATE_ONCE))
        return True
    first = await retry_forever(lambda: bus.get(bus.names.note_stream, 1, subject))
    return first is not None and first.data == data


async def store_refusal(bus: Bus, result: Result) -> None:
    """Keep an agent's `rejected` Result, which becomes the task's if no other agent takes it."""
    await store_note(bus, result.full_id, _REFUSAL, await as_message(bus, result))


async def find_refusal(bus: Bus, task_id: str) -> Result | None:
    """Return the latest refusal that was kept for the task. Foreign notes are skipped."""
    subject, sequence, refusal = bus.names.notes(key_of(task_id), _REFUSAL), 0, None
    while stored := await bus.get(bus.names.note_stream, sequence + 1, subject):
        sequence = stored.sequence
        with suppress(ValueError, RecursionError, DamagedLog):
            if (result := await whole_result(bus, stored.data)).status == "rejected":
                refusal = result
    return refusal

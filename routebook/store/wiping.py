"""Overwrites content on disk. Only deleting by sequence does that; a purge leaves the bytes."""

from contextlib import suppress

import msgspec

from routebook.broker.bus import Bus, NoMessage
from routebook.broker.objects import chunk_subject, info_subject
from routebook.broker.streams import object_stream
from routebook.schemas.clock import to_datetime
from routebook.schemas.events import Erased
from routebook.schemas.messages import Result
from routebook.schemas.subjects import key_of


class _ResultStatus(msgspec.Struct):
    status: str
    task_sequence: int = 0


async def wipe_task(bus: Bus, erased: Erased) -> None:
    """Overwrite all stored content of the task. Safe to repeat from any point."""
    names, key = bus.names, key_of(erased.task)
    await _replace_result(bus, erased)
    await wipe_objects(bus, names.body_bucket, f"{key}.*")
    await wipe_subject(bus, names.note_stream, names.notes(key, "*"))
    for number in erased.decisions:
        await wipe_message(bus, names.decision_stream, number)
    for sequence in erased.sequences:
        await wipe_message(bus, names.task_stream, sequence)


async def wipe_objects(bus: Bus, bucket: str, name: str) -> None:
    """Overwrite the objects with this name, which may end in a wildcard."""
    stream = object_stream(bucket)
    chunks = await _find(bus, stream, chunk_subject(bucket, name))
    for subject in set(chunks.values()):
        found = subject.removeprefix(chunk_subject(bucket, ""))
        await wipe_subject(bus, stream, info_subject(bucket, found))
    for sequence in chunks:
        await wipe_message(bus, stream, sequence)


async def _replace_result(bus: Bus, erased: Erased) -> None:
    """Store an `erased` Result, and then delete the real one.

    In the other order, a late writer could store the real Result again on the empty subject.
    """
    stream, subject = bus.names.result_stream, bus.names.results(key_of(erased.task))
    last = await bus.get(stream, subject)
    known = _ResultStatus("")
    with suppress(ValueError, RecursionError):
        known = msgspec.json.decode(last.data if last else b"", type=_ResultStatus)
    if known.status != "erased":
        marker = Result(
            task_id=erased.task,
            status="erased",
            task_sequence=known.task_sequence,
            finished_at=to_datetime(erased.at),
        )
        await bus.publish(subject, msgspec.json.encode(marker))
    for sequence in list(await _find(bus, stream, subject))[:-1]:
        await wipe_message(bus, stream, sequence)


async def _find(bus: Bus, stream: str, subject: str) -> dict[int, str]:
    """Return the subject of each matching message, by its sequence.

    It searches forwards: after a deletion, a server may fail to find a subject's last message.
    """
    found: dict[int, str] = {}
    while message := await bus.get(stream, next(reversed(found), 0) + 1, subject):
        found[message.sequence] = message.subject
    return found


async def wipe_subject(bus: Bus, stream: str, subject: str) -> None:
    for sequence in await _find(bus, stream, subject):
        await wipe_message(bus, stream, sequence)


async def wipe_message(bus: Bus, stream: str, sequence: int) -> None:
    with suppress(NoMessage):
        await bus.api(f"STREAM.MSG.DELETE.{stream}", {"seq": sequence})

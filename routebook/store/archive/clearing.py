"""Removes from NATS what has been archived. Every step is safe to repeat."""

import asyncio
import time
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import aclosing, suppress
from functools import partial
from typing import NamedTuple

from routebook.broker.bus import Bus, NoMessage, NoStream, retry_forever
from routebook.broker.consumer import each_message
from routebook.broker.objects import chunk_subject, info_subject
from routebook.broker.streams import object_stream
from routebook.schemas.events import Decided, DecisionMoved, Finished, Received
from routebook.schemas.limits import MIB
from routebook.store.archive.baseline import ArchiveBucket, Baseline
from routebook.store.snapshots import list_snapshots
from routebook.store.wiping import wipe_objects

# NATS overwrites only 40 to 150 messages a second. A purge or a plain deletion is quick, but it
# leaves the bytes until their whole file is freed. So a message is overwritten if it may share a
# file with one that stays.
_FILE_BYTES = 8 * MIB  # the largest file of a stream
_RECORD_BYTES = 30  # what a file holds for each message, beside its subject, headers and data
_QUICK_TO_OVERWRITE = 250  # messages
_AT_ONCE = 16  # deletions, while nothing else writes to the stream
_LONGEST_PAUSE_S = 0.5  # a deletion that took longer has waited for an outage


class Remains(NamedTuple):
    """The sequences of a stream's archived messages that a purge has left."""

    stream: str
    far: Sequence[int] = ()
    near: Sequence[int] = ()  # these may share a file with a message that stays


async def purge_content(bus: Bus, baseline: Baseline) -> list[Remains]:
    """Remove the archived messages that can go with whole files, which is quick."""
    names, (state, _) = bus.names, baseline.start()
    events = baseline.events_of_open_tasks()
    open_tasks = {each.sequence for each in events if isinstance(each, Received)}
    open_decisions = {each.number for each in events if isinstance(each, Decided | DecisionMoved)}
    of_children = {each.sequence for each in events if isinstance(each, Finished)}
    return [
        await _purge_front(bus, names.task_stream, state.tasks_read, open_tasks),
        await _purge_front(bus, names.decision_stream, state.decisions, open_decisions),
        await _purge_front(bus, names.result_stream, state.results_read, of_children),
    ]


async def delete_content(bus: Bus, baseline: Baseline, after: int, remains: list[Remains]) -> None:
    """Delete the remains, and the notes and bodies of the segments after the position `after`."""
    names, bucket = bus.names, ArchiveBucket(bus)
    # The server deletes one message at a time in each stream, so the streams go together.
    deleting = [asyncio.create_task(_delete_remains(bus, each)) for each in remains]
    try:
        await asyncio.gather(*deleting)
    finally:
        for task in deleting:
            task.cancel()
    for segment, digest in zip(baseline.segments, baseline.summaries, strict=True):
        if segment.last > after:
            summary = await bucket.summary(digest)
            await _delete(bus, names.note_stream, summary.notes, overwrite=True)
            for name in summary.bodies:
                await wipe_objects(bus, names.body_bucket, name)


async def clear_caches(bus: Bus, baseline: Baseline, digest: str) -> None:
    """Delete old snapshots, old baselines, and what interrupted runs have stored."""
    for snapshot in await list_snapshots(bus):
        if snapshot.sequence <= baseline.sequence:
            await _purge_object(bus, bus.names.snapshot_bucket, snapshot.name)
    in_use = {digest, *baseline.summaries}
    for name in await ArchiveBucket(bus).names():
        if name.partition(".")[0] not in in_use:
            await wipe_objects(bus, bus.names.archive_bucket, name)  # a purge would read it all


async def _purge_front(bus: Bus, stream: str, last: int, kept: Collection[int]) -> Remains:
    """Begin to remove the messages up to the sequence `last`, except for `kept`."""
    state = (await bus.info(stream))["state"]
    if not state["messages"] or state["first_seq"] > last:
        return Remains(stream)
    first_kept = min(kept, default=last + 1)
    if first_kept > state["last_seq"] and state["messages"] > _QUICK_TO_OVERWRITE:
        # Nothing stays, so every file is freed, unless a message arrives in this very moment.
        await _purge_before(bus, stream, first_kept)
        return Remains(stream)
    # Reading costs the server memory, so begin about two files before the first that stays.
    after = max(0, first_kept - 2 * _FILE_BYTES * state["messages"] // state["bytes"] - 2)
    near, far = await _split_by_distance(bus, stream, after, last, kept)
    if after >= state["first_seq"] and not (far and far[0] < first_kept):
        near, far = await _split_by_distance(bus, stream, 0, last, kept)
    purged_before = min([first_kept, *near[:1]])
    if purged_before > state["first_seq"]:
        await _purge_before(bus, stream, purged_before)
    return Remains(stream, [each for each in far if each > purged_before], near)


async def _delete_remains(bus: Bus, remains: Remains) -> None:
    await _delete(bus, remains.stream, remains.far, overwrite=False)
    await _delete(bus, remains.stream, remains.near, overwrite=True)


async def _split_by_distance(
    bus: Bus, stream: str, after: int, last: int, kept: Collection[int]
) -> tuple[list[int], list[int]]:
    """Return the leaving sequences that may share a file with a message that stays, and the rest.

    NATS does not tell where its files begin, so any message within a file's size may share one.
    Headers and deleted messages are not counted, which can only make more messages near. The
    stream's last messages are always near, since a new one can join their file at any moment.
    """
    near: list[int] = []
    far: list[int] = []
    recent: deque[tuple[int, int]] = deque()  # the sequence and offset of the undecided messages
    offset = near_until = 0
    async with aclosing(each_message(bus, stream, after)) as messages:
        async for message in messages:
            if message.sequence > last:
                break
            if message.sequence in kept:
                near.extend(sequence for sequence, _ in recent)
                recent.clear()
                near_until = offset + _FILE_BYTES
            elif offset < near_until:
                near.append(message.sequence)
            else:
                recent.append((message.sequence, offset))
            offset += _RECORD_BYTES + len(message.subject) + len(message.data)
            while recent and offset - recent[0][1] > _FILE_BYTES:
                far.append(recent.popleft()[0])
    return near + [sequence for sequence, _ in recent], far  # all messages after `last` stay


async def _purge_before(bus: Bus, stream: str, sequence: int) -> None:
    await bus.api(f"STREAM.PURGE.{stream}", {"seq": sequence}, timeout_s=300)


async def _delete(bus: Bus, stream: str, sequences: Sequence[int], *, overwrite: bool) -> None:
    """Delete the messages. Once the stream is seen to grow, leave it free half of the time.

    The server stores nothing in a stream while it deletes one of its messages.
    """

    async def delete(sequence: int) -> None:
        with suppress(NoMessage):
            request = {"seq": sequence, "no_erase": not overwrite}
            await retry_forever(partial(bus.api, f"STREAM.MSG.DELETE.{stream}", request))

    async def last_sequence() -> int:
        return await retry_forever(partial(bus.last_sequence, stream))

    if not sequences:
        return
    done, end = 0, await last_sequence()
    while done < len(sequences) and await last_sequence() == end:
        await asyncio.gather(*map(delete, sequences[done : done + _AT_ONCE]))
        done += _AT_ONCE
    for sequence in sequences[done:]:
        began = time.monotonic()
        await delete(sequence)
        await asyncio.sleep(min(time.monotonic() - began, _LONGEST_PAUSE_S))


async def _purge_object(bus: Bus, bucket: str, name: str) -> None:
    """Purge an object, chunks first, so that a repeat still finds it."""
    with suppress(NoStream):
        for subject in (chunk_subject(bucket, name), info_subject(bucket, name)):
            await bus.api(f"STREAM.PURGE.{object_stream(bucket)}", {"filter": subject})

"""Snapshots of the state in the object store. They are a cache of what the log implies."""

import re
from contextlib import suppress
from dataclasses import astuple, dataclass

from routebook.broker.bus import Bus, NoStream
from routebook.broker.objects import list_objects, put_object


@dataclass(frozen=True, order=True)
class Snapshot:
    """What the name of a snapshot's object says about it."""

    sequence: int  # in the log stream, of the batch that its SnapshotTaken ends
    time_ms: int
    tasks_read: int
    used_ids: int
    decisions: int
    name: str = ""


async def list_snapshots(bus: Bus) -> list[Snapshot]:
    """Return the stored snapshots, oldest first."""
    snapshots = []
    with suppress(NoStream):
        for name in await list_objects(bus, bus.names.snapshot_bucket):
            if found := re.fullmatch(r"state" + 5 * r"\.(\d{1,18})" + r"\.\w+", name, re.ASCII):
                sequence, time_ms, tasks_read, used_ids, decisions = map(int, found.groups())
                snapshots.append(Snapshot(sequence, time_ms, tasks_read, used_ids, decisions, name))
    return sorted(snapshots)


async def store_snapshot(bus: Bus, snapshot: Snapshot, state: bytes) -> None:
    prefix = ".".join(map(str, ("state", *astuple(snapshot)[:-1])))
    await put_object(bus, bus.names.snapshot_bucket, prefix, state)

"""Snapshots in the object store. They are a cache: the log alone rebuilds everything.

The used ids only ever grow, so they are kept apart from the state, in runs that are written once.
"""

import asyncio
import re
from dataclasses import dataclass, field

import msgspec

from routebook.broker.bus import Bus
from routebook.broker.objects import get_object, list_objects, put_object
from routebook.schemas.errors import DamagedLog


@dataclass(frozen=True, order=True)
class Snapshot:
    sequence: int  # in the log stream, of the batch that its SnapshotTaken ends
    tasks_read: int
    time_ms: int
    used_ids: int
    decisions: int
    name: str = ""


@dataclass
class Catalogue:
    snapshots: list[Snapshot] = field(default_factory=list)  # oldest first
    id_runs: list[str] = field(default_factory=list)  # unbroken, from the first id
    ids_stored: int = 0


async def read_catalogue(bus: Bus) -> Catalogue:
    catalogue = Catalogue()
    runs: dict[int, tuple[int, str]] = {}
    for name in await list_objects(bus, bus.names.snapshot_bucket):
        if found := re.fullmatch(r"state\.(\d+)\.(\d+)\.(\d+)\.(\d+)\.(\d+)\.\w+", name):
            sequence, tasks_read, time_ms, used_ids, decisions = map(int, found.groups())
            snapshot = Snapshot(sequence, tasks_read, time_ms, used_ids, decisions, name)
            catalogue.snapshots.append(snapshot)
        elif found := re.fullmatch(r"ids\.(\d+)\.(\d+)\.\w+", name):
            runs[int(found[1])] = int(found[2]), name
    while catalogue.ids_stored in runs:
        catalogue.ids_stored, name = runs.pop(catalogue.ids_stored)
        catalogue.id_runs.append(name)
    catalogue.snapshots.sort()
    return catalogue


async def store_snapshot(bus: Bus, snapshot: Snapshot, state: bytes, new_ids: list[str]) -> None:
    """`new_ids` are the last of the snapshot's used ids: those that no stored run holds."""
    bucket, end = bus.names.snapshot_bucket, snapshot.used_ids
    if new_ids:
        await put_object(
            bus, bucket, f"ids.{end - len(new_ids)}.{end}", msgspec.json.encode(new_ids)
        )
    prefix = f"state.{snapshot.sequence}.{snapshot.tasks_read}.{snapshot.time_ms}.{end}"
    await put_object(bus, bucket, f"{prefix}.{snapshot.decisions}", state)


async def read_object(bus: Bus, name: str) -> bytes:
    data = await get_object(bus, bus.names.snapshot_bucket, name)
    if data is None:
        raise DamagedLog(f"the snapshot object {name} is missing")
    return data


async def read_ids(bus: Bus, catalogue: Catalogue, count: int) -> list[str]:
    """The first `count` used ids, in the order of their use."""
    ids: list[str] = []
    for start in range(0, len(catalogue.id_runs), 8):
        names = catalogue.id_runs[start : start + 8]
        for run in await asyncio.gather(*(read_object(bus, name) for name in names)):
            ids += msgspec.json.decode(run, type=list[str])
    return ids[:count]

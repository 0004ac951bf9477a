"""Takes snapshots, so that a start and an `explain` fold only a short part of the log."""

import asyncio

from routebook.broker.bus import retry_forever
from routebook.broker.streams import create_stream, object_stream, stream_configs, stream_info
from routebook.routing.state import SNAPSHOT_FORMAT, encode_state
from routebook.schemas.clock import now_ms
from routebook.schemas.events import SnapshotTaken
from routebook.schemas.limits import MIB
from routebook.services.coordinator.leader import Leader
from routebook.store.batches import hash_of
from routebook.store.snapshots import Snapshot, list_snapshots, store_snapshot

EVERY_EVENTS = 20_000  # for each MiB of state, so that snapshots stay a small share of storage
_EVENTS_PER_TASK = 4
_POLL_S = 0.5


class Snapshots:
    def __init__(self, leader: Leader, every_events: int) -> None:
        self._leader, self._every_events = leader, every_events
        self._sequence = 0
        self._size_bytes = 0

    def taken_at(self, _position: int) -> None:
        self._sequence = self._leader.log.chain.sequence

    async def run(self) -> None:
        bus, state = self._leader.bus, self._leader.state
        snapshots = await retry_forever(lambda: list_snapshots(bus))
        # Count from the last snapshot, so that several short terms as leader add up to one too.
        tasks_since = state.used_ids - max((each.used_ids for each in snapshots), default=0)
        taken = -_EVENTS_PER_TASK * max(0, tasks_since)
        while True:
            await asyncio.sleep(_POLL_S)
            due = self._every_events * max(1, self._size_bytes / MIB)
            if self._leader.log.emitted - taken >= due:
                taken = self._leader.log.emitted
                await self._take()

    async def _take(self) -> None:
        leader, state, now = self._leader, self._leader.state, now_ms()
        data, counts = encode_state(state), (state.tasks_read, state.used_ids, state.decisions)
        self._size_bytes = len(data)
        leader.submit(SnapshotTaken(now, SNAPSHOT_FORMAT, hash_of(data)))
        await leader.committed()
        snapshot = Snapshot(self._sequence, now, *counts)
        await retry_forever(lambda: self._store(snapshot, data))

    async def _store(self, snapshot: Snapshot, data: bytes) -> None:
        """Store a snapshot. The bucket is a cache, so it is made again if it was deleted."""
        bus, replicas = self._leader.bus, self._leader.state.registry.settings.storage.replicas
        if not await stream_info(bus, stream := object_stream(bus.names.snapshot_bucket)):
            config = stream_configs(bus.names)[stream] | {"num_replicas": replicas}
            await create_stream(bus, stream, config)
        await store_snapshot(bus, snapshot, data)

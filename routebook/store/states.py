"""The state at a point of the live log: the nearest snapshot, and the fold of what follows."""

from collections.abc import Callable
from contextlib import aclosing, suppress
from typing import TYPE_CHECKING

from routebook.broker.bus import Bus, NoStream
from routebook.broker.objects import get_object
from routebook.routing.fold import fold
from routebook.routing.state import SNAPSHOT_FORMAT, State, decode_state
from routebook.schemas.errors import DamagedLog
from routebook.schemas.events import SnapshotTaken
from routebook.store.archive.baseline import ArchivedMeanwhile, load_baseline, read_mark
from routebook.store.batches import Chain, decode_batch, hash_of
from routebook.store.reader import read_log
from routebook.store.snapshots import Snapshot, list_snapshots

if TYPE_CHECKING:
    from routebook.store.task_index import TaskIndex


async def nearest_state(
    bus: Bus, suits: Callable[[Snapshot], bool] = lambda _: True
) -> tuple[State, Chain]:
    """Return the latest intact snapshot that `suits`, or else the live log's start, and its place.

    `State.used` lacks the ids from before the snapshot.
    """
    archived = (await read_mark(bus)).sequence
    for snapshot in filter(suits, reversed(await list_snapshots(bus))):
        if snapshot.sequence <= archived:
            break
        if not (stored := await bus.get(bus.names.log_stream, snapshot.sequence)):
            continue
        try:
            batch = decode_batch(snapshot.sequence, stored.data)
            taken = batch.events[-1] if batch.events else None
            if not isinstance(taken, SnapshotTaken) or taken.format != SNAPSHOT_FORMAT:
                continue
            data = await get_object(bus, bus.names.snapshot_bucket, snapshot.name)
        except (DamagedLog, NoStream):
            continue
        if data and hash_of(data) == taken.digest:
            return decode_state(data), Chain(batch.position, hash_of(stored.data), stored.sequence)
    baseline, _ = await load_baseline(bus)
    return baseline.start()


async def catch_up(
    bus: Bus, state: State, chain: Chain, index: "TaskIndex | None" = None, *, follow: bool = False
) -> None:
    """Fold the rest of the log into `state`, and advance `chain`; with `follow`, for ever.

    An `index` that has reached `chain` is kept up to date too, and takes over the used ids.
    """
    async with aclosing(read_log(bus, chain, follow=follow)) as batches:
        async for batch, _ in batches:
            for event in batch.events:
                fold(state, event)
            if index:
                index.apply(batch.events, chain)
                state.used.clear()


async def load_state(bus: Bus) -> State:
    """Return the state at the end of the log."""
    while True:
        state, chain = await nearest_state(bus)
        with suppress(ArchivedMeanwhile):
            await catch_up(bus, state, chain)
            return state

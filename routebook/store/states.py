"""The state at a point of the live log: the nearest snapshot, and the fold of what follows."""

from collections.abc import Callable
from contextlib import aclosing

from routebook.broker.bus import Bus, NoStream
from routebook.routing.fold import fold
from routebook.routing.state import SNAPSHOT_FORMAT, State, decode_state
from routebook.schemas.errors import DamagedLog
from routebook.schemas.events import SnapshotTaken
from routebook.store.batches import Chain, decode_batch, hash_of
from routebook.store.reader import read_log
from routebook.store.snapshots import Snapshot, read_catalogue, read_ids, read_object


async def nearest_state(
    bus: Bus, suits: Callable[[Snapshot], bool] = lambda _: True, *, with_ids: bool = False
) -> tuple[State, Chain]:
    """Return the latest intact snapshot that `suits`, or the empty state, and its place in the log.

    Without `with_ids`, `State.used` lacks the ids from before the snapshot.
    """
    try:
        catalogue = await read_catalogue(bus)
    except NoStream:  # snapshots are only a cache
        return State(), Chain()
    for snapshot in reversed(catalogue.snapshots):
        if not suits(snapshot) or (with_ids and snapshot.used_ids > catalogue.ids_stored):
            continue
        if not (stored := await bus.get(bus.names.log_stream, snapshot.sequence)):
            continue
        try:
            batch = decode_batch(snapshot.sequence, stored.data)
            taken = batch.events[-1] if batch.events else None
            if not isinstance(taken, SnapshotTaken) or taken.format != SNAPSHOT_FORMAT:
                continue
            data = await read_object(bus, snapshot.name)
            ids = await read_ids(bus, catalogue, snapshot.used_ids) if with_ids else []
        except DamagedLog:
            continue
        if hash_of(data) == taken.digest:
            state = decode_state(data)
            state.used = dict.fromkeys(ids)
            return state, Chain(batch.position, hash_of(stored.data), stored.sequence)
    return State(), Chain()


async def catch_up(bus: Bus, state: State, chain: Chain) -> None:
    """Fold the rest of the log into `state`, and advance `chain` to its end."""
    async with aclosing(read_log(bus, chain)) as batches:
        async for batch, _ in batches:
            for event in batch.events:
                fold(state, event)


async def load_state(bus: Bus) -> State:
    """Return the state at the end of the log."""
    state, chain = await nearest_state(bus)
    await catch_up(bus, state, chain)
    return state

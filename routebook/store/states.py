"""The state at a point of the live log: the nearest snapshot, and the fold of what follows."""

from collections.abc import Callable
from contextlib import aclosing

from routebook.broker.bus import Bus, NoStream, Stored
from routebook.broker.consumer import scan
from routebook.routing.fold import fold
from routebook.routing.registry import Registry
from routebook.routing.state import SNAPSHOT_FORMAT, State, decode_state
from routebook.schemas.errors import DamagedLog
from routebook.schemas.events import SnapshotTaken
from routebook.store.batches import Chain, decode_batch, hash_of
from routebook.store.snapshots import Snapshot, read_catalogue, read_ids, read_object


async def nearest_state(
    bus: Bus, suits: Callable[[Snapshot], bool] = lambda _: True, *, with_ids: bool = False
) -> tuple[State, Chain]:
    """The latest sound snapshot that `suits`, or the empty state; and where the log goes on.

    Without `with_ids`, `State.used` lacks the ids from before the snapshot.
    """
    try:
        catalogue = await read_catalogue(bus)
    except NoStream:  # snapshots are only a cache
        return State(), Chain()
    for snapshot in reversed(catalogue.snapshots):
        if not suits(snapshot) or (with_ids and snapshot.used_ids > catalogue.ids_stored):
            continue
        if not (stored := await bus.get(bus.names.log_stream, snapshot.position)):
            continue
        taken = decode_batch(snapshot.position, stored.data).events[-1]
        if not isinstance(taken, SnapshotTaken) or taken.format != SNAPSHOT_FORMAT:
            continue
        try:
            data = await read_object(bus, snapshot.name)
            ids = await read_ids(bus, catalogue, snapshot.used_ids) if with_ids else []
        except DamagedLog:
            continue
        if hash_of(data) == taken.digest:
            state = decode_state(data)
            state.used = dict.fromkeys(ids)
            return state, Chain(snapshot.position, hash_of(stored.data))
    return State(), Chain()


def fold_page(state: State, chain: Chain, page: list[Stored]) -> None:
    for stored in page:
        for event in chain.read(stored.data).events:
            fold(state, event)


async def catch_up(bus: Bus, state: State, chain: Chain) -> None:
    async with aclosing(scan(bus, bus.names.log_stream, chain.position)) as pages:
        async for page in pages:
            fold_page(state, chain, page)


async def registry_at(bus: Bus, revision: int, position: int) -> Registry:
    """A revision that was in force at some event of the batch at `position`."""
    state, chain = await nearest_state(bus, lambda snapshot: snapshot.position < position)
    async with aclosing(scan(bus, bus.names.log_stream, chain.position)) as pages:
        async for page in pages:
            for event in (event for stored in page for event in chain.read(stored.data).events):
                if state.registry.revision == revision:
                    return state.registry
                fold(state, event)
    raise DamagedLog(f"the log has no revision {revision}")


async def load_state(bus: Bus) -> State:
    """The state at the end of the log."""
    state, chain = await nearest_state(bus)
    await catch_up(bus, state, chain)
    return state

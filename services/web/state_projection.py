"""The web server's one follower of the log, with the state and the task index that it keeps."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import aclosing, suppress
from pathlib import Path
from time import monotonic

from routebook.broker.bus import Bus, retry_forever
from routebook.routing.fold import fold
from routebook.routing.state import State
from routebook.schemas.clock import now_ms
from routebook.schemas.errors import DamagedLog, Unreachable
from routebook.schemas.events import Event
from routebook.store.archive.baseline import ArchivedMeanwhile
from routebook.store.batches import Chain
from routebook.store.index_file import IndexLost
from routebook.store.pace import Pace
from routebook.store.reader import read_log
from routebook.store.states import nearest_state
from routebook.store.task_index import TaskIndex, index_path, open_index

_CATCH_UP_S = 5.0
_BUSY_TASKS_PER_S = 50
_REST_WHEN_BUSY = 3  # rebuilding the index then takes a quarter of the event loop's time
_UPKEEP_S = 1.0
_PACK_EVERY_S = 0.03

logger = logging.getLogger("routebook")


class StateProjection:
    """Folds the log into a state, from a snapshot on. The index catches up in the background."""

    def __init__(self, bus: Bus, index_folder: Path | None = None) -> None:
        self.state, self.index = State(), TaskIndex(with_tree=False)
        # Called with each event logged since this process started, before the event is folded.
        self.listeners: list[Callable[[State, Event], None]] = []
        self.damage: str | None = None  # why the index cannot be brought up to date
        self._bus, self._chain = bus, Chain()
        self._index_path = index_path(index_folder, bus.names.namespace, "web")
        self._sequence = 0  # of the last message read, foreign ones included
        self._is_indexed = False
        self._started_at = now_ms()
        self._advanced = asyncio.Condition()
        self._tasks_at: tuple[float, int] = 0.0, 0  # (time, tasks read by that time)

    @property
    def loaded(self) -> float:
        """The share of the log that the index holds."""
        if self._is_indexed:
            return 1.0
        return min(0.99, self.index.chain.position / max(1, self._chain.position))

    @property
    def is_busy(self) -> bool:
        """Whether tasks come so fast that a coordinator in this process needs the event loop."""
        then, tasks_then = self._tasks_at
        return self.state.tasks_read - tasks_then > _BUSY_TASKS_PER_S * max(1, monotonic() - then)

    async def run(self) -> None:
        self.state, self._chain = await retry_forever(
            lambda: nearest_state(self._bus, lambda snapshot: snapshot.time_ms < self._started_at)
        )
        await self._announce(self._chain.sequence)
        jobs = [asyncio.create_task(self._follow()), asyncio.create_task(self._keep_index())]
        try:
            await asyncio.gather(*jobs)
        finally:
            for job in jobs:
                job.cancel()
            await asyncio.wait(jobs)

    async def current(self) -> State:
        """Return the state, once it holds all that the log held at this call."""
        await self.catch_up()
        if not self.state.public_key:
            raise Unreachable("no coordinator has led yet; start one with `routebook up`")
        return self.state

    async def catch_up(self, timeout_s: float = _CATCH_UP_S) -> None:
        """Wait until all that the log held at this call has been read. Raises `Unreachable`."""
        try:
            async with asyncio.timeout(timeout_s):
                end = await self._bus.last_sequence(self._bus.names.log_stream)
                async with self._advanced:
                    await self._advanced.wait_for(lambda: self._sequence >= end)
        except TimeoutError:
            raise Unreachable("the log is still being read; try again in a moment") from None

    async def _follow(self) -> None:
        while True:
            with suppress(ArchivedMeanwhile):
                await self._follow_from_here()
            self.state, self._chain = await retry_forever(lambda: nearest_state(self._bus))

    async def _follow_from_here(self) -> None:
        state, chain, pace = self.state, self._chain, Pace()
        batches = read_log(self._bus, chain, follow=True, on_foreign=self._announce)
        async with aclosing(batches):
            async for batch, message in batches:
                listeners = self.listeners if message.time_ms >= self._started_at else ()
                for event in batch.events:
                    for listen in listeners:
                        listen(state, event)
                    fold(state, event)
                state.used.clear()  # the index holds the used ids
                with suppress(IndexLost):  # `_keep_index` meets it too, and rebuilds
                    self.index.apply(batch.events, chain)
                await self._announce(chain.sequence)
                await pace.yield_if_due()

    async def _keep_index(self) -> None:
        while True:
            index = await open_index(self._bus, self._index_path, lost=self.index, with_tree=False)
            self.index.close()
            self.index = index
            try:
                await self._update_index()
            except IndexLost as error:
                logger.warning("%s", error)
            finally:
                self._is_indexed = False
                index.close()

    async def _update_index(self) -> None:
        """Bring the index up to the follower, which feeds it from then on, and keep it written."""
        index, pace, packed_at = self.index, Pace(), monotonic()

        async def pause() -> None:
            nonlocal packed_at
            # Write and pack in small steps, so that neither a page nor a coordinator waits long.
            if monotonic() - packed_at > _PACK_EVERY_S:
                index.pack_next_block()
                packed_at = monotonic()
            await pace.yield_if_due(_REST_WHEN_BUSY * self.is_busy)

        while True:
            self._tasks_at = monotonic(), self.state.tasks_read
            try:
                while not self.damage and (
                    not self._is_indexed or index.chain.position < self._chain.position
                ):
                    await retry_forever(lambda: index.catch_up(self._bus, pause))
                    while index.pack_next_block():
                        await pause()
                    self._is_indexed = index.chain.position >= self._chain.position
                if index.is_archive_ahead:
                    await retry_forever(lambda: index.take_archived(self._bus))
            except DamagedLog as error:
                self.damage = str(error)
            await asyncio.sleep(_UPKEEP_S)
            index.pack_next_block()

    async def _announce(self, sequence: int) -> None:
        self._sequence = sequence
        async with self._advanced:
            self._advanced.notify_all()

"""The content that pages show: tasks' messages, and the index of their words."""

import asyncio
import logging
from contextlib import closing, suppress
from pathlib import Path

from routebook.broker.bus import Bus
from routebook.replay.text_index import TextIndex
from routebook.routing.state import State
from routebook.schemas import events
from routebook.schemas.errors import RoutebookError
from routebook.schemas.messages import Task
from routebook.schemas.tasks import InvalidTask, parse_task, text_of
from routebook.services.web.state_projection import StateProjection
from routebook.store.pace import Pace
from routebook.store.task_search import Query

_PREVIEW_CHARS = 400
_PREVIEWS_KEPT = 1_000
_READS_AT_ONCE = 10
_INDEX_EVERY_S = 2.0
_SEARCH_WAITS_S = 0.5
_REST_WHEN_BUSY = 9  # indexing then takes at most a tenth of the event loop's time

logger = logging.getLogger("routebook")


class TaskContent:
    """Reads and indexes tasks' content, and drops what it keeps of a task when that is erased."""

    def __init__(self, bus: Bus, projection: StateProjection, folder: Path | None) -> None:
        self._bus, self._projection = bus, projection
        self._previews: dict[int, str | None] = {}
        self._words = TextIndex(bus, folder)
        self._is_wanted, self._has_read = asyncio.Event(), asyncio.Event()
        self._has_archived = False  # tasks have left NATS since the words were read
        projection.listeners.append(self._forget_erased)

    async def tasks(self, sequences: list[int]) -> dict[int, Task | None]:
        """Return the tasks by their sequences. An erased one is None, and an invalid one empty."""
        found: dict[int, Task | None] = {}
        for start in range(0, len(sequences), _READS_AT_ONCE):
            some = sequences[start : start + _READS_AT_ONCE]
            found.update(zip(some, await asyncio.gather(*map(self._read, some)), strict=True))
        return found

    async def previews(self, sequences: list[int]) -> dict[int, str | None]:
        """Return the first words of each task, or None where it is erased."""
        if len(self._previews) > _PREVIEWS_KEPT:
            self._previews = {}
        kept = self._previews
        for sequence, task in (await self.tasks([s for s in sequences if s not in kept])).items():
            kept[sequence] = text_of(task).lstrip()[:_PREVIEW_CHARS] if task else None
        return {sequence: kept[sequence] for sequence in sequences}

    async def resolve(self, query: Query) -> tuple[Query, float]:
        """Look up the query's words. Also return the share of all tasks that were searched."""
        if not (query.words or query.conversation):
            return query, 1
        end = self._projection.state.tasks_read
        with suppress(TimeoutError):
            async with asyncio.timeout(_SEARCH_WAITS_S):
                while self._words.read_through < end:
                    self._has_read.clear()
                    self._is_wanted.set()
                    await self._has_read.wait()
        return self._words.resolve(query), min(1, self._words.read_through / end) if end else 1

    async def keep_indexed(self) -> None:
        """Index new tasks in bulk, every few seconds and before a search."""
        pace = Pace()

        async def pause() -> None:
            await pace.yield_if_due(_REST_WHEN_BUSY * self._projection.is_busy)

        with closing(self._words) as words:
            while True:
                self._is_wanted.clear()
                try:
                    if self._has_archived:
                        self._has_archived = False
                        words.clear()
                    words.overwrite_erased()
                    await words.catch_up(pause)
                    self._has_read.set()
                except RoutebookError:
                    pass  # NATS is away, which every page says
                except OSError as error:
                    logger.warning("cannot write the index for searching by words: %s", error)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._is_wanted.wait(), _INDEX_EVERY_S)

    def _forget_erased(self, state: State, event: events.Event) -> None:
        """Drop an erased task, at Erased and again at Wiped: until then it can still be read."""
        if isinstance(event, events.ArchiveCleared):
            self._previews, self._has_archived = {}, True
            self._is_wanted.set()
        if isinstance(event, events.Wiped):
            event = state.erasing.get(event.task, event)
        if isinstance(event, events.Erased | events.DuplicatesErased):
            self._previews = {}  # a new dict, so that a read that is under way fills the old one
            self._words.erase(event.sequences)

    async def _read(self, sequence: int) -> Task | None:
        if not (stored := await self._bus.get(self._bus.names.task_stream, sequence)):
            return None
        try:
            return parse_task(stored.data)
        except InvalidTask:
            return Task()

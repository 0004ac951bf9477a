"""One pass over a log or an audit file. It reads past damage, so that no fault hides another."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import aclosing
from itertools import starmap
from typing import Any, Protocol, runtime_checkable

import msgspec
from msgspec import Struct

from routebook.broker.bus import Stored
from routebook.replay.divergence import ALTERED_EVENT_ERRORS
from routebook.replay.sources import Source
from routebook.routing.fold import fold
from routebook.routing.state import State
from routebook.schemas.errors import DamagedLog
from routebook.schemas.events import Batch, Event, decode_event
from routebook.schemas.upgrades import NewerFormat, decode_batch
from routebook.store.batches import Chain

LISTED = 100  # of any kind of finding; the rest are only counted

Watcher = Callable[[Any], Awaitable[None] | None]
Watchers = Mapping[type, Watcher]
Progress = Callable[[int], None]  # told how many more batches have been read


class LogProblem(Struct, frozen=True):
    position: int | None  # None: no one batch is to blame
    message: str

    def __str__(self) -> str:
        return f"position {self.position}: {self.message}" if self.position else self.message


@runtime_checkable
class Excerpt(Protocol):
    """A source that has a few of the log's events, and no whole batch: a receipt."""

    @property
    def taken_as_recorded(self) -> list[str]:
        """The inputs of decisions that it states, and that its events do not give."""

    def steps(self, state: State) -> Iterator[tuple[int, Event]]:
        """Yield each event with its position, after giving `state` what the others added."""


class _LooseBatch(Struct):
    position: int
    previous: str
    events: list[msgspec.Raw]


class LogScan:
    """Folds a source's events into `state`, calls a watcher before each, and lists problems."""

    def __init__(self, source: Source, state: State, chain: Chain) -> None:
        self.source, self.state = source, state
        self.began_after = chain.position
        self._chain = chain
        self.events = 0
        self.at_end = False
        self.page: list[bytes] = []
        self.after_batch: Callable[[], None] | None = None
        self.after_page: list[Callable[[], Awaitable[None]]] = []
        self._problems: list[LogProblem] = []
        self._source_damage: set[LogProblem] = set()
        self._unreadable = False
        self._fell_back_at = 0  # where an earlier batch was repeated; its problems belong here

    @classmethod
    async def begin(
        cls, source: Source, task_id: str | None = None, since_ms: int | None = None
    ) -> "LogScan":
        return cls(source, *await source.start(task_id, since_ms))

    @property
    def position(self) -> int:
        return self._chain.position

    @property
    def head(self) -> str:
        return self._chain.head

    @property
    def batch(self) -> bytes:
        """The bytes of the batch at `position`."""
        return self._chain.data

    @property
    def problems(self) -> list[LogProblem]:
        """The first `LISTED` problems, by position."""
        ordered = sorted(self._problems, key=lambda p: (p.position is None, p.position))
        return ordered[:LISTED]

    @property
    def has_problems(self) -> bool:
        return bool(self._problems)

    def report(self, message: str, position: int | None = None) -> None:
        """Record a problem at `position`, which is by default that of the current batch."""
        self._note(LogProblem(position or max(self.position, self._fell_back_at), message))

    def report_general(self, message: str) -> None:
        """Record a problem for which no one batch is to blame."""
        self._note(LogProblem(None, message))

    def _note(self, problem: LogProblem) -> None:
        self._problems.append(problem)
        if len(self._problems) > 10 * LISTED:
            self._problems = self.problems

    async def run(
        self,
        watchers: Watchers,
        *,
        until: Callable[[], bool] = lambda: False,
        progress: Progress | None = None,
    ) -> None:
        """Give each event to its watcher, and then fold it. A second call reads what is new."""
        if progress and self.position == self.began_after:
            progress(self.position)
        if isinstance(self.source, Excerpt):
            for logged_at, event in self.source.steps(self.state):
                self._chain.position = logged_at
                await self._take([event], watchers)
        async with aclosing(self.source.pages(self._chain)) as pages:
            async for page in pages:
                self._note_source_damage()
                if until():
                    return
                self.page = [stored.data for stored in page]
                for stored in page:
                    await self._take(self._read(stored), watchers)
                    if self.after_batch:
                        self.after_batch()
                for finish_page in self.after_page:
                    await finish_page()
                self._note_source_damage()
                if progress:
                    progress(len(page))
        self.at_end = True
        self._note_source_damage()

    def _note_source_damage(self) -> None:
        """A missing segment is named before the problems that follow from it."""
        for problem in starmap(LogProblem, self.source.damage):
            if problem not in self._source_damage:
                self._source_damage.add(problem)
                self._note(problem)

    async def _take(self, events: list[Event], watchers: Watchers) -> None:
        state, watcher_of = self.state, watchers.get
        self.events += len(events)
        for event in events:
            if (watch := watcher_of(type(event))) and (pending := watch(event)):
                await pending
            try:
                fold(state, event)
            except (DamagedLog, *ALTERED_EVENT_ERRORS) as error:
                self.report(f"an event cannot follow those before it: {error}")

    def _read(self, stored: Stored) -> list[Event]:
        try:
            batch = self._chain.read(stored.data, stored.sequence)
        except DamagedLog:
            return self._read_damaged(stored)
        self._unreadable = False
        return batch.events

    def _read_damaged(self, stored: Stored) -> list[Event]:
        """Report what is wrong with the batch, and return those events that can be read."""
        data, previous = stored.data, self.head
        self._chain.advance(data, stored.sequence)
        try:
            batch: Batch | None = decode_batch(data)
        except NewerFormat as error:
            self.report(str(error))
            batch = _salvage(data)
        except ValueError as error:
            self.report(
                f"the batch cannot be read ({error}); it is damaged, or from a newer Routebook"
            )
            batch = _salvage(data)
        if batch and (batch.position != self.position or batch.previous != previous):
            self._broken_link(batch, previous)
        self._unreadable = batch is None
        return batch.events if batch else []

    def _broken_link(self, batch: Batch, previous: str) -> None:
        if batch.previous == previous:
            self.report(f"the batch was altered: it gives its position as {batch.position}")
        elif batch.position != self.position:
            fault = "dropped or moved" if batch.position > self.position else "inserted or moved"
            self.report(f"a batch was {fault}: the one here is number {batch.position}")
            self._fell_back_at = max(self._fell_back_at, self.position)
            self._chain.position = max(batch.position, 1)
        elif self.position == 1 or sum(map(str.__eq__, batch.previous, previous)) > 32:
            # No change to the batch before could leave its hash nearly the same.
            self.report("the batch was altered: it misquotes the hash of the one before")
        elif not self._unreadable:
            altered = "the batch was altered: its hash is not the one that the next batch holds"
            self.report(altered, self.position - 1)


def _salvage(data: bytes) -> Batch | None:
    """Return the batch without its unreadable events, or None if it is no batch at all."""
    try:
        loose = msgspec.json.decode(data, type=_LooseBatch)
    except (ValueError, RecursionError):
        return None
    events = []
    for raw in loose.events:
        try:
            events.append(decode_event(raw))
        except (ValueError, RecursionError):
            continue
    return Batch(loose.position, loose.previous, "", events)


def together(*all_watchers: Watchers) -> dict[type, Watcher]:
    """Merge sets of watchers. Of two for one event, only the later may return an awaitable."""

    def both(first: Watcher, second: Watcher) -> Watcher:
        def watch(event: Event) -> Awaitable[None] | None:
            first(event)
            return second(event)

        return watch

    merged: dict[type, Watcher] = {}
    for watchers in all_watchers:
        for kind, watcher in watchers.items():
            merged[kind] = both(merged[kind], watcher) if kind in merged else watcher
    return merged

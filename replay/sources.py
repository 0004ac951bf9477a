"""The two sources that a log is read from: the live system, and an audit file."""

import asyncio
from collections.abc import AsyncGenerator, Collection, Iterable, Iterator, Mapping
from contextlib import aclosing, contextmanager, suppress
from pathlib import Path
from typing import Literal, Protocol

from msgspec import Struct

from routebook.broker.bus import Bus, NoStream, Stored
from routebook.broker.consumer import scan
from routebook.broker.objects import get_object
from routebook.broker.requests import call, command
from routebook.replay.archived_log import ArchivedLog
from routebook.replay.wording import count
from routebook.routing.examples import SetKey
from routebook.routing.state import State
from routebook.schemas.control import AskKeys, ContentKeys
from routebook.schemas.errors import DamagedLog, NotFound, RoutebookError
from routebook.schemas.events import Decided, Duplicated, Event, Finished, Received
from routebook.schemas.messages import BodyRef
from routebook.store.archive.baseline import (
    ArchivedMeanwhile,
    Baseline,
    Mark,
    load_baseline,
    read_mark,
)
from routebook.store.archive.files import Archive
from routebook.store.archive.locations import OVERRIDE, logged_location
from routebook.store.audit_file import PAGE_BYTES, AuditReader, Content, Kind, Place
from routebook.store.batches import Chain
from routebook.store.examples import StoredSets, read_sets
from routebook.store.reader import read_past_damage
from routebook.store.results import decode_result, find_result, result_head_in
from routebook.store.states import load_state, nearest_state

_KEYS_AT_ONCE = 2_000
_KEYS_TIMEOUT_S = 5
_FEW = 8  # messages that are quicker to get one by one than to scan for
_GAP = 10_000  # unwanted messages that are quicker to skip with a new scan than to read


class Digest(Struct, frozen=True, gc=False):
    """A message that the log holds the digest of."""

    kind: Kind | Literal["decision"]
    sequence: int
    task: str
    digest: str
    position: int = 0


def digests_in(event: Event, position: int = 0) -> list[Digest]:
    """Return the stored messages that the event holds a digest of."""
    if isinstance(event, (Received, Duplicated)):
        return [Digest("task", event.sequence, event.task, event.digest, position)]
    if isinstance(event, Finished):
        return [Digest("result", event.sequence, event.task, event.digest, position)]
    if isinstance(event, Decided):
        notes = event.observed.notes
        return [Digest("note", note.sequence, event.task, note.digest, position) for note in notes]
    return []


def places_in(events: Iterable[Event]) -> set[Place]:
    return {(each.kind, each.sequence) for event in events for each in digests_in(event)}


class Source(Protocol):
    """Where a command reads a log: NATS, an audit file, an archive or a receipt."""

    @property
    def has_content(self) -> bool: ...

    @property
    def damage(self) -> list[tuple[int | None, str]]:
        """What is wrong with the file itself, once every page has been read."""

    async def length(self) -> int | None:
        """How many batches there are, if that is known."""

    async def start(self, task_id: str | None, since_ms: int | None) -> tuple[State, Chain]:
        """Return a point before the task arrived, or before the time, or else the beginning."""

    def pages(self, after: Chain) -> AsyncGenerator[list[Stored], None]:
        """Yield the undecoded batches after the point that `start` gave."""

    def contents(self, wanted: list[Digest]) -> AsyncGenerator[tuple[Digest, Content | None], None]:
        """The messages that the current page refers to; None for each that is gone."""

    async def message(self, kind: Kind, sequence: int) -> bytes | None:
        """Return a message from anywhere in its stream, without checking its digest."""

    async def example_sets(self, keys: Collection[SetKey]) -> StoredSets:
        """Return those of the sets of examples that it has."""


class AuditFile:
    def __init__(self, reader: AuditReader) -> None:
        self.reader = reader
        self.has_content = bool(reader.header and reader.header.with_content)

    @property
    def damage(self) -> list[tuple[int | None, str]]:
        return self.reader.damage

    async def length(self) -> int | None:
        return self.reader.length

    async def start(self, task_id: str | None, since_ms: int | None) -> tuple[State, Chain]:
        return State(), Chain()

    async def pages(self, after: Chain) -> AsyncGenerator[list[Stored], None]:
        for page in self.reader.pages():
            yield [Stored(0, 0, "", data) for data in page]

    async def contents(
        self, wanted: list[Digest]
    ) -> AsyncGenerator[tuple[Digest, Content | None], None]:
        for each in wanted:
            yield each, self.reader.content((each.kind, each.sequence))

    async def message(self, kind: Kind, sequence: int) -> bytes | None:
        content = self.reader.content_anywhere((kind, sequence)) if self.has_content else None
        return content.data if content else None

    async def example_sets(self, keys: Collection[SetKey]) -> StoredSets:
        sets = self.reader.example_sets() if any(key.kind == "set" for key in keys) else ()
        return {SetKey("set", each.digest()): (each, {}) for each in sets}


@contextmanager
def open_file(path: str | Path) -> Iterator[AuditFile]:
    with Path(path).open("rb", buffering=PAGE_BYTES) as file:
        yield AuditFile(AuditReader(file, str(path)))


class LiveLog:
    """The log in NATS, joined to its archive if that can be reached from here.

    Only a running coordinator can give the keys of the content digests.
    """

    has_content = True

    def __init__(
        self,
        bus: Bus,
        *,
        sequences: Mapping[str, int] | None = None,
        page_bytes: int = PAGE_BYTES,
        needs_keys: bool = False,
    ) -> None:
        """`sequences` says where tasks are in their stream, which spares the search for them.

        With `needs_keys`, a request for keys waits out a change of leader.
        """
        self._needs_keys = needs_keys
        self.bus, self._sequences, self._page_bytes = bus, sequences or {}, page_bytes
        self.damage: list[tuple[int | None, str]] = []
        self.foreign: set[int] = set()  # the sequences of the messages that were skipped
        self.keyless: RoutebookError | None = None  # why no keys were given
        # These four are set once a reader asks for the log's beginning, or for an archived task.
        self.baseline, self.mark = Baseline(), Mark()
        self.archive: ArchivedLog | None = None
        self.unseen = ""  # what could not be read, and why
        self._is_joined = False
        names = bus.names
        self._streams: dict[Kind, str] = {
            "task": names.task_stream,
            "result": names.result_stream,
            "note": names.note_stream,
        }

    async def length(self) -> int:
        return await self.bus.last_sequence(self.bus.names.log_stream)

    def caveats(self) -> list[str]:
        unseen = [f"Not read: {self.unseen}."] if self.unseen else []
        if not self.foreign:
            return unseen
        stream, first = self.bus.names.log_stream, min(self.foreign)
        return [
            *unseen,
            f"Skipped {count(len(self.foreign), 'foreign message')} in {stream}, from sequence "
            f"{first} on. Another client has published to {self.bus.names.log}.",
        ]

    async def start(self, task_id: str | None, since_ms: int | None) -> tuple[State, Chain]:
        with suppress(DamagedLog):  # reading from the beginning will say where
            if task_id is not None:
                return await self._start_before_task(task_id)
            if since_ms is not None:
                state, chain = await nearest_state(self.bus, lambda s: s.time_ms < since_ms)
                if not chain.position or chain.position > (await read_mark(self.bus)).position:
                    return state, chain
                await self.join_archive()
                return await self.archive.start(None, since_ms) if self.archive else (state, chain)
        await self.join_archive()
        return (State(), Chain()) if self.archive else self.baseline.start()

    async def _start_before_task(self, task_id: str) -> tuple[State, Chain]:
        sequence = await self._sequence_of(task_id)
        state, chain = await nearest_state(self.bus, lambda s: s.tasks_read < (sequence or 0))
        if not chain.position or state.tasks_read < (sequence or 0):
            if sequence is None:
                raise no_such_task(task_id)
            return state, chain
        await self.join_archive()
        if self.archive and await self.archive.segment_of(task_id):
            return await self.archive.start(task_id, None)
        if self.archive and sequence is not None:
            return state, chain
        raise self.not_found(task_id)

    def not_found(self, task_id: str) -> NotFound:
        if not self.unseen:
            return no_such_task(task_id)
        return NotFound(f"the task {task_id!r} did not arrive in the live log; {self.unseen}")

    async def join_archive(self) -> None:
        if self._is_joined:
            return
        self._is_joined, (self.baseline, self.mark) = True, await load_baseline(self.bus)
        if not self.baseline.segments:
            return

        def opened() -> ArchivedLog:
            location = logged_location(self.mark.location)
            if not location.sizes():
                raise NotFound(f"the archive {location.url} is empty")
            return ArchivedLog(Archive(location, self.baseline.segments), self._page_bytes)

        try:
            self.archive = await asyncio.to_thread(opened)
            self.damage = self.archive.damage
        except RoutebookError as error:
            self.unseen = (
                f"positions 1 to {self.baseline.position:,} are archived, and {error}; "
                f"if it is elsewhere on this machine, set {OVERRIDE}"
            )

    async def raise_if_archived_meanwhile(self, began_after: int) -> None:
        """A reader would take for damage what has left NATS since it began."""
        if (await read_mark(self.bus)).position > max(began_after, self.mark.position):
            raise ArchivedMeanwhile

    async def pages(self, after: Chain) -> AsyncGenerator[list[Stored], None]:
        if self.archive and after.position <= self.baseline.position:
            async with aclosing(self.archive.pages(after)) as archived:
                async for each in archived:
                    yield each
            after = self.baseline.chain()
        page: list[Stored] = []
        size_bytes = 0
        async with aclosing(read_past_damage(self.bus, after, self.foreign.add)) as arrivals:
            async for messages in arrivals:
                for stored in messages:
                    page.append(stored)
                    if (size_bytes := size_bytes + len(stored.data)) > self._page_bytes:
                        yield page
                        page, size_bytes = [], 0
        if page:
            yield page

    async def contents(
        self, wanted: list[Digest]
    ) -> AsyncGenerator[tuple[Digest, Content | None], None]:
        if wanted and not self._is_joined:
            archived_through = (await read_mark(self.bus)).position
            if any(each.position <= archived_through for each in wanted):
                await self.join_archive()
        if self.archive:
            last = self.baseline.position
            archived = [each for each in wanted if each.position <= last]
            wanted = [each for each in wanted if each.position > last]
            async with aclosing(self.archive.contents(archived)) as old:
                async for digest, content in old:
                    if not content and self.archive.absence(digest) == "open":
                        wanted.append(digest)
                    else:
                        yield digest, content
        async with aclosing(self.live_contents(wanted)) as live:
            async for found in live:
                yield found

    async def live_contents(
        self, wanted: list[Digest]
    ) -> AsyncGenerator[tuple[Digest, Content | None], None]:
        keys = await self._keys(list({each.task for each in wanted}))
        for kind, stream in self._streams.items():
            unseen = {each.sequence: each for each in wanted if each.kind == kind}
            async with aclosing(self.stored(stream, unseen)) as pages:
                async for page in pages:
                    for stored in page:
                        each = unseen.pop(stored.sequence)
                        is_result = kind == "result" or not each.digest  # as an unlogged note is
                        ref = body_ref_in(stored.data) if is_result else None
                        body = await self._body(ref) if ref else None
                        if body == "":  # erased since the message was read, or lost
                            yield each, None
                        else:
                            key = keys.get(each.task, "")
                            yield each, _content(kind, each, key, stored.data, body)
            for each in unseen.values():
                yield each, None

    async def message(self, kind: Kind, sequence: int) -> bytes | None:
        stored = await self._get(self._streams[kind], sequence)
        if not stored and self.archive:
            return await self.archive.message(kind, sequence)
        return stored.data if stored else None

    async def example_sets(self, keys: Collection[SetKey]) -> StoredSets:
        return await read_sets(self.bus, keys)

    async def last_result(self) -> int:
        with suppress(NoStream):
            return await self.bus.last_sequence(self.bus.names.result_stream)
        return 0

    async def has_unlogged_result(self, state: State, last_result: int) -> bool:
        """Whether one of the latest Results is of a task that is open in `state`."""
        names = self.bus.names
        for sequence in range(state.results_read + 1, last_result + 1)[::-1][:_FEW]:
            stored = await self._get(names.result_stream, sequence) if state.tasks else None
            if stored and (head := result_head_in(names, stored)) and head.task_id in state.tasks:
                return True
        return False

    async def stored(
        self, stream: str, sequences: Iterable[int]
    ) -> AsyncGenerator[list[Stored], None]:
        """Yield the messages that the stream still has, in order."""
        runs: list[list[int]] = []
        for sequence in sorted(each for each in sequences if 0 < each < 2**63):
            if not runs or sequence - runs[-1][-1] > _GAP:
                runs.append([])
            runs[-1].append(sequence)
        for run in runs:
            async with aclosing(self._stored_run(stream, set(run))) as pages:
                async for page in pages:
                    yield page

    async def _stored_run(
        self, stream: str, wanted: set[int]
    ) -> AsyncGenerator[list[Stored], None]:
        if len(wanted) <= _FEW:
            yield [found for each in sorted(wanted) if (found := await self._get(stream, each))]
            return
        last = max(wanted)
        with suppress(NoStream):
            async with aclosing(scan(self.bus, stream, min(wanted) - 1)) as pages:
                async for page in pages:
                    yield [stored for stored in page if stored.sequence in wanted]
                    if page[-1].sequence >= last:
                        return

    async def _get(self, stream: str, sequence: int) -> Stored | None:
        with suppress(NoStream):
            return await self.bus.get(stream, sequence) if 0 < sequence < 2**63 else None
        return None

    async def _sequence_of(self, task_id: str) -> int | None:
        """Where the task is in its stream: 0 if only a search can tell, None if it is not there."""
        if task_id in self._sequences:
            return self._sequences[task_id]
        with suppress(ValueError, NoStream):  # the log does not depend on the Result
            if result := await find_result(self.bus, task_id, whole=False):
                return result.task_sequence
        if task := (await load_state(self.bus)).tasks.get(task_id):
            return task.sequence
        # A coordinator gives a key for every id in its index that has no erasure marker.
        return 0 if await self._keys([task_id]) or self.keyless else None

    async def _keys(self, task_ids: list[str]) -> dict[str, str]:
        keys: dict[str, str] = {}
        subject = self.bus.names.control("keys")
        try:
            for start in range(0, 0 if self.keyless else len(task_ids), _KEYS_AT_ONCE):
                request = AskKeys(task_ids[start : start + _KEYS_AT_ONCE])
                if self._needs_keys:
                    given = await command(self.bus, "keys", request, ContentKeys)
                else:
                    given = await call(self.bus, subject, request, ContentKeys, _KEYS_TIMEOUT_S)
                keys |= given.keys
        except RoutebookError as error:
            self.keyless = error
        return keys

    async def _body(self, ref: BodyRef) -> str | None:
        """Return the body of a large Result; an empty string if its object is gone."""
        with suppress(ValueError, DamagedLog, NoStream):
            if ref.bucket == self.bus.names.body_bucket:
                body = await get_object(self.bus, ref.bucket, ref.name)
                return (body or b"").decode()
        return None


def archive_in(source: Source) -> ArchivedLog | None:
    if isinstance(source, LiveLog):
        return source.archive
    return source if isinstance(source, ArchivedLog) else None


def body_ref_in(result: bytes) -> BodyRef | None:
    """Return the Result's `body_ref`. Few Results have one, so the others are not decoded."""
    if b'"body_ref":{' not in result:
        return None
    try:
        return decode_result(result).body_ref
    except (ValueError, RecursionError):
        return None


def no_such_task(task_id: str) -> NotFound:
    error = NotFound(
        f"the log has no task with the id {task_id!r}; check the id, and the namespace or the file"
    )
    error.task_id = task_id
    return error


def _content(kind: Kind, of: Digest, key: str, data: bytes, body: str | None) -> Content:
    try:
        return Content(kind, of.sequence, of.task, key, data.decode(), b"", body)
    except UnicodeDecodeError:
        return Content(kind, of.sequence, of.task, key, "", data, body)

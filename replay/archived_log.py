"""An archive as a source for the audit commands."""

import asyncio
import os
import tempfile
from bisect import bisect_left
from collections.abc import AsyncGenerator, Collection
from contextlib import suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Literal

from routebook.broker.bus import Stored
from routebook.routing.examples import SetKey
from routebook.routing.state import State, decode_state
from routebook.schemas.errors import InvalidInput
from routebook.store.archive.files import Archive, DamagedSegment, read_manifest
from routebook.store.archive.format import (
    LABELS,
    MANIFEST,
    STATE,
    Item,
    Segment,
    decode_item,
    task_label,
)
from routebook.store.archive.locations import open_location
from routebook.store.audit_file import PAGE_BYTES, Content, Kind, Place
from routebook.store.batches import Chain
from routebook.store.examples import StoredSets

if TYPE_CHECKING:
    from routebook.replay.sources import Digest

Absence = Literal["dropped", "erased", "unreadable", "open"]  # open: it stayed in NATS

_UNPACKED_SEGMENTS = 4


def is_archive(given: str | Path) -> bool:
    return str(given).lower().startswith("s3:/") or Path(given).is_dir()


def open_archive(given: str | Path) -> "ArchivedLog":
    """Open an archive by its manifest, with no server."""
    location = open_location(given)
    if not (manifest := read_manifest(location)):
        raise InvalidInput(
            f"{location.url} has no {MANIFEST}; give --from an archive from `routebook archive`, "
            "or a file from `routebook export`"
        )
    if not manifest.segments:
        raise InvalidInput(f"the archive {location.url} is empty")
    return ArchivedLog(Archive(location, manifest.segments))


class _UnpackedContent:
    """One segment's content in a temporary file, so that any message of it can be read."""

    def __init__(self, archive: Archive, segment: Segment) -> None:
        self.segment, self.damage = segment, ""
        self._file: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115, it lives as long as this
        self._spans: dict[Place, tuple[int, int]] = {}
        offset = 0
        try:
            for item, line in archive.items(segment):
                self._spans[item.content, item.sequence] = offset, len(line)
                offset += self._file.write(line)
        except DamagedSegment as error:
            self.damage = str(error)
        self._file.flush()

    def __del__(self) -> None:
        self._file.close()

    def get(self, place: Place) -> Item | None:
        span = self._spans.get(place)
        return decode_item(os.pread(self._file.fileno(), span[1], span[0])) if span else None

    def absence(self, place: Place) -> Absence | None:
        if self.damage:
            return "unreadable"
        item = self.get(place)
        return "erased" if not self._spans or (item and item.erased) else None


class ArchivedLog:
    def __init__(self, archive: Archive, page_bytes: int = PAGE_BYTES) -> None:
        self.archive, self._segments, self._page_bytes = archive, archive.segments, page_bytes
        self.has_content = any(segment.with_content for segment in self._segments)
        self.damage: list[tuple[int | None, str]] = []
        self._reading = 0  # the position of the page that was yielded last
        self._unpacked: list[_UnpackedContent] = []  # the one that was used last comes last
        self._staying: dict[str, set[Place]] = {}  # by segment name
        self._absent: tuple[Digest, Absence | None] | None = None

    async def length(self) -> int:
        return self._segments[-1].last

    async def start(self, task_id: str | None, since_ms: int | None) -> tuple[State, Chain]:
        first = None
        if task_id is not None:
            with suppress(DamagedSegment):  # reading from the beginning will name it
                first = await self.segment_of(task_id)
        elif since_ms is not None:
            first = next((s for s in self._segments if s.last_at >= since_ms), self._segments[-1])
        if first and (number := self._segments.index(first)):
            before = self._segments[number - 1]
            with suppress(DamagedSegment, ValueError):  # as for a state of another version
                data = await asyncio.to_thread(self.archive.read, before, STATE)
                return decode_state(data), Chain(before.last, before.head)
        return State(), Chain()

    async def segment_of(self, task_id: str) -> Segment | None:
        """Return the first segment with an event of the task."""
        return await asyncio.to_thread(next, self.archive.labelled([task_label(task_id)]), None)

    async def pages(self, after: Chain) -> AsyncGenerator[list[Stored], None]:
        done = after.position
        for segment in (each for each in self._segments if each.last > done):
            try:
                batches = await asyncio.to_thread(self.archive.batches, segment)
            except DamagedSegment as error:
                self._report(segment, str(error))
                continue
            self._reading, size_bytes = segment.first, 0
            page: list[Stored] = []
            for data in batches[max(0, done + 1 - segment.first) :]:
                page.append(Stored(0, 0, "", data))
                if (size_bytes := size_bytes + len(data)) > self._page_bytes:
                    yield page
                    page, size_bytes = [], 0
            if page:
                yield page

    async def check_other_files(self) -> None:
        """Check the files that reading the log and its content does not need."""
        for segment in self._segments:
            await self.staying_after(segment)
            for suffix in (LABELS, STATE):
                try:
                    await asyncio.to_thread(self.archive.read, segment, suffix)
                except DamagedSegment as error:
                    self._report(segment, str(error))

    async def contents(
        self, wanted: list["Digest"]
    ) -> AsyncGenerator[tuple["Digest", Content | None], None]:
        homes = [
            (await self._home_of((each.kind, each.sequence), each.position), each)
            for each in wanted
        ]
        for home, each in sorted(homes, key=lambda pair: pair[0].first if pair[0] else 0):
            unpacked, place = home and await self._content_of(home), (each.kind, each.sequence)
            if unpacked and (item := unpacked.get(place)) and not item.erased:
                yield each, item.as_content()
                continue
            self._absent = (
                each,
                unpacked.absence(place) if unpacked else "dropped" if home else "open",
            )
            yield each, None

    def absence(self, digest: "Digest") -> Absence | None:
        """Say why `contents` has just found no message, if the archive says why."""
        return self._absent[1] if self._absent and self._absent[0] == digest else None

    async def message(self, kind: Kind, sequence: int) -> bytes | None:
        """Return a message of the segment that is being read, or of the one before it."""
        for position in (self._reading, self.segment_at(self._reading).first - 1):
            if not (home := await self._home_of((kind, sequence), position)):
                return None
            unpacked = await self._content_of(home)
            if unpacked and (item := unpacked.get((kind, sequence))):
                return None if item.erased else item.data
        return None

    async def staying_after(self, segment: Segment) -> set[Place]:
        """Return the segment's list of open messages. A damaged list is reported, and is empty."""
        if segment.name not in self._staying:
            places: set[Place] = set()
            try:
                places = await asyncio.to_thread(self.archive.staying_after, segment)
            except DamagedSegment as error:
                self._report(segment, str(error))
            self._staying[segment.name] = places
        return self._staying[segment.name]

    async def _home_of(self, place: Place, position: int) -> Segment | None:
        """Return the segment with which a message that was logged there left NATS, if it has."""
        for number in range(self._number_at(position), len(self._segments)):
            if place not in await self.staying_after(self._segments[number]):
                return self._segments[number]
        return None

    async def example_sets(self, keys: Collection[SetKey]) -> StoredSets:
        """Return no examples, since they stay in NATS."""
        return {}

    def segment_at(self, position: int) -> Segment:
        return self._segments[self._number_at(position)]

    def _number_at(self, position: int) -> int:
        number = bisect_left(self._segments, position, key=lambda segment: segment.last)
        return min(number, len(self._segments) - 1)

    async def _content_of(self, segment: Segment) -> _UnpackedContent | None:
        if not segment.with_content:
            return None
        unpacked = next((each for each in self._unpacked if each.segment is segment), None)
        unpacked = unpacked or await asyncio.to_thread(_UnpackedContent, self.archive, segment)
        others = [each for each in self._unpacked if each is not unpacked]
        self._unpacked = [*others, unpacked][-_UNPACKED_SEGMENTS:]
        if unpacked.damage:
            self._report(segment, unpacked.damage)
        return unpacked

    def _report(self, segment: Segment, problem: str) -> None:
        if (segment.first, problem) not in self.damage:
            self.damage.append((segment.first, problem))

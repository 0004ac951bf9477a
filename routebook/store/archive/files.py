"""Reads an archive's files, checks them, and erases content in them. Every call blocks."""

import gzip
import io
import tempfile
import zlib
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from functools import partial
from typing import Literal

import msgspec

from routebook.schemas.errors import DamagedLog, InvalidInput, RoutebookError
from routebook.schemas.events import Duplicated, Event, Received
from routebook.schemas.limits import MIB
from routebook.store.archive.format import (
    ARCHIVE_FORMAT,
    CONTENT,
    LABEL_BYTES,
    LABELS,
    LOG,
    MANIFEST,
    OPEN,
    Item,
    Manifest,
    Segment,
    compress,
    compressing,
    decode_item,
    is_segment_file,
    label_hash,
    labels_of,
    task_label,
)
from routebook.store.archive.locations import Location
from routebook.store.audit_file import LINE_BYTES, Place
from routebook.store.batches import decode_batch, hash_of

EXPIRED = compress(b"")  # the content file once content_retention has erased all of it

_UNPACKED_BYTES = 512 * MIB  # of a log file or a state file
_PROBE = "probe"  # the suffix of an empty file that shows that the archive can be written


class DamagedSegment(DamagedLog):
    def __init__(self, location: Location, name: str, fault: str) -> None:
        super().__init__(f"the segment file {name} of the archive {location.url} {fault}")


def read_manifest(location: Location) -> Manifest | None:
    try:
        with location.open(MANIFEST) as file:
            manifest = msgspec.json.decode(file.read(_UNPACKED_BYTES), type=Manifest)
    except FileNotFoundError:
        return None
    except (ValueError, RecursionError) as error:
        cause = str(error)
    else:
        if manifest.routebook_archive == ARCHIVE_FORMAT:
            return manifest
        cause = f"its format is {manifest.routebook_archive}"
    raise InvalidInput(
        f"{location.url}/{MANIFEST} is damaged, from a newer Routebook, or not Routebook's "
        f"({cause}); once it is moved away, `routebook archive` writes it again"
    )


def write_manifest(location: Location, manifest: Manifest) -> None:
    location.put(MANIFEST, io.BytesIO(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n"))


class Archive:
    """An archive's files.

    Methods raise `DamagedSegment` for a missing or altered file, or `ArchiveUnreachable`.
    """

    def __init__(self, location: Location, segments: list[Segment]) -> None:
        self.location, self.segments = location, segments

    def check_present(self, sizes: dict[str, int]) -> None:
        """Check that `sizes`, the location's listing, has every file."""
        for segment in self.segments:
            for name in segment.file_names():
                if name not in sizes:
                    raise DamagedSegment(self.location, name, "is missing")
            for suffix, checksum in segment.files.items():
                if sizes[segment.file(suffix)] != checksum.size_bytes:
                    raise DamagedSegment(self.location, segment.file(suffix), "has been altered")

    def leftovers(self, names: Iterable[str]) -> list[str]:
        """Return the files of runs that were interrupted."""
        known = {name for segment in self.segments for name in segment.file_names()}
        return [name for name in names if is_segment_file(name) and name not in known]

    def read(self, segment: Segment, suffix: str) -> bytes:
        """Return a file that never changes, unpacked."""
        name, checksum = segment.file(suffix), segment.files.get(suffix)
        with self._reading(name), self.location.open(name) as file:
            data = file.read(_UNPACKED_BYTES)
            if not checksum or hash_of(data) != checksum.sha256:
                raise ValueError
            is_packed = suffix.endswith(".gz")
            return gzip.open(io.BytesIO(data)).read(_UNPACKED_BYTES) if is_packed else data

    def batches(self, segment: Segment) -> list[bytes]:
        data = self.read(segment, LOG)
        # A small file can unpack to millions of empty lines, so count before splitting.
        if b"\n\n" in data or not 0 < data.count(b"\n") == segment.last - segment.first + 1:
            raise DamagedSegment(self.location, segment.file(LOG), "has been altered")
        batches = data.split(b"\n")[:-1]
        if hash_of(batches[-1]) != segment.head:
            raise DamagedSegment(self.location, segment.file(LOG), "has been altered")
        return batches

    def events_in(self, segment: Segment) -> Iterator[Event]:
        for position, data in enumerate(self.batches(segment), segment.first):
            yield from decode_batch(position, data).events

    def staying_after(self, segment: Segment) -> set[Place]:
        """Return the messages that stayed in NATS at the segment's end, with their open tasks."""
        if OPEN not in segment.files:
            return set()
        with self._reading(segment.file(OPEN)):
            return msgspec.json.decode(self.read(segment, OPEN), type=set[Place])

    def items(self, segment: Segment) -> Iterator[tuple[Item, bytes]]:
        """Yield each line of the segment's content file, decoded and as it is."""
        name = segment.file(CONTENT)
        with self._reading(name), self.location.open(name) as file, gzip.open(file) as lines:
            if not lines.peek(1) and not file.tell():  # a file of no bytes reads as an empty one
                raise ValueError
            while line := lines.readline(LINE_BYTES):
                yield decode_item(line), line

    def labelled(self, labels: Iterable[str]) -> Iterator[Segment]:
        """Yield the segments that may have an event with one of these labels."""
        wanted = [label_hash(label) for label in labels]
        for segment in self.segments:
            hashes = self.read(segment, LABELS)
            if any(is_among(each, hashes) for each in wanted):
                yield segment

    def events(self, labels: Set[str]) -> Iterator[Event]:
        """Yield the events that have one of these labels."""
        for segment in self.labelled(labels):
            for event in self.events_in(segment):
                if not labels.isdisjoint(labels_of(event)):
                    yield event

    def arrivals(self, labels: Set[str]) -> list[Received | Duplicated]:
        return [each for each in self.events(labels) if isinstance(each, Received | Duplicated)]

    def items_of(self, task_ids: Collection[str]) -> Iterator[Item]:
        """Yield the content of these tasks that is not erased."""
        for segment in self._with_content_of(task_ids):
            for item, _ in self.items(segment):
                if item.task in task_ids and not item.erased:
                    yield item

    def erased_among(self, messages: Mapping[int, str]) -> Iterator[str]:
        """Yield the ids of the erased messages, given ids by task stream sequence."""
        starts = [0, *(segment.tasks_read for segment in self.segments)]
        for after, segment in zip(starts, self.segments, strict=False):
            held = [each for each in messages if after < each <= segment.tasks_read]
            if held and segment.with_content:
                items = (item for item, _ in self.items(segment) if item.content == "task")
                erased = {item.sequence: item.erased for item in items}  # empty if all expired
                yield from (messages[each] for each in held if not erased or erased.get(each))

    def search_each(self, job: Callable[["Archive"], object]) -> list[str]:
        """Run the job on each segment as an archive of its own. Return why any of them failed."""
        faults = []
        for segment in self.segments:
            try:
                job(_LoneSegment(self.location, [segment]))
            except (RoutebookError, OSError) as error:
                faults.append(str(error))
        return faults

    def check_erasable(self, task_ids: Collection[str], *, if_unsure: bool) -> dict[str, str]:
        """Return, for each task that `erase` would fail on, the cause.

        A segment without its labels may hold any task. It is checked only `if_unsure`.
        """

        def check(segment: Segment) -> None:
            for _ in self.items(segment):
                pass
            self.location.put(segment.file(_PROBE), io.BytesIO())
            self.location.delete(segment.file(_PROBE))

        return self._try_content_of(task_ids, check, if_unsure)

    def erase(self, tasks: Mapping[str, Collection[int] | None]) -> dict[str, str]:
        """Erase each task's content, or only its messages at the given task stream sequences.

        Return, for each task that may still have content in a segment, the cause.
        """

        def is_due(item: Item) -> bool:
            only = tasks.get(item.task, ())
            return only is None or (item.content == "task" and item.sequence in only)

        rewrite = partial(self._rewrite, is_due=is_due, reason="request")
        return self._try_content_of(tasks, rewrite, if_unsure=True)

    def expire(self, segment: Segment, until_ms: int) -> None:
        """Erase the content of the segment's tasks that had ended by that time."""
        if segment.last_at <= until_ms:
            self.location.put(segment.file(CONTENT), io.BytesIO(EXPIRED))
        else:
            self._rewrite(segment, lambda item: item.at <= until_ms, "retention")

    def _with_content_of(self, task_ids: Iterable[str]) -> Iterator[Segment]:
        with_content = type(self)(self.location, [s for s in self.segments if s.with_content])
        return with_content.labelled(map(task_label, task_ids))

    def _try_content_of(
        self, task_ids: Collection[str], job: Callable[[Segment], None], if_unsure: bool
    ) -> dict[str, str]:
        """Run the job on each segment with content of the tasks. Return the faults by task."""
        wanted = {task_id: label_hash(task_label(task_id)) for task_id in task_ids}
        faults: dict[str, str] = {}
        for segment in (each for each in self.segments if each.with_content):
            try:
                hashes = self.read(segment, LABELS)
                held = [task_id for task_id, each in wanted.items() if is_among(each, hashes)]
            except (RoutebookError, OSError):
                held = list(wanted) if if_unsure else []
            try:
                if held:
                    job(segment)
            except DamagedSegment as error:
                faults |= dict.fromkeys(held, str(error))
            except (RoutebookError, OSError) as error:
                fault = f"the segment file {segment.file(CONTENT)} cannot be rewritten: {error}"
                faults |= dict.fromkeys(held, fault)
        return faults

    def _rewrite(
        self,
        segment: Segment,
        is_due: Callable[[Item], bool],
        reason: Literal["request", "retention"],
    ) -> None:
        """Rewrite a content file with the due items erased.

        On request, the file is stored even if nothing is due: S3 may still have an older version.
        """
        with tempfile.TemporaryFile() as file:
            has_changed = reason == "request"
            with compressing(file) as packed:
                for item, line in self.items(segment):
                    if not item.erased and is_due(item):
                        packed.write(msgspec.json.encode(item.as_erased(reason)) + b"\n")
                        has_changed = True
                    else:
                        packed.write(line)
            if has_changed:
                file.seek(0)
                self.location.put(segment.file(CONTENT), file)

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise DamagedSegment(self.location, name, "is missing") from None
        except (ValueError, RecursionError, EOFError, zlib.error, gzip.BadGzipFile):
            raise DamagedSegment(self.location, name, "has been altered") from None


class _LoneSegment(Archive):
    """One segment. Its labels only save time, so it is searched without them if they are bad."""

    def labelled(self, labels: Iterable[str]) -> Iterator[Segment]:
        try:
            yield from super().labelled(labels)
        except DamagedSegment:
            yield from self.segments


def is_among(wanted: bytes, hashes: bytes) -> bool:
    starts = range(0, len(hashes), LABEL_BYTES)
    found = bisect_left(starts, wanted, key=lambda at: hashes[at : at + LABEL_BYTES])
    return hashes.startswith(wanted, found * LABEL_BYTES)

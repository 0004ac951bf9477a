"""The files of an archive. docs/log-format.md specifies them."""

import gzip
import hashlib
import re
from collections.abc import Iterable, Iterator
from typing import IO, Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from routebook.schemas.events import Archived, Duplicated, Event, Received
from routebook.store.audit_file import Content

ARCHIVE_FORMAT = 1
MANIFEST = "manifest.json"
LABEL_BYTES = 8
INVALID_TASKS = "invalid"  # the label of a message that is not a task

# The suffixes of a segment's files. Only the content file ever changes.
LOG, LABELS, STATE, CONTENT = "log.gz", "labels", "state.gz", "content.gz"
OPEN = "open.gz"  # lists the messages that stay in NATS; absent if none does

_NAME = r"\d{12}-\d{12}-[0-9a-f]{8}"
_COMPRESSION_LEVEL = 3  # higher levels take three times as long, and save a tenth

# Also matches the draft of a file, which a killed writer leaves.
is_segment_file = re.compile(rf"{_NAME}\.[a-z.0-9]+", re.ASCII).fullmatch


class Checksum(Struct, frozen=True, forbid_unknown_fields=True):
    size_bytes: int
    sha256: str


class Segment(Struct, frozen=True, forbid_unknown_fields=True):
    """A run of the log's batches."""

    name: Annotated[str, Meta(pattern=f"^{_NAME}$")]
    first: int  # positions
    last: int
    head: str  # the hash of the last batch
    first_at: int  # the times of its earliest and its latest event
    last_at: int
    tasks_read: int  # this and the next are the log's totals at its end
    finished: int
    with_content: bool
    files: dict[str, Checksum]  # by suffix

    def event(self, baseline: str, at: int) -> Archived:
        span = self.first, self.last, self.first_at, self.last_at
        totals = self.tasks_read, self.finished
        return Archived(at, self.name, *span, *totals, baseline, self.with_content)

    def file(self, suffix: str) -> str:
        return f"{self.name}.{suffix}"

    def file_names(self) -> list[str]:
        return [self.file(suffix) for suffix in (*self.files, *[CONTENT] * self.with_content)]


class Manifest(Struct, frozen=True, forbid_unknown_fields=True):
    routebook_archive: int
    namespace: str
    log: str  # the hash of the log's first batch
    segments: list[Segment]


class Item(Content, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """A line of a content file."""

    at: int = 0  # when its task ended; content_retention counts from here
    note: str = ""  # the kind of a note that the log has no digest of, such as "late"
    erased: Literal["", "request", "retention"] = ""

    def as_content(self) -> Content:
        place = self.content, self.sequence
        return Content(*place, self.task, self.key, self.text, self.base64, self.body)

    def as_erased(self, reason: Literal["request", "retention"]) -> "Item":
        return Item(self.content, self.sequence, self.task, "", erased=reason)


decode_item = msgspec.json.Decoder(Item).decode


def segment_name(first: int, last: int, run: str) -> str:
    """Name a segment after its run too, so that no run overwrites the files of another."""
    return f"{first:012d}-{last:012d}-{run}"


def compressing(file: IO[bytes]) -> gzip.GzipFile:
    return gzip.GzipFile("", "wb", _COMPRESSION_LEVEL, file, mtime=0)


def compress(data: bytes) -> bytes:
    return gzip.compress(data, _COMPRESSION_LEVEL, mtime=0)


def labels_of(event: Event) -> Iterator[str]:
    """Yield what an event is looked up by: its task, parent task, conversation and person."""
    if task_id := getattr(event, "task", ""):
        yield task_label(task_id)
    if isinstance(event, Received | Duplicated) and event.user:
        yield event.user
    if isinstance(event, Received):
        if event.parent:
            yield task_label(event.parent)
        if event.request is None:
            yield INVALID_TASKS
        elif event.request.conversation:
            yield event.request.conversation


def task_label(task_id: str) -> str:
    return f"task {task_id}"


def label_hash(label: str) -> bytes:
    return hashlib.sha256(label.encode()).digest()[:LABEL_BYTES]


def encode_labels(labels: Iterable[str]) -> bytes:
    return b"".join(sorted(map(label_hash, labels)))

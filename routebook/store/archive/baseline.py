"""What NATS keeps of the archived part of the log, so that no service needs the archive to start.

Unlike a snapshot, none of it is a cache: a later version must be able to read it.
"""

from contextlib import suppress

import msgspec
from msgspec import Struct

from routebook.broker.bus import Bus, NoStream
from routebook.broker.objects import chunk_subject, get_object, put_object
from routebook.broker.streams import object_stream
from routebook.routing.state import SNAPSHOT_FORMAT, State, decode_state
from routebook.schemas.errors import DamagedLog, Refused
from routebook.schemas.events import Event, decode_event
from routebook.store.archive.format import Segment
from routebook.store.batches import Chain, hash_of
from routebook.store.merkle import Frontier
from routebook.store.tree_index import HashedBatch

_MARK = "mark"


class ArchivedMeanwhile(Refused):
    def __init__(self) -> None:
        super().__init__("the log was archived while it was being read; try again")


class LostBaseline(DamagedLog):
    def __init__(self, bus: Bus) -> None:
        super().__init__(
            f"the stream {object_stream(bus.names.archive_bucket)} has lost what it kept of the "
            "archived log; `routebook repair` rebuilds that from the archive"
        )


class SegmentSummary(Struct):
    """What the task index needs of one segment, and what leaves NATS with it."""

    ids: bytes = b""  # the sorted hashes of the ids whose tasks ended in it
    erased: list[str] = []  # on request
    configuration: list[tuple[int, bytes]] = []  # positions, and events as JSON
    batches: list[HashedBatch] = []
    notes: list[int] = []  # sequences
    bodies: list[str] = []  # the names of objects


class Baseline(Struct):
    """The point at which the live log begins."""

    log: str = ""  # the hash of the log's first batch
    sequence: int = 0  # of the last archived batch, in the log stream
    segments: list[Segment] = []
    summaries: list[str] = []  # the digest of each segment's
    state_format: int = SNAPSHOT_FORMAT
    state: bytes = b""
    open_events: list[bytes] = []  # of tasks that are open there, and of their children; as JSON
    frontier: Frontier = msgspec.field(default_factory=Frontier)

    @property
    def position(self) -> int:
        return self.segments[-1].last if self.segments else 0

    def start(self) -> tuple[State, Chain]:
        if not self.segments:
            return State(), Chain()
        if self.state_format != SNAPSHOT_FORMAT:
            raise DamagedLog("a newer Routebook has archived this log; upgrade Routebook")
        return decode_state(self.state), self.chain()

    def chain(self) -> Chain:
        return Chain(self.position, self.segments[-1].head if self.segments else "", self.sequence)

    def events_of_open_tasks(self) -> list[Event]:
        return [decode_event(each) for each in self.open_events]


class Mark(Struct, frozen=True):
    """Names the baseline in force. It is stored before anything leaves NATS."""

    position: int = 0
    head: str = ""
    sequence: int = 0
    baseline: str = ""  # a digest
    location: str = ""

    def chain(self) -> Chain:
        return Chain(self.position, self.head, self.sequence)


encode = msgspec.msgpack.Encoder().encode
decode_baseline = msgspec.msgpack.Decoder(Baseline).decode
_decode_summary = msgspec.msgpack.Decoder(SegmentSummary).decode


async def read_mark(bus: Bus) -> Mark:
    """Return the latest mark, skipping foreign messages. It is empty if nothing is archived."""
    bucket, mark, sequence = bus.names.archive_bucket, Mark(), 0
    stream, subject = object_stream(bucket), chunk_subject(bucket, _MARK)
    with suppress(NoStream):
        if not (last := await bus.get(stream, subject)):
            return mark
        with suppress(ValueError, RecursionError):
            if (latest := msgspec.json.decode(last.data, type=Mark)).baseline:
                return latest
        while stored := await bus.get(stream, sequence + 1, subject):
            sequence = stored.sequence
            with suppress(ValueError, RecursionError):
                found = msgspec.json.decode(stored.data, type=Mark)
                mark = found if found.baseline else mark
    return mark


async def write_mark(bus: Bus, mark: Mark) -> None:
    await bus.publish(chunk_subject(bus.names.archive_bucket, _MARK), msgspec.json.encode(mark))


class ArchiveBucket:
    """Baselines and summaries, each under its SHA-256. It lists the bucket once."""

    def __init__(self, bus: Bus) -> None:
        self._bus, self._bucket = bus, bus.names.archive_bucket
        self._names: list[str] | None = None

    async def put(self, data: bytes) -> str:
        await put_object(self._bus, self._bucket, digest := hash_of(data), data)
        return digest

    async def names(self) -> list[str]:
        if self._names is None:
            # Unlike a scan, this does not make the server load the whole bucket into memory.
            query = {"subjects_filter": chunk_subject(self._bucket, "*.*")}
            try:
                info = await self._bus.api(f"STREAM.INFO.{object_stream(self._bucket)}", query)
            except NoStream:
                return []
            prefix = chunk_subject(self._bucket, "")
            self._names = [each.removeprefix(prefix) for each in info["state"].get("subjects", ())]
        return self._names

    async def is_whole(self, digest: str) -> bool:
        """Whether the baseline and all of its summaries can be read."""
        try:
            for summary in (await self.baseline(digest)).summaries:
                await self._get(summary)
        except LostBaseline:
            return False
        return True

    async def baseline(self, digest: str) -> Baseline:
        return decode_baseline(await self._get(digest)) if digest else Baseline()

    async def summary(self, digest: str) -> SegmentSummary:
        return _decode_summary(await self._get(digest))

    async def _get(self, digest: str) -> bytes:
        for name in await self.names():
            if name.startswith(digest):
                with suppress(DamagedLog):  # a repair may have stored another copy
                    data = await get_object(self._bus, self._bucket, name)
                    if data and hash_of(data) == digest:
                        return data
        raise LostBaseline(self._bus)


async def load_baseline(bus: Bus) -> tuple[Baseline, Mark]:
    mark = await read_mark(bus)
    while True:
        try:
            return await ArchiveBucket(bus).baseline(mark.baseline), mark
        except LostBaseline:
            before, mark = mark, await read_mark(bus)
            if mark == before:
                raise

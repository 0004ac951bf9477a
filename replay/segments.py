"""Makes one segment of an archive from the live log, and checks it by reading it back."""

import asyncio
import hashlib
import io
import tempfile
from collections import defaultdict
from contextlib import aclosing
from typing import IO, Literal

import msgspec

from routebook.broker.bus import Bus
from routebook.broker.consumer import each_message
from routebook.broker.objects import list_objects
from routebook.broker.streams import check_reached
from routebook.replay.sources import Digest, LiveLog, digests_in, places_in
from routebook.routing.fold import fold
from routebook.routing.state import encode_state
from routebook.schemas import events
from routebook.schemas.errors import Unreachable
from routebook.schemas.subjects import key_of
from routebook.store.archive.archived_ids import id_hash
from routebook.store.archive.baseline import Baseline, SegmentSummary, encode
from routebook.store.archive.files import Archive, DamagedSegment
from routebook.store.archive.format import (
    CONTENT,
    LABELS,
    LOG,
    OPEN,
    STATE,
    Checksum,
    Item,
    Segment,
    compress,
    compressing,
    encode_labels,
    labels_of,
    segment_name,
    task_label,
)
from routebook.store.archive.locations import Location
from routebook.store.archive.open_tasks import OpenTasks
from routebook.store.batches import Chain, hash_of
from routebook.store.merkle import Frontier
from routebook.store.results import find_result
from routebook.store.task_index import CONFIGURATION
from routebook.store.tree_index import hash_batch, split_hashes

_MESSAGES_AT_ONCE = 4_000
_LOOKUPS_AT_ONCE = 100

_encode_json = msgspec.json.Encoder().encode


class Attachments:
    """The notes and the large bodies in NATS, by the key of their task."""

    def __init__(self) -> None:
        self.notes: dict[str, dict[int, str]] = defaultdict(dict)  # sequence: kind
        self.bodies: dict[str, list[str]] = defaultdict(list)

    async def load(self, bus: Bus) -> None:
        async with aclosing(each_message(bus, bus.names.note_stream)) as messages:
            async for message in messages:
                _, _, key, kind = message.subject.split(".", 3)
                self.notes[key][message.sequence] = kind
        for name in await list_objects(bus, bus.names.body_bucket):
            self.bodies[name.partition(".")[0]].append(name)


class SegmentBuilder:
    """Builds a segment from the batches that follow a baseline.

    A task's content goes into the segment with which the task leaves NATS, and into no other.
    """

    def __init__(self, before: Baseline, attachments: Attachments) -> None:
        self._before, self._attachments = before, attachments
        self._state, self._chain = before.start()
        self._frontier = Frontier(before.frontier.size, list(before.frontier.peaks))
        self._open = OpenTasks(self._state)
        self._erased: dict[str, Literal["request", "retention"]] = {}
        for event in before.events_of_open_tasks():
            self._open.keep(event)
            if isinstance(event, events.Erased):
                self._erased[event.task] = event.reason
        self._batches: list[bytes] = []
        self._times: list[int] = []
        self._labels: set[str] = set()
        self._digests: list[Digest] = []
        self._summary = SegmentSummary()
        self.ended: dict[str, int] = {}  # task: when
        self.size_bytes = 0

    def add(self, batch: events.Batch, chain: Chain) -> None:
        """Add the batch at which `chain` stands."""
        self._chain = Chain(chain.position, chain.head, chain.sequence)
        self._batches.append(chain.data)
        self.size_bytes += len(chain.data)
        times = [event.at for event in batch.events]
        self._times += (min(times), max(times)) if times else ()
        for event in batch.events:
            fold(self._state, event)
            self._labels.update(labels_of(event))
            self._take(event)
        hashed = hash_batch(chain.data, batch.events, self._state.secret_check)
        self._frontier.extend(split_hashes(hashed.hashes))
        self._summary.batches.append(hashed)

    def _take(self, event: events.Event) -> None:
        task_id = getattr(event, "task", "")
        if not self._open.keep(event):
            self._digests += digests_in(event)
        match event:
            case events.Finished():
                self._end(event)
            case events.Adopted():  # its Result is archived too, although the log has no digest
                self._digests.append(Digest("result", event.sequence, task_id, ""))
                self._end(event)
            case events.Erased():
                self._erased[task_id] = event.reason
                if event.reason == "request":
                    self._summary.erased.append(task_id)
            case _ if isinstance(event, CONFIGURATION):
                self._summary.configuration.append((self._chain.position, _encode_json(event)))

    def _end(self, end: events.Finished | events.Adopted) -> None:
        for task_id, its_events in self._open.end(end).items():
            self.ended[task_id] = end.at
            self._labels.add(task_label(task_id))  # its content is found by this
            self._digests += (each for event in its_events for each in digests_in(event))

    async def store(
        self, bus: Bus, location: Location, run: str, with_content: bool
    ) -> tuple[Baseline, bytes]:
        """Write and verify the segment. Return the baseline after it, and its encoded summary."""
        before, chain, state = self._before, self._chain, encode_state(self._state)
        log = b"\n".join([*self._batches, b""])
        plain = {LABELS: encode_labels(self._labels), LOG: log, STATE: state}
        if staying := places_in(self._open):
            plain[OPEN] = _encode_json(sorted(staying))
        files = {end: data if end == LABELS else compress(data) for end, data in plain.items()}
        segment = Segment(
            segment_name(before.position + 1, chain.position, run),
            *(before.position + 1, chain.position, chain.head),
            *(min(self._times, default=0), max(self._times, default=0)),
            *(self._state.tasks_read, sum(self._state.finished.values())),
            with_content,
            {suffix: Checksum(len(data), hash_of(data)) for suffix, data in files.items()},
        )
        archive, notes = Archive(location, [segment]), self._detach()
        for suffix, data in files.items():
            await asyncio.to_thread(location.put, segment.file(suffix), io.BytesIO(data))
        for suffix, data in plain.items():
            if await asyncio.to_thread(archive.read, segment, suffix) != data:
                raise DamagedSegment(location, segment.file(suffix), "was not stored as written")
        if with_content:
            with tempfile.TemporaryFile() as file:
                written = await self._copy_content(bus, segment, notes, file)
                file.seek(0)
                await asyncio.to_thread(location.put, segment.file(CONTENT), file)
            if await asyncio.to_thread(_content_hash, archive, segment) != written:
                raise DamagedSegment(location, segment.file(CONTENT), "was not stored as written")
        return self._baseline_after(segment, state)

    def rebuild(self, segment: Segment) -> tuple[Baseline, bytes]:
        """Return what `store` returned for this segment, whose batches have all been added."""
        self._detach()
        return self._baseline_after(segment, encode_state(self._state))

    def _baseline_after(self, segment: Segment, state: bytes) -> tuple[Baseline, bytes]:
        before = self._before
        self._summary.ids = b"".join(sorted(map(id_hash, self.ended)))
        summary = encode(self._summary)
        return Baseline(
            log=before.log or hash_of(self._batches[0]),
            sequence=self._chain.sequence,
            segments=[*before.segments, segment],
            summaries=[*before.summaries, hash_of(summary)],
            state=state,
            open_events=[_encode_json(event) for event in self._open],
            frontier=self._frontier,
        ), summary

    def _detach(self) -> dict[Digest, str]:
        """List what leaves NATS with the ended tasks. Return the kinds of their unlogged notes."""
        logged = {each.sequence for each in self._digests if each.kind == "note"}
        attached, unlogged = self._attachments, {}
        for task_id in self.ended if attached.notes or attached.bodies else ():
            self._summary.bodies += attached.bodies.get(key := key_of(task_id), ())
            for sequence, kind in attached.notes.get(key, {}).items():
                self._summary.notes.append(sequence)
                if sequence not in logged:
                    unlogged[Digest("note", sequence, task_id, "")] = kind
        return unlogged

    async def _copy_content(
        self, bus: Bus, segment: Segment, notes: dict[Digest, str], file: IO[bytes]
    ) -> bytes:
        """Write the content file, and return the hash of its lines."""
        log, total = LiveLog(bus, needs_keys=True), hashlib.sha256()
        wanted = [*self._digests, *sorted(notes, key=lambda each: each.sequence)]
        gone: list[Digest] = []
        await check_reached(bus, bus.names.task_stream, self._state.tasks_read)
        await check_reached(bus, bus.names.result_stream, self._state.results_read)
        with compressing(file) as packed, io.BufferedWriter(packed) as buffered:

            def write(item: Item) -> None:
                total.update(line := _encode_json(item) + b"\n")
                buffered.write(line)

            for start in range(0, len(wanted), _MESSAGES_AT_ONCE):
                async with aclosing(
                    log.live_contents(wanted[start : start + _MESSAGES_AT_ONCE])
                ) as got:
                    async for digest, content in got:
                        if log.keyless:
                            raise Unreachable(f"no coordinator gave the tasks' keys: {log.keyless}")
                        if content and content.key:
                            at = self.ended.get(digest.task, segment.last_at)
                            kind = "" if digest.digest else notes.get(digest, "")
                            write(Item(**msgspec.structs.asdict(content), at=at, note=kind))
                        elif digest.digest:
                            gone.append(digest)
            await self._find_later_erasures(bus, gone)
            for each in gone:  # one that no erasure explains is left out, and `verify` names it
                if each.kind != "decision" and (reason := self._erased.get(each.task)):
                    write(Item(each.kind, each.sequence, each.task, "", erased=reason))
        return total.digest()

    async def _find_later_erasures(self, bus: Bus, gone: list[Digest]) -> None:
        async def look(task_id: str) -> None:
            result = await find_result(bus, task_id, whole=False)
            if result and result.status == "erased" and not result.error:
                self._erased[task_id] = "request"

        task_ids = list({each.task for each in gone} - self._erased.keys())
        for start in range(0, len(task_ids), _LOOKUPS_AT_ONCE):
            await asyncio.gather(*map(look, task_ids[start : start + _LOOKUPS_AT_ONCE]))


def _content_hash(archive: Archive, segment: Segment) -> bytes:
    total = hashlib.sha256()
    for _, line in archive.items(segment):
        total.update(line)
    return total.digest()

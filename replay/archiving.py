"""`archive`: moves the old part of the log out of NATS, one segment at a time.

A segment is written and verified, then logged by the leader, then listed in the manifest. Only
after that does the leader remove anything. A run that is killed leaves at most some files that no
manifest lists, and the next run deletes those.
"""

import asyncio
from contextlib import aclosing
from datetime import datetime
from pathlib import Path
from typing import TypeVar

from msgspec import Struct

from routebook.broker.bus import Bus
from routebook.broker.requests import command
from routebook.replay.log_scan import Progress
from routebook.replay.segments import Attachments, SegmentBuilder
from routebook.schemas import control, events
from routebook.schemas.clock import now_ms, to_ms
from routebook.schemas.errors import InvalidInput, Refused
from routebook.schemas.limits import MIB
from routebook.store.archive.baseline import ArchiveBucket, ArchivedMeanwhile, Baseline, encode
from routebook.store.archive.files import Archive, DamagedSegment, read_manifest, write_manifest
from routebook.store.archive.format import ARCHIVE_FORMAT, LOG, Manifest
from routebook.store.archive.locations import ArchiveUnreachable, Location, open_location
from routebook.store.batches import Chain, hash_of
from routebook.store.reader import read_log
from routebook.store.states import load_state

T = TypeVar("T")

SEGMENT_BYTES = 16 * MIB  # of the log, before compression

_TRIES = 10  # in a row that add no segment
_LEADER_TIMEOUT_S = 24 * 3600  # a request is repeated meanwhile, so a dead leader is noticed


class ArchiveReport(Struct):
    location: str
    with_content: bool
    segments: int = 0  # this and the next two: added by this run
    batches: int = 0
    tasks: int = 0
    position: int = 0  # the archive holds the log up to here
    size_bytes: int = 0  # of the whole archive
    coordinator_problem: str | None = None  # why the leader cannot reach the archive


class _Interrupted(Exception):
    """An erasure, a new leader or another run interrupted this one."""


async def archive(
    bus: Bus,
    destination: str | Path,
    before: datetime,
    *,
    with_content: bool,
    drop_content: bool,
    progress: Progress | None = None,
) -> ArchiveReport:
    if with_content == drop_content:
        raise InvalidInput(
            "say what becomes of the finished tasks' text and Results: either --with-content, "
            "which moves them to the archive, or --drop-content, which deletes them"
        )
    location = await asyncio.to_thread(open_location, destination)
    before_ms = min(to_ms(before.astimezone()), now_ms())
    run = _ArchiveRun(bus, location, before_ms, with_content, progress)
    tries = 0
    while True:
        segments = run.report.segments
        try:
            return await run.attempt()
        except (_Interrupted, ArchivedMeanwhile):
            tries = tries + 1 if run.report.segments == segments else 0
        if tries == _TRIES:
            raise Refused(
                "archiving was interrupted again and again, by erasures or by another "
                "`routebook archive`; nothing is lost, so run it again"
            )


class _ArchiveRun:
    def __init__(
        self,
        bus: Bus,
        location: Location,
        before_ms: int,
        with_content: bool,
        progress: Progress | None,
    ) -> None:
        self._bus, self._location, self._before_ms = bus, location, before_ms
        self._progress = progress
        self.report = ArchiveReport(location.url, with_content)

    async def attempt(self) -> ArchiveReport:
        bus, location, report = self._bus, self._location, self.report
        await command(bus, "checkpoint", control.TakeCheckpoint(), control.Checkpoint)
        logged = (await load_state(bus)).archive
        baseline = await ArchiveBucket(bus).baseline(logged.baseline)
        log = baseline.log or await _first_hash(bus)
        # Listed before this run opens: any run that could still add these files is over by then.
        leftovers = await asyncio.to_thread(self._prepare, baseline, log, logged.location)
        request = control.OpenArchive(location.url, self._before_ms, report.with_content)
        opened = await self._ask("archive-open", request, control.OpenedArchive)
        if opened.baseline != logged.baseline:
            raise _Interrupted
        for name in leftovers:
            await asyncio.to_thread(location.delete, name)
        baseline = await self._add_segments(baseline, opened.run)
        await self._ask("archive-clear", control.Command(), object)
        report.position, report.coordinator_problem = baseline.position, opened.problem
        report.size_bytes = sum((await asyncio.to_thread(location.sizes)).values())
        return report

    def _prepare(self, baseline: Baseline, log: str, logged_url: str) -> list[str]:
        """Check that the location is this log's archive, and return its leftover files."""
        location, archive = self._location, Archive(self._location, baseline.segments)
        is_elsewhere = bool(baseline.segments) and location.url != logged_url
        if not baseline.segments:
            location.create()
        try:
            manifest, sizes = read_manifest(location), location.sizes()
            self._check_owner(manifest, archive, log, sizes)
            archive.check_present(sizes)
            for segment in baseline.segments if is_elsewhere else ():
                archive.read(segment, LOG)
        except (DamagedSegment, ArchiveUnreachable) as error:
            if not is_elsewhere:
                raise
            raise InvalidInput(
                f"this log's archive is {logged_url}, and a log has only one. To move it, move "
                f"all of its files to {location.url} first: {error}"
            ) from None
        if manifest != (wanted := self._manifest(baseline, log)):
            write_manifest(location, wanted)
        return archive.leftovers(sizes)

    def _check_owner(
        self, manifest: Manifest | None, archive: Archive, log: str, sizes: dict[str, int]
    ) -> None:
        url, segments = self._location.url, archive.segments
        has_unknown_files = not manifest and not segments and archive.leftovers(sizes)
        if has_unknown_files or (manifest and manifest.log != log):
            raise InvalidInput(f"{url} is the archive of another log; choose another place")
        if manifest and manifest.segments != segments[: len(manifest.segments)]:
            raise InvalidInput(
                f"{url} has segments that the log does not know of. If NATS was restored from an "
                "older backup, keep that archive as it is, and go on with a copy from that time"
            )

    async def _add_segments(self, baseline: Baseline, run: str) -> Baseline:
        attachments = Attachments()
        await attachments.load(self._bus)
        builder, chain = SegmentBuilder(baseline, attachments), baseline.chain()
        if self._progress:
            self._progress(chain.position)
        async with aclosing(read_log(self._bus, chain)) as batches:
            async for batch, message in batches:
                # Signatures that follow are taken too, so that they cover the archive's end.
                is_signature = all(isinstance(each, events.Signed) for each in batch.events)
                if message.time_ms >= self._before_ms and not (is_signature and builder.size_bytes):
                    break
                if builder.size_bytes >= SEGMENT_BYTES:
                    baseline = await self._add(builder, run)
                    builder = SegmentBuilder(baseline, attachments)
                builder.add(batch, chain)
        return await self._add(builder, run) if builder.size_bytes else baseline

    async def _add(self, builder: SegmentBuilder, run: str) -> Baseline:
        report = self.report
        try:
            baseline, summary = await builder.store(
                self._bus, self._location, run, report.with_content
            )
        except (DamagedSegment, ArchiveUnreachable):  # an erasure deletes an unfinished segment
            if not (await self._ask_to_add(control.AddSegment(run))).accepted:
                raise _Interrupted from None
            raise
        if not (
            await self._ask_to_add(control.AddSegment(run, encode(baseline), summary))
        ).accepted:
            raise _Interrupted
        segment, manifest = baseline.segments[-1], self._manifest(baseline, baseline.log)
        report.segments += 1
        report.batches += segment.last - segment.first + 1
        report.tasks += len(builder.ended)
        await asyncio.to_thread(write_manifest, self._location, manifest)
        if self._progress:
            self._progress(segment.last - segment.first + 1)
        return baseline

    async def _ask_to_add(self, request: control.AddSegment) -> control.AddedSegment:
        return await self._ask("archive-add", request, control.AddedSegment)

    async def _ask(self, verb: str, request: object, answer: type[T]) -> T:
        return await command(self._bus, verb, request, answer, _LEADER_TIMEOUT_S)

    def _manifest(self, baseline: Baseline, log: str) -> Manifest:
        return Manifest(ARCHIVE_FORMAT, self._bus.names.namespace, log, baseline.segments)


async def _first_hash(bus: Bus) -> str:
    async with aclosing(read_log(bus, Chain())) as batches:
        return hash_of((await anext(batches))[1].data)

"""`repair`: rebuilds a lost baseline from the archive, and then repairs the streams."""

import asyncio
import os
from contextlib import aclosing, suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from routebook.broker.bulk import FENCE
from routebook.broker.bus import Bus, NoStream
from routebook.broker.consumer import each_message
from routebook.broker.streams import (
    create_stream,
    object_stream,
    stream_configs,
    stream_info,
    stream_infos,
)
from routebook.replay.segments import Attachments, SegmentBuilder
from routebook.schemas import events
from routebook.schemas.errors import DamagedLog, InvalidInput, NotFound
from routebook.store import repair as streams
from routebook.store.archive.baseline import (
    ArchiveBucket,
    Baseline,
    Mark,
    encode,
    read_mark,
    write_mark,
)
from routebook.store.archive.files import Archive, read_manifest
from routebook.store.archive.format import MANIFEST
from routebook.store.archive.locations import OVERRIDE, ArchiveUnreachable, logged_location
from routebook.store.batches import batch_start, decode_batch
from routebook.store.damage import is_folder_used
from routebook.store.erasure_marks import find_erasure_marks
from routebook.store.losses import LogContents

_GO_ON_FROM_ARCHIVE = (
    "go on from the archive's end, and end as `unknown` every task that was open there; later "
    "changes of the configuration are lost, and later ids can be used again"
)


@dataclass
class _LoggedArchive:
    """What the live log says of its archive."""

    location: str = ""
    last: events.Archived | None = None
    cleared: int = 0  # a position


async def repair(bus: Bus, keys_folder: Path, *, yes: bool = False) -> streams.RepairReport:
    """Report what is damaged and what a repair does. Only with `yes` is anything changed.

    Raises `DamagedLog` if the archived ids are lost, and the archive cannot supply them.
    """
    logged = await _read_logged_archive(bus)
    is_all_lost = await _is_only_the_archive_left(bus, keys_folder)
    if not is_all_lost and await _is_baseline_whole(bus, logged):
        return await streams.repair(bus, keys_folder, yes=yes)
    stream, mark = object_stream(bus.names.archive_bucket), await read_mark(bus)
    finding = f"the stream {stream} has lost what it kept of the archived log and its task ids"
    if yes:
        await streams.refuse_if_led(bus)
    url = logged.location or mark.location or os.environ.get(OVERRIDE, "")
    try:
        archive = await asyncio.to_thread(_open_archive, url, max(logged.cleared, mark.position))
        end = archive.segments[-1].last if is_all_lost else await _end_in_log(bus, archive, mark)
        if yes:
            baseline = await _store_summaries(bus, archive)
            streams.keys_for(bus, keys_folder, LogContents(*baseline.start()))
            await _store_baseline(bus, replace(baseline, sequence=end), url)
    except (ArchiveUnreachable, DamagedLog, InvalidInput, NotFound) as error:
        how_many = f" ({logged.last.finished:,})" if logged.last else ""
        raise DamagedLog(
            f"{finding}, and that cannot be rebuilt: {error}. The archived tasks{how_many} could "
            f"run again, so nothing was repaired. Make the whole archive readable (set {OVERRIDE} "
            "if it is elsewhere), or restore a whole backup"
        ) from None
    action = f"rebuild that stream from the archive {archive.location.url}"
    if not yes:
        findings, actions = [finding], [action]
        if is_all_lost:
            marks = await asyncio.to_thread(find_erasure_marks, archive, LogContents())
            findings += [streams.lost_after_archive(archive.segments[-1]), *marks.findings()]
            actions += [_GO_ON_FROM_ARCHIVE, *marks.actions()]
        return streams.RepairReport(findings, [*actions, "repair any other damage that then shows"])
    done = await streams.repair(bus, keys_folder, yes=True, found=[finding])
    return streams.RepairReport(done.findings, [action, *done.actions], done.repaired)


async def _read_logged_archive(bus: Bus) -> _LoggedArchive:
    """Read the log's messages one by one, since its chain cannot be followed without a baseline."""
    logged = _LoggedArchive()
    async with aclosing(each_message(bus, bus.names.log_stream)) as messages:
        async for message in messages:
            if FENCE not in (message.headers or ()) or b'{"type":"Archive' not in message.data:
                continue
            with suppress(DamagedLog):
                for event in decode_batch(0, message.data).events:
                    match event:
                        case events.ArchiveOpened():
                            logged.location = event.location
                        case events.Archived():
                            logged.last = event
                        case events.ArchiveCleared():
                            logged.cleared = event.position
    return logged


async def _is_only_the_archive_left(bus: Bus, keys_folder: Path) -> bool:
    """Whether NATS has lost both the log and the baseline, and the operator names the archive."""
    if not os.environ.get(OVERRIDE) or (await read_mark(bus)).position:
        return False
    log = await stream_info(bus, bus.names.log_stream)
    return not (log and log["state"]["messages"]) and await is_folder_used(bus, keys_folder)


async def _is_baseline_whole(bus: Bus, logged: _LoggedArchive) -> bool:
    mark, bucket = await read_mark(bus), ArchiveBucket(bus)
    digests = {mark.baseline, logged.last.baseline if logged.last else ""}
    if mark.position >= logged.cleared and all([await bucket.is_whole(each) for each in digests]):
        return True
    # An archive run that went on meanwhile deletes the baseline that it has replaced.
    again = await _read_logged_archive(bus)
    return again != logged and await _is_baseline_whole(bus, again)


def _open_archive(url: str, needed: int) -> Archive:
    """Open the archive, which must reach the position `needed`."""
    location = logged_location(url)
    manifest = read_manifest(location)
    if not (manifest and manifest.segments and manifest.segments[-1].last >= needed):
        raise NotFound(f"{location.url}/{MANIFEST} is missing, or lacks the newest segments")
    return Archive(location, manifest.segments)


async def _end_in_log(bus: Bus, archive: Archive, mark: Mark) -> int:
    """Return the sequence in the log stream at which the archive ends."""
    last = archive.segments[-1]
    if mark.head == last.head:
        return mark.sequence
    start = batch_start(last.last + 1, last.head)
    async with aclosing(each_message(bus, bus.names.log_stream)) as messages:
        async for message in messages:
            if message.data.startswith(start):
                return message.sequence - 1
    raise DamagedLog(f"the live log does not go on from the end of {archive.location.url}")


async def _store_summaries(bus: Bus, archive: Archive) -> Baseline:
    """Store each segment's summary, and return the baseline after the last."""
    if not await stream_info(bus, stream := object_stream(bus.names.archive_bucket)):
        replicas = [info["config"]["num_replicas"] for info in await stream_infos(bus)]
        config = stream_configs(bus.names)[stream] | {"num_replicas": max(replicas, default=1)}
        await create_stream(bus, stream, config)
    bucket, baseline, attachments = ArchiveBucket(bus), Baseline(), Attachments()
    with suppress(NoStream):  # the rest of the repair makes it again
        await attachments.load(bus)
    for segment in archive.segments:
        builder, chain = SegmentBuilder(baseline, attachments), baseline.chain()
        for data in await asyncio.to_thread(archive.batches, segment):
            builder.add(chain.read(data), chain)
        baseline, summary = builder.rebuild(segment)
        await bucket.put(summary)
    return baseline


async def _store_baseline(bus: Bus, baseline: Baseline, url: str) -> None:
    """Store the baseline, and then the mark, which puts it in force."""
    chain, digest = baseline.chain(), await ArchiveBucket(bus).put(encode(baseline))
    await write_mark(bus, Mark(chain.position, chain.head, chain.sequence, digest, url))

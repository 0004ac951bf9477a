"""Writes the live log as one audit file."""

import asyncio
import logging
from contextlib import aclosing, suppress
from pathlib import Path
from typing import BinaryIO

from msgspec import Struct

from routebook.broker.requests import call
from routebook.replay.content_check import ContentCheck
from routebook.replay.drafts import check_replaceable, draft_of
from routebook.replay.log_scan import LogProblem, LogScan, Progress
from routebook.replay.sources import LiveLog
from routebook.routing.examples import keys_in_use
from routebook.routing.state import State
from routebook.schemas.control import Checkpoint, TakeCheckpoint
from routebook.schemas.errors import DamagedLog, Refused, RoutebookError, Unreachable
from routebook.schemas.examples import ExampleSet
from routebook.store.archive.files import Archive
from routebook.store.audit_file import AuditWriter, Content, End
from routebook.store.batches import Chain
from routebook.store.late_answers import all_late_answers, late_answers_among
from routebook.store.states import load_state

_SIGNING_TIMEOUT_S = 3

logger = logging.getLogger("routebook")


class Exported(Struct, frozen=True):
    file: str
    size_bytes: int
    batches: int
    head: str
    with_content: bool
    messages: int
    checkpoint: Checkpoint | None  # None: no coordinator signed the head for this file
    problems: list[LogProblem]


async def export(
    log: LiveLog, path: Path, *, with_content: bool = False, progress: Progress | None = None
) -> Exported:
    """Write the audit file. It appears whole or not at all, and only its owner can read it."""
    check_replaceable(path, b'{"routebook_audit"', "an audit file")
    await log.join_archive()
    if log.unseen:
        raise Refused(f"an audit file holds the whole log, but {log.unseen}")
    checkpoint = None
    with suppress(RoutebookError):  # without a coordinator, the last events stay unsigned
        subject = log.bus.names.control("checkpoint")
        checkpoint = await call(log.bus, subject, TakeCheckpoint(), Checkpoint, _SIGNING_TIMEOUT_S)
    with draft_of(path, 0o600) as draft, draft.open("wb") as file:
        end, messages, problems = await _write(log, file, with_content, progress)
    for caveat in log.caveats():
        logger.warning(caveat)
    size_bytes = path.stat().st_size
    return Exported(
        str(path), size_bytes, end.end, end.head, with_content, messages, checkpoint, problems
    )


async def _sets_in_use(log: LiveLog) -> list[ExampleSet]:
    """Return the imports and configured examples. A task's example is the task's own text."""
    try:
        state = await load_state(log.bus)
    except DamagedLog:  # the scan through the log reports it
        return []
    keys = [key for key in keys_in_use(state.registry, state.examples) if key.kind == "set"]
    return [examples for examples, _ in (await log.example_sets(keys)).values()]


async def _add_late_answers(log: LiveLog, writer: AuditWriter) -> None:
    live = set()  # an answer is in both places until its segment has been cleared from NATS
    async with aclosing(all_late_answers(log.bus)) as answers:
        async for answer in answers:
            writer.add_late_answer(answer)
            live.add(answer.full_id)

    def add_archived(archive: Archive) -> None:
        for segment in (each for each in archive.segments if each.with_content):
            for answer in late_answers_among(item for item, _ in archive.items(segment)):
                if answer.full_id not in live:
                    writer.add_late_answer(answer)

    if log.archive:
        await asyncio.to_thread(add_archived, log.archive.archive)


async def _write(
    log: LiveLog, file: BinaryIO, with_content: bool, progress: Progress | None
) -> tuple[End, int, list[LogProblem]]:
    writer = AuditWriter(file, log.bus.names.namespace, with_content)
    if not with_content:
        async with aclosing(log.pages(Chain())) as pages:
            async for page in pages:
                writer.add_batches([stored.data for stored in page])
                if progress:
                    progress(len(page))
        if log.damage:
            raise DamagedLog(log.damage[0][1])
        return writer.finish(), 0, []

    def add(content: Content) -> None:
        if log.keyless:
            raise Unreachable(
                f"--with-content needs the tasks' keys from a coordinator ({log.keyless}); "
                "start one with `routebook up`, or export without content"
            )
        writer.add_content(content)

    for examples in await _sets_in_use(log):
        writer.add_examples(examples)
    await _add_late_answers(log, writer)
    scan = LogScan(log, State(), Chain())
    check = ContentCheck(scan, add, writer.add_batches)
    await check.run(check.watchers, progress, awaits_results=lambda: True)
    check.report_missing()
    return writer.finish(), check.counts.checked + check.counts.altered, scan.problems

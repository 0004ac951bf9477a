"""Makes a damaged namespace safe to lead again, and records in the log what was lost.

A repair first writes its plan to a journal stream, and deletes that stream last. While the journal
exists no coordinator leads, and the next repair goes on from it. Every step is safe to repeat.
"""

import asyncio
import secrets
from collections.abc import Iterator, Sequence
from contextlib import aclosing, suppress
from itertools import count
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from routebook.broker.bulk import FENCE
from routebook.broker.bus import Bus, NoStream, Stored
from routebook.broker.consumer import each_message, scan
from routebook.broker.streams import (
    PADDING,
    create_stream,
    declare,
    delete_stream,
    object_stream,
    pad_stream,
    set_accepting,
    stream_infos,
)
from routebook.broker.trimming import reopen_log
from routebook.schemas import events
from routebook.schemas.clock import now_ms, to_datetime
from routebook.schemas.errors import InvalidInput, Refused
from routebook.schemas.headers import carried
from routebook.schemas.limits import KIB
from routebook.schemas.messages import Problem, Result
from routebook.schemas.subjects import key_of, split_id
from routebook.store import damage
from routebook.store.archive.baseline import read_mark
from routebook.store.archive.files import Archive
from routebook.store.archive.format import Segment
from routebook.store.archive.locations import OVERRIDE, ArchiveUnreachable, logged_location
from routebook.store.erasure_marks import ErasureMarks, find_erasure_marks
from routebook.store.keys import Keys, has_secret, missing_keys
from routebook.store.losses import LogContents, Losses, as_ranges, find_losses, read_sound_log
from routebook.store.signatures import head_statement
from routebook.store.wiping import wipe_message
from routebook.store.writer import append

_COPY_OF = "Routebook-Copy-Of"  # on a task that was moved: the sequence that it had
_RANGES_PER_EVENT = 10_000
_BATCH_BYTES = 512 * KIB
_AT_ONCE = 200


class RepairReport(Struct, frozen=True):
    findings: list[str]  # empty if nothing is damaged
    actions: list[str]  # what a repair does about them
    repaired: bool = False


class _Plan(Struct, frozen=True):
    findings: list[str]
    actions: list[str]
    events_lost: bool  # the log has lost events at its end
    replicas: int
    evidence: str = ""  # the stream for a copy of the log, if the log has to be rebuilt
    sound_messages: int = 0  # how many of the log's messages the rebuilt log keeps
    stage: Literal["planned", "copied", "rebuilt"] = "planned"
    has_marks: bool = False  # the archive shows erasures that the log lacks


async def repair(
    bus: Bus, keys_folder: Path, *, yes: bool = False, found: Sequence[str] = ()
) -> RepairReport:
    """Report what is damaged and what a repair does. Only with `yes` is anything changed.

    The baseline must be whole. `found` is damage that the caller has repaired, to be logged too.
    """
    plan = await _read_journal(bus) or await _make_plan(bus, keys_folder, found)
    if not (yes and plan.findings):
        return RepairReport(plan.findings, plan.actions)
    await refuse_if_led(bus)
    await _write_journal(bus, plan)
    if plan.evidence:
        await _rebuild_log(bus, plan)
    if plan.events_lost:  # snapshots of the lost part would be taken for the new log's
        await delete_stream(bus, object_stream(bus.names.snapshot_bucket))
    await declare(bus, plan.replicas)
    await set_accepting(bus, True)
    await reopen_log(bus, (await bus.info(bus.names.log_stream))["config"])
    await _skip_archived_sequences(bus)

    log = await read_sound_log(bus)
    keys = keys_for(bus, keys_folder, log) or Keys(keys_folder, bus.names.namespace)
    losses = await find_losses(bus, log, keys)
    await _free_task_sequences(bus, log, losses.last_task)
    await _free_result_sequences(bus, log, losses)
    padding = bus.names.notes(PADDING, PADDING)
    await pad_stream(bus, bus.names.note_stream, padding, max(log.notes, default=0))
    marks = await _find_marks(log) if plan.has_marks else ErasureMarks()
    # The archive may have changed since an interrupted repair made the plan.
    plan = replace(plan, findings=[*dict.fromkeys([*plan.findings, *marks.findings()])])
    await _mark_lost_results(bus, log, losses.without_result, marks.tasks)

    await _append_signed(bus, log, keys, plan, await find_losses(bus, log, keys), marks)
    keys.record_log()
    await delete_stream(bus, damage.journal_stream(bus.names))
    return RepairReport(plan.findings, plan.actions, repaired=True)


async def refuse_if_led(bus: Bus) -> None:
    if await damage.is_led(bus):
        raise Refused("a coordinator is running; stop every coordinator, and then repair")


async def _make_plan(bus: Bus, keys_folder: Path, found: Sequence[str]) -> _Plan:
    names, log = bus.names, await read_sound_log(bus)
    keys, position = keys_for(bus, keys_folder, log), log.chain.position
    if log.is_broken:
        findings = [f"the log is damaged after position {position:,}"]
    elif not position and await damage.is_folder_used(bus, keys_folder):
        findings = [damage.empty_log(bus, keys_folder)]
    elif await damage.is_led(bus):  # the leader looked before it led, and the log has grown since
        findings = []
    elif log.state.archive.position < log.baseline.position:  # its Archived event is lost
        findings = [lost_after_archive(log.baseline.segments[-1])]
    else:
        findings = await damage.signs_of_lost_events(bus, log.state, log.chain)
    events_lost = bool(findings)
    if position:
        findings += await damage.deleted_streams(bus)
        with suppress(NoStream):
            findings += await damage.lost_messages(bus, log.state, log.chain)
    losses = await find_losses(bus, log, keys)
    findings = [*found, *dict.fromkeys(findings), *_describe(losses, events_lost)]
    findings = findings or await damage.unfinished_repair(bus)
    marks = ErasureMarks()
    try:
        marks = await _find_marks(log) if events_lost else marks
    except (ArchiveUnreachable, InvalidInput) as error:
        findings.append(f"{error}, so the latest erasures in the archive cannot be logged again")
    findings += marks.findings()
    evidence = f"{names.log_stream}_DAMAGED_{now_ms()}" if log.is_broken else ""
    replicas = [info["config"]["num_replicas"] for info in await stream_infos(bus)]
    return _Plan(
        findings,
        [*marks.actions(), *_actions(position, losses, events_lost, evidence)] if findings else [],
        events_lost,
        max(replicas, default=1),
        evidence,
        log.chain.sequence - log.baseline.sequence,
        has_marks=any(marks.findings()),
    )


def lost_after_archive(last: Segment) -> str:
    when = to_datetime(last.last_at).isoformat(timespec="seconds")
    return f"the log has lost every event after the archive's end (position {last.last:,}, {when})"


async def _find_marks(log: LogContents) -> ErasureMarks:
    if not (segments := log.baseline.segments):
        return ErasureMarks()
    return await asyncio.to_thread(
        lambda: find_erasure_marks(Archive(logged_location(log.mark.location), segments), log)
    )


def _describe(losses: Losses, events_lost: bool) -> Iterator[str]:
    unread = "lost or erased, and not in the log" if events_lost else "deleted before being read"
    counts = {
        f"accepted tasks that were {unread}": losses.unread_tasks,
        "tasks that are erased, although the log does not say so": len(losses.unlogged_erasures),
        "tasks whose message is gone": len(losses.tasks) - losses.unread_tasks,
        "finished tasks whose Result is gone or replaced": len(losses.results),
        "notes of an LLM or a strategy that are gone": len(losses.notes),
        "Decisions that are gone from their stream": len(losses.decisions),
    }
    return (f"{what}: {number:,}" for what, number in counts.items() if number)


def _actions(position: int, losses: Losses, events_lost: bool, evidence: str) -> Iterator[str]:
    if evidence:
        yield f"copy the damaged log to the stream {evidence}, which stays until you delete it"
    if events_lost:
        yield (
            f"go on from position {position:,} of the log; later changes of the configuration, "
            "pauses and feedback are lost, so make them again"
            if position
            else "open a new log; the configuration is lost, so start with `routebook up -c FILE`"
        )
        yield (
            "keep every stored Result, so that its task never runs again; an id of which no "
            "message and no Result is left can be used again"
        )
        if not position:
            yield (
                "let archived ids be used again too; if the lost log has an archive, set "
                f"{OVERRIDE} to it before the repair, which then goes on from the archive's end"
            )
        if losses.tasks_in_doubt:
            yield (
                "end as `unknown`, at the next start, the tasks that have no Result and may have "
                f"been started: {losses.tasks_in_doubt:,}; check at the agent before a `retry`"
            )
    if losses.unlogged_erasures:
        yield "log those erasures again, so that a resent copy is erased too"
    if losses.first_reused_task or losses.reused_results:
        yield "move new tasks and Results past the sequences that the log has already used"
    if losses.without_result:
        yield (
            "store an `erased` Result, with the error `result_lost`, for each finished task that "
            f"has lost its own: {len(losses.without_result):,}"
        )
    yield "make any missing stream, and record the losses in the log, where `verify` shows them"


def keys_for(bus: Bus, folder: Path, log: LogContents) -> Keys | None:
    """Return the keys of the log, or None if it is empty. Raises `WrongKeys`."""
    if not log.chain.position:
        return None
    keys = Keys(folder, bus.names.namespace) if has_secret(folder) else None
    if not keys or keys.secret_check != log.state.secret_check:
        raise missing_keys(folder)
    keys.signing_key(log.state.public_key)
    return keys


async def _read_journal(bus: Bus) -> _Plan | None:
    with suppress(NoStream, ValueError):
        last = await bus.get(damage.journal_stream(bus.names), _subject(bus, "journal"))
        return msgspec.json.decode(last.data, type=_Plan) if last else None
    return None


async def _write_journal(bus: Bus, plan: _Plan) -> None:
    subject = _subject(bus, "journal")
    config = {"subjects": [subject], "num_replicas": plan.replicas, "max_bytes": 64 * KIB}
    await create_stream(bus, damage.journal_stream(bus.names), config | {"discard": "old"})
    await bus.publish(subject, msgspec.json.encode(plan))


def _subject(bus: Bus, name: str) -> str:
    return f"{bus.names.namespace}.internal.repair.{name}"


async def _rebuild_log(bus: Bus, plan: _Plan) -> None:
    """Copy the log, delete it and put back its intact start, since a stream cannot be truncated."""
    names, subject = bus.names, _subject(bus, plan.evidence)
    if plan.stage == "planned":
        await delete_stream(bus, plan.evidence)
        config = {"subjects": [subject], "num_replicas": plan.replicas}
        await create_stream(bus, plan.evidence, config)
        await _copy(bus, names.log_stream, subject, (await read_mark(bus)).sequence)
        await _write_journal(bus, plan := replace(plan, stage="copied"))
    if plan.stage == "copied":
        await delete_stream(bus, names.log_stream)
        await declare(bus, plan.replicas)
        archived = await _skip_archived_sequences(bus)
        await _copy(bus, plan.evidence, names.log, archived, plan.sound_messages)
        await _write_journal(bus, replace(plan, stage="rebuilt"))


async def _skip_archived_sequences(bus: Bus) -> int:
    """Make a new, empty log stream begin after the archived part. Return that part's sequence.

    When nats-server 2.10 restarts, it purges a stream whose first message is at its `first_seq`.
    So that sequence is given to padding, which is removed before the stream refuses purges again.
    """
    stream, archived = bus.names.log_stream, (await read_mark(bus)).sequence
    info = await bus.info(stream)
    if info["state"]["last_seq"] < archived:
        await delete_stream(bus, stream)
        unprotected = {"first_seq": archived, "deny_delete": False, "deny_purge": False}
        await create_stream(bus, stream, info["config"] | unprotected)
        info = await bus.info(stream)
    if not info["config"].get("deny_purge") and info["state"]["last_seq"] <= archived:
        await pad_stream(bus, stream, bus.names.log, archived)
        protected = info["config"] | {"deny_delete": True, "deny_purge": True}
        await bus.api(f"STREAM.UPDATE.{stream}", protected)
    return archived


async def _copy(
    bus: Bus, stream: str, subject: str, archived: int, most: int | None = None
) -> None:
    """Copy the live log to an empty stream or, with `most`, that many of its messages back."""
    stored = count(0 if most is None else archived)
    async with aclosing(scan(bus, stream, archived if most is None else 0)) as pages:
        async for page in pages:
            replies = []
            for message in page:
                if most is None or message.sequence <= most:
                    # The reader takes this header as the mark of an append, so it is not added.
                    fence = {FENCE: str(next(stored))}
                    is_append = FENCE in (message.headers or ())
                    headers = fence if is_append else None
                    replies.append(await bus.send(subject, message.data, headers, timeout_s=60))
            for reply in await asyncio.gather(*replies):
                bus.acknowledged(reply)


async def _free_task_sequences(bus: Bus, log: LogContents, last_task: int) -> None:
    """Leave no new task at a sequence that the log has used, and keep the tasks in their order."""
    names, read = bus.names, log.state.tasks_read
    await pad_stream(bus, names.task_stream, names.tasks(PADDING), last_task)
    originals: list[int] = []
    copied: set[int] = set()
    async with aclosing(each_message(bus, names.task_stream)) as messages:
        async for message in messages:
            sequence, copy_of = message.sequence, (message.headers or {}).get(_COPY_OF, "")
            is_logged = sequence <= read and log.task_times.get(sequence) == message.time_ms
            if is_logged or (
                sequence <= log.archived_tasks and message.time_ms <= log.state.last_task_at
            ):
                continue
            if sequence > read and originals and copy_of.isdecimal():
                copied.add(int(copy_of))
            elif originals or sequence <= read:
                originals.append(sequence)
    for sequence in originals:
        if sequence not in copied and (task := await bus.get(names.task_stream, sequence)):
            headers = carried(task.headers or {}) | {_COPY_OF: str(sequence)}
            await bus.publish(task.subject, task.data, headers)
    for sequence in reversed(originals):  # the first goes last: it shows that a move is unfinished
        await wipe_message(bus, names.task_stream, sequence)


async def _free_result_sequences(bus: Bus, log: LogContents, losses: Losses) -> None:
    stream = bus.names.result_stream
    await pad_stream(bus, stream, bus.names.results(PADDING), log.state.results_read)
    for sequence in losses.reused_results:
        if result := await bus.get(stream, sequence):
            if not _is_copy(await bus.get(stream, result.subject), result):
                await bus.publish(result.subject, result.data)
            await wipe_message(bus, stream, sequence)


def _is_copy(later: Stored | None, message: Stored) -> bool:
    return later is not None and later.sequence > message.sequence and later.data == message.data


async def _mark_lost_results(
    bus: Bus, log: LogContents, finished: list[str], erased: set[str]
) -> None:
    """Give each task a Result again, so that a client gets an answer and no late writer wins.

    An `erased` task that is open in the log had ended too.
    """
    task_ids = list(finished)
    for task_id in sorted(erased & log.state.tasks.keys()):
        if not await bus.get(bus.names.result_stream, bus.names.results(key_of(task_id))):
            task_ids.append(task_id)

    async def mark(task_id: str) -> None:
        error = None
        if task_id not in log.erased and task_id not in erased:
            lost = f"the task ended `{log.results[task_id].status}`, and its Result has been lost"
            error = Problem("result_lost", lost)
        producer, own_id = split_id(task_id)
        marker = Result(
            task_id=own_id,
            producer=producer,
            status="erased",
            error=error,
            task_sequence=log.task_sequences.get(task_id, [0])[0],
            finished_at=to_datetime(now_ms()),
        )
        await bus.publish(bus.names.results(key_of(task_id)), msgspec.json.encode(marker))

    for start in range(0, len(task_ids), _AT_ONCE):
        await asyncio.gather(*map(mark, task_ids[start : start + _AT_ONCE]))


async def _append_signed(
    bus: Bus, log: LogContents, keys: Keys, plan: _Plan, losses: Losses, marks: ErasureMarks
) -> None:
    namespace, chain, writer = bus.names.namespace, log.chain, f"repair-{secrets.token_hex(4)}"
    public_key = log.state.public_key or keys.new_signing_key()
    batch: list[bytes] = []
    size_bytes = 0
    for event in _events(bus, log, keys, public_key, plan, losses, marks):
        batch.append(msgspec.json.encode(event))
        if (size_bytes := size_bytes + len(batch[-1])) > _BATCH_BYTES:
            await append(bus, chain, writer, batch)
            batch, size_bytes = [], 0
    if batch:
        await append(bus, chain, writer, batch)
    statement = head_statement(namespace, chain.position, chain.head)
    signature = keys.signing_key(public_key).sign(statement).hex()
    signed = events.Signed(now_ms(), chain.position, chain.head, signature)
    await append(bus, chain, writer, [msgspec.json.encode(signed)])


def _events(
    bus: Bus,
    log: LogContents,
    keys: Keys,
    public_key: str,
    plan: _Plan,
    losses: Losses,
    marks: ErasureMarks,
) -> Iterator[events.Event]:
    state, now = log.state, now_ms()
    if not state.public_key:
        namespace = bus.names.namespace
        yield events.LogOpened(now, events.LOG_FORMAT, namespace, public_key, keys.secret_check)
    elif state.format < events.LOG_FORMAT:
        yield events.FormatUpgraded(now, events.LOG_FORMAT)
    yield from _archiving(log, now)
    lost: dict[Literal["task", "result", "note", "decision"], set[int]] = {
        "task": losses.tasks,
        "result": losses.results,
        "note": losses.notes,
        "decision": losses.decisions,
    }
    for kind, sequences in lost.items():
        ranges = as_ranges(sequences)
        for start in range(0, len(ranges), _RANGES_PER_EVENT):
            yield events.ContentLost(now, kind, tuple(ranges[start : start + _RANGES_PER_EVENT]))
    yield from _erasures(log, losses, marks, now)
    # A dispatcher's Result may be among what is lost, so its attempts are now in doubt.
    for dispatcher in state.dispatchers:
        yield events.DispatcherLeft(now, dispatcher, lapsed=True)
    repaired = events.Repaired(now, tuple(plan.findings), evidence=plan.evidence)
    if plan.events_lost:
        for task_id, task in state.tasks.items():
            if not task.closed:
                yield events.Closed(now, task_id, "unknown", "log_lost")
        for number, task_id in losses.later_decisions.items():
            yield events.DecisionMoved(now, task_id, number)
        repaired = replace(
            repaired, in_doubt_through=losses.last_task, decisions=losses.last_decision
        )
    yield repaired


def _archiving(log: LogContents, now: int) -> Iterator[events.Event]:
    """Log again the archiving whose events are lost, since its messages have left NATS.

    If a rebuilt baseline has a new digest, the last segment is logged again with that.
    """
    segments = log.baseline.segments
    unlogged = [each for each in segments if each.last > log.state.archive.position]
    for segment in unlogged or ([] if log.has_logged_baseline else segments[-1:]):
        yield events.ArchiveOpened(now, log.mark.location, now, segment.with_content)
        yield segment.event(log.mark.baseline, now)


def _erasures(
    log: LogContents, losses: Losses, marks: ErasureMarks, now: int
) -> Iterator[events.Event]:
    """Yield the erasures that the log lacks. The next leader carries them out in full."""
    decisions: dict[str, list[int]] = {
        task_id: [] for task_id in losses.unlogged_erasures | marks.tasks
    }
    for number, task_id in (log.decisions | losses.later_decisions).items():
        decisions.get(task_id, []).append(number)
    # With a retention period, count them as by age, so that the state keeps no entry for each.
    by_age = log.state.registry.settings.storage.content_retention_ms is not None
    for task_id, numbers in sorted(decisions.items()):
        sequences = tuple(log.task_sequences.get(task_id, ()))
        is_expired = by_age and task_id not in marks.tasks
        yield events.Erased(
            now, task_id, sequences, tuple(numbers), "retention" if is_expired else "request"
        )
    for task_id, duplicates in marks.duplicates.items():
        yield events.DuplicatesErased(now, task_id, tuple(duplicates))
    if marks.expired:
        yield events.ArchiveExpired(now, max(marks.expired.values()))

"""`verify`: checks the chain, the signatures and the content, and that nothing is left out."""

from collections.abc import Sequence
from functools import partial

from msgspec import Struct

from routebook.replay.archived_log import ArchivedLog
from routebook.replay.content_check import ContentCheck, ContentCounts
from routebook.replay.log_scan import LISTED, LogProblem, LogScan, Progress, Watchers, together
from routebook.replay.segment_check import SegmentCheck
from routebook.replay.signature_check import SignatureCheck
from routebook.replay.sources import AuditFile, LiveLog, Source, archive_in
from routebook.replay.stream_check import StreamCheck
from routebook.replay.wording import count, listing
from routebook.schemas.clock import to_datetime
from routebook.schemas.control import Checkpoint
from routebook.schemas.events import Adopted, Archived, Duplicated, Erased, Received, Repaired


class TaskCounts(Struct):
    """Each message that was received is finished, open or a duplicate."""

    received: int = 0
    finished: int = 0
    open: int = 0
    duplicate: int = 0
    erased: int = 0  # these stay counted above
    by_status: dict[str, int] = {}
    open_ids: list[str] = []  # the oldest hundred
    unread: int | None = None  # live: in the task stream, and not yet in the log


class Verification(Struct, kw_only=True, frozen=True):
    ok: bool
    verdict: str
    first_bad_position: int | None
    problems: list[LogProblem]
    namespace: str
    batches: int
    events: int
    head: str
    public_keys: list[str]  # oldest first
    signatures: int
    signer_checked: bool
    signed_through: int
    unsigned_tail: int  # events, other than signatures, that no signature covers
    checkpoints: int
    tasks: TaskCounts
    content: ContentCounts
    stored_decisions: int | None  # live: compared with the log
    repairs: int = 0  # each is described in a caveat
    caveats: list[str]

    @property
    def facts(self) -> list[tuple[str, str]]:
        """What was checked, as a heading and a sentence each."""
        tasks, content = self.tasks, self.content
        signed = f"up to position {self.signed_through}" if self.signatures else "so far"
        facts = {
            "Log": f"{count(self.events, 'event')} in {count(self.batches, 'batch', 'batches')}",
            "Head": self.head or "none",
            "Key": ", then ".join(self.public_keys) or "none",
            "Signatures": f"{self.signatures:,} valid {signed}",
            "Unsigned tail": count(self.unsigned_tail, "event"),
            "Checkpoints": self.checkpoints and f"{self.checkpoints:,} compared",
            "Tasks": f"{tasks.received:,} received: {tasks.finished:,} finished, "
            f"{tasks.open:,} open, {tasks.duplicate:,} duplicate",
            "Statuses": ", ".join(f"{n:,} {status}" for status, n in tasks.by_status.items()),
            "Not read yet": tasks.unread and count(tasks.unread, "task"),
            "Erased": tasks.erased and count(tasks.erased, "task"),
            "Content": content.checked and f"{content.checked:,} matching their digests",
            "Lost": content.lost and f"{count(content.lost, 'message')}, as repairs have recorded",
            "Decisions": self.stored_decisions
            and f"{self.stored_decisions:,} stored, and compared",
        }
        return [(heading, str(fact)) for heading, fact in facts.items() if fact]


async def verify(
    source: Source,
    *,
    key: str | None = None,
    checkpoints: Sequence[Checkpoint] = (),
    progress: Progress | None = None,
) -> Verification:
    """Check the whole log. `key` is a trusted public key; by default, the checkpoints' keys."""
    scan = await LogScan.begin(source)
    signatures, task_check = SignatureCheck(scan, key, checkpoints), _TaskCheck(scan)
    repairs: list[Repaired] = []
    archived: list[Archived] = []
    scan.after_batch = signatures.after_batch
    content = ContentCheck(scan)
    watchers = together(signatures.watchers, task_check.watchers, content.watchers)
    watchers[Repaired] = repairs.append
    streams = StreamCheck(scan, source, content) if isinstance(source, LiveLog) else None
    if isinstance(source, LiveLog):
        watchers[Archived] = archived.append
        if scan.began_after:
            signatures.begin_at(source.baseline.frontier)
    if archive := archive_in(source):
        await archive.check_other_files()
        watchers = together(SegmentCheck(scan, archive).watchers, watchers)
        if archive is source:
            watchers = together(watchers, {Archived: partial(_check_manifest, scan, archive)})
    if streams:
        await streams.begin()
        watchers = together(watchers, streams.watchers)
        scan.after_page.append(streams.after_page)
    elif isinstance(source, AuditFile):
        source.reader.sums_every_byte = True
    await content.run(watchers, progress, awaits_results=lambda: True)
    signatures.finish()
    if isinstance(source, LiveLog):
        _check_baseline(scan, source, archived)
    content.report_missing()
    tasks = task_check.close()
    if streams:
        await streams.finish()
        tasks.unread = streams.unread_tasks
    elif isinstance(source, AuditFile):
        _check_file(scan, source)
    if not signatures.keys:
        scan.report("the log does not begin with its opening", 1)

    problems, trusted = scan.problems, signatures.trusted_through > 0
    first_bad = problems[0].position if problems else None
    return Verification(
        ok=not problems,
        verdict=_verdict(problems, signatures)
        + ("; repaired, with losses" if repairs else "")
        + (
            f"; the archive, up to position {scan.began_after}, was not read"
            if scan.began_after
            else ""
        ),
        first_bad_position=first_bad,
        problems=problems,
        namespace=scan.state.namespace,
        batches=scan.position,
        events=scan.events,
        head=scan.head,
        public_keys=signatures.keys,
        signatures=signatures.count,
        signer_checked=trusted,
        signed_through=signatures.signed_through,
        unsigned_tail=signatures.unsigned_events,
        checkpoints=len(checkpoints) - signatures.later_checkpoints,
        tasks=tasks,
        content=content.counts,
        stored_decisions=streams.decisions_compared if streams else None,
        repairs=len(repairs),
        caveats=[_describe_repair(event) for event in repairs]
        + content.caveats()
        + _late_answers_in(source)
        + (streams.caveats() if streams else [])
        + _unchecked(key, checkpoints)
        + _past_the_archive(signatures.later_checkpoints),
    )


class _TaskCheck:
    """Accounts for every message that was received."""

    def __init__(self, scan: LogScan) -> None:
        self._scan, self._counts = scan, TaskCounts()
        self._erased_ids: set[str] = set()
        self._counts.received = sum(scan.state.finished.values()) + len(scan.state.tasks)

    @property
    def watchers(self) -> Watchers:
        return {
            Received: self._received,
            Duplicated: self._received,
            Adopted: self._adopted,
            Erased: self._erased,
        }

    def close(self) -> TaskCounts:
        counts, state = self._counts, self._scan.state
        counts.by_status, counts.finished = dict(state.finished), sum(state.finished.values())
        counts.open, counts.open_ids = len(state.tasks), list(state.tasks)[:LISTED]
        counts.erased = len(self._erased_ids)
        return counts

    def _received(self, event: Received | Duplicated) -> None:
        state, is_duplicate = self._scan.state, isinstance(event, Duplicated)
        self._counts.received += 1
        self._counts.duplicate += is_duplicate
        may_be_archived = is_duplicate and self._scan.began_after
        if is_duplicate != (event.task in state.used) and not may_be_archived:
            fault = "called a duplicate, and its id is new" if is_duplicate else "received twice"
            self._scan.report(f"task {event.task!r} is {fault}")
        if event.sequence <= state.tasks_read:
            self._scan.report(f"message {event.sequence} of the task stream is read out of order")

    def _adopted(self, event: Adopted) -> None:
        if event.task in self._scan.state.used:
            self._scan.report(f"task {event.task!r} has a second Result")

    def _erased(self, event: Erased) -> None:
        self._erased_ids.add(event.task)


def _late_answers_in(source: Source) -> list[str]:
    if not (isinstance(source, AuditFile) and (found := source.reader.late_answers)):
        return []
    return [f"The file has {count(found, 'late answer')}, which the log does not vouch for."]


def _check_baseline(scan: LogScan, log: LiveLog, archived: list[Archived]) -> None:
    """If a repair has logged a segment again, the later event counts."""
    logged = {event.last: event.baseline for event in archived}
    if logged.get(log.mark.position, log.mark.baseline) != log.mark.baseline:
        scan.report("what NATS keeps of the archived log is not what was logged")


def _check_manifest(scan: LogScan, archive: ArchivedLog, event: Archived) -> None:
    """The manifest is not signed, yet it says which content was dropped on purpose."""
    if archive.segment_at(event.first).event(event.baseline, event.at) != event:
        scan.report(f"the manifest does not describe the segment {event.segment} as the log does")


def _check_file(scan: LogScan, file: AuditFile) -> None:
    reader = file.reader
    if reader.header and scan.state.namespace not in ("", reader.header.namespace):
        scan.report_general("the file's header names another namespace than its log does")
    if reader.unclaimed and reader.length is not None:  # else their events may be cut off
        lines = count(reader.unclaimed, "line")
        scan.report_general(f"the file has {lines} of content that the log does not vouch for")
    if reader.resaved:
        resaved = f"the file was saved again, with {listing(sorted(reader.resaved))}"
        scan.report_general(f"{resaved}; use it as it was exported, or undo that")


def _describe_repair(event: Repaired) -> str:
    when = to_datetime(event.at).isoformat(timespec="seconds")
    evidence = f" The stream {event.evidence} holds the damaged log." if event.evidence else ""
    return f"A repair at {when} found: {'; '.join(event.findings)}.{evidence}"


def _verdict(problems: list[LogProblem], signatures: SignatureCheck) -> str:
    if problems:
        position = problems[0].position
        return f"not sound: the first bad position is {position}" if position else "not sound"
    if signatures.trusted_through:
        verdict = f"verified: signed by the trusted key up to position {signatures.trusted_through}"
        tail = signatures.unsigned_events
        return f"{verdict}, and then {count(tail, 'unsigned event')}" if tail else verdict
    return "consistent, signer not checked"


def _unchecked(key: str | None, checkpoints: Sequence[Checkpoint]) -> list[str]:
    if checkpoints:
        return []
    if key:
        return [
            "Only a --checkpoint shows that the key's holder did not rewrite or shorten the log."
        ]
    return ["Anyone can write a consistent log. Give --key or --checkpoint to check who wrote it."]


def _past_the_archive(checkpoints: int) -> list[str]:
    if not checkpoints:
        return []
    return [
        f"{count(checkpoints, 'checkpoint')} from after the archive's end confirmed only the key. "
        "One from before its end also shows that the key's holder did not rewrite the log."
    ]

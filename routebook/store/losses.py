"""Compares every stored message with the log, to list exactly what is lost. It changes nothing."""

from collections.abc import Iterable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from routebook.broker.bus import Bus, NoStream
from routebook.broker.consumer import each_message
from routebook.broker.streams import PADDING, stream_info
from routebook.routing.fold import fold
from routebook.routing.state import State
from routebook.schemas import events
from routebook.schemas.clock import to_ms
from routebook.schemas.errors import DamagedLog
from routebook.schemas.messages import Result
from routebook.schemas.subjects import key_of
from routebook.schemas.upgrades import NewerFormat
from routebook.store.archive.baseline import ArchiveBucket, Baseline, Mark, load_baseline
from routebook.store.batches import Chain
from routebook.store.damage import decision_in, log_has_gaps, result_in
from routebook.store.keys import Keys
from routebook.store.reader import read_log
from routebook.store.results import whole_result


class LoggedResult(NamedTuple):
    sequence: int
    digest: str
    status: str


@dataclass
class LogContents:
    """The undamaged start of the log, and where it says that each message is."""

    state: State = field(default_factory=State)
    chain: Chain = field(default_factory=Chain)
    baseline: Baseline = field(default_factory=Baseline)  # the rest is about the log after it
    mark: Mark = field(default_factory=Mark)
    has_logged_baseline: bool = True  # the last Archived names the mark's, or a newer one
    is_broken: bool = False  # its stream has gaps, or messages that do not continue the chain
    task_times: dict[int, int] = field(default_factory=dict)  # by sequence
    task_sequences: dict[str, list[int]] = field(default_factory=dict)  # by id, with duplicates
    results: dict[str, LoggedResult] = field(default_factory=dict)  # by id
    notes: dict[int, str] = field(default_factory=dict)  # sequence: id
    decisions: dict[int, str] = field(default_factory=dict)  # number: id
    erased: set[str] = field(default_factory=set)
    expired_until: int = -1  # see ArchiveExpired
    # By kind of message, the sequences whose absence the log explains.
    explained: dict[str, set[int]] = field(
        default_factory=lambda: {kind: set() for kind in ("task", "result", "note", "decision")}
    )

    @property
    def archived_tasks(self) -> int:
        """The sequence of the task stream at which the archive ends."""
        return self.baseline.segments[-1].tasks_read if self.baseline.segments else 0

    def is_archived(self, marker: Result) -> bool:
        """Whether the erasure that stored this Result is in the archived part of the log."""
        segments, at = self.baseline.segments, marker.finished_at
        return bool(segments and at and to_ms(at) <= segments[-1].last_at)

    def add(self, event: events.Event) -> None:
        self.note_messages(event)
        fold(self.state, event)

    def note_messages(self, event: events.Event) -> None:
        match event:
            case events.Received() | events.Duplicated():
                self.task_times[event.sequence] = event.at
                self.task_sequences.setdefault(event.task, []).append(event.sequence)
            case events.Finished():
                self.results[event.task] = LoggedResult(event.sequence, event.digest, event.status)
            case events.Decided(observed=observed):
                self.decisions[event.number] = event.task
                self.notes |= {note.sequence: event.task for note in observed.notes}
            case events.DecisionMoved():
                self.decisions.pop(event.was, None)
                self.decisions[event.number] = event.task
            case events.Erased():
                self.erased.add(event.task)
                self.explained["task"].update(event.sequences)
            case events.DuplicatesErased():
                self.explained["task"].update(event.sequences)
            case events.ArchiveExpired():
                self.expired_until = max(self.expired_until, event.until)
            case events.ContentLost():
                for first, last in event.ranges:
                    self.explained[event.kind].update(range(first, last + 1))


@dataclass
class Losses:
    """Each set holds sequences whose message is gone or replaced, and not by an erasure."""

    tasks: set[int] = field(default_factory=set)
    results: set[int] = field(default_factory=set)
    notes: set[int] = field(default_factory=set)
    decisions: set[int] = field(default_factory=set)
    unread_tasks: int = 0  # how many of `tasks` the log never read
    unlogged_erasures: set[str] = field(default_factory=set)  # their Result says `erased`
    without_result: list[str] = field(default_factory=list)  # finished tasks
    # A stream that was shortened or made again hands out sequences that the log has used.
    first_reused_task: int = 0
    reused_results: list[int] = field(default_factory=list)
    last_task: int = 0  # the highest sequence that the task stream, the log or a Result knows
    tasks_in_doubt: int = 0  # open or unread, and without a Result
    later_decisions: dict[int, str] = field(default_factory=dict)  # past the log's; number: id
    last_decision: int = 0


async def read_sound_log(bus: Bus) -> LogContents:
    """Read up to the first damage. Raises `NewerFormat`, since that is not damage."""
    baseline, mark = await load_baseline(bus)
    log = LogContents(*baseline.start(), baseline, mark, is_broken=await log_has_gaps(bus))
    for event in baseline.events_of_open_tasks():
        log.note_messages(event)
    async with aclosing(read_log(bus, log.chain)) as batches:
        while True:
            try:
                batch, _ = await anext(batches)
            except (StopAsyncIteration, NoStream):
                break
            except NewerFormat:
                raise
            except DamagedLog:
                log.is_broken = True
                break
            for event in batch.events:
                log.add(event)
    if (logged := log.state.archive).baseline != mark.baseline:
        is_newer = logged.position > mark.position
        log.has_logged_baseline = is_newer and await ArchiveBucket(bus).is_whole(logged.baseline)
    return log


async def find_losses(bus: Bus, log: LogContents, keys: Keys | None) -> Losses:
    """Compare every stream with the log. `keys` may be None only if the log is empty."""
    losses = Losses()
    answered = await _compare_results(bus, log, keys, losses)
    unread = await _compare_tasks(bus, log, losses)
    unanswered = unread | {task.sequence for task in log.state.tasks.values()}
    losses.tasks_in_doubt = len(unanswered - answered)
    await _compare_notes(bus, log, losses)
    await _compare_decisions(bus, log, losses)
    return losses


async def _compare_results(
    bus: Bus, log: LogContents, keys: Keys | None, losses: Losses
) -> set[int]:
    """Add lost Results to `losses`, and return the sequences of the tasks that have a Result."""
    answered, intact, readable = set(), set(), set()
    async with aclosing(each_message(bus, bus.names.result_stream)) as messages:
        async for message in messages:
            if not (result := result_in(bus.names, message)):
                continue
            task_id, logged = result.full_id, log.results.get(result.full_id)
            answered.add(result.task_sequence)
            if result.status == "erased":
                readable.add(task_id)
                if not (result.error or task_id in log.erased or log.is_archived(result)):
                    losses.unlogged_erasures.add(task_id)
            elif logged and keys and keys.digest(task_id, message.data) == logged.digest:
                with suppress(DamagedLog, NoStream):
                    if result.body_ref:
                        await whole_result(bus, message.data)
                    readable.add(task_id)
                    if message.sequence == logged.sequence:
                        intact.add(task_id)
            elif task_id in log.state.tasks and message.sequence <= log.state.results_read:
                losses.reused_results.append(message.sequence)
    losses.without_result = [task_id for task_id in log.results if task_id not in readable]
    lost = log.results.keys() - intact - log.erased - losses.unlogged_erasures
    losses.results = {log.results[task_id].sequence for task_id in lost} - log.explained["result"]
    losses.last_task = max(answered, default=0)
    return answered


async def _compare_tasks(bus: Bus, log: LogContents, losses: Losses) -> set[int]:
    """Add lost tasks to `losses`, and return the sequences of those that the log has not read."""
    names, read = bus.names, log.state.tasks_read
    end, intact, unread = await _end_of(bus, names.task_stream), set(), set()
    async with aclosing(each_message(bus, names.task_stream)) as messages:
        async for message in messages:
            if message.subject == names.tasks(PADDING):
                continue
            if message.sequence > read:
                unread.add(message.sequence)
            elif log.task_times.get(message.sequence) == message.time_ms:
                intact.add(message.sequence)
            elif not losses.first_reused_task and message.sequence > log.archived_tasks:
                losses.first_reused_task = message.sequence
    losses.tasks = (
        {*log.task_times, *range(log.archived_tasks + 1, max(read, end) + 1)}
        - intact
        - unread
        - log.explained["task"]
    )
    for task_id in losses.unlogged_erasures:
        losses.tasks.difference_update(log.task_sequences.get(task_id, ()))
    losses.unread_tasks = len(losses.tasks - log.task_times.keys())
    # A Result is believed about a later sequence only within reason, since it may be forged.
    is_plausible = losses.last_task <= max(read, end) + await _end_of(bus, names.result_stream)
    losses.last_task = max(read, end, losses.last_task if is_plausible else 0)
    return unread


async def _compare_notes(bus: Bus, log: LogContents, losses: Losses) -> None:
    erased = log.erased | losses.unlogged_erasures
    wanted = {sequence: task for sequence, task in log.notes.items() if task not in erased}
    async with aclosing(each_message(bus, bus.names.note_stream)) as messages:
        async for message in messages:
            task_id = wanted.get(message.sequence)
            if task_id and message.subject.startswith(bus.names.notes(key_of(task_id), "")):
                del wanted[message.sequence]
    losses.notes = wanted.keys() - log.explained["note"]


async def _compare_decisions(bus: Bus, log: LogContents, losses: Losses) -> None:
    """Add lost Decisions to `losses`.

    Those past the stream's end are just published again, unless their events are archived.
    """
    end = losses.last_decision = await _end_of(bus, bus.names.decision_stream)
    erased = log.erased | losses.unlogged_erasures
    last = max(end, log.baseline.start()[0].decisions)
    wanted = {n for n, task_id in log.decisions.items() if n <= last and task_id not in erased}
    async with aclosing(each_message(bus, bus.names.decision_stream)) as messages:
        async for message in messages:
            wanted.discard(message.sequence)
            if message.sequence > log.state.decisions and (decision := decision_in(message)):
                losses.later_decisions[message.sequence] = decision.full_id
    losses.decisions = wanted - log.explained["decision"]


async def _end_of(bus: Bus, stream: str) -> int:
    info = await stream_info(bus, stream)
    return int(info["state"]["last_seq"]) if info else 0


def as_ranges(numbers: Iterable[int]) -> list[tuple[int, int]]:
    """Return the first and the last of each run of consecutive numbers."""
    ranges: list[tuple[int, int]] = []
    for number in sorted(numbers):
        first = ranges.pop()[0] if ranges and ranges[-1][1] == number - 1 else number
        ranges.append((first, number))
    return ranges

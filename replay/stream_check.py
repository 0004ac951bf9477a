"""Compares the live task, decision and result streams with the log."""

from collections.abc import Iterator
from contextlib import aclosing, suppress

from msgspec.structs import replace

from routebook.broker.bus import NoStream, Stored
from routebook.broker.consumer import each_message
from routebook.replay.content_check import ContentCheck
from routebook.replay.divergence import ALTERED_EVENT_ERRORS
from routebook.replay.log_scan import LogScan, Watchers
from routebook.replay.sources import Digest, LiveLog
from routebook.replay.wording import count
from routebook.routing.decisions import decision_of
from routebook.schemas.errors import DamagedLog
from routebook.schemas.events import Adopted, Decided, DecisionMoved, Duplicated, Finished, Received
from routebook.schemas.messages import Decision, decode_decision
from routebook.store.damage import result_in
from routebook.store.reader import read_log
from routebook.store.states import nearest_state

_GAP_MESSAGES = 100_000


class StreamCheck:
    """Compares the streams.

    Call `begin` before reading the log, to fix what it must account for.
    """

    def __init__(self, scan: LogScan, log: LiveLog, content: ContentCheck) -> None:
        self._scan, self._log, self._content = scan, log, content
        self._names = log.bus.names
        self._expected: dict[int, Decision] = {}
        self._task_gaps: list[tuple[range, int]] = []  # with the position that stepped over them
        self._result_gaps: list[tuple[range, int]] = []
        self._deleted_tasks: list[tuple[range, int]] = []
        # A later event may say that these were stored under another number.
        self._unmatched: dict[int, tuple[Decision, str]] = {}  # with the fields that differ
        self._foreign_decisions = self._foreign_results = 0
        self._last_decision = 0
        self.decisions_compared = 0
        self.unread_tasks = 0
        content.before_counting.append(self._settle_decisions)

    @property
    def watchers(self) -> Watchers:
        return {
            Received: self._task_read,
            Duplicated: self._task_read,
            Decided: self._decided,
            DecisionMoved: self._decision_moved,
            Finished: self._result_read,
            Adopted: self._result_read,
        }

    async def begin(self) -> None:
        self._last_decision = await self._last_sequence(self._names.decision_stream)

    async def after_page(self) -> None:
        await self._compare_decisions()
        gaps = list(self._task_gaps)
        skipped = await self._in_gaps(self._names.task_stream, self._task_gaps)
        for stored, position in skipped:
            message = f"message {stored.sequence} of the task stream was skipped"
            self._scan.report(message, position)
        if not skipped:
            self._deleted_tasks += gaps
        await self._check_result_gaps()

    async def _check_result_gaps(self) -> None:
        scan, names, state = self._scan, self._names, self._scan.state
        for stored, position in await self._in_gaps(names.result_stream, self._result_gaps):
            if not (result := result_in(names, stored)):
                self._foreign_results += 1
                continue
            # One for an open task or an unused id is only waiting to be read.
            task_id = result.full_id
            if task_id in state.used and task_id not in state.tasks and result.status != "erased":
                scan.report(f"a stored Result of task {task_id!r} is not the logged one", position)

    async def finish(self) -> None:
        state = self._scan.state
        self._settle_decisions()
        if (extra := self._last_decision - state.decisions) > 0:
            self._scan.report(
                f"the decision stream has {count(extra, 'message')} that the log does not",
                self._scan.position + 1,
            )
        last_result = await self._last_sequence(self._names.result_stream)
        self._result_gaps.append(
            (range(state.results_read + 1, last_result + 1), self._scan.position + 1)
        )
        await self._check_result_gaps()
        last_task = await self._last_sequence(self._names.task_stream)
        await self._check_unread_tasks(last_task)

    def _settle_decisions(self) -> None:
        """Report the unmatched Decisions.

        Call this after the log is read, when none can still move.
        """
        while self._unmatched:
            number, (logged, fields) = self._unmatched.popitem()
            if fields:
                message = f"the stored Decision of task {logged.full_id!r} differs in {fields}"
                self._scan.report(message, logged.position)
            else:
                gone = Digest("decision", number, logged.full_id, "", logged.position)
                self._content.note_gone(gone)

    async def _check_unread_tasks(self, last_task: int) -> None:
        """Count the tasks that wait to be read, and report those deleted before they were."""
        scan, read = self._scan, self._scan.state.tasks_read
        async with aclosing(each_message(self._log.bus, self._names.task_stream, read)) as messages:
            async for message in messages:
                if message.sequence > last_task:
                    break
                self._deleted_tasks.append((range(read + 1, message.sequence), scan.position + 1))
                self.unread_tasks, read = self.unread_tasks + 1, message.sequence
        self._deleted_tasks.append((range(read + 1, last_task + 1), scan.position + 1))
        tail = scan.state.tasks_read
        if any(gap and gap.start > tail for gap, _ in self._deleted_tasks):
            tail = await self._read_meanwhile(tail)
        for gap, position in self._deleted_tasks:
            lost = [
                sequence
                for sequence in gap[:_GAP_MESSAGES]
                if not scan.state.tasks_read < sequence <= tail
                and not self._content.is_logged_as_lost("task", sequence)
            ]
            if lost:
                scan.report(
                    f"{count(len(lost), 'accepted task')} from message {lost[0]} of the task "
                    "stream on: deleted before being read; see `routebook repair`",
                    position,
                )

    async def _read_meanwhile(self, tasks_read: int) -> int:
        """Return how far tasks have since been read without a gap. Those may be erased by now."""
        with suppress(DamagedLog, NoStream):
            bus = self._log.bus
            _, chain = await nearest_state(bus, lambda snapshot: snapshot.tasks_read <= tasks_read)
            async with aclosing(read_log(bus, chain)) as batches:
                async for batch, _ in batches:
                    for event in batch.events:
                        if isinstance(event, Received | Duplicated):
                            tasks_read += event.sequence == tasks_read + 1
        return tasks_read

    def caveats(self) -> list[str]:
        caveats = []
        if (pending := self._scan.state.decisions - self._last_decision) > 0:
            decisions = count(pending, "decision")
            caveats.append(f"The decision stream did not have the log's last {decisions} yet.")
        if self._foreign_decisions:
            decisions = count(self._foreign_decisions, "Decision")
            caveats.append(f"Foreign messages in the decision stream displaced {decisions}.")
        if self._foreign_results:
            messages = count(self._foreign_results, "foreign message")
            caveats.append(f"The result stream has {messages}, which every reader skips.")
        return caveats

    async def _last_sequence(self, stream: str) -> int:
        try:
            return await self._log.bus.last_sequence(stream)
        except NoStream:
            self._scan.report_general(f"the stream {stream} has been deleted")
            return 0

    def _task_read(self, event: Received | Duplicated) -> None:
        if gap := range(self._scan.state.tasks_read + 1, event.sequence):
            self._task_gaps.append((gap, self._scan.position))

    def _result_read(self, event: Finished | Adopted) -> None:
        if gap := range(self._scan.state.results_read + 1, event.sequence):
            self._result_gaps.append((gap, self._scan.position))

    def _decided(self, event: Decided) -> None:
        if self._scan.position <= self._log.baseline.position:
            return
        with suppress(*ALTERED_EVENT_ERRORS):
            scan = self._scan
            self._expected[event.number] = decision_of(event, scan.position, scan.state.registry)

    def _decision_moved(self, event: DecisionMoved) -> None:
        self._foreign_decisions += bool(event.was)
        if logged := self._expected.pop(event.was, None):
            self._expected[event.number] = logged
        elif unmatched := self._unmatched.pop(event.was, None):
            self._expected[event.number] = unmatched[0]

    async def _compare_decisions(self) -> None:
        # One past the stream's end may still be on its way.
        expected = {n: logged for n, logged in self._expected.items() if n <= self._last_decision}
        self._expected = {}
        async with aclosing(self._log.stored(self._names.decision_stream, expected)) as pages:
            async for page in pages:
                for stored in page:
                    logged = expected.pop(stored.sequence)
                    self.decisions_compared += 1
                    if fields := ", ".join(_differing(logged, stored.data)):
                        self._unmatched[stored.sequence] = logged, fields
        self._unmatched |= {number: (logged, "") for number, logged in expected.items()}

    async def _in_gaps(
        self, stream: str, gaps: list[tuple[range, int]]
    ) -> list[tuple[Stored, int]]:
        """Return the messages that are stored in the gaps, with positions, and empty `gaps`."""
        positions = {number: position for gap, position in gaps for number in gap[:_GAP_MESSAGES]}
        gaps.clear()
        async with aclosing(self._log.stored(stream, positions)) as pages:
            return [(each, positions[each.sequence]) async for page in pages for each in page]


def _differing(logged: Decision, data: bytes) -> Iterator[str]:
    """Yield the fields that differ. `reasoning` is skipped: the log lacks an LLM's words."""
    try:
        stored = replace(decode_decision(data), reasoning=logged.reasoning)
    except (ValueError, RecursionError):
        yield "every field"
        return
    if stored != logged:
        fields = Decision.__struct_fields__
        yield from (field for field in fields if getattr(stored, field) != getattr(logged, field))

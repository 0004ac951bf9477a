"""Holds the live system's other streams against the log."""

from collections.abc import Iterator
from contextlib import aclosing, suppress

import msgspec
from msgspec.structs import replace

from routebook.broker.bus import NoStream, Stored
from routebook.replay.content_check import ContentCheck
from routebook.replay.differences import NONSENSE
from routebook.replay.sources import Digest, LiveLog
from routebook.replay.walk import Problem, Walk, Watchers
from routebook.replay.wording import count
from routebook.routing.decisions import decision_of
from routebook.schemas.events import Adopted, Decided, Duplicated, Finished, Received
from routebook.schemas.messages import Decision
from routebook.schemas.subjects import key_of
from routebook.store.results import decode_result

_GAP_MESSAGES = 100_000

_decode_decision = msgspec.json.Decoder(Decision).decode


class StreamCheck:
    """Call `begin` before the log is read: what is stored by then, the log must know of."""

    def __init__(self, walk: Walk, log: LiveLog, content: ContentCheck) -> None:
        self._walk, self._log, self._content = walk, log, content
        self._names = log.bus.names
        self._expected: dict[int, Decision] = {}
        self._task_gaps: list[tuple[range, int]] = []  # with the position that stepped over them
        self._result_gaps: list[tuple[range, int]] = []
        self._last_decision = 0
        self.decisions_compared = 0
        self.unread_tasks = 0

    @property
    def watchers(self) -> Watchers:
        return {
            Received: self._task_read,
            Duplicated: self._task_read,
            Decided: self._decided,
            Finished: self._result_read,
            Adopted: self._result_read,
        }

    async def begin(self) -> None:
        self._last_decision = await self._last_sequence(self._names.decision_stream)

    async def after_page(self) -> None:
        walk, names = self._walk, self._names
        await self._compare_decisions()
        for stored, position in await self._in_gaps(names.task_stream, self._task_gaps):
            walk.complain(f"message {stored.sequence} of the task stream was skipped", position)
        await self._check_result_gaps()

    async def _check_result_gaps(self) -> None:
        walk, names, state = self._walk, self._names, self._walk.state
        for stored, position in await self._in_gaps(names.result_stream, self._result_gaps):
            with suppress(ValueError, RecursionError):  # no client takes it for a Result
                result = decode_result(stored.data)
                # One for an open task or an unused id is only waiting to be read.
                is_late = result.task_id in state.used and result.task_id not in state.tasks
                if (
                    is_late
                    and result.status != "erased"
                    and stored.subject == names.results(key_of(result.task_id))
                ):
                    unlogged = f"a stored Result of task {result.task_id!r} is not the logged one"
                    walk.complain(unlogged, position)

    async def finish(self) -> None:
        state = self._walk.state
        if (extra := self._last_decision - state.decisions) > 0:
            self._walk.complain(
                f"the decision stream has {count(extra, 'message')} that the log does not",
                self._walk.position + 1,
            )
        last_result = await self._last_sequence(self._names.result_stream)
        self._result_gaps.append(
            (range(state.results_read + 1, last_result + 1), self._walk.position + 1)
        )
        await self._check_result_gaps()
        last_task = await self._last_sequence(self._names.task_stream)
        self.unread_tasks = max(0, last_task - state.tasks_read)

    def caveats(self) -> list[str]:
        if (owed := self._walk.state.decisions - self._last_decision) > 0:
            return [
                f"The decision stream did not have the log's last {count(owed, 'decision')} yet."
            ]
        return []

    async def _last_sequence(self, stream: str) -> int:
        try:
            return await self._log.bus.last_sequence(stream)
        except NoStream:
            self._walk.note(Problem(None, f"the stream {stream} has been deleted"))
            return 0

    def _task_read(self, event: Received | Duplicated) -> None:
        if gap := range(self._walk.state.tasks_read + 1, event.sequence):
            self._task_gaps.append((gap, self._walk.position))

    def _result_read(self, event: Finished | Adopted) -> None:
        if gap := range(self._walk.state.results_read + 1, event.sequence):
            self._result_gaps.append((gap, self._walk.position))

    def _decided(self, event: Decided) -> None:
        if event.number <= self._last_decision:  # a later one may still be on its way
            with suppress(*NONSENSE):
                walk = self._walk
                self._expected[event.number] = decision_of(
                    event, walk.position, walk.state.registry
                )

    async def _compare_decisions(self) -> None:
        expected, self._expected = self._expected, {}
        async with aclosing(self._log.stored(self._names.decision_stream, expected)) as pages:
            async for page in pages:
                for stored in page:
                    logged = expected.pop(stored.sequence)
                    self.decisions_compared += 1
                    if fields := ", ".join(_differing(logged, stored.data)):
                        self._walk.complain(
                            f"the stored Decision of task {logged.task_id!r} differs in {fields}",
                            logged.position,
                        )
        for number, logged in expected.items():
            self._content.is_gone(Digest("decision", number, logged.task_id, "", logged.position))

    async def _in_gaps(
        self, stream: str, gaps: list[tuple[range, int]]
    ) -> list[tuple[Stored, int]]:
        """What is stored at the start of each gap. Empties `gaps`."""
        positions = {number: position for gap, position in gaps for number in gap[:_GAP_MESSAGES]}
        gaps.clear()
        async with aclosing(self._log.stored(stream, positions)) as pages:
            return [(each, positions[each.sequence]) async for page in pages for each in page]


def _differing(logged: Decision, data: bytes) -> Iterator[str]:
    """Prose is not compared: it may hold an LLM's words, which the log does not."""
    try:
        stored = replace(_decode_decision(data), reasoning=logged.reasoning)
    except (ValueError, RecursionError):
        yield "every field"
        return
    if stored != logged:
        fields = Decision.__struct_fields__
        yield from (field for field in fields if getattr(stored, field) != getattr(logged, field))

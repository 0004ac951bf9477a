"""Erases content, on request and by age. The task index says where each task's messages are."""

import asyncio
from collections.abc import Iterable
from functools import partial
from typing import Literal

from routebook.broker.bus import retry_forever
from routebook.client.reruns import next_id
from routebook.schemas.clock import now_ms
from routebook.schemas.errors import NotFound, Refused
from routebook.schemas.events import AgentRegistered, Duplicated, Erased, Wiped
from routebook.schemas.subjects import full_id
from routebook.schemas.tasks import resolve_id, salvage_conversation
from routebook.services.coordinator.control.archiver import Archiver, ErasureIncomplete
from routebook.services.coordinator.effects.publisher import DecisionPublisher
from routebook.services.coordinator.leader import Leader
from routebook.services.coordinator.log_writer import Effect
from routebook.store.keys import Keys
from routebook.store.pace import Pace, wait_until
from routebook.store.related import possible_retries
from routebook.store.results import find_result
from routebook.store.wiping import wipe_task

_AT_ONCE = 16  # tasks
_PAGE_TASKS = 1_000  # each page may rewrite files of the archive
_SEQUENCES_PER_EVENT = 10_000
_POLL_S = 0.5
_FIRST_RETRY_S, _LAST_RETRY_S = 1.0, 300.0
# A child's answer is kept until its parent has ended, because the parent's Result is made from it.
_DUE_BY_AGE = """finished_at <= ? AND NOT erased AND NOT EXISTS (
    SELECT 1 FROM tasks AS open WHERE open.method = 'split' AND open.finished_at IS NULL
    AND open.task_id = tasks.parent
) LIMIT ?"""


class Eraser:
    def __init__(
        self,
        leader: Leader,
        keys: Keys,
        decisions: DecisionPublisher,
        archiver: Archiver,
        group: asyncio.TaskGroup,
    ) -> None:
        self._leader, self._bus = leader, leader.bus
        self._state, self._index = leader.state, leader.index
        self._keys, self._decisions, self._group = keys, decisions, group
        self.archiver = archiver
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._wiping: dict[str, asyncio.Event] = {}  # set when the task is wiped, or stalled
        self.stalled: dict[str, str] = {}  # task: why its logged erasure waits for the archive
        self._in_nats = 0  # erasures on request that have yet to overwrite their messages
        self._none_in_nats = asyncio.Event()
        self._resent: set[str] = set()  # erased tasks that have a new duplicate
        self._was_resent = asyncio.Event()

    def resume(self) -> None:
        """Finish the erasures that an earlier leader logged."""
        for erased in self._state.erasing.values():
            self.wipe(erased)(0)

    def wipe(self, erased: Erased) -> Effect:
        """Return the effect of an Erased event, which overwrites the content."""
        self._wiping.setdefault(erased.task, asyncio.Event())

        def start(_: int) -> None:
            self._group.create_task(self._wipe(erased))

        return start

    def wipe_if_erased(self, duplicate: Duplicated) -> Effect | None:
        """Return the effect that erases a task again, if it was sent again after its erasure."""
        if not self.was_erased_on_request(duplicate.task):
            return None
        return lambda _: self._note_resent([duplicate.task])

    def was_erased_on_request(self, task_id: str) -> bool:
        state = self._state
        if task_id in state.erased_on_request:
            return True
        return bool(state.archive.position) and self._index.was_erased_on_request(task_id)

    async def erase_task(self, task_id: str) -> list[str]:
        """Erase a task with all that holds its text, and return their ids."""
        await self._leader.committed()
        return await self._erase_with_copies([task_id], [])

    async def erase_conversation(self, name: str) -> list[str]:
        """Erase every turn of a conversation, and return their ids."""
        await self._leader.committed()
        faults: list[str] = []
        turns, producers = {name: await self._turns_of(name, faults)}, list(self._state.producers)
        if not turns[name]:  # it may have been typed without its producer
            for each in (full_id(producer, name) for producer in producers):
                turns[each] = await self._turns_of(each, faults)
            if faults:  # a bad segment may hide the conversation that is meant
                raise ErasureIncomplete(faults)
        if not (found := turns[resolve_id(name, producers, turns.get)]):
            raise NotFound("no task belongs to that conversation")
        return await self._erase_with_copies(found, faults)

    async def _turns_of(self, conversation: str, faults: list[str]) -> list[str]:
        """Return the ids of the turns of the conversation with this full name, oldest first."""
        digest = self._keys.conversation(conversation)
        turns = self._index.select("conversation = ?", digest)
        # The log holds no field of an invalid task, but its message may name the conversation.
        for row in self._index.select("route = '' AND NOT erased"):
            read = partial(self._bus.get, self._bus.names.task_stream, row.sequence)
            message = await retry_forever(read)
            if message and salvage_conversation(row.task_id, message.data) == conversation:
                turns.append(row)
        turns.sort(key=lambda row: row.sequence)
        archived = await self.archiver.turns_of(conversation, digest, faults)
        return [*dict.fromkeys(archived + [row.task_id for row in turns])]

    async def run(self) -> None:
        """Erase resent tasks again, and content that is older than `content_retention`."""
        self._group.create_task(self._erase_resent())
        self._group.create_task(self._retry_stalled())
        while True:
            kept_ms = self._state.registry.settings.storage.content_retention_ms
            if kept_ms is not None:
                await self._expire_archived(kept_ms)
            if kept_ms is None or not await self._erase_older(now_ms() - kept_ms):
                await asyncio.sleep(_POLL_S)

    async def _erase_with_copies(self, originals: list[str], faults: list[str]) -> list[str]:
        task_ids = self._with_copies(originals)
        while relatives := await self.archiver.relatives_of(task_ids, faults):
            task_ids = self._with_copies(task_ids + relatives)
        for task_id in task_ids:
            if await self.is_open(task_id):
                raise Refused(
                    f"the task {task_id!r} is still open; wait for it, or cancel it first"
                )
        erased = await self.erase_where_possible(task_ids, faults)
        if faults:
            raise ErasureIncomplete(faults, erased)
        return erased

    def _with_copies(self, originals: list[str]) -> list[str]:
        """Return the ids, followed by their parents, children, retries and reruns, and by theirs.

        A copy's id follows from its original's id and, for a rerun, from an agent's name.
        """
        task_ids, seen = list(originals), set(originals)
        pins: list[str | None] = []
        for task_id in task_ids:  # the list grows during the loop
            relatives = [each for each in self._relatives_of(task_id) if each not in seen]
            task_ids += relatives
            seen.update(relatives)
            # An archived copy has no row.
            if not (self._state.archive.position or possible_retries(self._index, task_id)):
                continue
            pins = pins or [None, *self._agents_ever_registered()]
            for copy in (next_id(task_id, pin) for pin in pins):
                if copy not in seen and copy in self._index:
                    task_ids.append(copy)
                    seen.add(copy)
        return task_ids

    def _relatives_of(self, task_id: str) -> list[str]:
        """Return a task's parent or children.

        A parent holds their text, so they are erased together.
        """
        row = self._index.find(task_id)
        if row and row.method == "split":
            return [child.task_id for child in self._index.select("parent = ?", task_id)]
        return [row.parent] if row and row.parent else []

    def _agents_ever_registered(self) -> list[str]:
        events = (event for _, event in self._index.configuration())
        return sorted({event.agent.name for event in events if isinstance(event, AgentRegistered)})

    async def is_open(self, task_id: str) -> bool:
        if task_id in self._state.tasks and not await find_result(self._bus, task_id, whole=False):
            return True
        await wait_until(lambda: task_id not in self._state.tasks)  # its Result is about to be read
        return False

    def _note_resent(self, task_ids: Iterable[str]) -> None:
        self._resent.update(task_ids)
        self._was_resent.set()

    async def _erase_resent(self) -> None:
        # An earlier leader may have logged a duplicate, and stopped before it erased it.
        self._note_resent(filter(self.was_erased_on_request, self._index.duplicated_tasks()))
        while True:
            await self._was_resent.wait()
            self._was_resent.clear()
            resent, self._resent = self._resent, set()
            await self._erase_each([each for each in resent if self._index.duplicates_of(each)])

    async def _retry_stalled(self) -> None:
        pause_s = _FIRST_RETRY_S
        while True:
            await asyncio.sleep(pause_s)
            # Check first, because an erasure in the archive restarts a run of `archive`.
            task_ids = list(self.stalled)
            blocked = await self.archiver.check_erasable(task_ids, if_unsure=True)
            for task_id in task_ids:
                if task_id in self.stalled and task_id not in self._wiping:
                    if task_id in blocked:
                        self.stalled[task_id] = blocked[task_id]
                    else:
                        self.wipe(self._state.erasing[task_id])(0)
            pause_s = min(2 * pause_s, _LAST_RETRY_S) if task_ids else _FIRST_RETRY_S

    async def erase_where_possible(self, task_ids: list[str], faults: list[str]) -> list[str]:
        """Erase those of the tasks that the archive allows, and return their ids.

        The cause is added to `faults` for each task that is left out or is not finished.
        """
        blocked = await self.archiver.check_erasable(task_ids)
        task_ids = [each for each in task_ids if each not in blocked]
        await self._erase_each(task_ids)
        faults += [*blocked.values(), *filter(None, map(self.stalled.get, task_ids))]
        return task_ids

    async def _erase_each(self, task_ids: list[str]) -> None:
        """Erase exactly these tasks, which must have ended, with their duplicates."""
        for start in range(0, len(task_ids), _PAGE_TASKS):
            page = task_ids[start : start + _PAGE_TASKS]
            await self._leader.committed()
            await self._erase({each: self._index.duplicates_of(each) for each in page}, "request")
            # A duplicate may have come after the look-up, and before the erasure was logged.
            self._note_resent(each for each in page if self._index.duplicates_of(each))

    async def _expire_archived(self, kept_ms: int) -> None:
        """Erase old content in the archive, and the examples that were learned from it."""
        if sequence := await self.archiver.expire(kept_ms):
            labels, is_archived = self._state.examples.labels(), self._index.is_archived
            due = [name for name, one in labels if one.sequence <= sequence and is_archived(name)]
            await self._erase({task_id: {} for task_id in due}, "retention")

    async def _erase_older(self, until_ms: int) -> bool:
        """Erase a page of tasks that ended by that time, or else their later duplicates.

        Return whether there were any.
        """
        index, duplicates = self._index, {}
        for row in index.select(_DUE_BY_AGE, until_ms, _PAGE_TASKS):
            duplicates[row.task_id] = self._duplicates_until(row.task_id, row.finished_at or 0)
        if not duplicates:
            for task_id in index.outlived_by_duplicates(until_ms, _PAGE_TASKS):
                duplicates[task_id] = self._duplicates_until(task_id, until_ms)
        await self._erase(duplicates, "retention")
        return bool(duplicates)

    def _duplicates_until(self, task_id: str, until_ms: int) -> dict[int, int]:
        found = self._index.duplicates_of(task_id)
        return {sequence: at for sequence, at in found.items() if at <= until_ms}

    async def _erase(
        self, duplicates: dict[str, dict[int, int]], reason: Literal["request", "retention"]
    ) -> None:
        """Erase each task with the given duplicates, and wait until that is in the log."""
        pace = Pace()
        for task_id, extra in duplicates.items():
            await pace.yield_if_due()
            row = self._index.find(task_id)
            sequences = (row.sequence, *extra) if row else tuple(extra)
            decisions = self._index.decisions_of(task_id)
            for start in range(0, len(sequences) or 1, _SEQUENCES_PER_EVENT):
                await self._await_wiped(task_id)
                some = sequences[start : start + _SEQUENCES_PER_EVENT]
                # The event replaces a stalled one, so it must reach the archive too.
                why = "request" if task_id in self.stalled else reason
                self._leader.submit(Erased(now_ms(), task_id, some, decisions, why))
        for task_id in duplicates:
            await self._await_wiped(task_id)
        await self._leader.committed()

    async def _await_wiped(self, task_id: str) -> None:
        while wiped := self._wiping.get(task_id):
            await wiped.wait()

    async def _wipe(self, erased: Erased) -> None:
        fault = None
        if erased.reason == "request":
            fault = await self._wipe_everywhere(erased)
        else:
            await self._wipe_in_nats(erased)
        if fault:
            self.stalled[erased.task] = fault
        else:
            self.stalled.pop(erased.task, None)
            self._leader.submit(Wiped(now_ms(), erased.task))
        if wiped := self._wiping.pop(erased.task, None):
            wiped.set()

    async def _wipe_in_nats(self, erased: Erased) -> None:
        await self._decisions.published(max(erased.decisions, default=0))
        async with self._slots:
            await retry_forever(lambda: wipe_task(self._bus, erased))

    async def _wipe_everywhere(self, erased: Erased) -> str | None:
        """Wipe NATS, then the archive, and return the cause if that failed.

        Tasks go on together, so that the archive's files are written once.
        """
        self._in_nats += 1
        self._none_in_nats.clear()
        await self._wipe_in_nats(erased)
        self._in_nats -= 1
        if not self._in_nats:
            self._none_in_nats.set()
        if self.archiver.may_hold(erased.task):
            await self._none_in_nats.wait()
        return await self.archiver.erase(erased.task)

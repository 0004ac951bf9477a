"""Finds and erases one person's tasks, by the keyed digest of their `user_id`."""

import asyncio
from collections import defaultdict
from collections.abc import Container, Mapping
from functools import cache, partial

from msgspec.structs import replace

from routebook.broker.bus import retry_forever
from routebook.schemas import control
from routebook.schemas.clock import now_ms
from routebook.schemas.errors import NotFound
from routebook.schemas.events import Duplicated, DuplicatesErased
from routebook.schemas.subjects import full_id
from routebook.schemas.tasks import resolve_id
from routebook.services.coordinator.control.archiver import ErasureIncomplete
from routebook.services.coordinator.control.lookups import await_tasks_read
from routebook.services.coordinator.effects.erasure import Eraser
from routebook.services.coordinator.leader import Leader
from routebook.store.keys import Keys
from routebook.store.pace import Pace
from routebook.store.wiping import wipe_message

_PAGE_MESSAGES = 1_000

ArchivedMessages = Mapping[str, list[control.UserMessage]]  # by the digest of their user


class Users:
    """Finds users' tasks. A `user_id` is scoped to its producer, as a task's id is."""

    def __init__(self, leader: Leader, keys: Keys, eraser: Eraser) -> None:
        self._eraser = eraser
        self._leader, self._index, self._keys = leader, leader.index, keys
        self._last_search: tuple[object, ArchivedMessages] = None, {}

    def resolve(self, typed: str, archived: Container[str] = ()) -> tuple[str, list[str]]:
        """Return the user's full id, and the ids of producers' users that are spelled the same."""
        producers = self._leader.state.producers

        def has_messages(user_id: str) -> bool:
            user = self._keys.user(user_id)
            return user in archived or bool(self._index.messages_of(user, limit=1))

        user_id = resolve_id(typed, producers, has_messages)
        if not has_messages(user_id):
            raise NotFound("no task has that user_id; it must match exactly, letter case included")
        others = (full_id(producer, typed) for producer in producers)
        return user_id, [each for each in others if each != user_id and has_messages(each)]

    def messages(
        self, user_id: str, archived: ArchivedMessages, after: int
    ) -> list[control.UserMessage]:
        """Return a page of the user's tasks and duplicates. An empty page is the last."""
        user = self._keys.user(user_id)
        found = {each.sequence: each for each in archived.get(user, ()) if each.sequence > after}
        for sequence, task_id in self._index.messages_of(user, after, _PAGE_MESSAGES):
            is_duplicate = self._index.sequence_of(task_id) != sequence
            found[sequence] = control.UserMessage(task_id, sequence, is_duplicate)
        return [found[sequence] for sequence in sorted(found)[:_PAGE_MESSAGES]]

    async def page(self, request: control.AskUser) -> control.UserPage:
        """Answer the verb `user`, which says where all that an export needs is stored."""
        if not request.after:
            await await_tasks_read(self._leader)  # so that no new task is missed
        await self._leader.committed()
        archived = await self._in_archive(request.user_id, may_reuse=request.after > 0)
        user_id, elsewhere = self.resolve(request.user_id, archived)
        index, user = self._index, self._keys.user(user_id)
        labels = dict(self._leader.state.examples.labels())
        is_shared = cache(lambda conversation: index.is_shared(conversation, user))

        def described(message: control.UserMessage) -> control.UserMessage:
            label = labels.get(message.task_id)
            if message.is_duplicate:
                return message
            if not (row := index.find(message.task_id)):
                return replace(message, example_for=label.agent if label else None)
            return control.UserMessage(
                row.task_id,
                row.sequence,
                decisions=index.decisions_of(row.task_id),
                example_for=label.agent if label else None,
                shares_conversation=bool(row.conversation) and is_shared(row.conversation),
            )

        messages, pace = [], Pace()
        for each in self.messages(user_id, archived, request.after):
            messages.append(described(each))
            await pace.yield_if_due()
        last = messages[-1].sequence if len(messages) == _PAGE_MESSAGES else None
        return control.UserPage(user_id, messages, elsewhere, last)

    async def erase(self, typed: str) -> control.Erasure:
        """Erase the user's tasks that have ended. Retries and children have the same user."""
        await self._leader.committed()
        faults: list[str] = []
        archived = await self._in_archive(typed, faults)
        if faults and not self.messages(typed, archived, 0):
            raise ErasureIncomplete(faults)  # a bad segment may hide the user who is meant
        user_id, elsewhere = self.resolve(typed, archived)
        erased: list[str] = []
        still_open: list[str] = []
        after, duplicates, pace = 0, 0, Pace()
        while page := self.messages(user_id, archived, after):
            ended: list[str] = []
            for task_id in (each.task_id for each in page if not each.is_duplicate):
                (still_open if await self._must_stay(task_id) else ended).append(task_id)
                await pace.yield_if_due()
            erased += await self._eraser.erase_where_possible(ended, faults)
            duplicates += await self._erase_duplicates([m for m in page if m.is_duplicate], faults)
            after = page[-1].sequence
        if faults:
            raise ErasureIncomplete(faults, erased, duplicates)
        return control.Erasure(erased, still_open, duplicates, elsewhere)

    async def _must_stay(self, task_id: str) -> bool:
        """Whether the task is open, or is the child of an open task, which needs its answer."""
        row = self._index.find(task_id)
        is_open = self._eraser.is_open
        return await is_open(task_id) or bool(row and row.parent and await is_open(row.parent))

    async def _erase_duplicates(
        self, messages: list[control.UserMessage], faults: list[str]
    ) -> int:
        """Overwrite these duplicates alone, and return how many had not gone with their task.

        All are overwritten, since an earlier leader may have logged their erasure and stopped.
        """
        archiver = self._eraser.archiver
        blocked = await archiver.check_erasable({each.task_id for each in messages})
        messages = [each for each in messages if each.task_id not in blocked]
        leader, left = self._leader, defaultdict[str, list[int]](list)
        stored = cache(self._index.duplicates_of)
        was_erased = self._eraser.was_erased_on_request
        of_others = {each.sequence: each for each in messages if not was_erased(each.task_id)}
        for each in messages:
            is_in_archive = each.is_archived and each.sequence in of_others
            if is_in_archive or each.sequence in stored(each.task_id):
                left[each.task_id].append(each.sequence)
        for task_id, sequences in left.items():
            leader.submit(DuplicatesErased(now_ms(), task_id, tuple(sequences)))
        await leader.committed()
        stream = leader.bus.names.task_stream
        for each in messages:
            await retry_forever(partial(wipe_message, leader.bus, stream, each.sequence))
        failed = await asyncio.gather(
            *(archiver.erase(each.task_id, [at]) for at, each in of_others.items())
        )
        faults += [*blocked.values(), *filter(None, failed)]
        return sum(map(len, left.values()))

    async def _in_archive(
        self, typed: str, faults: list[str] | None = None, may_reuse: bool = False
    ) -> ArchivedMessages:
        """Return the archived messages of each user that `typed` may mean.

        A search may read the whole archive, so an export's later pages reuse that of its first.
        """
        state, found = self._leader.state, defaultdict(list)
        if not (state.archive.position or state.archive.content_before):
            return {}
        users = {self._keys.user(full_id(name, typed)) for name in (None, *state.producers)}
        search = state.archive.baseline, users
        if may_reuse and self._last_search[0] == search:
            return self._last_search[1]
        for each in await self._eraser.archiver.search(lambda one: one.arrivals(users), faults):
            is_duplicate = isinstance(each, Duplicated)
            message = control.UserMessage(each.task, each.sequence, is_duplicate, is_archived=True)
            found[each.user or ""].append(message)
        if not faults:
            self._last_search = search, found
        return found

"""Finds and erases one person's tasks, by the keyed digest of their `user_id`."""

from collections import defaultdict
from functools import cache, partial

from routebook.broker.bus import retry_forever
from routebook.schemas import control
from routebook.schemas.clock import now_ms
from routebook.schemas.errors import NotFound
from routebook.schemas.events import DuplicatesErased
from routebook.schemas.subjects import full_id
from routebook.schemas.tasks import resolve_id
from routebook.services.coordinator.erasure import Eraser
from routebook.services.coordinator.leader import Leader
from routebook.store.keys import Keys
from routebook.store.wiping import wipe_message

_PAGE_MESSAGES = 1_000


class Users:
    """Finds users' tasks. A `user_id` is scoped to its producer, as a task's id is."""

    def __init__(self, leader: Leader, keys: Keys, eraser: Eraser) -> None:
        self._eraser = eraser
        self._leader, self._index, self._keys = leader, leader.index, keys

    def resolve(self, typed: str) -> tuple[str, list[str]]:
        """Return the user's full id, and the ids of producers' users that are spelled the same."""
        producers = self._leader.state.producers
        user_id = resolve_id(typed, producers, self._has_messages)
        if not self._has_messages(user_id):
            raise NotFound("no task has that user_id; it must match exactly, letter case included")
        others = (full_id(producer, typed) for producer in producers)
        return user_id, [each for each in others if each != user_id and self._has_messages(each)]

    def messages(self, user_id: str, after: int = 0) -> list[control.UserMessage]:
        """Return a page of the user's tasks and duplicates. An empty page is the last."""
        found = self._index.messages_of(self._keys.user(user_id), after, _PAGE_MESSAGES)
        return [
            control.UserMessage(task_id, sequence, self._index.sequence_of(task_id) != sequence)
            for sequence, task_id in found
        ]

    async def page(self, request: control.AskUser) -> control.UserPage:
        """Answer the verb `user`, which says where all that an export needs is stored."""
        await self._leader.committed()
        user_id, elsewhere = self.resolve(request.user_id)
        index, user = self._index, self._keys.user(user_id)
        labels = dict(self._leader.state.examples.labels())
        is_shared = cache(lambda conversation: index.is_shared(conversation, user))

        def described(message: control.UserMessage) -> control.UserMessage:
            if message.is_duplicate or not (row := index.find(message.task_id)):
                return message
            label = labels.get(row.task_id)
            return control.UserMessage(
                row.task_id,
                row.sequence,
                decisions=index.decisions_of(row.task_id),
                example_for=label.agent if label else None,
                shares_conversation=bool(row.conversation) and is_shared(row.conversation),
            )

        messages = [described(each) for each in self.messages(user_id, request.after)]
        last = messages[-1].sequence if len(messages) == _PAGE_MESSAGES else None
        return control.UserPage(user_id, messages, elsewhere, last)

    async def erase(self, typed: str) -> control.Erasure:
        """Erase the user's tasks that have ended. Retries and children have the same user."""
        await self._leader.committed()
        user_id, elsewhere = self.resolve(typed)
        erased: list[str] = []
        still_open: list[str] = []
        after = duplicates = 0
        while page := self.messages(user_id, after):
            ended: list[str] = []
            for task_id in (each.task_id for each in page if not each.is_duplicate):
                (still_open if await self._must_stay(task_id) else ended).append(task_id)
            await self._eraser.erase_each(ended)
            erased += ended
            duplicates += await self._erase_duplicates([m for m in page if m.is_duplicate])
            after = page[-1].sequence
        return control.Erasure(erased, still_open, duplicates, elsewhere)

    async def _must_stay(self, task_id: str) -> bool:
        """Whether the task is open, or is the child of an open task, which needs its answer."""
        row = self._index.find(task_id)
        is_open = self._eraser.is_open
        return await is_open(task_id) or bool(row and row.parent and await is_open(row.parent))

    async def _erase_duplicates(self, messages: list[control.UserMessage]) -> int:
        """Overwrite these duplicates alone, and return how many had not gone with their task.

        All are overwritten, since an earlier leader may have logged their erasure and stopped.
        """
        leader, left = self._leader, defaultdict[str, list[int]](list)
        stored = cache(self._index.duplicates_of)
        for each in messages:
            if each.sequence in stored(each.task_id):
                left[each.task_id].append(each.sequence)
        for task_id, sequences in left.items():
            leader.submit(DuplicatesErased(now_ms(), task_id, tuple(sequences)))
        await leader.committed()
        stream = leader.bus.names.task_stream
        for each in messages:
            await retry_forever(partial(wipe_message, leader.bus, stream, each.sequence))
        return sum(map(len, left.values()))

    def _has_messages(self, user_id: str) -> bool:
        return bool(self._index.messages_of(self._keys.user(user_id), limit=1))

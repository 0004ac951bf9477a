"""Stores the children of each split task in the task stream, and recognises them there.

From then on a child is read, decided, delivered, verified and erased like any other task.
"""

import asyncio
import hmac
from functools import partial
from typing import NamedTuple
from urllib.parse import quote, unquote

import msgspec
from msgspec.structs import replace

from routebook.broker.bus import Stored, retry_forever
from routebook.broker.streams import read_message
from routebook.routing.state import Split
from routebook.schemas.clock import now_ms
from routebook.schemas.free_json import encode_exactly
from routebook.schemas.headers import carried
from routebook.schemas.limits import TASK_BYTES
from routebook.schemas.messages import Task
from routebook.schemas.subjects import full_id, split_id
from routebook.schemas.tasks import is_attachment, requests_in, text_of
from routebook.services.coordinator.contents import Contents
from routebook.services.coordinator.inputs.admission import AdmissionControl
from routebook.services.coordinator.leader import Leader
from routebook.services.coordinator.log_writer import Effect
from routebook.store.keys import Keys

_HEADER = "routebook-child"  # its number, its parent's id and the coordinator's signature
_HEADER_FRAMING_BYTES = 64
_SENDERS = 32
_FULL_POLL_S = 0.1
_NEVER_SENT = "(not stored, because storage was full)"


class Origin(NamedTuple):
    """Which child of which task a message is."""

    parent: str
    part: int  # from 1

    def child_id(self, keys: Keys) -> str:
        """Return the child's id.

        The id is keyed, so that nobody can use it first, and every leader finds the same.
        """
        digits = keys.authenticate("child id", f"{self.part} {self.parent}".encode())[:20]
        return full_id(split_id(self.parent)[0], f"part-{self.part}-{digits}")

    def header(self, keys: Keys, subject: str, data: bytes) -> str:
        named = f"{self.part} {quote(self.parent, safe='')}"
        return f"{named} {keys.authenticate('child', f'{named} {subject} '.encode() + data)}"


def origin_of(message: Stored, keys: Keys) -> Origin | None:
    """Return the message's origin, or None unless a coordinator stored it as a child."""
    header = message.headers.get(_HEADER) if message.headers else None
    try:
        part, parent, _ = (header or "").split(" ")
        origin = Origin(unquote(parent), int(part))
        expected = origin.header(keys, message.subject, message.data)
        return origin if hmac.compare_digest(expected.encode(), (header or "").encode()) else None
    except ValueError:
        return None


class ChildSender:
    """Stores children. If two leaders store the same child, the second copy is only a duplicate."""

    def __init__(
        self, leader: Leader, keys: Keys, contents: Contents, admission: AdmissionControl
    ) -> None:
        self._leader, self._bus, self._state, self._keys = leader, leader.bus, leader.state, keys
        self._contents, self._admission = contents, admission
        self._pending: asyncio.Queue[str] = asyncio.Queue()
        for task_id, task in self._state.tasks.items():
            if task.split and not all(child.task for child in task.split.children):
                self._pending.put_nowait(task_id)

    def send(self, parent_id: str) -> Effect:
        return lambda _: self._pending.put_nowait(parent_id)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for _ in range(_SENDERS):
                group.create_task(self._send_pending())

    async def _send_pending(self) -> None:
        while True:
            parent_id = await self._pending.get()
            if (parent := self._state.tasks.get(parent_id)) and parent.split:
                await self._send(parent_id, parent.sequence, parent.request.route, parent.split)

    async def _send(self, parent_id: str, sequence: int, route: str, split: Split) -> None:
        """Store the children one by one, because a conversation takes them in that order."""
        names, keys = self._bus.names, self._keys
        message, task = await self._contents.message(sequence), await self._contents.task(sequence)
        sender = names.split_sender(message.subject)[1] if message else None
        subject = names.children(route) + (sender.suffix if sender else "")
        inherited = carried(message.headers if message else None)
        texts = await self._requests(parent_id, task, split) if task else []
        for part, child in enumerate(split.children, 1):
            if child.task:
                continue
            origin, data = Origin(parent_id, part), b""  # an empty message ends as `invalid`
            if task and texts:
                data = _message_of(task, split_id(origin.child_id(keys))[1], texts[part - 1])
            headers = inherited | {_HEADER: origin.header(keys, subject, data)}
            if len(data) + len(str(headers)) + _HEADER_FRAMING_BYTES > TASK_BYTES:
                data, headers = b"", {_HEADER: origin.header(keys, subject, b"")}
            while not self._admission.admit_child(len(data)):
                if task and await self._is_given_up(parent_id):  # then it needs no content
                    data = encode_exactly(
                        Task(_NEVER_SENT, deadline=task.deadline, user_id=task.user_id)
                    )
                    headers = {_HEADER: origin.header(keys, subject, data)}
                await asyncio.sleep(_FULL_POLL_S)
            await retry_forever(partial(self._bus.publish, subject, data, headers))

    async def _is_given_up(self, parent_id: str) -> bool:
        """Whether the parent has been canceled or has expired, so that no child will be sent."""
        parent = self._state.tasks.get(parent_id)
        deadline = parent and parent.request.deadline
        if parent and not parent.cancel_requested and not (deadline and deadline <= now_ms()):
            return False
        await self._leader.committed()
        return True

    async def _requests(self, parent_id: str, task: Task, split: Split) -> list[str]:
        """Return each child's text. Empty if the LLM's words are no longer stored."""
        if not (note := split.rewritten):
            return requests_in(text_of(task), split.spans)
        bus = self._bus
        stored = await retry_forever(
            lambda: read_message(bus, bus.names.note_stream, note.sequence)
        )
        is_intact = stored and self._keys.digest(parent_id, stored.data) == note.digest
        return msgspec.json.decode(stored.data, type=list[str]) if stored and is_intact else []


def _message_of(parent: Task, child_id: str, text: str) -> bytes:
    """Build a child's message.

    It has all of its parent's fields and files, since any of them may belong to its request.
    """
    files = [part for part in parent.parts or () if is_attachment(part)]
    return encode_exactly(replace(parent, id=child_id, text=text, parts=files or None))

"""Derives an A2A task's ids from its first message, so that every gateway gets the same ones.

A task's id enters the log, where it must not confirm a guess at the message. So the ids are keyed
with a random secret, which the first gateway stores in NATS beside the other content.
"""

import hmac
import re
import secrets
import uuid
from contextlib import suppress

from routebook.broker.bus import Bus, Conflict
from routebook.schemas.errors import Unreachable

ID_PREFIX = "a2a-"
ID_CHARS = len(ID_PREFIX) + 24

is_a2a_id = re.compile(ID_PREFIX + "[0-9a-f]{24}").fullmatch


class TaskIds:
    def __init__(self, bus: Bus) -> None:
        self._bus, self._secret = bus, b""

    async def for_message(self, request: bytes, context_id: str | None) -> tuple[str, str]:
        """Return the ids of the task and its context. `request` is all that a resend repeats."""
        digest = await self._digest(b"message " + request)
        context_id = context_id or str(uuid.UUID(digest[:32]))
        return await self.prefix_of(context_id) + digest[-14:], context_id

    async def prefix_of(self, context_id: str) -> str:
        """Return the prefix of a context's task ids, by which the task index finds those tasks."""
        return ID_PREFIX + (await self._digest(f"context {context_id}".encode()))[:10]

    async def _digest(self, data: bytes) -> str:
        self._secret = self._secret or await self._load_secret()
        return hmac.digest(self._secret, data, "sha256").hex()

    async def _load_secret(self) -> bytes:
        names = self._bus.names
        # No task has this key. Only the first message on the subject counts.
        subject = names.notes("=gateway", "secret")
        if not (stored := await self._bus.get(names.note_stream, 1, next_on=subject)):
            with suppress(Conflict):  # another gateway came first
                create_once = {"Nats-Expected-Last-Subject-Sequence": "0"}
                await self._bus.publish(subject, secrets.token_hex(32).encode(), create_once)
            stored = await self._bus.get(names.note_stream, 1, next_on=subject)
        if not stored:
            raise Unreachable("NATS has not stored the gateway's secret yet; try again")
        return stored.data

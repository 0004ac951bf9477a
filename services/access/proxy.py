"""Checks and forwards the JetStream calls whose safety depends on their body.

A NATS server limits subjects and never looks into a request. But a new consumer's body may tell the
server to publish into the log, and a read's body may name another producer's Result. The users'
accounts therefore send these calls here.
"""

import asyncio
import base64
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import msgspec
from nats.aio.msg import Msg

from routebook.broker.bus import Bus
from routebook.broker.streams import object_stream
from routebook.schemas.errors import Refused, RoutebookError, Unreachable
from routebook.schemas.subjects import key_prefix
from routebook.services.access.roles import ALL, RIGHTS

_CALLS_AT_ONCE = 256
_INBOX = "_INBOX."
_NOT_FOUND = {"error": {"code": 404, "err_code": 10037, "description": "no message found"}}

_match_consumer_call = re.compile(r"CONSUMER\.(?:DURABLE\.CREATE|CREATE|INFO)\.([^.]+)").match
_is_plain_field = re.compile("[a-z_]+").fullmatch


class JetStreamProxy:
    """Answers users' proxied calls. Every `up` runs a proxy, and NATS gives each call to one."""

    def __init__(self, bus: Bus) -> None:
        self._bus, self._names = bus, bus.names

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        calls: set[asyncio.Task[None]] = set()

        async def take(message: Msg) -> None:
            if len(calls) >= _CALLS_AT_ONCE:
                await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
            calls.add(call := asyncio.create_task(self._answer(message)))
            call.add_done_callback(calls.discard)

        try:
            async with self._bus.listening(self._names.jetstream_proxy("*", "*", ">"), take, "all"):
                yield
        finally:
            for call in calls:
                call.cancel()

    async def _answer(self, message: Msg) -> None:
        *_, role, user, path = message.subject.split(".", 5)
        try:
            body = msgspec.json.decode(message.data or b"{}", type=dict[str, Any])
            if role == "producer":
                reply = await self._read_own(user, path, body)
            else:
                reply = await self._consumer_call(role, user, path, body)
        except (RoutebookError, ValueError, LookupError, RecursionError) as error:
            code = 503 if isinstance(error, Unreachable) else 403
            reply = {"error": {"code": code, "description": str(error)[:300]}}
        if message.reply:
            with suppress(RoutebookError):
                await self._bus.tell(message.reply, msgspec.json.encode(reply))

    async def _consumer_call(self, role: str, user: str, path: str, body: dict[str, Any]) -> Any:
        """Create or describe a consumer. A push consumer delivers into its user's account alone."""
        call, streams = _match_consumer_call(path), RIGHTS[role].streams(self._names)
        if not call or (streams != ALL and call[1] not in streams):
            raise Refused(f"the user {user} may read only {', '.join(streams)}")
        config = msgspec.convert(body.get("config", {}), dict[str, Any])
        # The server ignores the case of a field's name, so `Deliver_Subject` would get past us.
        if not all(map(_is_plain_field, (*body, *config))):
            raise Refused("write the consumer's fields in lower case")
        if target := config.get("deliver_subject"):
            if not str(target).startswith(_INBOX):
                raise Refused(f"a push consumer's deliver_subject must start with {_INBOX}")
            config["deliver_subject"] = self._names.pushed(user, target)
        reply = await self._forward(path, body | {"config": config} if config else None)
        if target := reply.get("config", {}).get("deliver_subject"):
            reply["config"]["deliver_subject"] = target.removeprefix(self._names.pushed(user, ""))
        return reply

    async def _read_own(self, producer: str, path: str, body: dict[str, Any]) -> Any:
        """Get a message of a Result. To a producer, those of other producers do not exist."""
        names, prefix = self._names, key_prefix(producer)
        stream, results = path.removeprefix("STREAM.MSG.GET."), names.results("")
        if stream not in (names.result_stream, object_stream(names.body_bucket)):
            raise Refused(f"the user {producer} may read only its own Results")
        if stream == names.result_stream:
            field = "last_by_subj" if "last_by_subj" in body else "next_by_subj"
            subject = str(body.get(field, ""))
            if not subject.startswith(results) or subject.endswith(("*", ">")):
                raise Refused(f"the user {producer} may read only its own Results, each by its id")
            body[field] = results + prefix + subject.removeprefix(results)
        reply = await self._forward(path, body)
        if "message" in reply and not self._key_in(reply["message"]["subject"]).startswith(prefix):
            return _NOT_FOUND
        return reply

    def _key_in(self, subject: str) -> str:
        """Return the part of a Result's or a body's subject that starts with its task's key."""
        if not subject.startswith("$O."):
            return subject.removeprefix(self._names.results(""))
        _, _, kind, name = subject.split(".", 3)
        return base64.urlsafe_b64decode(name).decode() if kind == "M" else name

    async def _forward(self, path: str, body: object) -> Any:
        data = msgspec.json.encode(body) if body else b""
        return msgspec.json.decode(await self._bus.request(f"{self._bus.api_prefix}.{path}", data))

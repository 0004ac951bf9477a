"""Reads a stream in order from a position, through restarts of the server."""

import asyncio
import secrets
from collections.abc import AsyncGenerator
from contextlib import suppress
from functools import partial

import nats.errors
from nats.aio.msg import Msg

from routebook.broker.bus import Bus, Denied, Stored, retry_forever
from routebook.schemas.errors import Unreachable
from routebook.schemas.limits import MIB

_PULL_MESSAGES = 1024
_HEARTBEAT_S = 1
_SILENCE_S = 2.5
_PULL = b'{"batch":%d,"max_bytes":%d,"expires":30000000000,"idle_heartbeat":%d000000000}'
_SCAN_TRIES = 5
_POLL_MESSAGES = 16
_POLL_S = 0.2


class _Consumer:
    """A throw-away pull consumer. Any doubt about it is settled by making another."""

    def __init__(self, bus: Bus, stream: str) -> None:
        self._bus, self._stream = bus, stream
        self._name = secrets.token_hex(8)
        self._inbox = bus.connection.new_inbox()
        self._messages: list[Stored] = []
        self._delivered = 0
        self._asked = 0
        self._broken = False
        self._heard = asyncio.Event()
        self._pending = 0

    @property
    def is_drained(self) -> bool:
        return not (self._pending or self._messages)

    async def open(self, after: int, subject: str | None) -> None:
        config = {
            "name": self._name,
            "deliver_policy": "by_start_sequence",
            "opt_start_seq": after + 1,
            "filter_subject": subject or "",
            "ack_policy": "none",
            "mem_storage": True,
            "num_replicas": 1,
            "inactive_threshold": 30 * 10**9,
        }
        path = f"CONSUMER.CREATE.{self._stream}.{self._name}"
        created = await self._bus.api(path, {"stream_name": self._stream, "config": config})
        self._pending = created["num_pending"]
        self._subscription = await self._bus.connection.subscribe(self._inbox, cb=self._on_message)

    async def close(self) -> None:
        with suppress(nats.errors.Error, Unreachable):
            await self._subscription.unsubscribe()
            await self._bus.tell(f"$JS.API.CONSUMER.DELETE.{self._stream}.{self._name}", b"")

    async def read(self) -> list[Stored] | None:
        """What has come, which is nothing after a heartbeat; None once the consumer is in doubt."""
        if not self._messages and not self._broken:
            self._heard.clear()
            timer = asyncio.get_running_loop().call_later(_SILENCE_S, self._give_up)
            try:
                await self._pull()
                await self._heard.wait()
            finally:
                timer.cancel()
        messages, self._messages = self._messages, []
        return messages if messages or not self._broken else None

    async def _pull(self) -> None:
        if self._asked <= 0:
            self._asked = _PULL_MESSAGES
            size_bytes = max(8 * MIB, 2 * self._bus.connection.max_payload)
            await self._bus.tell(
                f"$JS.API.CONSUMER.MSG.NEXT.{self._stream}.{self._name}",
                _PULL % (_PULL_MESSAGES, size_bytes, _HEARTBEAT_S),
                reply=self._inbox,
            )

    def _give_up(self) -> None:
        self._broken = True
        self._heard.set()

    async def _on_message(self, message: Msg) -> None:
        if self._broken:
            return
        self._heard.set()
        # Only the reply subject tells a stored message from a status: users set any header.
        if not message.reply:
            self._on_status(message.headers or {})
            return
        tokens = message.reply.split(".")
        sequence, delivered, time_ns, pending = tokens[5:9] if len(tokens) == 9 else tokens[7:11]
        if int(delivered) != self._delivered + 1:
            self._broken = True
            return
        self._delivered += 1
        self._asked -= 1
        self._pending = int(pending)
        self._messages.append(
            Stored(int(sequence), int(time_ns[:-6]), message.subject, message.data, message.headers)
        )

    def _on_status(self, headers: dict[str, str]) -> None:
        status = headers.get("Status")
        if status == "100":
            self._pending = 0
            self._broken = int(headers.get("Nats-Last-Consumer", 0)) > self._delivered
        elif status == "408" or "MaxBytes" in headers.get("Description", ""):
            self._asked = 0
        else:
            self._broken = True


class _Poller:
    """Asks for one message at a time. A user who could make a consumer could also write."""

    is_drained = True  # it holds nothing back

    def __init__(self, bus: Bus, stream: str, after: int, subject: str | None) -> None:
        self._bus, self._stream, self._after, self._subject = bus, stream, after, subject or ">"

    async def close(self) -> None:
        """The server holds nothing for this reader."""

    async def read(self) -> list[Stored] | None:
        messages: list[Stored] = []
        while len(messages) < _POLL_MESSAGES and (
            message := await self._bus.get(self._stream, self._after + 1, self._subject)
        ):
            messages.append(message)
            self._after = message.sequence
        if not messages:
            await asyncio.sleep(_POLL_S)
        return messages


async def _open(bus: Bus, stream: str, after: int, subject: str | None) -> _Consumer | _Poller:
    consumer = _Consumer(bus, stream)
    try:
        await consumer.open(after, subject)
    except Denied:
        return _Poller(bus, stream, after, subject)
    return consumer


async def follow(
    bus: Bus, stream: str, after: int = 0, subject: str | None = None
) -> AsyncGenerator[list[Stored], None]:
    """Yields the messages past sequence `after`, as they come, for ever.

    It reads no faster than the caller. Close it with `contextlib.aclosing`.
    """
    while True:
        consumer = await retry_forever(partial(_open, bus, stream, after, subject))
        try:
            with suppress(Unreachable):
                while (messages := await consumer.read()) is not None:
                    if messages := [message for message in messages if message.sequence > after]:
                        after = messages[-1].sequence
                        yield messages
        finally:
            await consumer.close()
        await asyncio.sleep(0.05)


async def scan(
    bus: Bus, stream: str, after: int = 0, subject: str | None = None
) -> AsyncGenerator[list[Stored], None]:
    """Like `follow`, but ends where the stream ended at the call, and raises if NATS is lost."""
    end, tries = await bus.last_sequence(stream), 0
    while after < end:
        if (tries := tries + 1) > _SCAN_TRIES:
            raise Unreachable(f"NATS stopped answering while {stream} was being read")
        consumer = await _open(bus, stream, after, subject)
        try:
            while after < end:
                # The stream's leader confirms it: a consumer on a replica may lag.
                if consumer.is_drained and not await bus.get(stream, after + 1, subject or ">"):
                    return
                if (messages := await consumer.read()) is None:
                    break
                if wanted := [message for message in messages if after < message.sequence <= end]:
                    tries = 0
                    yield wanted
                after = max(after, messages[-1].sequence) if messages else after
        finally:
            await consumer.close()

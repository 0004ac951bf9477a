"""Reads a stream in order, from a sequence or from a durable consumer, across server restarts."""

import asyncio
import secrets
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing, suppress
from functools import partial
from typing import Any

import msgspec
import nats.errors
from nats.aio.msg import Msg

from routebook.broker.bus import Bus, Denied, NoRespondersError, NoStream, Stored, retry_forever
from routebook.schemas.errors import InvalidInput, Refused, Unreachable
from routebook.schemas.limits import MIB

_NS = 10**9
_SILENCE_S = 2.5
_SCAN_TRIES = 5
_POLL_MESSAGES = 16
_POLL_S = 0.2
_ACK_WAIT_S = 10  # after this, a dead reader's messages are delivered to the next
_IN_PROGRESS_S = 3


class _PullConsumer:
    """Pulls from one JetStream consumer, within the limits that the server sets for it."""

    def __init__(self, bus: Bus, stream: str, name: str, *, batch: int, expires_s: float) -> None:
        self._bus, self._stream, self._name = bus, stream, name
        self._pull_subject = f"{bus.api_prefix}.CONSUMER.MSG.NEXT.{stream}.{name}"
        self._inbox = bus.connection.new_inbox()
        self._request = {
            "batch": batch,
            "expires": int(expires_s * _NS),
            "max_bytes": max(8 * MIB, 2 * bus.connection.max_payload),
        }
        self._requested = 0  # messages that the open pull request may still bring
        self._received: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._stack = AsyncExitStack()

    async def _create(self, config: dict[str, Any]) -> Any:
        path, body = f"{self._stream}.{self._name}", {"stream_name": self._stream, "config": config}
        created = await self._bus.api(f"CONSUMER.CREATE.{path}", body)
        self._apply_limits(created["config"])
        return created

    def _apply_limits(self, config: dict[str, Any]) -> None:
        request = self._request
        limits = {"batch": "max_batch", "expires": "max_expires", "max_bytes": "max_bytes"}
        for field, limit in limits.items():
            if config.get(limit, 0) > 0:
                request[field] = min(request[field], config[limit])
        request["idle_heartbeat"] = _NS if request["expires"] > 2 * _NS else 0

    async def _subscribe(self) -> None:
        await self._stack.enter_async_context(self._bus.receiving(self._inbox, self._on_message))

    async def _pull(self) -> bool:
        """Ask for messages, and wait for one or for a status. Returns False if nothing comes."""
        self._received = received = asyncio.get_running_loop().create_future()
        with self._bus.failing_if_denied(self._pull_subject, received):
            if self._requested <= 0:
                self._requested = self._request["batch"]
                request = msgspec.json.encode(self._request)
                await self._bus.tell(self._pull_subject, request, reply=self._inbox)
            await asyncio.wait([received], timeout=_SILENCE_S)
        return received.done() and received.result() is None

    def _on_message(self, message: Msg) -> None:
        # Only the reply subject tells a stored message from a status: users can set any header.
        if message.reply:
            self._requested -= 1
            tokens = message.reply.split(".")
            sequence, number, time_ns, pending = tokens[5:9] if len(tokens) == 9 else tokens[7:11]
            stored = Stored(
                int(sequence), int(time_ns[:-6]), message.subject, message.data, message.headers
            )
            self._on_stored(stored, message.reply, int(number), int(pending))
        else:
            status = message.headers or {}
            if status.get("Status") == "408" or "MaxBytes" in status.get("Description", ""):
                self._requested = 0
            else:
                self._on_status(status)
        if not self._received.done():
            self._received.set_result(None)

    def _on_stored(self, stored: Stored, ack_subject: str, number: int, pending: int) -> None:
        """Handle a message. `number` counts deliveries, and `pending` the messages after it."""
        raise NotImplementedError

    def _on_status(self, status: dict[str, str]) -> None:
        """Handle a heartbeat or an error."""
        raise NotImplementedError


class _OrderedConsumer(_PullConsumer):
    """A temporary consumer. If it may have missed a message, the caller makes another."""

    def __init__(self, bus: Bus, stream: str) -> None:
        super().__init__(bus, stream, secrets.token_hex(8), batch=1024, expires_s=30)
        self._messages: list[Stored] = []
        self._delivered = 0
        self._broken = False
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
            "inactive_threshold": 30 * _NS,
        }
        self._pending = (await self._create(config))["num_pending"]
        await self._subscribe()

    async def close(self) -> None:
        await self._stack.aclose()
        path = f"CONSUMER.DELETE.{self._stream}.{self._name}"
        with suppress(Unreachable):
            await self._bus.tell(f"{self._bus.api_prefix}.{path}", b"")

    async def read(self) -> list[Stored] | None:
        """Return the messages that have come (none after a heartbeat), or None if it is broken."""
        if not (self._messages or self._broken or await self._pull()):
            self._broken = True
        messages, self._messages = self._messages, []
        return messages if messages or not self._broken else None

    def _on_stored(self, stored: Stored, ack_subject: str, number: int, pending: int) -> None:
        self._broken |= number != self._delivered + 1
        if not self._broken:
            self._delivered, self._pending = number, pending
            self._messages.append(stored)

    def _on_status(self, status: dict[str, str]) -> None:
        if status.get("Status") == "100":
            self._pending = 0
            self._broken |= int(status.get("Nats-Last-Consumer", 0)) > self._delivered
        else:
            self._broken = True


class DurableConsumer(_PullConsumer):
    """A named consumer, whose position NATS keeps. Readers that use one name share its messages.

    `start` holds the deliver policy, which applies only when the consumer is first made.
    """

    def __init__(
        self, bus: Bus, stream: str, name: str, subject: str | None, start: dict[str, object]
    ) -> None:
        # A short pull, because closing waits for the open one to end.
        super().__init__(bus, stream, name, batch=64, expires_s=0.25)
        self._subject, self._start = subject or "", start
        self._unacknowledged: deque[tuple[Stored, str]] = deque()
        self._failed = False
        self._closing = asyncio.Lock()
        self.closed = False

    async def messages(self) -> AsyncGenerator[Stored, None]:
        """Yield each message. Call `acknowledge` before asking for the next."""
        await self._declare()
        await self._subscribe()
        self._stack.push_async_callback(self._return_unacknowledged)
        self._stack.callback(asyncio.create_task(self._report_progress()).cancel)
        while not self.closed:
            if self._unacknowledged:
                yield self._unacknowledged[0][0]
            else:
                await self._fetch()
        raise Unreachable("the client was closed")

    async def acknowledge(self) -> None:
        with suppress(Unreachable):  # the message is then delivered again
            await self._bus.tell(self._unacknowledged.popleft()[1], b"+ACK")

    async def close(self) -> None:
        self.closed = True
        async with self._closing:
            with suppress(nats.errors.Error, Unreachable, TimeoutError):
                async with asyncio.timeout(_SILENCE_S):
                    await self._stack.aclose()

    async def _fetch(self) -> None:
        try:
            if await self._pull() and not self._failed:
                return
        except Unreachable:
            pass
        except Refused:
            self._requested = 0
            raise
        self._requested, self._failed = 0, False
        await asyncio.sleep(_POLL_S)
        with suppress(Unreachable):
            await self._declare()

    async def _declare(self) -> None:
        try:
            config = (await self._bus.api(f"CONSUMER.INFO.{self._stream}.{self._name}"))["config"]
            self._apply_limits(config)
        except Refused:
            config = {
                "durable_name": self._name,
                "filter_subject": self._subject,
                "ack_policy": "explicit",
                "ack_wait": _ACK_WAIT_S * _NS,
                **self._start,
            }
            await self._create(config)
        if config.get("filter_subject", "") != self._subject or config.get("deliver_subject"):
            raise InvalidInput(
                f"the durable {self._name} was made for another route or by another program; "
                "use another name"
            )

    def _on_stored(self, stored: Stored, ack_subject: str, number: int, pending: int) -> None:
        self._unacknowledged.append((stored, ack_subject))

    def _on_status(self, status: dict[str, str]) -> None:
        self._failed = True

    async def _report_progress(self) -> None:
        """Keep the server from redelivering messages to a reader that is slow, but alive."""
        while True:
            await asyncio.sleep(_IN_PROGRESS_S)
            with suppress(Unreachable):
                for _, ack_subject in list(self._unacknowledged):
                    await self._bus.tell(ack_subject, b"+WPI")

    async def _return_unacknowledged(self) -> None:
        # The server may serve an open pull even after we have left, and a message sent there
        # would come again only later, and out of order.
        while self._requested > 0 and not self._failed:
            self._received = asyncio.get_running_loop().create_future()
            await self._received
        # Wait for the replies, so that the next reader gets these messages first.
        replies = [await self._bus.send(subject, b"-NAK") for _, subject in self._unacknowledged]
        await asyncio.gather(*replies, return_exceptions=True)
        await self._bus.connection.flush()


class _Poller:
    """Reads by sequence, one request for each message, for a user who may not make consumers."""

    is_drained = True  # it buffers no messages

    def __init__(self, bus: Bus, stream: str, after: int, subject: str | None) -> None:
        self._bus, self._stream, self._after, self._subject = bus, stream, after, subject or ">"

    async def close(self) -> None:
        """Do nothing: this reader has no state on the server."""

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


async def _open(
    bus: Bus, stream: str, after: int, subject: str | None
) -> _OrderedConsumer | _Poller:
    consumer = _OrderedConsumer(bus, stream)
    with suppress(Denied):
        with suppress(NoRespondersError):
            await consumer.open(after, subject)
            return consumer
        await bus.info(stream)  # raises if JetStream itself does not answer
        with suppress(NoRespondersError):  # a user's consumers are made by a running `up`
            await consumer.open(after, subject)
            return consumer
    return _Poller(bus, stream, after, subject)


async def follow(
    bus: Bus, stream: str, after: int = 0, subject: str | None = None
) -> AsyncGenerator[list[Stored], None]:
    """Yield the messages past sequence `after`, as they come, for ever.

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
                # Confirm the end with the stream's leader: a consumer on a replica may lag.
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


async def each_message(bus: Bus, stream: str, after: int = 0) -> AsyncGenerator[Stored, None]:
    """Like `scan`, one message at a time. A stream that does not exist has none."""
    with suppress(NoStream):
        async with aclosing(scan(bus, stream, after)) as pages:
            async for page in pages:
                for message in page:
                    yield message

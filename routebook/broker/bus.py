"""One namespace on one NATS connection: requests, acknowledged publishes and single reads."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from datetime import datetime
from typing import Any, TypeVar

import msgspec
import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from routebook.broker.parser import Receiver, TolerantParser, parse_headers
from routebook.broker.parts import PART, Assembler, Part
from routebook.schemas.clock import to_ms
from routebook.schemas.errors import Refused, RoutebookError, Unreachable
from routebook.schemas.subjects import Names

T = TypeVar("T")
Headers = dict[str, str] | None
Reply = asyncio.Future[Msg]

TIMEOUT_S = 5.0

# JetStream errors whose HTTP-like status does not say whether another try can succeed.
_TEMPORARY = (10026, 10158, 10164)  # too many consumers; a similar message is still being stored
_PERMANENT = (10052, 10074)  # the stream's settings or replicas are not possible

logger = logging.getLogger("routebook")


class NoRespondersError(Unreachable):
    """Nothing listens on the subject, so the request was not acted on."""


class NoStream(Unreachable):
    """The stream has not been made."""


class Conflict(RoutebookError):
    """The stream's last sequence was not the expected one."""


class NoMessage(RoutebookError):
    """The stream has no such message."""


class Denied(Refused):
    """The NATS user may not use the subject."""


class StorageFull(Refused):
    """The stream, the account or the disk is full."""


class MaxBytesRequired(Refused):
    """The account refuses a stream that has no size limit."""


class Stored(msgspec.Struct, gc=False):
    """A message in a stream."""

    sequence: int
    time_ms: int
    subject: str
    data: bytes
    headers: Headers = None


class _ApiError(msgspec.Struct):
    code: int = 0
    err_code: int = 0
    description: str = ""

    def exception(self) -> RoutebookError:
        text = self.description
        if self.err_code == 10071:
            return Conflict(text)
        if self.err_code in (10037, 10043) or (self.err_code == 10057 and "found" in text):
            return NoMessage(text)
        if self.err_code == 10059:
            return NoStream("no Routebook has run in this namespace; start one with `routebook up`")
        if self.err_code == 10054:  # see set_accepting
            return StorageFull(
                "storage is nearly full, so new tasks are refused; see `routebook status`"
            )
        if self.err_code == 10113:
            return MaxBytesRequired(text)
        if self.err_code == 10005:
            return Unreachable(f"too few NATS servers are up for storage.replicas: {text}")
        if any(word in text for word in ("maximum bytes", "resource", "space left")):
            return StorageFull(f"NATS has no free storage: {text}")
        is_temporary = self.code >= 500 or self.code == 429 or self.err_code in _TEMPORARY
        if is_temporary and self.err_code not in _PERMANENT:
            return Unreachable(f"JetStream is not available: {text}")
        return Refused(f"JetStream refused: {text}")


class _ApiMessage(msgspec.Struct):
    subject: str
    seq: int
    time: str
    data: bytes = b""
    hdrs: bytes = b""


class _ApiReply(msgspec.Struct):
    seq: int = 0
    count: int = 0  # of the messages in an atomic batch
    message: _ApiMessage | None = None
    error: _ApiError | None = None


_decode_reply = msgspec.json.Decoder(_ApiReply).decode


def _checked(data: bytes) -> _ApiReply:
    reply = _decode_reply(data)
    if reply.error:
        raise reply.error.exception()
    return reply


class Bus:
    """Calls JetStream's API directly: nats-py cannot both pipeline publishes and report errors."""

    def __init__(self, connection: Client, names: Names, js_domain: str | None = None) -> None:
        self.connection = connection
        self.names = names
        self.js_domain = js_domain
        self.api_prefix = f"$JS.{js_domain}.API" if js_domain else "$JS.API"
        self.reconnects = 0
        self._parser = TolerantParser(connection)
        self._inbox = connection.new_inbox()
        self._numbers = itertools.count()
        self._waiting: dict[str, tuple[Reply, str, asyncio.TimerHandle]] = {}
        self._assembling: dict[str, Assembler] = {}  # by reply subject
        self._guarded: dict[asyncio.Future[Any], str] = {}

    async def open(self) -> None:
        self._parser.install()
        replies = await self.connection.subscribe(f"{self._inbox}.*")
        self._parser.add_receiver(replies, self._on_reply)

    async def tell(
        self, subject: str, data: bytes, headers: Headers = None, reply: str = ""
    ) -> None:
        """Publish a message without waiting for any acknowledgement."""
        try:
            await self.connection.publish(subject, data, reply, headers)
        except nats.errors.MaxPayloadError as error:
            raise Refused(f"{len(data):,} bytes is over the NATS server's max_payload") from error
        except nats.errors.Error as error:
            raise Unreachable(f"the connection to NATS is down ({error})") from error

    async def send(
        self, subject: str, data: bytes, headers: Headers = None, timeout_s: float = TIMEOUT_S
    ) -> Reply:
        """Start a request, and return a future for its reply. Requests leave in order."""
        reply = f"{self._inbox}.{next(self._numbers)}"
        future = self._expect(reply, subject, timeout_s)  # first, as the reply may overtake `tell`
        try:
            await self.tell(subject, data, headers, reply)
        except BaseException:
            self._forget(reply)
            raise
        return future

    async def send_parts(self, subject: str, parts: list[Part], timeout_s: float) -> Reply:
        """Like `send`, for a request that may need several messages."""
        reply = f"{self._inbox}.{next(self._numbers)}"
        future = self._expect(reply, subject, timeout_s)
        try:
            for data, headers in parts:
                await self.tell(subject, data, headers or None, reply)
        except BaseException:
            future.cancel()
            raise
        finally:
            future.add_done_callback(lambda _: self._forget(reply))
        return future

    def _expect(self, reply: str, subject: str, timeout_s: float) -> Reply:
        loop = asyncio.get_running_loop()
        future: Reply = loop.create_future()
        self._waiting[reply] = future, subject, loop.call_later(timeout_s, self._time_out, reply)
        return future

    def _forget(self, reply: str) -> None:
        self._assembling.pop(reply, None)
        if waiting := self._waiting.pop(reply, None):
            waiting[2].cancel()

    async def request(
        self, subject: str, data: bytes, headers: Headers = None, timeout_s: float = TIMEOUT_S
    ) -> bytes:
        return (await (await self.send(subject, data, headers, timeout_s))).data

    async def publish(
        self, subject: str, data: bytes, headers: Headers = None, timeout_s: float = TIMEOUT_S
    ) -> int:
        """Store a message and return its sequence. After `Unreachable` it may be stored."""
        return self.acknowledged(await (await self.send(subject, data, headers, timeout_s)))

    @staticmethod
    def acknowledged(reply: Msg) -> int:
        return _checked(reply.data).seq

    @staticmethod
    def batch_size(reply: Msg) -> int:
        return _checked(reply.data).count

    async def api(self, path: str, body: object = None, timeout_s: float = TIMEOUT_S) -> Any:
        data = b"" if body is None else msgspec.json.encode(body)
        reply = await self.request(f"{self.api_prefix}.{path}", data, timeout_s=timeout_s)
        _checked(reply)
        return msgspec.json.decode(reply)

    async def get(self, stream: str, at: int | str, next_on: str = "") -> Stored | None:
        """Return the message at a sequence, the next from there on `next_on`, or a subject's last.

        The stream's leader answers: a direct get can miss what was just acknowledged.
        """
        query = msgspec.json.encode(
            {"seq": at, "next_by_subj": next_on} if isinstance(at, int) else {"last_by_subj": at}
        )
        subject = f"{self.api_prefix}.STREAM.MSG.GET.{stream}"
        try:
            found = _checked(await self.request(subject, query)).message
        except NoMessage:
            return None
        assert found
        # This cuts the nanoseconds off, as the consumer does. msgspec would round them.
        time_ms = to_ms(datetime.fromisoformat(found.time))
        return Stored(found.seq, time_ms, found.subject, found.data, parse_headers(found.hdrs))

    async def info(self, stream: str, timeout_s: float = TIMEOUT_S) -> Any:
        """Return the stream's configuration and state, as its leader in the cluster has them."""
        info = await self.api(f"STREAM.INFO.{stream}", timeout_s=timeout_s)
        if info["config"]["num_replicas"] > 1 and not info.get("cluster", {}).get("leader"):
            raise Unreachable(f"the NATS cluster has no leader for {stream}")
        return info

    async def last_sequence(self, stream: str) -> int:
        return int((await self.info(stream))["state"]["last_seq"])

    @asynccontextmanager
    async def listening(
        self, subject: str, handler: Callable[[Msg], Awaitable[None]], queue: str = ""
    ) -> AsyncIterator[Subscription]:
        """Subscribe to a subject for the block. The handler gets one message at a time."""
        try:
            subscription = await self.connection.subscribe(subject, queue, handler)
        except nats.errors.Error as error:
            raise Unreachable(f"the connection to NATS is down ({error})") from error
        try:
            yield subscription
        finally:
            with suppress(nats.errors.Error):
                await subscription.unsubscribe()

    @asynccontextmanager
    async def receiving(self, subject: str, receive: Receiver) -> AsyncIterator[None]:
        """Like `listening`, and faster, for a handler that never waits."""

        async def receive_early(message: Msg) -> None:  # one that came while subscribing
            receive(message)

        async with self.listening(subject, receive_early) as subscription:
            self._parser.add_receiver(subscription, receive)
            try:
                yield
            finally:
                self._parser.remove_receiver(subscription)

    @contextmanager
    def failing_if_denied(self, subject: str, future: asyncio.Future[Any]) -> Iterator[None]:
        """Fail `future` with `Denied` if the server refuses `subject` during the block."""
        self._guarded[future] = subject
        try:
            yield
        finally:
            del self._guarded[future]

    def deny(self, subject: str) -> None:
        """Fail every request that is waiting on a subject which the server has denied."""
        waits = [*self._guarded.items(), *(waiting[:2] for waiting in self._waiting.values())]
        for future, wanted in waits:
            # nats-py lower-cases the server's error.
            if wanted.lower() == subject.lower() and not future.done():
                future.set_exception(Denied(f"this NATS user may not use the subject {wanted}"))

    def _on_reply(self, message: Msg) -> None:
        if not message.data and message.headers and message.headers.get("Status") == "503":
            self._settle(
                message.subject, NoRespondersError("nothing answers; is `routebook up` running?")
            )
        elif not (message.headers and PART in message.headers):
            self._settle(message.subject, message)
        elif (reply := message.subject) in self._waiting:
            body = self._assembling.setdefault(reply, Assembler()).add(reply, message)
            if body is not None:
                del self._assembling[reply]
                message.data = body
                self._settle(reply, message)

    def _time_out(self, reply: str) -> None:
        self._settle(reply, Unreachable("NATS did not answer in time"))

    def _settle(self, reply: str, outcome: Msg | Exception) -> None:
        if waiting := self._waiting.pop(reply, None):
            future, _, timer = waiting
            timer.cancel()
            if future.done():
                return
            if isinstance(outcome, Exception):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)


def abandon(replies: Iterable[asyncio.Future[Any]]) -> None:
    """Stop waiting for these replies, without asyncio logging the errors that nobody read."""
    for reply in replies:
        if not reply.cancel() and not reply.cancelled():
            reply.exception()


async def retry(
    attempt: Callable[[], Awaitable[T]],
    on_failure: Callable[[RoutebookError, float], Awaitable[None]],
    errors: tuple[type[RoutebookError], ...] = (Unreachable,),
) -> T:
    """Repeat `attempt` while it raises one of `errors`, with pauses that grow to one second.

    `on_failure` gets each error and the coming pause, and gives up by raising.
    """
    pause_s = 0.02
    while True:
        try:
            return await attempt()
        except errors as error:
            await on_failure(error, pause_s)
        await asyncio.sleep(pause_s)
        pause_s = min(1.0, pause_s * 2)


async def retry_forever(attempt: Callable[[], Awaitable[T]]) -> T:
    """Repeat a step that is safe to repeat, until NATS is back or has free storage."""
    reported = set()

    async def report(error: RoutebookError, pause_s: float) -> None:
        cause = "JetStream does not answer" if isinstance(error, NoRespondersError) else str(error)
        if pause_s > 0.5 and cause not in reported:
            reported.add(cause)
            logger.warning("waiting for NATS: %s", cause)

    return await retry(attempt, report, (Unreachable, StorageFull))

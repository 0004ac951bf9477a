"""The FastStream app that serves requests: the control verbs, and questions to strategies.

FastStream routes each request to its handler and decodes it. A middleware adds what the wire
format asks for beyond that: bodies in parts, repeated requests, and errors as replies.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
import nats.errors
from faststream import BaseMiddleware, FastStream, StreamMessage
from faststream.exceptions import SetupError
from faststream.nats import NatsBroker
from faststream.security import BaseSecurity, SASLPlaintext
from nats.aio.msg import Msg

from routebook.broker.bus import Bus
from routebook.broker.connection import ConnectionSetup, NatsSettings, close_connection
from routebook.broker.parts import Assembler
from routebook.broker.requests import RecentReplies, request_id_of, respond
from routebook.schemas.errors import InvalidInput, Refused, RoutebookError, Unreachable

_FLUSH_S = 2

Handler = Callable[[Any], Awaitable[object]]

# For a handler that needs the subject or the headers of the request that it is answering.
current_request: ContextVar[Msg] = ContextVar("current_request")

logger = logging.getLogger("routebook")


@dataclass(frozen=True)
class Subscriber:
    """A handler for the requests on one subject. It returns the reply, or None to send none."""

    subject: str
    request_type: Any
    handler: Handler
    queue: str = ""
    accepts: Callable[[str], bool] = lambda subject: True


class App:
    """One NATS connection. `bus` shares it, for streams and for the per-task path."""

    bus: Bus

    def __init__(self, options: Mapping[str, Any], security: BaseSecurity) -> None:
        self.broker = NatsBroker(
            **options,
            security=security,
            logger=None,
            apply_types=False,  # msgspec has already validated the request
            middlewares=[partial(_Requests, self)],
        )
        self._parts, self._replies = Assembler(), RecentReplies()
        self._answering: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def serving(
        self, subscribers: Iterable[Subscriber], *, drain: bool = False
    ) -> AsyncIterator[None]:
        """Run the subscribers.

        Leaving the block cancels the requests in progress, or with `drain` waits for their replies.
        """
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._end_requests, drain)
            for subscriber in subscribers:
                await stack.enter_async_context(self._subscribed(subscriber))
            with suppress(nats.errors.Error):  # a reconnect subscribes again
                for _ in range(2):  # nats-py's first ping can overtake the subscriptions
                    await self.bus.connection.flush(_FLUSH_S)
            yield

    @asynccontextmanager
    async def _subscribed(self, subscriber: Subscriber) -> AsyncIterator[None]:
        subscription = self.broker.subscriber(
            subscriber.subject,
            subscriber.queue,
            decoder=_decoder(subscriber.request_type),
            no_reply=True,  # FastStream cannot reply in parts
            persistent=False,
        )

        async def accepts(message: StreamMessage[Msg]) -> bool:  # a plain one would run in a thread
            return subscriber.accepts(message.raw_message.subject)

        @subscription(filter=accepts)
        async def handle(request: object) -> object:
            return await subscriber.handler(request)

        await subscription.start()
        try:
            yield
        finally:
            with suppress(nats.errors.Error):
                await subscription.stop()

    def take(self, message: StreamMessage[Msg], handle: Handler) -> None:
        """Answer a request in its own task once it is complete, so that it blocks no other."""
        request = message.raw_message
        # From another account, each part arrives with a reply subject of its own.
        sender = f"{request.subject} {request_id_of(request) or request.reply}"
        if (body := self._parts.add(sender, request)) is not None:
            message.body = body
            task = asyncio.create_task(self._answer(request, partial(handle, message)))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)

    async def _answer(self, request: Msg, handle: Callable[[], Awaitable[object]]) -> None:
        key = (request.subject, request_id) if (request_id := request_id_of(request)) else None
        if key and not self._replies.begin(key):
            await respond(self.bus, request.reply, self._replies.get(key))
            return
        current_request.set(request)
        reply: object = Unreachable("the service stopped before it could answer; try again")
        try:
            reply = await handle()
        except RoutebookError as error:
            reply = error
        except Exception as error:  # only its type is shown, since its text might quote a task
            logger.error("a request on %s failed with %s", request.subject, type(error).__name__)
            reply = Refused(f"the request met an internal error ({type(error).__name__})")
        finally:
            if key:
                self._replies.end(key, reply)
            await respond(self.bus, request.reply, reply)

    async def _end_requests(self, drain: bool) -> None:
        for task in () if drain else self._answering:
            task.cancel()
        await asyncio.gather(*self._answering, return_exceptions=True)


class _Requests(BaseMiddleware[Any, Any]):
    def __init__(self, app: App, message: Msg | None, *, context: Any) -> None:
        super().__init__(message, context=context)
        self._app = app

    async def consume_scope(self, call_next: Handler, msg: StreamMessage[Msg]) -> None:
        self._app.take(msg, call_next)


def _decoder(request_type: Any) -> Handler:
    decoder = msgspec.json.Decoder(request_type)

    async def decode(message: StreamMessage[Msg]) -> object:
        try:
            return decoder.decode(message.body or b"{}")
        except (ValueError, RecursionError) as error:
            raise InvalidInput(f"the request cannot be read: {str(error)[:300]}") from None

    return decode


@asynccontextmanager
async def open_app(settings: NatsSettings) -> AsyncIterator[App]:
    setup, tls = ConnectionSetup(settings), settings.tls()
    security = (
        SASLPlaintext(settings.user, settings.password or "", ssl_context=tls, use_ssl=bool(tls))
        if settings.user
        else BaseSecurity(tls, use_ssl=bool(tls))
    )
    try:
        app = App(setup.options(), security)
    except SetupError:
        raise InvalidInput(
            "more than one way to sign in to NATS is set; keep one of NATS_CREDS, NATS_TOKEN, "
            "NATS_USER and a user in the URL"
        ) from None
    faststream = FastStream(app.broker, logger=None)
    try:
        await faststream.start()
    except (nats.errors.Error, OSError) as error:
        raise setup.failure(error) from None
    connection = await app.broker.connect()
    try:
        app.bus = await setup.attach(connection)
        yield app
    finally:
        # Close the connection first: FastStream would drain it, which is slow if the server is
        # gone.
        await close_connection(connection)
        with suppress(nats.errors.Error):
            await faststream.stop()

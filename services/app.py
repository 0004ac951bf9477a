"""The FastStream app that the services run in."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

import nats.errors
from faststream import FastStream
from faststream.nats import NatsBroker, NatsMessage
from faststream.security import BaseSecurity, SASLPlaintext
from nats.aio.msg import Msg

from routebook.broker.bus import Bus
from routebook.broker.connection import Link, NatsSettings, hang_up


@dataclass(frozen=True)
class App:
    broker: NatsBroker
    bus: Bus  # the same connection, for the paths where each microsecond counts

    @asynccontextmanager
    async def serving(
        self, subject: str, handler: Callable[[Msg], Awaitable[None]]
    ) -> AsyncIterator[None]:
        """Subscribes a handler that decodes and answers for itself."""
        subscriber = self.broker.subscriber(
            subject, no_reply=True, persistent=False, decoder=_undecoded
        )

        @subscriber
        async def handle(message: NatsMessage) -> None:
            await handler(message.raw_message)

        await subscriber.start()
        try:
            yield
        finally:
            with suppress(nats.errors.Error):
                await subscriber.stop()


def answer_in(group: asyncio.TaskGroup, job: Coroutine[None, None, None]) -> None:
    """For a handler, which may be called while its group is ending. The sender will ask again."""
    try:
        group.create_task(job)
    except RuntimeError:
        job.close()


async def _undecoded(message: Any) -> bytes:
    return bytes(message.body)


@asynccontextmanager
async def open_app(settings: NatsSettings) -> AsyncIterator[App]:
    link, tls = Link(settings), settings.tls()
    security = (
        SASLPlaintext(settings.user, settings.password or "", ssl_context=tls, use_ssl=bool(tls))
        if settings.user
        else BaseSecurity(tls, use_ssl=bool(tls))
    )
    broker = NatsBroker(**link.options(), security=security, logger=None, graceful_timeout=1)
    app = FastStream(broker, logger=None)
    try:
        await app.start()
    except (nats.errors.Error, OSError) as error:
        raise link.failure(error) from None
    connection = await broker.connect()
    try:
        yield App(broker, await link.attach(connection))
    finally:
        # Closed first: FastStream would drain it, which waits long for a server that is gone.
        await hang_up(connection)
        with suppress(nats.errors.Error):
            await app.stop()

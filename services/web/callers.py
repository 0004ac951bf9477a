"""Gives each HTTP request a client that is signed in to NATS as the request's caller."""

import asyncio
from collections.abc import Awaitable
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request

from routebook.broker.bus import Bus, Denied
from routebook.broker.connection import NatsSettings, open_bus
from routebook.client.asynchronous import Client
from routebook.client.publishing import Publisher
from routebook.schemas.access import User
from routebook.schemas.errors import NotFound
from routebook.services.web.state_projection import StateProjection
from routebook.services.web.task_finder import TaskFinder

T = TypeVar("T")


class Caller:
    """The connections that the HTTP API and the A2A gateway use on behalf of one user.

    `own_bus`, `client` and `publisher` are signed in as that user, so NATS enforces its role and
    names it in the log. `bus` is the server's own connection, and may read everything.
    """

    def __init__(
        self, user: User | None, own_bus: Bus, bus: Bus, projection: StateProjection
    ) -> None:
        self.name, self.own_bus, self.bus = user.name if user else "", own_bus, bus
        self.producer = user.name if user and user.sender.is_producer else None
        self.projection, self._routes = projection, user and user.routes
        self.client, self.publisher = Client(own_bus), Publisher(own_bus)
        self.tasks = TaskFinder(bus, projection, self.producer)

    async def check_route(self, route: str) -> None:
        if self._routes and route not in self._routes:
            raise Denied(f"the user {self.name} may use only the routes {', '.join(self._routes)}")
        if route not in self.projection.state.registry.routes:
            registry = (await self.projection.current()).registry
            if route not in registry.routes:
                raise UnknownRoute(registry.explain_unknown_route(route))


class UnknownRoute(NotFound):
    pass


class Callers:
    def __init__(self, bus: Bus, projection: StateProjection, nats: NatsSettings) -> None:
        self._bus, self._projection, self._nats = bus, projection, nats
        self._by_name: dict[str, Caller] = {}
        self._connections, self._connecting = AsyncExitStack(), asyncio.Lock()

    async def of(self, request: Request) -> Caller:
        """Return the caller that `Guard` identified."""
        if (name := request.user) not in self._by_name:
            async with self._connecting:
                self._by_name[name] = self._by_name.get(name) or await self._sign_in(request.auth)
        return self._by_name[name]

    async def _sign_in(self, user: User | None) -> Caller:
        own_bus = self._bus
        if user:
            nats = replace(
                self._nats, user=user.name, password=user.secret(), token=None, creds=None
            )
            own_bus = await self._connections.enter_async_context(open_bus(nats))
        caller = Caller(user, own_bus, self._bus, self._projection)
        self._connections.push_async_callback(caller.client.aclose)
        return caller

    async def keep_connections(self) -> None:
        """Wait until cancelled, and then close the callers' connections."""
        async with self._connections:
            await asyncio.Event().wait()


async def while_connected(request: Request, waiting: Awaitable[T]) -> T:
    """Await `waiting`, or raise ClientDisconnect if the caller hangs up first."""

    async def disconnected() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    answer, gone = asyncio.ensure_future(waiting), asyncio.create_task(disconnected())
    try:
        await asyncio.wait([answer, gone], return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            raise ClientDisconnect
        return answer.result()
    finally:
        answer.cancel()
        gone.cancel()

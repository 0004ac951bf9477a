"""The one place where an HTTP request gets its caller's way into Routebook."""

import asyncio
from collections.abc import Awaitable, Sequence
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.routing import BaseRoute

from routebook.broker.bus import Bus
from routebook.client.asynchronous import Client
from routebook.client.publishing import Publisher
from routebook.schemas.errors import NotFound
from routebook.services.web.state_projection import StateProjection
from routebook.services.web.task_finder import TaskFinder

T = TypeVar("T")


class Caller:
    """All that the HTTP API and the A2A gateway use on behalf of one user."""

    def __init__(self, name: str, bus: Bus, projection: StateProjection) -> None:
        self.name, self.bus, self.projection = name, bus, projection
        self.client, self.publisher = Client(bus), Publisher(bus)
        self.tasks = TaskFinder(bus, projection)

    async def check_route(self, route: str) -> None:
        if route not in self.projection.state.registry.routes:
            routes = (await self.projection.current()).registry.routes
            if route not in routes:
                known = ", ".join(sorted(routes)[:20])
                raise UnknownRoute(f'there is no route "{route}"; use {known}')


class UnknownRoute(NotFound):
    pass


class Callers:
    routes: Sequence[BaseRoute] = ()

    def __init__(self, bus: Bus, projection: StateProjection) -> None:
        self._bus, self._projection = bus, projection
        self._by_name: dict[str, Caller] = {}

    async def of(self, request: Request) -> Caller:
        """Return the caller that `Guard` identified."""
        if (name := request.user) not in self._by_name:
            self._by_name[name] = Caller(name, self._bus, self._projection)
        return self._by_name[name]

    async def run(self) -> None:
        try:
            await asyncio.Event().wait()
        finally:
            for caller in self._by_name.values():
                await caller.client.aclose()


async def while_connected(request: Request, waiting: Awaitable[T]) -> T:
    """Await `waiting`, or raise ClientDisconnect if the caller hangs up first."""

    async def hang_up() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    answer, gone = asyncio.ensure_future(waiting), asyncio.create_task(hang_up())
    try:
        await asyncio.wait([answer, gone], return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            raise ClientDisconnect
        return answer.result()
    finally:
        answer.cancel()
        gone.cancel()

"""Starlette on uvicorn, inside the program's own event loop."""

import asyncio
from collections.abc import Sequence
from typing import Protocol

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import BaseRoute

from routebook.schemas.errors import InvalidInput, NotFound, RoutebookError
from routebook.schemas.hosts import dial_address
from routebook.schemas.limits import MIB
from routebook.services.web.address import HttpSettings, listen
from routebook.services.web.embedded import EmbeddedServer
from routebook.services.web.guard import Guard

BODY_BYTES = 2 * MIB  # a task of the largest size, and room for its envelope and escapes
_FAREWELL_S = 1


class Site(Protocol):
    """Some routes, and the job that runs behind them for as long as they are served."""

    @property
    def routes(self) -> Sequence[BaseRoute]: ...

    async def run(self) -> None: ...


class _Server(EmbeddedServer):
    async def _wait_tasks_to_complete(self) -> None:
        """Cuts off streams after a moment. uvicorn would cancel them, with a traceback each."""
        if self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks, timeout=_FAREWELL_S)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await super()._wait_tasks_to_complete()


class Host:
    """Takes its port at once, so that a busy one is known before anything else starts."""

    def __init__(self, settings: HttpSettings) -> None:
        self._settings = settings
        self._listener = listen(settings)
        self._stopping = asyncio.Event()
        self.url = f"http://{dial_address(settings.host, self._listener.getsockname()[1])}"

    def stop(self) -> None:
        """Makes `run` return."""
        self._stopping.set()

    def close(self) -> None:
        """Frees the port of a host that never ran."""
        self._listener.close()

    async def run(self, sites: Sequence[Site]) -> None:
        """Serves until it is stopped or cancelled, or a site's job fails."""
        server = _Server(self._config(sites))
        serving = asyncio.create_task(server.serve([self._listener]))
        stopped = asyncio.create_task(self._stopping.wait())
        jobs = [asyncio.create_task(site.run()) for site in sites]
        try:
            for ending in asyncio.as_completed([serving, stopped, *jobs]):
                await ending
                if stopped.done():
                    return
        finally:
            server.should_exit = True
            await asyncio.wait([serving])
            for task in (stopped, *jobs):
                task.cancel()
            await asyncio.wait([stopped, *jobs])
            self.close()

    def _config(self, sites: Sequence[Site]) -> uvicorn.Config:
        app = Starlette(
            routes=[route for site in sites for route in site.routes],
            middleware=[
                Middleware(Guard, self._settings),
                Middleware(RequestBodyLimitMiddleware, BODY_BYTES),
            ],
            exception_handlers={RoutebookError: _explain, ClientDisconnect: _explain},
        )
        app.state.guarded = self._settings.token is not None
        return uvicorn.Config(
            app,
            log_config=None,
            log_level="error",
            access_log=False,  # a query string can hold a task's text
            lifespan="off",
            ws="none",
            server_header=False,
            timeout_keep_alive=75,  # longer than clients keep theirs, so that they hang up first
            timeout_graceful_shutdown=3 * _FAREWELL_S,
        )


def http_status(error: Exception) -> int:
    return 404 if isinstance(error, NotFound) else 400 if isinstance(error, InvalidInput) else 503


async def _explain(_: Request, error: Exception) -> Response:
    return PlainTextResponse(
        f"{error}\n", http_status(error), {"X-Content-Type-Options": "nosniff"}
    )

"""The web server: serves several sites on one port, and runs their background jobs."""

import asyncio
from collections.abc import Sequence
from typing import Protocol

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import BaseRoute

from routebook.agents.http_server import BODY_BYTES, HttpServer
from routebook.broker.bus import Denied
from routebook.schemas.errors import IdConflict, InvalidInput, NotFound, RoutebookError
from routebook.schemas.hosts import dial_address
from routebook.services.web.address import HttpSettings, open_port
from routebook.services.web.guard import Guard

_STATUSES = ((NotFound, 404), (IdConflict, 409), (InvalidInput, 400), (Denied, 403))


class Site(Protocol):
    """Some routes, and the job that runs behind them for as long as they are served."""

    @property
    def routes(self) -> Sequence[BaseRoute]: ...

    async def run(self) -> None: ...


class Host:
    """Takes its port at once, so that a busy one is known before anything else starts."""

    def __init__(self, settings: HttpSettings) -> None:
        self._settings = settings
        self._listener = open_port(settings)
        self._stopping = asyncio.Event()
        self.url = f"http://{dial_address(settings.host, self._listener.getsockname()[1])}"

    def stop(self) -> None:
        """Make `run` return."""
        self._stopping.set()

    def close(self) -> None:
        """Free the port of a host that never ran."""
        self._listener.close()

    async def run(self, sites: Sequence[Site]) -> None:
        """Serve until stopped or cancelled, or a site's job fails."""
        server = HttpServer(self._app(sites), self._listener)
        serving = asyncio.create_task(server.run())
        stopped = asyncio.create_task(self._stopping.wait())
        jobs = [asyncio.create_task(site.run()) for site in sites]
        try:
            for finished in asyncio.as_completed([serving, stopped, *jobs]):
                await finished
                if stopped.done():
                    return
        finally:
            server.stop()
            await asyncio.wait([serving])
            for task in (stopped, *jobs):
                task.cancel()
            await asyncio.wait([stopped, *jobs])
            self.close()

    def _app(self, sites: Sequence[Site]) -> Starlette:
        app = Starlette(
            routes=[route for site in sites for route in site.routes],
            middleware=[
                Middleware(Guard, self._settings),
                Middleware(RequestBodyLimitMiddleware, BODY_BYTES),
            ],
            exception_handlers={RoutebookError: _explain, ClientDisconnect: _explain},
        )
        app.state.needs_token = self._settings.needs_token
        return app


def http_status(error: Exception) -> int:
    return next((status for kind, status in _STATUSES if isinstance(error, kind)), 503)


async def _explain(_: Request, error: Exception) -> Response:
    return PlainTextResponse(
        f"{error}\n", http_status(error), {"X-Content-Type-Options": "nosniff"}
    )

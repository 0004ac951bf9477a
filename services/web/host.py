"""The web server: serves several sites on one port, and runs their background jobs."""

import asyncio
import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Protocol

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import BaseRoute

from routebook.agents.http_server import BODY_BYTES, HttpServer
from routebook.broker.bus import Denied
from routebook.broker.owner import password_file, sharing_password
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


class OwnerKey(NamedTuple):
    """Proves who the owner is where the server has no token, and any local user may call."""

    secret: str
    file: Path  # holds it while the server runs; only the owner can read it


class Host:
    """The web server. It binds its port at once, so a busy port is known before anything starts."""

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
        with self._sharing_owner_key() as owner_key:
            await self._serve(self._app(sites, owner_key), sites)

    @contextmanager
    def _sharing_owner_key(self) -> Iterator[OwnerKey | None]:
        with ExitStack() as stack:
            key, address = None, (self._settings.host, self._listener.getsockname()[1])
            if not self._settings.needs_token:
                key = OwnerKey(secrets.token_urlsafe(24), password_file(*address))
                with suppress(OSError):  # without a home folder, actions need a token
                    stack.enter_context(sharing_password(*address, key.secret))
            yield key

    async def _serve(self, app: Starlette, sites: Sequence[Site]) -> None:
        server = HttpServer(app, self._listener)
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

    def _app(self, sites: Sequence[Site], owner_key: OwnerKey | None) -> Starlette:
        app = Starlette(
            routes=[route for site in sites for route in site.routes],
            middleware=[
                Middleware(Guard, self._settings),
                Middleware(RequestBodyLimitMiddleware, BODY_BYTES),
            ],
            exception_handlers={RoutebookError: _explain, ClientDisconnect: _explain},
        )
        app.state.needs_token, app.state.owner_key = self._settings.needs_token, owner_key
        return app


def http_status(error: Exception) -> int:
    return next((status for kind, status in _STATUSES if isinstance(error, kind)), 503)


async def _explain(_: Request, error: Exception) -> Response:
    return PlainTextResponse(
        f"{error}\n", http_status(error), {"X-Content-Type-Options": "nosniff"}
    )

"""The web server: serves an app on one port, and runs its background jobs."""

import asyncio
import secrets
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from starlette.types import ASGIApp

from routebook.agents.http_server import HttpServer
from routebook.broker.bus import Denied
from routebook.broker.owner import password_file, sharing_password
from routebook.schemas.errors import IdConflict, InvalidInput, NotFound
from routebook.schemas.hosts import dial_address
from routebook.services.web.address import HttpSettings, open_port

_STATUSES = ((NotFound, 404), (IdConflict, 409), (InvalidInput, 400), (Denied, 403))


class OwnerKey(NamedTuple):
    """Proves who the owner is where the server has no token, and any local user may call."""

    secret: str
    file: Path  # holds it while the server runs; only the owner can read it


class Host:
    """The web server. It binds its port at once, so a busy port is known before anything starts."""

    def __init__(self, settings: HttpSettings) -> None:
        self.settings = settings
        self._listener = open_port(settings)
        self._stopping = asyncio.Event()
        self.url = f"http://{dial_address(settings.host, self._listener.getsockname()[1])}"

    def stop(self) -> None:
        """Make `run` return."""
        self._stopping.set()

    def close(self) -> None:
        """Free the port of a host that never ran."""
        self._listener.close()

    @contextmanager
    def sharing_owner_key(self) -> Iterator[OwnerKey | None]:
        """Keep a new owner's key in its file during the block. A server with a token has none."""
        with ExitStack() as stack:
            key, address = None, (self.settings.host, self._listener.getsockname()[1])
            if not self.settings.needs_token:
                key = OwnerKey(secrets.token_urlsafe(24), password_file(*address))
                with suppress(OSError):  # without a home folder, actions need a token
                    stack.enter_context(sharing_password(*address, key.secret))
            yield key

    async def run(self, app: ASGIApp, *background: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Serve until stopped or cancelled, or a background job fails."""
        server = HttpServer(app, self._listener)
        serving = asyncio.create_task(server.run())
        stopped = asyncio.create_task(self._stopping.wait())
        jobs = [asyncio.create_task(job()) for job in background]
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


def http_status(error: Exception) -> int:
    return next((status for kind, status in _STATUSES if isinstance(error, kind)), 503)

"""Runs an ASGI app on uvicorn in a program's own event loop, and reads callers' headers.

`routebook.serve` and Routebook's web server both use this.
"""

import asyncio
import base64
import errno
import socket
from contextlib import AbstractContextManager, nullcontext
from urllib.parse import urlsplit

import uvicorn
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from routebook.schemas.errors import InvalidInput
from routebook.schemas.hosts import join_host
from routebook.schemas.limits import MIB

BODY_BYTES = 2 * MIB  # a task of the largest size, with its envelope and escapes
_GRACE_S = 1  # for open requests, once the server is told to stop


def listen(host: str, port: int, advice: str) -> socket.socket:
    """Return a listening socket. If that fails, the error ends with `advice`."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.create_server((address[0], port, *address[2:]), family=family)
    except (OSError, OverflowError, UnicodeError) as error:
        busy = isinstance(error, OSError) and error.errno == errno.EADDRINUSE
        cause = "the port is in use" if busy else str(error)
        where = join_host(host, port)
        raise InvalidInput(f"cannot serve HTTP on {where}: {cause}; {advice}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class HttpServer:
    def __init__(self, app: ASGIApp, listener: socket.socket) -> None:
        self._app, self._listener = app, listener
        self._open_requests: set[asyncio.Timeout] = set()
        self._cut_off_at: float | None = None
        config = uvicorn.Config(
            self._answer,
            interface="asgi3",
            log_config=None,
            log_level="error",
            access_log=False,  # a query string can hold a task's text
            lifespan="off",
            ws="none",
            server_header=False,
            timeout_keep_alive=75,  # longer than clients keep theirs, so that they hang up first
            timeout_graceful_shutdown=3 * _GRACE_S,
        )
        self._uvicorn = _Uvicorn(config)

    async def run(self) -> None:
        """Serve until `stop` is called, then close the listener."""
        await self._uvicorn.serve([self._listener])

    def stop(self) -> None:
        """Take no more requests, and end those that are still open after a second."""
        if self._cut_off_at is None:
            self._uvicorn.should_exit = True
            self._cut_off_at = asyncio.get_running_loop().time() + _GRACE_S
            for timeout in self._open_requests:
                timeout.reschedule(self._cut_off_at)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Call the app, and end its response at the cut-off: uvicorn would log a traceback."""
        started, more = False, True

        async def watched_send(message: Message) -> None:
            nonlocal started, more
            await send(message)
            started, more = True, "status" in message or message.get("more_body", False)

        timeout = asyncio.timeout_at(self._cut_off_at)
        try:
            async with timeout:
                self._open_requests.add(timeout)
                await self._app(scope, receive, watched_send)
        except TimeoutError:
            if not timeout.expired():
                raise
            if not started:
                text = "The server is stopping. A task that this request sent may have run.\n"
                await PlainTextResponse(text, 503)(scope, receive, send)
            elif more:
                await send({"type": "http.response.body"})
        finally:
            self._open_requests.discard(timeout)


class _Uvicorn(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Leave signals to the program. uvicorn has no option for this, so we pin its version."""
        return nullcontext()


def split_host(text: str) -> tuple[str, int | None]:
    """Return the lower-case host and the port. Both are empty if the text is something else."""
    try:
        parts = urlsplit("//" + text.removeprefix("http://").removeprefix("https://"))
        if parts.path not in ("", "/") or parts.query or parts.fragment or "@" in text:
            return "", None
        return parts.hostname or "", parts.port
    except ValueError:
        return "", None


def is_from_another_site(headers: Headers) -> bool:
    """Whether a browser sent the request for a page of another origin."""
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = headers.get("origin")
    return origin is not None and split_host(origin) != split_host(headers.get("host", ""))


def presented_token(headers: Headers) -> bytes:
    """Return the request's bearer token, or its Basic password."""
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return value.strip().encode()
    try:
        return base64.b64decode(value).partition(b":")[2] if scheme.lower() == "basic" else b""
    except ValueError:
        return b""

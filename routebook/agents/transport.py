"""HTTP to one agent: credentials, TLS, redirects, and knowing whether a call has left."""

import errno
import ssl
import time
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import aiohttp
from aiohttp.abc import AbstractStreamWriter
from yarl import URL

from routebook.agents import addresses
from routebook.agents.credentials import CredentialProblem, Credentials, refusal, tls_context
from routebook.agents.dialects import Request
from routebook.agents.errors import (
    AmbiguousError,
    CallError,
    NotSent,
    PermanentError,
    Throttled,
    Unreached,
)
from routebook.agents.tls_failures import tls_trouble, wants_certificate
from routebook.schemas.agents import Access

MaySend = Callable[[], bool]  # asked just before a call's first byte leaves; False withholds it

_MAX_HOPS = 6
_OUT_OF_SOCKETS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS)


class _Body(aiohttp.BytesPayload):
    """Knows whether it was handed to a live connection. Until then no agent can have acted."""

    may_send: MaySend | None = None
    withheld = False
    left = False

    async def write_with_length(
        self, writer: AbstractStreamWriter, content_length: int | None
    ) -> None:
        transport = getattr(writer, "transport")  # noqa: B009
        if transport is None or transport.is_closing():
            raise ConnectionResetError(errno.ECONNRESET, "closed while idle")
        if self.may_send and not self.may_send():
            self.withheld = True
            raise ConnectionAbortedError(errno.ECONNABORTED, "withheld")
        self.left = True
        await writer.write(self._value)


@lru_cache(maxsize=4096)
def _parsed(url: str) -> URL:
    return URL(url)


class Transport:
    def __init__(self, session: aiohttp.ClientSession, url: str, access: Access) -> None:
        self._session = session
        self._url = url
        self._access = access
        self._private_tls = bool(access.ca_file or access.client_cert)
        self._tls: ssl.SSLContext | None = None
        self._tls_made_at = 0.0
        self._moved: dict[str, str] = {}
        self.credentials = Credentials(access)
        self.address = addresses.shown(url)

    async def open(
        self, request: Request, may_send: MaySend | None = None
    ) -> aiohttp.ClientResponse:
        """The response, once its headers are in. The caller closes it."""
        url, renewed = self._moved.get(request.url, request.url), False
        try:
            for _ in range(_MAX_HOPS):
                secrets = await self.credentials.headers()
                response = await self._start(url, request, secrets, may_send)
                if response is None:
                    continue
                if response.status in (301, 302, 307, 308) and "Location" in response.headers:
                    response.close()
                    url = self._follow(request.url, url, response.headers["Location"])
                elif response.status in (401, 403):
                    response.close()
                    if renewed or not await self.credentials.renew(secrets):
                        raise self._refusal(response.status, bool(secrets))
                    renewed = True
                else:
                    return response
        except CredentialProblem as problem:
            raise (Throttled if problem.passing else PermanentError)(
                "credentials", str(problem)
            ) from None
        if response is None:
            raise Unreached("unreachable", f"{self.address} closes each connection at once")
        raise PermanentError("redirected", f"{self.address} redirects in a circle")

    async def _start(
        self, url: str, request: Request, secrets: dict[str, str], may_send: MaySend | None
    ) -> aiohttp.ClientResponse | None:
        """None if the connection closed before the call could leave on it."""
        body = None
        options: dict[str, Any] = {}
        if request.body is not None:
            options["data"] = body = _Body(request.body, content_type="application/json")
            body.may_send = may_send
        if self._private_tls:
            if not self._tls:
                self._tls, self._tls_made_at = tls_context(self._access), time.monotonic()
            options["ssl"] = self._tls
        try:
            return await self._session.request(
                "GET" if body is None else "POST",
                _parsed(url),
                headers=request.headers | secrets if secrets else request.headers,
                allow_redirects=False,
                **options,
            )
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise self._unconnected(error) from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            if body is None or body.left:
                raise self.broken(error) from None
            if body.withheld:
                raise NotSent("withheld", "the call was withheld") from None
            if isinstance(error, ValueError):
                raise PermanentError("bad_address", f"{self.address} cannot be called") from None
            if wants_certificate(error):
                raise self._unconnected(error) from None
            return None

    def broken(self, error: BaseException) -> CallError:
        # In TLS 1.3 a server's verdict on the client's certificate comes after the handshake.
        if wants_certificate(error):
            return self._unconnected(error)
        return AmbiguousError(
            "connection_lost", f"the connection to {self.address} broke during the call"
        )

    def _unconnected(self, error: BaseException) -> CallError:
        if trouble := tls_trouble(error):
            if time.monotonic() > self._tls_made_at + 1:
                self._tls = None  # the files may since have been replaced
            return PermanentError("tls", f"{self.address}: {trouble}")
        if getattr(error, "errno", None) in _OUT_OF_SOCKETS:
            return Throttled("no_sockets", "the dispatcher is out of sockets; raise ulimit -n", 1)
        return Unreached("unreachable", f"nothing answers at {self.address}")

    def _follow(self, first: str, url: str, location: str) -> str:
        target = addresses.redirected(url, location)
        if not addresses.same_origin(self._url, target):
            raise PermanentError(
                "redirected",
                f"{self.address} redirects to another origin, {addresses.shown(target)[:200]}; "
                "if that is the agent, set its url to that origin",
            )
        if target.rstrip("/") == first.rstrip("/") and len(self._moved) < 16:
            self._moved[first] = target  # spares each later call the detour
        return target

    def _refusal(self, status: int, with_credentials: bool) -> PermanentError:
        code = "unauthorized" if status == 401 else "forbidden"
        return PermanentError(code, f"{self.address} {refusal(status, with_credentials)}")

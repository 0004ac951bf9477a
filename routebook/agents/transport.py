"""HTTP to one agent: credentials, TLS, redirects, and knowing whether a call has left."""

import asyncio
import errno
import select
import ssl
import time
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import aiohttp
from aiohttp.abc import AbstractStreamWriter
from yarl import URL

from routebook.agents import addresses
from routebook.agents.credentials import Credentials, SignIn
from routebook.agents.dialects import HttpRequest
from routebook.agents.errors import (
    AmbiguousError,
    CallError,
    NotSent,
    PermanentError,
    Throttled,
    Unreached,
)
from routebook.agents.session import proxy_for
from routebook.agents.tls import tls_advice, tls_context, wants_certificate
from routebook.schemas.agents import Access

MaySend = Callable[[], bool]  # called just before a request is sent; False stops it

_MAX_HOPS = 6
_REDIRECTS = (301, 302, 307, 308)
_OUT_OF_SOCKETS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS)
_PEER_CLOSED = getattr(select, "POLLRDHUP", 0)  # Linux only; a reset is reported everywhere
_LAST_WORDS_S = 0.01
_NO_CONNECTION = (
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.ClientHttpProxyError,
)


class _Body(aiohttp.BytesPayload):
    """A request's body, which can refuse to be written.

    Only its own refusal proves that the request did not leave. If aiohttp ever wrote the body
    without calling `write_with_length`, the request would therefore count as sent.
    """

    def __init__(self, data: bytes, may_send: MaySend | None) -> None:
        super().__init__(data, content_type="application/json")
        self._may_send = may_send
        self.withheld = False
        self.connection_was_closed = False

    async def write_with_length(
        self, writer: AbstractStreamWriter, content_length: int | None
    ) -> None:
        transport: Any = getattr(writer, "transport", False)  # undocumented, so it may go
        if transport is None or (transport and _is_closed(transport)):
            self.connection_was_closed = True
            await asyncio.sleep(_LAST_WORDS_S)  # lets a TLS alert be read, which says why
            raise ConnectionResetError(errno.ECONNRESET, "closed while idle")
        if not self.announce():
            self.withheld = True
            raise ConnectionAbortedError(errno.ECONNABORTED, "withheld")
        await super().write_with_length(writer, content_length)

    def announce(self) -> bool:
        """Tell the caller, once, that the request is leaving. Return whether it may."""
        may_send, self._may_send = self._may_send, None
        return may_send() if may_send else True


def _is_closed(transport: asyncio.Transport) -> bool:
    """Whether either side has closed. The kernel knows that sooner than a busy event loop does."""
    if transport.is_closing():
        return True
    poll = select.poll()
    poll.register(transport.get_extra_info("socket").fileno(), _PEER_CLOSED)
    return bool(poll.poll(0))


@lru_cache(maxsize=4096)
def _parsed(url: str) -> URL:
    # Escapes are sent as they were written: an AgentCore address holds an escaped ARN.
    return URL(url, encoded="%" in url and url.isascii() and url.isprintable() and " " not in url)


class Transport:
    """Sends requests to the origin of `url`, and nowhere else."""

    def __init__(self, session: aiohttp.ClientSession, url: str, access: Access) -> None:
        self._session = session
        self._url = url
        self._access = access
        self._proxy = proxy_for(url)
        self._private_tls = bool(access.ca_file or access.client_cert)
        self._tls: ssl.SSLContext | None = None
        self._tls_made_at = 0.0
        self._moved: dict[str, str] = {}
        self._credentials = Credentials(session, url, access)
        self.redactor = self._credentials.redactor
        self.address = addresses.shown(url)

    async def open(
        self, request: HttpRequest, may_send: MaySend | None = None
    ) -> aiohttp.ClientResponse:
        """Return the response once its headers are in. The caller closes it."""
        url, renewed = self._moved.get(request.url, request.url), False
        for _ in range(_MAX_HOPS):
            sign_in = await self._credentials.current()
            response = await self._start(url, request, sign_in, may_send)
            if response is None:
                continue
            # A 303 to a POST says that it has been carried out.
            moved = response.status in _REDIRECTS or (response.status == 303 and not request.body)
            if moved and "Location" in response.headers:
                response.close()
                url = self._redirect(request.url, url, response.headers["Location"])
            elif response.status in (401, 403):
                response.close()
                if renewed or not await self._credentials.renew(sign_in):
                    raise self._refusal(response.status, sign_in)
                renewed = True
            else:
                return response
        if response is None:
            raise Unreached("unreachable", f"{self.address} closes each connection at once")
        raise PermanentError(
            "redirected", f"{self.address} redirects in a loop; check the agent's address"
        )

    def broken(self, error: BaseException) -> CallError:
        """Classify an error on a connection that a request may have used."""
        # In TLS 1.3 a server's verdict on the client's certificate comes after the handshake.
        if wants_certificate(error):
            return self._unconnected(error)
        return AmbiguousError(
            "connection_lost", f"the connection to {self.address} broke during the call"
        )

    async def _start(
        self, url: str, request: HttpRequest, sign_in: SignIn, may_send: MaySend | None
    ) -> aiohttp.ClientResponse | None:
        """Send the request and return its response, or None if the connection had closed."""
        body = None if request.body is None else _Body(request.body, may_send)
        method = "POST" if body else "GET"
        headers = request.headers | sign_in.headers if sign_in.headers else request.headers
        options: dict[str, Any] = {}
        if self._private_tls:
            if not self._tls:
                self._tls, self._tls_made_at = tls_context(self._access), time.monotonic()
            options["ssl"] = self._tls
        try:
            target = _parsed(url)
            if sign_in.signer:
                headers = headers | sign_in.signer(method, str(target), request.body or b"")
            response = await self._session.request(
                method,
                target,
                data=body,
                headers=headers,
                proxy=self._proxy,
                allow_redirects=False,
                **options,
            )
        except _NO_CONNECTION as error:
            raise self._unconnected(error) from None
        except (aiohttp.ClientError, OSError, ValueError, OverflowError) as error:
            if body and body.withheld:
                raise NotSent("withheld", "the call was withheld") from None
            if body and body.connection_was_closed and not wants_certificate(error):
                return None
            if isinstance(error, ValueError | OverflowError) and not isinstance(error, OSError):
                advice = "write it like http://localhost:9000"
                raise PermanentError(
                    "bad_address", f"{self.address} is not an agent's address; {advice}"
                ) from None
            if body:
                body.announce()
            raise self.broken(error) from None
        if body:
            body.announce()
        return response

    def _unconnected(self, error: BaseException) -> CallError:
        address = self.address
        if advice := tls_advice(error):
            if time.monotonic() > self._tls_made_at + 1:
                self._tls = None  # the files may since have been replaced
            return PermanentError("tls", f"{address}: {advice}")
        if getattr(error, "errno", None) in _OUT_OF_SOCKETS:
            return Throttled("no_sockets", "the dispatcher is out of sockets; raise ulimit -n", 1)
        if self._proxy:
            proxy = addresses.shown(self._proxy)
            cause = f"{address} cannot be reached through the proxy {proxy}; check it, or NO_PROXY"
        elif isinstance(error, aiohttp.ClientConnectorDNSError):
            cause = f"the host of {address} is not known; check its spelling"
        else:
            cause = (
                f"nothing is listening at {address}; start the agent, or check the host and port"
            )
        return Unreached("unreachable", cause)

    def _redirect(self, first: str, url: str, location: str) -> str:
        target = addresses.redirected(url, location)
        if not addresses.same_origin(self._url, target):
            raise PermanentError(
                "redirected",
                f"{self.address} redirects to another origin, {addresses.shown(target)[:200]}; "
                "if that is the agent, set its url to that origin",
            )
        if target.rstrip("/") == first.rstrip("/") and len(self._moved) < 16:
            self._moved[first] = target  # later calls go there directly
        return target

    def _refusal(self, status: int, sign_in: SignIn) -> PermanentError:
        if sign_in.secrets:
            advice = (
                "it refuses the credentials; check that they are current and meant for this agent"
            )
        else:
            advice = "it wants credentials; set token_env, token_file, headers_env, oauth or cloud"
        code = "unauthorized" if status == 401 else "forbidden"
        return PermanentError(code, f"{self.address} answered HTTP {status}: {advice}")

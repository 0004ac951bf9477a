"""The pool of connections that all agents' calls share."""

import asyncio
import socket
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
from aiohttp.connector import Connection

from routebook.schemas.hosts import is_loopback

_CONNECT_S = 5
# How long an idle connection is kept. This is below any common server's limit: a call sent while
# the server closes the connection cannot be told from one that ran.
_IDLE_S = 1
_CONNECTS_AT_ONCE = 64  # to one host; the usual listen backlog is 128


def open_session() -> aiohttp.ClientSession:
    """Open the HTTP session that all agents share. It keeps no cookies and has no read timeout."""
    return aiohttp.ClientSession(
        connector=_Connector(limit=0, keepalive_timeout=_IDLE_S, socket_factory=_socket),
        response_class=_Response,
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(connect=_CONNECT_S),
        headers={"User-Agent": "routebook"},
    )


def proxy_for(url: str) -> str | None:
    """Return the proxy that the environment names for a URL. Loopback is always called directly.

    aiohttp's `trust_env` would look this up in a thread for every request, and read `.netrc` too.
    """
    parts, proxies = urlsplit(url), getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or is_loopback(parts.hostname or "") or proxy_bypass(parts.netloc):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """Make a socket with TCP keep-alive, which tells a silent stream from a vanished host."""
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3)):
        if option := getattr(socket, name, None):
            made.setsockopt(socket.IPPROTO_TCP, option, value)
    return made


class _Response(aiohttp.ClientResponse):
    """Keeps a connection from being used again after a server error.

    After a crash in a handler, some servers close the connection without saying so. A call that
    crossed that closing could not be told from one that ran.
    """

    async def start(self, connection: Connection) -> aiohttp.ClientResponse:
        protocol, transport = connection.protocol, connection.transport
        await super().start(connection)
        if self.status >= 500 and protocol is not None and transport is not None:
            if self.connection:  # the body has yet to be read
                protocol.force_close()
            else:
                transport.close()
        return self


@dataclass
class _HostSlots:
    slots: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_CONNECTS_AT_ONCE))
    timeouts: int = 0


class _Connector(aiohttp.TCPConnector):
    """Paces new connections: a burst overflows an agent's backlog, which looks like an outage."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._hosts: defaultdict[object, _HostSlots] = defaultdict(_HostSlots)

    async def connect(self, req: aiohttp.ClientRequest, *args: Any, **kwargs: Any) -> Connection:
        host = self._hosts[req.url.raw_host, req.url.port]
        timeouts = host.timeouts
        async with host.slots:
            # After one timeout, fail every queued connection, or each group would time out in turn.
            if host.timeouts != timeouts:
                raise TimeoutError
            try:
                return await super().connect(req, *args, **kwargs)
            except TimeoutError:
                host.timeouts += 1
                raise

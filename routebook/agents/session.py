"""The pool of connections that all agents' calls share."""

import asyncio
import socket
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import aiohttp
from aiohttp.connector import Connection

_CONNECT_S = 5
# Shorter than any common server's own limit: a call that crosses the server's closing of an idle
# connection cannot be told from one that ran.
_IDLE_S = 1
_DIALS_AT_ONCE = 64  # to one host; the usual listen backlog is 128


def open_session() -> aiohttp.ClientSession:
    """One session serves all agents. It has no cookies, no proxies and no read time-out."""
    return aiohttp.ClientSession(
        connector=_Connector(limit=0, keepalive_timeout=_IDLE_S, socket_factory=_socket),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(connect=_CONNECT_S),
        headers={"User-Agent": "routebook"},
    )


def _socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """A stream may be silent for an hour; only TCP's probes tell that from a vanished host."""
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3)):
        if option := getattr(socket, name, None):
            made.setsockopt(socket.IPPROTO_TCP, option, value)
    return made


@dataclass
class _Line:
    turns: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_DIALS_AT_ONCE))
    timeouts: int = 0


class _Connector(aiohttp.TCPConnector):
    """Paces new connections: a burst overflows an agent's backlog, which looks like an outage."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._lines: defaultdict[object, _Line] = defaultdict(_Line)

    async def connect(self, req: aiohttp.ClientRequest, *args: Any, **kwargs: Any) -> Connection:
        line = self._lines[req.url.raw_host, req.url.port]
        timeouts = line.timeouts
        async with line.turns:
            # Else a host that never answers would keep the whole line waiting, a few at a time.
            if line.timeouts != timeouts:
                raise TimeoutError
            try:
                return await super().connect(req, *args, **kwargs)
            except TimeoutError:
                line.timeouts += 1
                raise

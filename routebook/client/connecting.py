"""`routebook.connect`."""

import asyncio
import os
import threading
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TypeVar

from routebook.broker.connection import DEFAULT_URL, NatsSettings
from routebook.client.asynchronous import Client, open_client
from routebook.client.blocking import BlockingClient
from routebook.schemas.subjects import DEFAULT_NAMESPACE

T = TypeVar("T")


class Connection:
    """Gives a Client to `async with`, and a BlockingClient to `with`."""

    def __init__(self, settings: NatsSettings) -> None:
        self.settings = settings
        # Tasks and threads may share a Connection, and each must close the client that it opened.
        self._stacks: dict[AsyncExitStack, object] = {}  # with the task that opened it
        self._blocking_clients: dict[BlockingClient, object] = {}  # with the thread

    def blocking(self) -> BlockingClient:
        """Return a client that stays open across a notebook's cells. End it with `close()`."""
        return BlockingClient(self.settings)

    async def __aenter__(self) -> Client:
        stack = AsyncExitStack()
        client = await stack.enter_async_context(open_client(self.settings))
        self._stacks[stack] = asyncio.current_task()
        return client

    async def __aexit__(self, *_: object) -> None:
        await _pop_latest(self._stacks, asyncio.current_task()).aclose()

    def __enter__(self) -> BlockingClient:
        self._blocking_clients[client := self.blocking()] = threading.current_thread()
        return client

    def __exit__(self, *_: object) -> None:
        _pop_latest(self._blocking_clients, threading.current_thread()).close()


def _pop_latest(opened: dict[T, object], opener: object) -> T:
    """Remove and return the last entry of `opener`, or the last of all if it has none."""
    entries = opened.copy()  # another thread may add one
    latest = [each for each in entries if entries[each] is opener] or list(entries)
    del opened[latest[-1]]
    return latest[-1]


def connect(
    url: str | None = None,
    *,
    namespace: str | None = None,
    credentials: str | Path | None = None,
    token: str | None = None,
    user: str | None = None,
    password: str | None = None,
    tls_ca: str | Path | None = None,
    tls_cert: str | Path | None = None,
    tls_key: str | Path | None = None,
    js_domain: str | None = None,
) -> Connection:
    """Connect to a Routebook, as `async with routebook.connect(url) as book` or a plain `with`.

    Without a URL, missing options come from the environment variables that the commands read. With
    no credentials, it signs in to your own running `routebook up` as its owner.
    """
    # The environment's credentials are meant for the environment's server, and go to no other.
    variable = ({} if url else os.environ).get
    return Connection(
        NatsSettings(
            url=url or variable("NATS_URL") or DEFAULT_URL,
            namespace=namespace or variable("ROUTEBOOK_NAMESPACE") or DEFAULT_NAMESPACE,
            creds=credentials or variable("NATS_CREDS"),
            token=token or variable("NATS_TOKEN"),
            user=user or variable("NATS_USER"),
            password=password or variable("NATS_PASSWORD"),
            tls_ca=tls_ca or variable("NATS_CA"),
            tls_cert=tls_cert or variable("NATS_CERT"),
            tls_key=tls_key or variable("NATS_KEY"),
            js_domain=js_domain or variable("NATS_JS_DOMAIN"),
        )
    )

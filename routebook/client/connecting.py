"""`routebook.connect`."""

import os
from contextlib import AsyncExitStack
from pathlib import Path

from routebook.broker.connection import DEFAULT_URL, NatsSettings
from routebook.client.asynchronous import Client, open_client
from routebook.client.blocking import BlockingClient
from routebook.schemas.subjects import DEFAULT_NAMESPACE


class Connection:
    """Gives a Client to `async with`, and a BlockingClient to `with`."""

    def __init__(self, settings: NatsSettings) -> None:
        self.settings = settings
        self._clients: list[AsyncExitStack] = []
        self._blocking_clients: list[BlockingClient] = []

    def blocking(self) -> BlockingClient:
        """Return a client that stays open across a notebook's cells. End it with `close()`."""
        return BlockingClient(self.settings)

    async def __aenter__(self) -> Client:
        stack = AsyncExitStack()
        client = await stack.enter_async_context(open_client(self.settings))
        self._clients.append(stack)
        return client

    async def __aexit__(self, *_: object) -> None:
        await self._clients.pop().aclose()

    def __enter__(self) -> BlockingClient:
        self._blocking_clients.append(client := self.blocking())
        return client

    def __exit__(self, *_: object) -> None:
        self._blocking_clients.pop().close()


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

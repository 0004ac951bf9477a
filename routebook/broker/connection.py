"""Connects to NATS: the address, the credentials and TLS."""

import asyncio
import logging
import re
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import nats.errors
from nats.aio.client import Client, RawCredentials

from routebook.broker.bus import Bus
from routebook.broker.owner import find_password, listening_host
from routebook.schemas.errors import InvalidInput, Unreachable
from routebook.schemas.hosts import join_host
from routebook.schemas.subjects import DEFAULT_NAMESPACE, SERVICE_USER, Names

DEFAULT_PORT = 4222
DEFAULT_URL = f"nats://127.0.0.1:{DEFAULT_PORT}"

_FIXES = {
    "uthoriz": "check the NATS credentials",
    "CERTIFICATE_VERIFY": "check the host's name, and name a private CA with --tls-ca",
    "secure connection": "TLS was asked for, and the server does not offer it",
}
_CREDENTIALS = (
    r"(?s)BEGIN NATS USER JWT-+\s+(\w\S*)\s.*BEGIN USER NKEY SEED-+\s+(SUA[A-Z2-7]{55})\b"
)

logger = logging.getLogger("routebook")


@dataclass(frozen=True)
class NatsSettings:
    url: str = field(default=DEFAULT_URL, repr=False)  # several may be joined with commas
    namespace: str = DEFAULT_NAMESPACE
    creds: Path | str | None = None
    token: str | None = field(default=None, repr=False)
    user: str | None = None
    password: str | None = field(default=None, repr=False)
    tls_ca: Path | str | None = None
    tls_cert: Path | str | None = None
    tls_key: Path | str | None = None
    js_domain: str | None = None  # the JetStream domain, when connecting through a leaf node

    @property
    def servers(self) -> list[str]:
        return [url.strip() for url in self.url.split(",")]

    @property
    def address(self) -> str:
        """The URL without its credentials, for messages."""
        return ",".join(re.sub(r"(^\w+://|^).*@", r"\1", url) for url in self.servers)

    def tls(self) -> ssl.SSLContext | None:
        if not (self.tls_ca or self.tls_cert or self.url.startswith("tls://")):
            return None
        try:
            context = ssl.create_default_context(cafile=self.tls_ca)
            if self.tls_cert:
                context.load_cert_chain(self.tls_cert, self.tls_key)
        except OSError as error:
            files = ", ".join(str(f) for f in (self.tls_ca, self.tls_cert, self.tls_key) if f)
            raise InvalidInput(
                f"cannot load the TLS files {files}: {error}; name PEM files, in UTF-8 and with "
                "their lines as they were issued. An encrypted key needs a terminal"
            ) from error
        return context


def _address_without_sign_in(settings: NatsSettings) -> tuple[str, int] | None:
    """The server's host and port, if the settings name one server and do not say how to sign in."""
    url = settings.url.strip()
    signs_in = settings.creds or settings.token or settings.user or settings.password or "@" in url
    if signs_in or settings.tls() or len(settings.servers) > 1 or url.startswith("ws"):
        return None
    parts = urlsplit(url if "://" in url else f"nats://{url}")
    return listening_host(parts.hostname or ""), parts.port or DEFAULT_PORT


def _check_url(url: str) -> None:
    """Refuse a malformed URL without repeating it, since any part of it may be a password."""
    with suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"nats://{url}")
        known = parts.scheme in ("nats", "tls", "ws", "wss")
        stray_at = url.count("@") > parts.netloc.count("@")
        if known and parts.hostname and parts.port != 0 and not stray_at:
            return
    raise InvalidInput(
        f"the NATS URL cannot be read; use one such as {DEFAULT_URL}. A password or a token with "
        "any of / ? # , [ ] goes in NATS_PASSWORD or NATS_TOKEN, and not in the URL"
    )


def _read_credentials(file: Path) -> str:
    """Return a file's JWT and seed in the one layout on which nats-py does not crash or loop."""
    try:
        text = file.read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise InvalidInput(f"cannot read the NATS credentials {file}: {error.strerror}") from None
    if not (found := re.search(_CREDENTIALS, text)):
        raise InvalidInput(
            f"{file} is not a NATS credentials file: it needs a user's JWT and seed, "
            "as nsc writes them, in UTF-8"
        )
    return (
        f"-----BEGIN NATS USER JWT-----\n{found[1]}\n-----BEGIN USER NKEY SEED-----\n{found[2]}\n"
    )


class _CredentialsFile(RawCredentials):
    """Credentials that are read again for each connection, since the file may be renewed."""

    def __init__(self, file: Path) -> None:
        self._file, self._text = file, _read_credentials(file)

    @property
    def data(self) -> str:  # type: ignore[override]
        with suppress(InvalidInput):  # the file is being replaced
            self._text = _read_credentials(self._file)
        return self._text

    def __repr__(self) -> str:
        return f"<credentials in {self._file}>"

    __str__ = __repr__


class ConnectionSetup:
    """One connection's options, and the callbacks that tie it to its Bus."""

    def __init__(self, settings: NatsSettings) -> None:
        self.settings = settings
        self.names = Names(settings.namespace)
        self.bus: Bus | None = None
        self._last_error: Exception | None = None
        for url in settings.servers:
            _check_url(url)
        if settings.js_domain and not re.fullmatch(r"[^\s.*>]{1,255}", settings.js_domain):
            raise InvalidInput(
                f"the JetStream domain is {settings.js_domain!r}; use the name that the server's "
                "configuration gives, which has no space, dot, * or >"
            )
        self._credentials = _CredentialsFile(Path(settings.creds)) if settings.creds else None
        # Without credentials, sign in to this user's own `routebook up` if it has this address.
        self._local = _address_without_sign_in(settings)
        if self._local and (password := find_password(*self._local)):
            url = f"nats://{SERVICE_USER}:{quote(password, safe='')}@{join_host(*self._local)}"
            self.settings = replace(settings, url=url)
        else:
            self._local = None

    def options(self) -> dict[str, Any]:
        """Return the connection options that nats-py and FastStream both take."""
        return {
            "servers": self.settings.servers,
            "name": "routebook",
            "token": self.settings.token,
            "user_credentials": self._credentials,
            "error_cb": self._on_error,
            "reconnected_cb": self._on_reconnect,
            "connect_timeout": 2,
            # The first connection fails at once; `attach` makes the later ones go on for ever.
            "max_reconnect_attempts": 1,
            "reconnect_time_wait": 0,
            "ping_interval": 2,
            "max_outstanding_pings": 3,
            "pending_size": 64 * 1024 * 1024,
        }

    async def attach(self, connection: Client) -> Bus:
        connection.options.update(max_reconnect_attempts=-1, reconnect_time_wait=0.25)
        # Look the password up again: another server may have the port.
        if local_address := self._local:
            connection.options.update(
                user=SERVICE_USER, password=lambda: find_password(*local_address) or "unknown"
            )
        self.bus = Bus(connection, self.names, self.settings.js_domain)
        await self.bus.open()
        return self.bus

    def failure(self, error: Exception) -> Unreachable:
        cause = str(self._last_error or error).removeprefix("nats: ").strip("'") or "no answer"
        fix = "is `routebook up` running?"
        if self.settings.tls() and not self.settings.tls_cert:  # such a server just hangs up
            fix = "is it running, and does it want a TLS client certificate (--tls-cert)?"
        fix = next((better for fragment, better in _FIXES.items() if fragment in cause), fix)
        return Unreachable(f"cannot reach NATS at {self.settings.address} ({cause}); {fix}")

    async def _on_error(self, error: Exception) -> None:
        if "uthoriz" not in str(self._last_error):  # keep this cause; a later try may just be reset
            self._last_error = error
        denied = re.search(r'(?i)permissions violation for \w+ to "([^"]*)"', str(error))
        if self.bus and denied:
            self.bus.deny(denied[1])
        logger.debug("NATS reported %s", type(error).__name__)

    async def _on_reconnect(self) -> None:
        if self.bus:
            self.bus.reconnects += 1


@asynccontextmanager
async def open_bus(settings: NatsSettings) -> AsyncIterator[Bus]:
    setup, connection = ConnectionSetup(settings), Client()
    try:
        await connection.connect(
            **setup.options(), user=settings.user, password=settings.password, tls=settings.tls()
        )
    except (nats.errors.Error, OSError) as error:
        raise setup.failure(error) from None
    try:
        yield await setup.attach(connection)
    finally:
        await close_connection(connection)


async def close_connection(connection: Client) -> None:
    # Just after the server has gone, nats-py raises a cancellation that nobody asked for.
    await asyncio.gather(connection.close(), return_exceptions=True)

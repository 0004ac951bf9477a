"""Where the web server listens, and which host names it answers to."""

import ipaddress
import os
import socket
from collections.abc import Iterable
from dataclasses import dataclass, field

from routebook.agents.http_server import listen, split_host
from routebook.schemas.access import User
from routebook.schemas.errors import InvalidInput
from routebook.schemas.hosts import LOOPBACK, is_loopback, join_host

TOKEN_VARIABLE = "ROUTEBOOK_HTTP_TOKEN"
HOSTS_VARIABLE = "ROUTEBOOK_HTTP_HOSTS"
DEFAULT_ADDRESS = "127.0.0.1:8080"


@dataclass(frozen=True)
class HttpSettings:
    host: str = LOOPBACK
    port: int = 0  # 0 takes a free one
    token: str | None = field(default=None, repr=False)
    extra_hosts: frozenset[str] = frozenset()
    users: tuple[User, ...] = ()  # each has a token of its own

    @property
    def needs_token(self) -> bool:
        return bool(self.token or self.users)

    @classmethod
    def read(cls, address: str, users: Iterable[User] = ()) -> "HttpSettings":
        """Read `HOST:PORT`, `:PORT` or `PORT`, and the environment."""
        host, port = split_host(f":{address}" if address.isdecimal() else address)
        if port is None:
            raise InvalidInput(f"--http is {address!r}; use HOST:PORT, such as {DEFAULT_ADDRESS}")
        token = os.environ.get(TOKEN_VARIABLE, "").strip()
        if not (token.isascii() and token.isprintable()):
            raise InvalidInput(f"{TOKEN_VARIABLE} must be printable ASCII, to fit in a header")
        listed = os.environ.get(HOSTS_VARIABLE, "").replace(",", " ").split()
        extra = frozenset(split_host(name)[0] for name in listed)
        if "" in extra or any("*" in name for name in extra):
            raise InvalidInput(f"{HOSTS_VARIABLE} must list whole host names, with commas between")
        return cls(host or LOOPBACK, port, token or None, extra, tuple(users))

    def answers_to(self, host: str) -> bool:
        """Whether a request's Host header may name this host. This stops DNS rebinding."""
        if host in ("localhost", self.host) or host in self.extra_hosts:
            return True
        try:
            return ipaddress.ip_address(host).is_loopback or self.needs_token
        except ValueError:
            return False


def open_port(settings: HttpSettings) -> socket.socket:
    """Return the listening socket. Without a token, it must be on a loopback address."""
    if not (settings.needs_token or _is_local(settings.host)):
        raise InvalidInput(
            f"other machines can reach {join_host(settings.host, settings.port)}, so it needs a "
            f"token: set {TOKEN_VARIABLE} to a long random string, give --access FILE, "
            f"or use --http {LOOPBACK}:{settings.port}"
        )
    return listen(settings.host, settings.port, "give another --http")


def _is_local(host: str) -> bool:
    try:
        return all(is_loopback(str(found[4][0])) for found in socket.getaddrinfo(host, None))
    except (OSError, UnicodeError) as error:
        raise InvalidInput(f"cannot serve HTTP on {host}: {error}; give another --http") from None

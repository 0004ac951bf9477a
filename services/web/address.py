"""Where the host listens, and who may call it."""

import errno
import ipaddress
import os
import socket
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from routebook.schemas.errors import InvalidInput
from routebook.schemas.hosts import LOOPBACK, join_host

TOKEN_VARIABLE = "ROUTEBOOK_HTTP_TOKEN"
HOSTS_VARIABLE = "ROUTEBOOK_HTTP_HOSTS"
DEFAULT_ADDRESS = "127.0.0.1:8080"


@dataclass(frozen=True)
class HttpSettings:
    host: str = LOOPBACK
    port: int = 0  # 0 takes a free one
    token: str | None = field(default=None, repr=False)
    further_hosts: frozenset[str] = frozenset()

    @classmethod
    def read(cls, address: str) -> "HttpSettings":
        """From `HOST:PORT`, `:PORT` or `PORT`, and the environment."""
        host, port = split_host(f":{address}" if address.isdecimal() else address)
        if port is None:
            raise InvalidInput(f"--http is {address!r}; use HOST:PORT, such as {DEFAULT_ADDRESS}")
        token = os.environ.get(TOKEN_VARIABLE, "").strip()
        if not (token.isascii() and token.isprintable()):
            raise InvalidInput(f"{TOKEN_VARIABLE} must be printable ASCII, to fit in a header")
        listed = os.environ.get(HOSTS_VARIABLE, "").replace(",", " ").split()
        further = frozenset(split_host(name)[0] for name in listed)
        if "" in further or any("*" in name for name in further):
            raise InvalidInput(f"{HOSTS_VARIABLE} must list whole host names, with commas between")
        return cls(host or LOOPBACK, port, token or None, further)

    def answers_to(self, host: str) -> bool:
        """Another site can point a name of its own at this server, but never a bare address."""
        if host in ("localhost", self.host) or host in self.further_hosts:
            return True
        try:
            return ipaddress.ip_address(host).is_loopback or self.token is not None
        except ValueError:
            return False


def split_host(text: str) -> tuple[str, int | None]:
    """The lower-case host and the port. Both are empty where the text is something else."""
    try:
        parts = urlsplit("//" + text.removeprefix("http://").removeprefix("https://"))
        if parts.path not in ("", "/") or parts.query or parts.fragment or "@" in text:
            return "", None
        return parts.hostname or "", parts.port
    except ValueError:
        return "", None


def listen(settings: HttpSettings) -> socket.socket:
    where = join_host(settings.host, settings.port)
    try:
        found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        if not (settings.token or ipaddress.ip_address(address[0]).is_loopback):
            raise InvalidInput(
                f"other machines can reach {where}, so it needs a token: set {TOKEN_VARIABLE} "
                f"to a long random string, or use --http {LOOPBACK}:{settings.port}"
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        busy = isinstance(error, OSError) and error.errno == errno.EADDRINUSE
        cause = "the port is in use" if busy else str(error)
        raise InvalidInput(f"cannot serve HTTP on {where}: {cause}; give another --http") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener

"""The password with which the owner of a local `routebook up` signs in, with no option given.

`up` writes it to a private file, named after the server's address, and locks the file while it
runs. A file that is not locked is not used, so the password never goes to whichever server takes
that port next.
"""

import fcntl
import getpass
import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from routebook.schemas.hosts import LOOPBACK
from routebook.schemas.limits import NAME_CHARS


def declared_name(by: str | None = None) -> str:
    """Return the name to log a change under: `by` if given, else this user's name on the system."""
    with suppress(KeyError, OSError):  # a container's user may have no name
        return getpass.getuser()[:NAME_CHARS] if by is None else by
    return ""


def password_folder() -> Path:
    return Path(os.path.expanduser("~/.routebook/servers"))  # noqa: PTH111, it must never raise


def password_file(host: str, port: int) -> Path:
    # Machines may share a home folder.
    return password_folder() / f"{socket.gethostname()}_{host}_{port}"


@contextmanager
def sharing_password(host: str, port: int, password: str) -> Iterator[None]:
    """Let this user's programs find the password of the server that listens at this address."""
    file = password_file(host, port)
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, draft_name = tempfile.mkstemp(dir=file.parent)
    with os.fdopen(descriptor, "w") as draft:
        fcntl.flock(draft, fcntl.LOCK_EX)
        print(password, end="", file=draft, flush=True)
        Path(draft_name).replace(file)
        try:
            yield
        finally:
            file.unlink(missing_ok=True)


def find_password(host: str, port: int) -> str | None:
    """Return the password if this user's `routebook up` is running at this address, else None."""
    with suppress(OSError), password_file(host, port).open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return file.read()
    return None


def listening_host(host: str) -> str:
    """Return the one loopback address for a local host name, or else the name unchanged.

    `localhost` also stands for ::1, where another program could listen on the same port.
    """
    return LOOPBACK if host in ("localhost", "0.0.0.0") else "::1" if host == "::" else host

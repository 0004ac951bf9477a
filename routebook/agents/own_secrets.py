"""Routebook's own keys and passwords, which no configuration may send to an agent.

Besides the files' places, their contents are compared, which also catches a hard link, a copy, an
environment variable and /proc/self/environ.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from routebook.schemas.errors import InvalidConfig
from routebook.schemas.limits import KIB, MIB

REFUSAL = "belongs with Routebook's own keys and passwords; keep a separate secret elsewhere"

_DISTINCTIVE_CHARS = 16  # a shorter secret may be part of another by chance

_protected: list[tuple[list[Path], list[str]]] = []  # (folders, values)


@contextmanager
def protecting(folders: Iterable[Path], values: Iterable[str] = ()) -> Iterator[None]:
    """Within the block, treat these values and the files in these folders as our own secrets."""
    entry = ([Path(os.path.realpath(folder)) for folder in folders], list(values))
    _protected.append(entry)
    try:
        yield
    finally:
        _protected.remove(entry)


def holds_own_secret(text: str) -> bool:
    text = text.strip()
    return any(
        secret in text if len(secret) >= _DISTINCTIVE_CHARS else secret == text
        for secret in _own_secrets()
    )


def names_own_secret(name: str) -> bool:
    """Whether `name`, as an environment variable or as a path, leads to one of our secrets."""
    if not name.isprintable():
        return False
    if name in os.environ:
        return holds_own_secret(os.environ[name])
    path = Path(os.path.realpath(name))
    inside = any(path.is_relative_to(each) for folders, _ in _protected for each in folders)
    with suppress(OSError):
        if Path(name).is_absolute() or path.is_file():
            return inside or _is_key_folder(path.parent) or holds_own_secret(_start_of(path, MIB))
    return False


def check_names(owner: str, settings: object) -> None:
    """Refuse settings, such as an agent's `Access`, in which any value names one of our secrets."""
    values = [msgspec.to_builtins(settings)]
    while values:
        if isinstance(value := values.pop(), dict | list | tuple):
            values += value.values() if isinstance(value, dict) else value
        elif isinstance(value, str) and names_own_secret(value):
            raise InvalidConfig(f"{owner} names {value}, which {REFUSAL}")


def _is_key_folder(folder: Path) -> bool:
    """Whether a folder looks like a key folder. A standalone dispatcher is not told its path."""
    return (folder / "secret").is_file() and any(folder.glob("signing-" + "[0-9a-f]" * 16))


def _own_secrets() -> list[str]:
    secrets = []
    for folders, values in _protected:
        secrets += values
        secrets += [_start_of(file, KIB) for folder in folders for file in folder.glob("*")]
    return [secret for secret in secrets if secret]


def _start_of(file: Path, size_bytes: int) -> str:
    with suppress(OSError):
        if file.is_file():
            with file.open("rb") as opened:
                return opened.read(size_bytes).decode("utf-8-sig", errors="replace").strip()
    return ""

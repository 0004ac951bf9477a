"""Checks an output file's path, and writes the file so that it appears whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from routebook.schemas.errors import InvalidInput


def refuse_hyphen(path: Path) -> None:
    """Refuse "-": whoever types it expects standard output, and would get a file of that name."""
    if str(path) == "-":
        raise InvalidInput("this command cannot write to standard output; name a file")


def check_folder(path: Path) -> None:
    if not path.parent.is_dir():
        raise InvalidInput(f"cannot write {path}: the folder {path.parent} does not exist")


def check_replaceable(path: Path, start: bytes, kind: str) -> None:
    """Refuse a path that holds anything but an empty file, or one that begins with `start`."""
    check_folder(path)
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(start)) in (b"", start):
                return
    if path.exists():
        raise InvalidInput(f"{path} exists and is not {kind}; choose another name")


@contextmanager
def draft_of(path: Path, mode: int) -> Iterator[Path]:
    """Yield an empty file, which replaces `path` unless the block raises."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".routebook-") as folder:
        draft = Path(folder, "draft")
        draft.touch(mode)
        yield draft
        with draft.open("rb") as written:
            os.fsync(written.fileno())
        draft.replace(path)

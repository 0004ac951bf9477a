"""Where an archive's files are: a folder, or a prefix in S3. Every call blocks."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, Protocol

from routebook.schemas.errors import InvalidInput, Refused

OVERRIDE = "ROUTEBOOK_ARCHIVE"


class ArchiveUnreachable(Refused):
    def __init__(self, url: str, cause: object) -> None:
        super().__init__(f"the archive {url} cannot be reached ({cause})")


class Location(Protocol):
    """Where an archive's files are kept. Each method may raise `ArchiveUnreachable`."""

    url: str

    def create(self) -> None: ...

    def sizes(self) -> dict[str, int]:
        """Return the size of each file, by its name."""

    def open(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """Open a file for reading, or raise `FileNotFoundError`."""

    def put(self, name: str, file: IO[bytes]) -> None:
        """Store the file durably, whole or not at all. No earlier version of it is left."""

    def delete(self, name: str) -> None: ...


def open_location(given: str | Path) -> Location:
    text = str(given)
    if text.lower().startswith("s3:/"):  # a Path has lost one of the two slashes
        from routebook.store.archive.s3 import S3Prefix

        return S3Prefix(text[3:].strip("/"))
    if not text.strip() or "://" in text or "\0" in text:
        raise InvalidInput(f"the archive is {text!r}; use a folder, or s3://BUCKET/PREFIX")
    return Folder(Path(text).expanduser().resolve())


def logged_location(url: str) -> Location:
    """Return the location that the log names, unless this machine has the archive elsewhere."""
    return open_location(os.environ.get(OVERRIDE) or url)


class Folder:
    def __init__(self, path: Path) -> None:
        self._path, self.url = path, str(path)

    def create(self) -> None:
        with self._reaching():
            made = [each for each in (self._path, *self._path.parents) if not each.exists()]
            self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
            for each in made:
                _sync(each.parent)

    def sizes(self) -> dict[str, int]:
        with self._reaching(), os.scandir(self._path) as entries:
            return {each.name: each.stat().st_size for each in entries if each.is_file()}

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        with self._reaching():
            self._path.stat()  # a folder that is not mounted has not lost its files
            file = (self._path / name).open("rb") if (self._path / name).exists() else None
        if not file:
            raise FileNotFoundError(name)
        with file:
            yield file

    def put(self, name: str, file: IO[bytes]) -> None:
        draft = self._path / f"{name}.{secrets.token_hex(4)}.draft"
        with self._reaching():
            try:
                draft.touch(self._path.stat().st_mode & 0o660)  # never readable by everyone
                with draft.open("wb") as copy:
                    shutil.copyfileobj(file, copy)
                    copy.flush()
                    os.fsync(copy.fileno())
                draft.replace(self._path / name)
            finally:
                draft.unlink(missing_ok=True)
            _sync(self._path)

    def delete(self, name: str) -> None:
        with self._reaching():
            (self._path / name).unlink(missing_ok=True)
            _sync(self._path)

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ArchiveUnreachable(self.url, error.strerror) from None


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

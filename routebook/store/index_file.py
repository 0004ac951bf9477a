"""The SQLite file under the task index: held by one process, and watched for outside changes."""

import itertools
import logging
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from routebook.schemas.errors import RoutebookError

# The file is a cache that is checked when it is opened, so no write waits for the disk.
_SETTINGS = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = OFF;
PRAGMA cache_size = -16000;
PRAGMA wal_autocheckpoint = 4000;
BEGIN EXCLUSIVE; COMMIT;
"""
_CANNOT_WRITE = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE)

Statements = Iterable[tuple[str, Iterable[Sequence[object]]]]  # each with its rows of parameters

logger = logging.getLogger("routebook")


class IndexLost(RoutebookError):
    """The index can no longer be trusted. Close it, and open it again to rebuild it."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"the task index {cause}, and is being rebuilt from the log")


class IndexFile:
    """An open database. Without a path, or if that cannot be written, it is a temporary one.

    If another process holds `path`, the first free one of `NAME.2.sqlite`, ... is used.
    """

    def __init__(self, path: Path | None) -> None:
        self.path: Path | None = None
        self.is_disk_full = False
        self._loss = ""
        try:
            self._db = self._open_first_free(path) if path else _connect("")
        except (OSError, sqlite3.Error) as error:
            logger.warning("cannot write %s (%s); the task index is not kept", path, error)
            self._db = _connect("")
        self._as_written = self._file_stats()

    def _open_first_free(self, path: Path) -> sqlite3.Connection:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        numbered = (path.with_suffix(f".{n}{path.suffix}") for n in itertools.count(2))
        while True:
            try:
                db, self.path = _connect(path), path
                return db
            except sqlite3.Error as error:
                if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                    path = next(numbered)
                    continue
            _delete(path)
            db, self.path = _connect(path), path
            return db

    def read(self, query: str, *parameters: object) -> list[Any]:
        """Return all rows of a query. Raises `IndexLost`."""
        try:
            return self._db.execute(query, parameters).fetchall()
        except sqlite3.Error as error:
            raise self.lost(f"cannot be read ({error})") from None

    def create(self, schema: str) -> None:
        """Make the tables of an empty file. Raises `IndexLost`."""
        with self._writing():
            self._db.executescript(schema)

    def write(self, statements: Statements) -> None:
        """Run the statements as one transaction. Raises `IndexLost`."""
        with self._writing(), self._db:
            self._db.execute("BEGIN")
            for statement, rows in statements:
                self._db.executemany(statement, rows)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        self.check()
        try:
            yield
        except sqlite3.Error as error:
            self.is_disk_full = getattr(error, "sqlite_errorcode", 0) in _CANNOT_WRITE
            raise self.lost(f"cannot be written ({error})") from None
        self._as_written = self._file_stats()

    def check(self) -> None:
        """Raise `IndexLost` if a query has failed, or something else has changed the file."""
        if self._loss or self._file_stats() != self._as_written:
            raise self.lost("was deleted or changed by another program")

    def discard(self) -> None:
        """Close the file and delete it, unless another has taken its place."""
        now, then = self._file_stats(), self._as_written
        if self.path and now[0][:1] == then[0][:1]:
            _delete(self.path)
        self._release()

    def close(self) -> None:
        try:
            self.check()
        except IndexLost:
            self.discard()
        self._release()

    def _release(self) -> None:
        """Forget the path too, so that closing again cannot touch the next file there."""
        self._db.close()
        self.path, self._as_written = None, []

    def lost(self, cause: str) -> IndexLost:
        """Return the error to raise. From now on, every check fails with it."""
        self._loss = self._loss or cause
        return IndexLost(self._loss)

    def _file_stats(self) -> list[tuple[int, ...]]:
        return [_stats(each) for each in _files(self.path)] if self.path else []


def _connect(path: Path | str) -> sqlite3.Connection:
    db = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
    try:
        db.executescript(_SETTINGS)
    except sqlite3.Error:
        db.close()
        raise
    return db


def _files(path: Path) -> tuple[str, str]:
    return str(path), f"{path}-wal"


def _stats(file: str) -> tuple[int, ...]:
    try:
        stats = os.stat(file)  # noqa: PTH116, this runs before each append, and Path is slower
    except OSError:
        return ()
    return stats.st_ino, stats.st_size, stats.st_mtime_ns


def _delete(path: Path) -> None:
    for each in _files(path):
        with suppress(OSError):
            Path(each).unlink()

"""The part of the task index that holds the ids of archived tasks.

The ids' hashes are in a fixed number of rows, each with a checksum. A row is checked when it is
read, so a start takes no longer with a larger archive, and damage never frees an id.
"""

import hashlib
from collections.abc import Iterator, Sequence
from itertools import groupby
from zlib import crc32

from routebook.store.index_file import IndexFile, Statements

SCHEMA = """
CREATE TABLE archived_ids (number INTEGER PRIMARY KEY, hashes BLOB, checksum INTEGER);
"""
ID_BYTES = 14

_ROWS = 1 << 15
_PUT = "REPLACE INTO archived_ids VALUES (?, ?, ?)"


def id_hash(task_id: str) -> bytes:
    return hashlib.blake2b(task_id.encode(), digest_size=ID_BYTES).digest()


def split_ids(joined: bytes) -> Iterator[bytes]:
    return (joined[at : at + ID_BYTES] for at in range(0, len(joined), ID_BYTES))


class ArchivedIds:
    def __init__(self, file: IndexFile) -> None:
        self._file = file

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._read(_number(digest))

    def creating(self) -> Statements:
        yield _PUT, (_row(number, b"") for number in range(_ROWS))

    def adding(self, digests: Sequence[bytes]) -> Statements:
        """Return the statements that add these sorted digests."""
        rows = []
        for number, group in groupby(digests, _number):
            hashes = self._read(number)
            rows.append(_row(number, hashes + b"".join(d for d in group if d not in hashes)))
        return [(_PUT, rows)]

    def _read(self, number: int) -> bytes:
        rows = self._file.read("SELECT * FROM archived_ids WHERE number = ?", number)
        if rows and isinstance(hashes := rows[0][1], bytes) and rows[0] == _row(number, hashes):
            return hashes
        raise self._file.lost("has lost archived ids")


def _number(digest: bytes) -> int:
    return int.from_bytes(digest[:2]) * _ROWS >> 16


def _row(number: int, hashes: bytes) -> tuple[int, bytes, int]:
    return number, hashes, crc32(hashes, number + 1)

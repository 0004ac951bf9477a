"""Tasks in column form, a few thousand to a block, for searches and counts over all of them.

SQLite takes about a second to group a million rows. numpy does it in a twentieth of that, so the
task index also keeps each block of rows as packed columns, until one of its rows changes.
"""

from array import array
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from time import monotonic
from typing import Any

import msgspec

from routebook.store.index_file import IndexFile, Statements

SCHEMA = """
CREATE TABLE blocks (number INTEGER PRIMARY KEY, summary BLOB, columns BLOB, ids BLOB);
"""
BLOCK_TASKS = 8_192  # consecutive sequences of the task stream
_REPACK_S = 30  # packing holds up the event loop, and a queue of old tasks changes all the time
# The columns that hold codes for names.
NAMED = ("agent", "route", "status", "method", "producer", "certainty")

# The `array` type code of each column.
_TYPES = {
    "sequence": "q",
    "at": "q",
    "took_ms": "f",
    "tokens_in": "f",
    "tokens_out": "f",
    "tokens": "B",
    "unsure": "B",
    **dict.fromkeys(NAMED, "H"),
}
_COMPUTED = {
    "took_ms": "max(0, coalesce(finished_at, at) - at)",
    "tokens": "tokens_in + tokens_out > 0",
}
_COLUMNS = ", ".join(_COMPUTED.get(column, column) for column in ("task_id", *_TYPES))


class _Summary(msgspec.Struct, array_like=True):
    sequences: tuple[int, int]
    first_ms: int
    last_ms: int
    id_bytes: int
    names: dict[str, list[str]]


_decode_summary = msgspec.msgpack.Decoder(_Summary).decode
_decode_columns = msgspec.msgpack.Decoder(dict[str, memoryview]).decode


def _pack(rows: list[tuple[Any, ...]]) -> dict[str, bytes]:
    """Return the three parts of a block: `summary`, `columns` and `ids`.

    `rows` hold the values of `_COLUMNS`, and there is at least one.
    """
    task_ids, *rest = zip(*rows, strict=True)
    columns: dict[str, Any] = dict(zip(_TYPES, rest, strict=True))
    names = {column: list(dict.fromkeys(columns[column])) for column in NAMED}
    for column in NAMED:
        codes = {name: code for code, name in enumerate(names[column])}
        columns[column] = map(codes.__getitem__, columns[column])
    ids = [task_id.encode() for task_id in task_ids]
    sequences = columns["sequence"][0], columns["sequence"][-1]
    summary = _Summary(
        sequences, min(columns["at"]), max(columns["at"]), max(1, *map(len, ids)), names
    )
    packed = {column: array(_TYPES[column], values).tobytes() for column, values in columns.items()}
    return {
        "summary": msgspec.msgpack.encode(summary),
        "columns": msgspec.msgpack.encode(packed),
        "ids": b"".join([each.ljust(summary.id_bytes, b"\0") for each in ids]),
    }


class Block:
    """A block of tasks, in the order of their arrival. `load` returns one of its larger parts."""

    def __init__(self, summary: bytes, load: Callable[[str], bytes]) -> None:
        known = _decode_summary(summary)
        self.sequences = known.sequences  # the first and the last
        self.first_ms, self.last_ms = known.first_ms, known.last_ms
        self.names = known.names  # for each column of `NAMED`; a name's code is its place here
        self.id_bytes = known.id_bytes  # the length to which each id is padded with zeros
        self._load = load

    def columns(self) -> dict[str, memoryview]:
        packed = _decode_columns(self._load("columns"))
        return {name: data.cast(_TYPES[name]) for name, data in packed.items()}  # type: ignore[call-overload]

    def ids(self) -> bytes:
        return self._load("ids")


class Blocks:
    """The blocks in the index's file. One that is missing is packed from the table `tasks`."""

    def __init__(self, file: IndexFile) -> None:
        self._file = file
        self._due_at: dict[int, float] = {}  # by block: when `pack_next` may pack it again

    def newest_first(self) -> Iterator[Block]:
        # Read each summary only when it is due: tasks change and leave while the caller pauses.
        for number in reversed(self._numbers()):
            if summary := self._part(number, "summary"):
                yield Block(summary, partial(self._part, number))

    def pack_next(self) -> bool:
        """Pack the oldest full block that is missing and due. Return False if there is none."""
        kept = {number for (number,) in self._file.read("SELECT number FROM blocks")}
        for number in self._numbers()[:-1]:
            if number not in kept and self._due_at.get(number, 0) <= monotonic():
                self._due_at[number] = monotonic() + _REPACK_S
                return bool(self._part(number, "summary"))
        return False

    @staticmethod
    def dropping(sequences: Iterable[int]) -> Statements:
        """Return the statement that drops the blocks of these changed tasks."""
        numbers = {(sequence // BLOCK_TASKS,) for sequence in sequences}
        return [("DELETE FROM blocks WHERE number = ?", numbers)]

    def _numbers(self) -> list[int]:
        """Return the blocks that hold a task. A damaged log may leave huge gaps between them."""
        rows = self._file.read(
            """WITH RECURSIVE found(number) AS (
                SELECT min(sequence) / ?1 FROM tasks WHERE sequence >= 0 UNION ALL
                SELECT (SELECT min(sequence) / ?1 FROM tasks WHERE sequence >= (number + 1) * ?1)
                FROM found WHERE number IS NOT NULL
            ) SELECT number FROM found WHERE number IS NOT NULL""",
            BLOCK_TASKS,
        )
        return [number for (number,) in rows]

    def _part(self, number: int, part: str) -> bytes:
        """Return a block's summary, columns or ids; empty if the block has no task."""
        if kept := self._file.read(f"SELECT {part} FROM blocks WHERE number = ?", number):
            return bytes(kept[0][0])
        query = f"SELECT {_COLUMNS} FROM tasks WHERE sequence BETWEEN ? AND ?"
        first = number * BLOCK_TASKS
        if not (rows := self._file.read(query, first, first + BLOCK_TASKS - 1)):
            return b""
        packed = _pack(rows)
        row = number, packed["summary"], packed["columns"], packed["ids"]
        self._file.write([("REPLACE INTO blocks VALUES (?, ?, ?, ?)", [row])])
        return packed[part]

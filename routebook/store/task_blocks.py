"""Tasks in column form, a few thousand to a block, for searches and counts over all of them.

SQLite takes about a second to group a million rows. numpy does it in a twentieth of that, so the
task index also keeps each block of rows as packed columns, until one of its rows changes.
"""

from array import array
from collections.abc import Callable
from typing import Any

import msgspec

BLOCK_TASKS = 8_192  # consecutive sequences of the task stream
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
BLOCK_COLUMNS = ", ".join(_COMPUTED.get(column, column) for column in ("task_id", *_TYPES))


class _Summary(msgspec.Struct, array_like=True):
    sequences: tuple[int, int]
    first_ms: int
    last_ms: int
    id_bytes: int
    names: dict[str, list[str]]


_decode_summary = msgspec.msgpack.Decoder(_Summary).decode
_decode_columns = msgspec.msgpack.Decoder(dict[str, memoryview]).decode


def pack(rows: list[tuple[Any, ...]]) -> dict[str, bytes]:
    """Return the three parts of a block: `summary`, `columns` and `ids`.

    `rows` hold the values of `BLOCK_COLUMNS`, and there is at least one.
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

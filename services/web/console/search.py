"""What a search asks for, and the rows that answer it."""

import re
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from routebook.schemas.clock import to_ms
from routebook.schemas.errors import InvalidInput
from routebook.schemas.times import parse_moment
from routebook.services.web.console.pace import Pace
from routebook.store.task_blocks import NAMED, Block
from routebook.store.task_index import TaskIndex, TaskRow

FIELDS = ("id", *NAMED, "since", "until")
PAGE_ROWS = 50

Column = NDArray[Any]


class Query(Struct, frozen=True):
    id_part: str = ""
    named: dict[str, str] = {}  # a column of `NAMED`: the name that it must hold
    since_ms: int | None = None
    until_ms: int | None = None
    # By `Block.sequences`. A page goes through the blocks twice, and this search is the slowest.
    id_matches: dict[tuple[int, int], Column | bool] = {}

    @classmethod
    def parse(cls, given: Mapping[str, str]) -> "Query":
        typed = {field: given.get(field, "").strip() for field in FIELDS}
        since, until = (_time_ms(typed[field]) for field in ("since", "until"))
        if since is not None and until is not None and since >= until:
            raise InvalidInput('"Since" is not before "until", so no time lies between them')
        named = {column: typed[column] for column in NAMED if typed[column]}
        return cls(typed["id"], named, since, until)

    def matches(self, index: TaskIndex) -> Iterator[tuple[Block, dict[str, Column]]]:
        """Yield each block that may hold a match, newest first, with its matching rows' columns."""
        for block in index.blocks():
            if self._may_match(block) and (found := self._ids_in(block)) is not False:
                columns = {name: np.asarray(data) for name, data in block.columns().items()}
                if self.since_ms is not None and block.first_ms < self.since_ms:
                    found = found & (columns["at"] >= self.since_ms)
                if self.until_ms is not None and block.last_ms >= self.until_ms:
                    found = found & (columns["at"] < self.until_ms)
                for column, name in self.named.items():
                    found = found & (columns[column] == block.names[column].index(name))
                if found is not True:
                    slots = np.flatnonzero(found)
                    columns = {name: values[slots] for name, values in columns.items()}
                yield block, columns

    def _may_match(self, block: Block) -> bool:
        return (
            (self.since_ms is None or block.last_ms >= self.since_ms)
            and (self.until_ms is None or block.first_ms < self.until_ms)
            and all(name in block.names[column] for column, name in self.named.items())
        )

    def _ids_in(self, block: Block) -> Column | bool:
        """Return which ids of the block hold `id_part`; True for all, and False for none."""
        if not self.id_part:
            return True
        if block.sequences not in self.id_matches:
            part, ids = self.id_part.encode(), block.ids()
            self.id_matches[block.sequences] = (
                b"\0" not in part
                and part in ids
                and np.strings.find(np.frombuffer(ids, f"S{block.id_bytes}"), part) >= 0
            )
        return self.id_matches[block.sequences]


class Found(Struct):
    rows: list[TaskRow] = []  # newest first
    total: int = 0
    newer: int = 0  # matches on the pages before this one

    @property
    def has_older(self) -> bool:
        return self.newer + len(self.rows) < self.total


async def search(index: TaskIndex, query: Query, before: int | None = None) -> Found:
    """Return one page: the latest matches whose sequence in the task stream is below `before`."""
    found, pace = Found(), Pace()
    page: list[int] = []
    for _, columns in query.matches(index):
        sequences = earlier = columns["sequence"]
        if before is not None:
            earlier = sequences[sequences < before]
        found.total += len(sequences)
        found.newer += len(sequences) - len(earlier)
        page += earlier[::-1][: PAGE_ROWS - len(page)].tolist()
        await pace.breathe()
    places = ", ".join("?" * len(page))
    found.rows = index.select(f"sequence IN ({places}) ORDER BY sequence DESC", *page)
    return found


def names_in(index: TaskIndex, column: str) -> set[str]:
    """Return the names that tasks have had in a column of `NAMED`."""
    return {name for block in index.blocks() for name in block.names[column]}


def _time_ms(text: str) -> int | None:
    """The pages show UTC, so a time that names no zone is read as UTC."""
    if re.fullmatch(r"[0-9]{4}-[0-9]{2}-[0-9]{2}([Tt ][0-9:.]+)?", text):
        parse_moment(text)  # for its refusal
        return to_ms(datetime.fromisoformat(text.upper()).replace(tzinfo=UTC))
    return to_ms(parse_moment(text)) if text else None

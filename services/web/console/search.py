"""What a search asks for, and the rows that answer it."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime

import numpy as np
from msgspec import Struct

from routebook.schemas.clock import to_ms
from routebook.schemas.errors import InvalidInput
from routebook.schemas.times import parse_moment
from routebook.services.web.console.pace import Pace
from routebook.services.web.console.table import Block, Column, Row, TaskTable

NAMED = ("agent", "route", "status", "method")
FIELDS = ("id", *NAMED, "since", "until")
PAGE_ROWS = 50


class Query(Struct, frozen=True):
    id_part: str = ""
    named: dict[str, str] = {}  # a column of `NAMED`: the name that it must hold
    since_ms: int | None = None
    until_ms: int | None = None

    @classmethod
    def parse(cls, given: Mapping[str, str]) -> "Query":
        typed = {field: given.get(field, "").strip() for field in FIELDS}
        since, until = (_time_ms(typed[field]) for field in ("since", "until"))
        if since is not None and until is not None and since >= until:
            raise InvalidInput('"Since" is not before "until", so no time lies between them')
        named = {column: typed[column] for column in NAMED if typed[column]}
        return cls(typed["id"], named, since, until)

    def slots(self, table: TaskTable, block: Block) -> Column:
        """Of the block's rows that match, oldest first."""
        matches = np.ones(block.size, bool)
        if self.since_ms is not None:
            matches &= block["at"] >= self.since_ms
        if self.until_ms is not None:
            matches &= block["at"] < self.until_ms
        for column, name in self.named.items():
            codes = table.codes[column]
            matches &= name in codes and block[column] == codes[name]
        if self.id_part and matches.any():
            matches &= block.containing(self.id_part)
        return np.flatnonzero(matches)


class Found(Struct):
    rows: list[Row] = []  # newest first
    total: int = 0
    newer: int = 0  # matches on the pages before this one

    @property
    def has_older(self) -> bool:
        return self.newer + len(self.rows) < self.total


async def search(table: TaskTable, query: Query, before: int | None = None) -> Found:
    """One page: the latest matches whose sequence in the task stream is below `before`."""
    found, pace = Found(), Pace()
    for block in table.blocks():
        slots = earlier = query.slots(table, block)
        if before is not None:
            earlier = slots[block["sequence"][slots] < before]
        found.total += len(slots)
        found.newer += len(slots) - len(earlier)
        found.rows += table.rows(block, earlier[::-1][: PAGE_ROWS - len(found.rows)])
        await pace.breathe()
    return found


async def sequence_of(table: TaskTable, task_id: str) -> int | None:
    pace = Pace()
    for block in table.blocks():
        if len(slots := np.flatnonzero(block["id"] == task_id)):
            return int(block["sequence"][slots[0]])
        await pace.breathe()
    return None


def _time_ms(text: str) -> int | None:
    """The pages show UTC, so a time that names no zone is read as UTC."""
    if re.fullmatch(r"[0-9]{4}-[0-9]{2}-[0-9]{2}([Tt ][0-9:.]+)?", text):
        parse_moment(text)  # for its refusal
        return to_ms(datetime.fromisoformat(text.upper()).replace(tzinfo=UTC))
    return to_ms(parse_moment(text)) if text else None

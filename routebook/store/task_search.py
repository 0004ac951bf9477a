"""The filters of a search for tasks, and the rows of the task index that pass them."""

from collections.abc import Iterator, Mapping
from datetime import UTC, tzinfo
from time import monotonic
from typing import Any, get_args

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from routebook.schemas.clock import parse_moment, to_datetime, to_ms
from routebook.schemas.config_values import ONE
from routebook.schemas.errors import InvalidInput
from routebook.schemas.messages import Method, Status
from routebook.schemas.subjects import own_id
from routebook.schemas.task_lists import ListedTask, TaskPage
from routebook.store.pace import Pace
from routebook.store.task_blocks import NAMED, Block
from routebook.store.task_index import OPEN, Certainty, TaskIndex, TaskRow

FLAGS = ("unsure", "tokens")
FIELDS = ("q", "id", "conversation", *NAMED, *FLAGS, "since", "until")
PAGE_ROWS = 50
_PAGE_S = 0.5  # a listing of something rare returns what it has found by then
_NO_BOUND = 2**63 - 1
NONE = "(none)"  # as a filter's value, it finds the tasks that have no agent, no method and so on

# The filters that take one or more of a fixed set of values, with commas between them.
CHOICES: dict[str, tuple[str, ...]] = {
    # An erased task keeps the status that it ended with.
    "status": (OPEN, *get_args(Status)),
    "method": get_args(Method),
    "certainty": get_args(Certainty),
}
_YES_OR_NO = dict.fromkeys(("1", "true", "yes", "on"), True)
_YES_OR_NO |= dict.fromkeys(("0", "false", "no", "off"), False)

Column = NDArray[Any]


class Query(Struct, frozen=True):
    id_part: str = ""
    named: dict[str, tuple[str, ...]] = {}  # a column of `NAMED`: the names that it may hold
    flags: dict[str, bool] = {}  # a column of `FLAGS`: whether it must be set
    since_ms: int | None = None
    until_ms: int | None = None
    # The index holds no content, so `TextIndex.resolve` must turn these two into `among`.
    words: str = ""
    conversation: str = ""
    among: Column | None = None  # sorted sequences of the task stream
    # By `Block.sequences`. A page goes through the blocks twice, and this search is the slowest.
    id_matches: dict[tuple[int, int], Column | bool] = {}

    @classmethod
    def parse(cls, given: Mapping[str, str], zone: tzinfo | None = UTC) -> "Query":
        """Read the `FIELDS` as people type them. A `zone` of None means local time."""
        typed = {field: given.get(field, "").strip() for field in FIELDS}
        since, until = (_time_ms(field, typed[field], zone) for field in ("since", "until"))
        if since is not None and until is not None and since >= until:
            raise InvalidInput('"since" is not before "until", so no time lies between them')
        named = {column: _names(column, typed[column]) for column in NAMED if typed[column]}
        flags = {column: _flag(column, typed[column]) for column in FLAGS if typed[column]}
        conversation = given.get("conversation", "") if typed["conversation"] else ""
        return cls(typed["id"], named, flags, since, until, typed["q"], conversation)

    def matches(
        self, index: TaskIndex, before: int = _NO_BOUND
    ) -> Iterator[tuple[Block, dict[str, Column]]]:
        """Yield each block that may hold a match, newest first, with its matching rows' columns.

        Blocks that begin at the sequence `before` or later are skipped.
        """
        if self.among is None and (self.words or self.conversation):
            raise InvalidInput("a search by words or by conversation needs the tasks' content")
        query = self._in_known_case(index)
        for block in index.blocks():
            may_match = block.sequences[0] < before and query._may_match(block)
            if may_match and (found := self._ids_in(block)) is not False:
                columns = {name: np.asarray(data) for name, data in block.columns().items()}
                for passes in query._tests(block, columns):
                    found = found & passes
                if found is not True:
                    slots = np.flatnonzero(found)
                    columns = {name: values[slots] for name, values in columns.items()}
                yield block, columns

    def _in_known_case(self, index: TaskIndex) -> "Query":
        """Replace each name that no task has with those that differ only in letter case."""
        named = dict(self.named)
        for column in named.keys() - CHOICES.keys():
            names = named[column]
            if not any(name in block.names[column] for block in index.blocks() for name in names):
                wanted = {name.casefold() for name in names}
                named[column] = tuple(n for n in names_in(index)[column] if n.casefold() in wanted)
        return replace(self, named=named)

    def _may_match(self, block: Block) -> bool:
        return (
            (self.since_ms is None or block.last_ms >= self.since_ms)
            and (self.until_ms is None or block.first_ms < self.until_ms)
            and all(set(names) & set(block.names[column]) for column, names in self.named.items())
            and (self.among is None or len(_within(block, self.among)) > 0)
        )

    def _tests(self, block: Block, columns: dict[str, Column]) -> Iterator[Column]:
        """Yield, for each filter but the id's, which rows pass it."""
        if self.since_ms is not None and block.first_ms < self.since_ms:
            yield columns["at"] >= self.since_ms
        if self.until_ms is not None and block.last_ms >= self.until_ms:
            yield columns["at"] < self.until_ms
        for column, names in self.named.items():
            yield np.array([name in names for name in block.names[column]]).take(columns[column])
        for column, is_set in self.flags.items():
            yield columns[column] == is_set
        if self.among is not None:
            yield np.isin(columns["sequence"], _within(block, self.among), kind="table")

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


class SearchPage(Struct):
    rows: list[TaskRow] = []  # newest first
    total: int = 0
    newer: int = 0  # matches on the pages before this one
    previous: int | None = None  # the `before` of the page before; None if that is the first

    @property
    def has_older(self) -> bool:
        return self.newer + len(self.rows) < self.total


async def search(
    index: TaskIndex, query: Query, before: int | None = None, limit: int = PAGE_ROWS
) -> SearchPage:
    """Return one page: the latest matches whose sequence in the task stream is below `before`."""
    found, pace = SearchPage(), Pace()
    page: list[int] = []
    above: list[int] = []  # the matches just above the page, nearest first
    for _, columns in query.matches(index):
        sequences = columns["sequence"]
        split = len(sequences) if before is None else int(sequences.searchsorted(before))
        found.total += len(sequences)
        found.newer += len(sequences) - split
        above = [*sequences[split : split + limit + 1].tolist(), *above][: limit + 1]
        page += sequences[:split][::-1][: limit - len(page)].tolist()
        await pace.yield_if_due()
    found.previous = above[limit] if len(above) > limit else None
    found.rows = index.at_sequences(page)
    return found


async def list_page(index: TaskIndex, query: Query, before: int | None, limit: int) -> TaskPage:
    """Like `search`, but quicker, since it does not count the other matches."""
    before = _NO_BOUND if before is None else before
    page: list[int] = []
    pace, due, resume = Pace(), monotonic() + _PAGE_S, None
    for block, columns in query.matches(index, before):
        sequences = columns["sequence"]
        page += sequences[sequences < before][::-1][: limit - len(page)].tolist()
        if len(page) == limit or monotonic() > due:
            resume = page[-1] if len(page) == limit else block.sequences[0]
            break
        await pace.yield_if_due()
    return TaskPage([_listed(row) for row in index.at_sequences(page)], resume)


def _listed(row: TaskRow) -> ListedTask:
    return ListedTask(
        task_id=row.task_id,
        parent=own_id(row.parent),
        received_at=to_datetime(row.at),
        route=row.route or None,
        status=row.status,
        agent=row.agent or None,
        method=row.method or None,
        confidence=row.confidence / ONE if row.method else None,
        unsure=bool(row.unsure),
        attempts=row.attempts,
        duration_ms=row.took_ms,
        tokens_in=row.tokens_in,
        tokens_out=row.tokens_out,
        erased=bool(row.erased),
        task_sequence=row.sequence,
    )


def names_in(index: TaskIndex) -> dict[str, set[str]]:
    """Return the names that tasks have had in each column of `NAMED`."""
    summaries = [block.names for block in index.blocks()]
    return {column: {name for each in summaries for name in each[column]} for column in NAMED}


def _within(block: Block, sequences: Column) -> Column:
    first, last = block.sequences
    return sequences[sequences.searchsorted(first) : sequences.searchsorted(last, "right")]


def _names(column: str, text: str) -> tuple[str, ...]:
    names = [text]
    if choices := CHOICES.get(column):
        names = [name.strip().replace("-", "_") for name in text.lower().split(",")]
        if unknown := set(names) - {*choices, NONE}:
            raise InvalidInput(f'"{column}" is "{min(unknown)}"; use one of {", ".join(choices)}')
    return tuple("" if name == NONE else name for name in names)


def _flag(column: str, text: str) -> bool:
    if text.lower() not in _YES_OR_NO:
        raise InvalidInput(f'"{column}" is "{text}"; use yes or no')
    return _YES_OR_NO[text.lower()]


def _time_ms(field: str, text: str, zone: tzinfo | None) -> int | None:
    """Read a time. `until` a day includes that day."""
    try:
        return to_ms(parse_moment(text, zone=zone, end_of_day=field == "until")) if text else None
    except InvalidInput as error:
        raise InvalidInput(f'"{field}": {error}') from None

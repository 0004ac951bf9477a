"""One compact row for each task, in columns that numpy can search. It holds no user text."""

from collections.abc import Iterator
from typing import Any, get_args

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from routebook.schemas.choices import Tokens
from routebook.schemas.events import Decided, Finished, Received
from routebook.schemas.messages import Method, Status
from routebook.schemas.rules import ONE

BLOCK_ROWS = 32_768
KEPT_ROWS = 3_000_000
OPEN = "open"

Column = NDArray[Any]


class Codes(dict[str, int]):
    """Numbers names in the order in which they are first met. Code 0 is the first one given."""

    def __init__(self, *names: str) -> None:
        super().__init__((name, code) for code, name in enumerate(names))
        self.names = list(names)

    def __missing__(self, name: str) -> int:
        code = self[name] = len(self.names)
        self.names.append(name)
        return code


class Row(Struct, frozen=True):
    task_id: str
    sequence: int
    at: int
    route: str
    agent: str  # this and the next two are of the last attempt
    method: str
    confidence: float
    attempts: int
    status: str
    took_ms: int | None


class Block:
    """Up to `BLOCK_ROWS` tasks, in the order of their arrival."""

    _TYPES = (
        ("id", np.dtypes.StringDType()),
        ("sequence", np.int64),
        ("at", np.int64),
        ("route", np.uint32),
        ("agent", np.uint32),
        ("method", np.uint8),
        ("status", np.uint8),
        ("confidence", np.uint16),
        ("attempts", np.uint16),
        ("took_ms", np.float32),
        ("tokens_in", np.float32),
        ("tokens_out", np.float32),
    )

    def __init__(self) -> None:
        self.size = 0
        self._searched: tuple[str, Column] = "", np.zeros(0, bool)
        self.columns: dict[str, Column] = {
            name: np.zeros(BLOCK_ROWS, kind) for name, kind in self._TYPES
        }

    def __getitem__(self, column: str) -> Column:
        return self.columns[column][: self.size]

    def containing(self, part: str) -> Column:
        """Which ids hold `part`. The last answer is kept: a page asks again at each refresh."""
        known = self._searched[1] if self._searched[0] == part else np.zeros(0, bool)
        found = np.append(known, np.strings.find(self["id"][len(known) :], part) >= 0)
        self._searched = part, found
        return found

    def trim(self) -> None:
        """Frees the room for rows that will never come."""
        self.columns = {name: self[name].copy() for name in self.columns}


class Stretch:
    """The rows of a run of the log that is read forwards."""

    def __init__(self, codes: dict[str, Codes]) -> None:
        self._routes, self._agents = codes["route"], codes["agent"]
        self._methods, self._statuses = codes["method"], codes["status"]
        self.blocks: list[Block] = []
        self.open: dict[str, tuple[Block, int]] = {}
        self.strays: dict[str, list[Decided | Finished]] = {}  # of tasks received before the run

    def take(self, event: object) -> None:
        if type(event) is Received:
            self._receive(event)
        elif type(event) is Decided or type(event) is Finished:
            if not (place := self.open.get(event.task)):
                self.strays.setdefault(event.task, []).append(event)
            elif isinstance(event, Decided):
                self._decide(place[0].columns, place[1], event)
            else:
                columns, slot = place[0].columns, place[1]
                columns["status"][slot] = self._statuses[event.status]
                columns["took_ms"][slot] = min(max(0, event.at - columns["at"].item(slot)), 2**62)
                del self.open[event.task]

    def _receive(self, event: Received) -> None:
        if not self.blocks or self.blocks[-1].size == BLOCK_ROWS:
            self.blocks.append(Block())
        block = self.blocks[-1]
        columns, slot = block.columns, block.size
        columns["id"][slot] = event.task
        columns["sequence"][slot] = event.sequence
        columns["at"][slot] = event.at
        columns["route"][slot] = self._routes[event.request.route if event.request else ""]
        block.size += 1
        self.open[event.task] = block, slot

    def _decide(self, columns: dict[str, Column], slot: int, event: Decided) -> None:
        choice, observed = event.choice, event.observed
        columns["agent"][slot] = self._agents[choice.agent or ""]
        columns["method"][slot] = self._methods[choice.method]
        columns["confidence"][slot] = choice.confidence
        columns["attempts"][slot] = min(event.attempt, 65_535)
        for said in (observed.advice, observed.verdict):
            if said and said.tokens:
                spent = Tokens.of(said.tokens.input, said.tokens.output)
                columns["tokens_in"][slot] += spent.input
                columns["tokens_out"][slot] += spent.output


class TaskTable:
    """Grows at both ends: by `newest.take` as the log does, and by `prepend` into its past."""

    def __init__(self) -> None:
        self.codes = {
            "route": Codes(""),
            "agent": Codes(""),
            "method": Codes("", *get_args(Method)),
            "status": Codes(OPEN, *get_args(Status)),
        }
        self.newest = Stretch(self.codes)
        self.is_cut = False  # the oldest rows have been let go
        self._older: list[Block] = []  # newest first

    def __len__(self) -> int:
        return sum(block.size for block in self.blocks())

    def blocks(self) -> list[Block]:
        """Newest first."""
        return [block for block in (*reversed(self.newest.blocks), *self._older) if block.size]

    def prepend(self, stretch: Stretch) -> None:
        """Adds the run that ends where the table begins."""
        newest = self.newest
        later, newest.strays = newest.strays, stretch.strays
        newest.open |= stretch.open
        for events in later.values():
            for event in events:
                newest.take(event)
        if stretch.blocks and not self.is_cut:
            stretch.blocks[-1].trim()
            self._older += reversed(stretch.blocks)

    def cut(self, most_rows: int = KEPT_ROWS) -> None:
        while len(self) > most_rows and len(self.blocks()) > 1:
            self.is_cut = True
            if self._older:
                self._older.pop()
            else:
                del self.newest.blocks[0]

    def rows(self, block: Block, slots: Column) -> Iterator[Row]:
        for slot in slots:
            value = {name: column.item(slot) for name, column in block.columns.items()}
            name = {column: codes.names[value[column]] for column, codes in self.codes.items()}
            yield Row(
                value["id"],
                value["sequence"],
                value["at"],
                name["route"],
                name["agent"],
                name["method"],
                value["confidence"] / ONE,
                value["attempts"],
                name["status"],
                None if name["status"] == OPEN else round(value["took_ms"]),
            )

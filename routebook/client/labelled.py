"""Reads labelled tasks for `learn` and `eval`, and names the rows that cannot be used."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache
from os import PathLike
from pathlib import Path
from typing import TypeVar

import msgspec

from routebook.client.tables import Row, name_of, read_table
from routebook.schemas.errors import InvalidInput
from routebook.schemas.limits import EXAMPLE_CHARS

T = TypeVar("T")

Labelled = tuple[str, str | None]  # a text and its agent; None where no agent fits
Examples = str | PathLike[str] | Iterable[Labelled]  # a file, or its rows

_BAD_ROWS_LISTED = 10
_SUGGESTIONS = 100  # finding the nearest name is slow, and a wrong column has a new label each row
_NO_AGENT = ("none", "null", "(none)")
_YES, _NO = ("true", "yes", "y", "1"), ("false", "no", "n", "0", "")


class LabelledCase(msgspec.Struct, frozen=True):
    """A task, and where it should go."""

    text: str
    agents: tuple[str, ...]  # none where no agent fits; several where the text asks for several
    conversation: str | None = None
    reply: str = ""  # the agent's answer to this turn
    asks: bool = False  # that answer is a question


class LabelledReader:
    """Reads examples and cases. A bad row raises `InvalidInput`, or is passed to `on_bad_row`."""

    def __init__(
        self,
        agents: Collection[str],
        text_column: str = "text",
        agent_column: str = "agent",
        on_bad_row: Callable[[str], None] | None = None,
    ) -> None:
        self._agents, self._on_bad_row = agents, on_bad_row
        self._text, self._agent = text_column, agent_column
        self._resolve, self._unknown_labels = cache(self._look_up), 0
        self._by_spelling = defaultdict[str, list[str]](list)
        for name in agents:
            self._by_spelling[_spelling(name)].append(name)

    def examples(self, given: Examples) -> list[Labelled]:
        if isinstance(given, str | PathLike):
            rows = read_table(Path(given), (self._text, self._agent))
            return self._parse_all(name_of(Path(given)), rows, self._example)
        return self._parse_all("the list of examples", self._rows_of(given), self._example)

    def cases(self, path: str | Path) -> list[LabelledCase]:
        rows = read_table(path, (self._text, self._agent), ("conversation", "reply", "asks"))
        return self._parse_all(name_of(path), rows, self._case)

    def texts(self, path: str | Path) -> list[str]:
        """Return the text of every row, whatever its agent."""
        rows = read_table(path, (self._text,))
        return self._parse_all(name_of(path), rows, lambda row: _string(row.values[self._text]))

    def _rows_of(self, pairs: Iterable[Labelled]) -> Iterator[Row]:
        for number, pair in enumerate(pairs, 1):
            if isinstance(pair, tuple | list) and len(pair) == 2:
                yield Row(f"row {number}", {self._text: pair[0], self._agent: pair[1]})
            else:
                yield Row(f"row {number}", {}, "it is not a pair of a text and an agent's name")

    def _parse_all(self, name: str, rows: Iterable[Row], parse: Callable[[Row], T]) -> list[T]:
        good, bad = [], []
        for row in rows:
            try:
                if row.fault:
                    raise ValueError(row.fault)
                good.append(parse(row))
            except ValueError as error:
                bad.append(f"{name}, {row.place}: {error}")
        if self._on_bad_row and good:
            for problem in bad:
                self._on_bad_row(problem)
        elif bad:
            unlisted = len(bad) - _BAD_ROWS_LISTED
            more = [f"and {unlisted:,} more bad rows"] if unlisted > 0 else []
            raise InvalidInput("\n".join(bad[:_BAD_ROWS_LISTED] + more))
        if not good:
            raise InvalidInput(f'{name} has no rows; each needs "{self._text}" and "{self._agent}"')
        return good

    def _example(self, row: Row) -> Labelled:
        text, label = self._text_of(row), row.values[self._agent]
        if label is not None and not _string(label):  # in a ticket export: not assigned yet
            raise ValueError('its agent is empty; write "none" if no agent should take it')
        agents = self._agents_of(label)
        if len(agents) > 1:
            raise ValueError("it has several agents, and an example takes one")
        return text.strip()[:EXAMPLE_CHARS], agents[0] if agents else None

    def _case(self, row: Row) -> LabelledCase:
        values = row.values
        asks = _string(values.get("asks")).casefold()
        if asks not in _YES + _NO:
            raise ValueError(f'asks is "{asks[:40]}"; use true or false')
        return LabelledCase(
            self._text_of(row),
            self._agents_of(values[self._agent]),
            _string(values.get("conversation")) or None,
            _string(values.get("reply")),
            asks in _YES,
        )

    def _text_of(self, row: Row) -> str:
        if not (text := _string(row.values[self._text])):
            raise ValueError("its text is empty")
        return text

    def _agents_of(self, label: object) -> tuple[str, ...]:
        labels = label if isinstance(label, list) else [label]
        found = [self._resolve(_string(each)) for each in labels]
        if problem := next((each for each in found if isinstance(each, str)), None):
            raise ValueError(problem)
        return tuple(dict.fromkeys(name for names in found for name in names))

    def _look_up(self, label: str) -> tuple[str, ...] | str:
        """Return the agents that a cell names, or what is wrong with it."""
        if name := self._named(label):
            return (name,)
        if not label or label.casefold() in _NO_AGENT:
            return ()
        parts = dict.fromkeys(re.split("[,;|]", label))
        listed = [self._named(part.strip("[]'\" ")) for part in parts]
        if all(listed):
            return tuple(listed)
        shown = " ".join(unicodedata.normalize("NFC", label).split())[:80]
        self._unknown_labels += 1
        if self._unknown_labels > _SUGGESTIONS:
            return f'no agent is named "{shown}"'
        nearest = difflib.get_close_matches(shown, self._agents, 1, cutoff=0)
        fix = f'the nearest is "{nearest[0]}"' if nearest else "apply a configuration first"
        return f'no agent is named "{shown}"; {fix}'

    def _named(self, label: str) -> str:
        """Return the one agent that has this name in some spelling, or else an empty string."""
        if label in self._agents:
            return label
        alike = self._by_spelling.get(_spelling(label), ())
        return alike[0] if len(alike) == 1 else ""


def _spelling(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name)).casefold()


def _string(cell: object) -> str:
    if isinstance(cell, dict | list):
        raise ValueError("it has a list or an object where text is expected")
    text = "" if cell is None else str(cell).replace("\r\n", "\n").strip()
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise ValueError("it has half of a character, such as an emoji that was cut in two")
    return text

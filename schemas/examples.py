"""The texts of examples. They are content: stored apart from the log, which holds their digest."""

import hashlib
import secrets
from collections.abc import Container, ItemsView, Iterable, Iterator
from typing import Literal, Self

import msgspec

from routebook.schemas.strict import Strict

# Who said where a task belonged. `sample` is the LLM, asked about a task that was not in doubt.
Labeller = Literal["feedback", "reviewer", "llm", "sample"]
Row = tuple[str, str | None]  # a text, and its agent


class ExampleSet(Strict, frozen=True, omit_defaults=True):
    """The rows of one import, one agent's configured `examples`, or the text of one task."""

    texts: tuple[str, ...]
    agents: tuple[str | None, ...] = ()  # of an import, one for each text; None: no agent fits
    salt: str = ""  # of an import, so that its digest cannot confirm a guess once it is erased

    @classmethod
    def of_new(cls, rows: Iterable[Row], known: Container[Row] = ()) -> Self | None:
        """Return an import of the rows that are not known, or None if there are none.

        Of two rows with one text, the later counts.
        """
        new = dict(row for row in dict(rows).items() if row not in known)
        return cls(tuple(new), tuple(new.values()), secrets.token_hex(16)) if new else None

    def rows(self) -> Iterator[Row]:
        return zip(self.texts, self.agents, strict=True)

    def encode(self) -> bytes:
        return msgspec.json.encode(self)

    def digest(self) -> str:
        return hashlib.sha256(self.encode()).hexdigest()


def rows_in_force(imports: Iterable[ExampleSet]) -> ItemsView[str, str | None]:
    """Return each text with the agent that the last import of it gave."""
    return dict(row for each in imports for row in each.rows()).items()

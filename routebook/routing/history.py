"""Each agent's recent success rate."""

from functools import cached_property

from msgspec import Struct

from routebook.schemas.rules import ONE

_JOURNAL_NAMES = 4096


class SuccessRate(Struct, array_like=True, gc=False):
    """One agent's decaying counts. An outcome weighs `ONE` when new, and less as others follow."""

    successes: int = 0
    outcomes: int = 0
    rate: int = ONE // 2


NO_OUTCOMES = SuccessRate()


class ChangeJournal:
    """The agents whose rate changed lately, so that a cached ranking can be updated in place."""

    def __init__(self) -> None:
        self.count = 0
        self._names: list[str] = []

    def note(self, name: str) -> None:
        self.count += 1
        self._names.append(name)
        if len(self._names) > 2 * _JOURNAL_NAMES:
            del self._names[:_JOURNAL_NAMES]

    def since(self, count: int) -> list[str] | None:
        """Return the agents changed since change `count`, or None if that is too far back."""
        start = len(self._names) - (self.count - count)
        return self._names[start:] if start >= 0 else None


class History(Struct, dict=True):
    records: dict[str, SuccessRate] = {}

    @cached_property
    def journal(self) -> ChangeJournal:
        return ChangeJournal()

    def rate(self, name: str) -> int:
        return self.records.get(name, NO_OUTCOMES).rate

    def add(self, name: str, succeeded: bool, kept: int) -> None:
        counts = self.records.get(name) or self.records.setdefault(name, SuccessRate())
        counts.successes = counts.successes * kept // ONE + ONE * succeeded
        counts.outcomes = counts.outcomes * kept // ONE + ONE
        # One success and one failure are assumed, so that the first outcome does not decide all.
        rate = (counts.successes + ONE) * ONE // (counts.outcomes + 2 * ONE)
        if rate != counts.rate:
            counts.rate = rate
            self.journal.note(name)

    def forget(self, name: str) -> None:
        if self.records.pop(name, None):
            self.journal.note(name)

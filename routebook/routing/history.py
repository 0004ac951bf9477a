"""Each agent's recent success rate."""

from functools import cached_property

from msgspec import Struct

from routebook.schemas.rules import ONE

_JOURNAL = 4096


class Record(Struct, array_like=True, gc=False):
    """Outcomes, each worth `ONE` when new and less as others follow."""

    successes: int = 0
    outcomes: int = 0
    rate: int = ONE // 2


_NO_RECORD = Record()


class Journal:
    """The agents whose rate changed lately, so that a cached ranking can be updated in place."""

    def __init__(self) -> None:
        self.count = 0
        self._names: list[str] = []

    def note(self, name: str) -> None:
        self.count += 1
        self._names.append(name)
        if len(self._names) > 2 * _JOURNAL:
            del self._names[:_JOURNAL]

    def since(self, count: int) -> list[str] | None:
        """None if that is further back than the journal goes."""
        start = len(self._names) - (self.count - count)
        return self._names[start:] if start >= 0 else None


class History(Struct, dict=True):
    records: dict[str, Record] = {}

    @cached_property
    def journal(self) -> Journal:
        return Journal()

    def rate(self, name: str) -> int:
        return self.records.get(name, _NO_RECORD).rate

    def add(self, name: str, succeeded: bool, kept: int) -> None:
        record = self.records.get(name) or self.records.setdefault(name, Record())
        record.successes = record.successes * kept // ONE + ONE * succeeded
        record.outcomes = record.outcomes * kept // ONE + ONE
        # One success and one failure are assumed, so that the first outcome does not decide all.
        rate = (record.successes + ONE) * ONE // (record.outcomes + 2 * ONE)
        if rate != record.rate:
            record.rate = rate
            self.journal.note(name)

    def forget(self, name: str) -> None:
        if self.records.pop(name, None):
            self.journal.note(name)

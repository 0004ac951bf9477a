"""The messages of open tasks. Recent ones are cached; the rest are read from their stream."""

import asyncio
from collections import OrderedDict
from collections.abc import Sequence

from routebook.broker.bus import Bus, Stored, retry_forever
from routebook.broker.streams import read_task
from routebook.schemas.limits import MIB
from routebook.schemas.messages import Task
from routebook.schemas.tasks import InvalidTask, parse_task

_KEPT_BYTES = 32 * MIB
_OVERHEAD_BYTES = 1000
_READS_AT_ONCE = 32  # so many of the largest tasks fit in what NATS buffers for a client


class Contents:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._kept: OrderedDict[int, tuple[Stored, Task]] = OrderedDict()
        self._size_bytes = 0

    def keep(self, message: Stored, task: Task) -> None:
        self._kept[message.sequence] = message, task
        self._size_bytes += _cost(message)
        while self._size_bytes > _KEPT_BYTES:
            self.drop(next(iter(self._kept)))

    def drop(self, sequence: int) -> Stored | None:
        if kept := self._kept.pop(sequence, None):
            self._size_bytes -= _cost(kept[0])
            return kept[0]
        return None

    def cached(self, sequence: int) -> Task | None:
        kept = self._kept.get(sequence)
        return kept[1] if kept else None

    async def message(self, sequence: int) -> Stored | None:
        if kept := self._kept.get(sequence):
            return kept[0]
        return await retry_forever(lambda: read_task(self._bus, sequence))

    async def task(self, sequence: int) -> Task | None:
        if task := self.cached(sequence):
            return task
        message = await self.message(sequence)
        try:
            return parse_task(message.data) if message else None
        except InvalidTask:
            return None

    async def tasks(self, sequences: Sequence[int]) -> list[Task | None]:
        """Return several tasks. Those not cached, as after a takeover, are read side by side."""
        found = {sequence: self.cached(sequence) for sequence in sequences}
        missing = [sequence for sequence, task in found.items() if task is None]
        for start in range(0, len(missing), _READS_AT_ONCE):
            some = missing[start : start + _READS_AT_ONCE]
            found.update(zip(some, await asyncio.gather(*map(self.task, some)), strict=True))
        return [found[sequence] for sequence in sequences]


def _cost(message: Stored) -> int:
    headers = sum(len(k) + len(v) for k, v in message.headers.items()) if message.headers else 0
    return 2 * len(message.data) + headers + _OVERHEAD_BYTES

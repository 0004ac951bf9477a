"""The first words of the tasks on a page. Any erasure empties what is kept of them."""

import asyncio

from routebook.broker.bus import Bus
from routebook.schemas.tasks import InvalidTask, parse_task, text_of

_CHARS = 160
_KEPT = 1_000
_AT_ONCE = 10


class PreviewCache:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._kept: dict[int, str | None] = {}

    def forget(self) -> None:
        # A new dict, so that a read that is under way fills the old one.
        self._kept = {}

    async def of(self, sequences: list[int]) -> dict[int, str | None]:
        """By sequence in the task stream. None: the message has been erased."""
        if len(self._kept) > _KEPT:
            self.forget()
        kept = self._kept
        unread = [sequence for sequence in sequences if sequence not in kept]
        for start in range(0, len(unread), _AT_ONCE):
            some = unread[start : start + _AT_ONCE]
            kept.update(zip(some, await asyncio.gather(*map(self._read, some)), strict=True))
        return {sequence: kept[sequence] for sequence in sequences}

    async def _read(self, sequence: int) -> str | None:
        if not (stored := await self._bus.get(self._bus.names.task_stream, sequence)):
            return None
        try:
            return text_of(parse_task(stored.data)).lstrip()[:_CHARS]
        except InvalidTask:
            return ""

"""One memory budget for all the answers that a process is receiving.

Answers are counted by asyncio task, until that task ends. When the budget is used up, a task that
holds more than an equal share stops reading, and TCP slows its agent down. One task at a time may
go on regardless, so every answer within the size limit arrives in the end.
"""

import asyncio
from typing import Any

from routebook.schemas import limits

_UNCOUNTED_BYTES = 16 * limits.KIB  # keeps ordinary answers off this path


class MemoryBudget:
    def __init__(self) -> None:
        self._held: dict[asyncio.Task[Any], int] = {}
        self._total = 0
        self._exempt: asyncio.Task[Any] | None = None
        self._waiting: set[asyncio.Event] = set()

    async def reserve(self, size: int) -> None:
        """Wait until the current task may hold `size` bytes in all."""
        if size <= _UNCOUNTED_BYTES or not (task := asyncio.current_task()):
            return
        if task not in self._held:
            self._held[task] = 0
            task.add_done_callback(self._release)
        if (growth := size - self._held[task]) <= 0:
            return
        while not self._admits(task, size, growth):
            self._waiting.add(released := asyncio.Event())
            try:
                await released.wait()
            finally:
                self._waiting.discard(released)
        self._held[task] = size
        self._total += growth

    def _admits(self, task: asyncio.Task[Any], size: int, growth: int) -> bool:
        budget = limits.ANSWERS_BYTES
        if self._total + growth <= budget or size <= budget // len(self._held):
            return True
        self._exempt = self._exempt or task
        return self._exempt is task

    def _release(self, task: asyncio.Task[Any]) -> None:
        self._total -= self._held.pop(task)
        if self._exempt is task:
            self._exempt = None
        for released in self._waiting:
            released.set()


BUDGET = MemoryBudget()

"""One memory budget for all the answers that a process is receiving.

Answers are counted by asyncio task, until that task ends. When the budget is used up, a task that
holds more than an equal share stops reading, and TCP slows its agent down. One task at a time may
go on regardless, so every answer within the size limit arrives in the end. If that task
stalls, the next one gets its turn.
"""

import asyncio
import time
from contextlib import suppress
from typing import Any

from routebook.schemas import limits

_UNCOUNTED_BYTES = 16 * limits.KIB  # keeps ordinary answers off this path
_TURN_S = 2.0  # a task keeps its turn for as long as it reads `_TURN_BYTES` in this time
_TURN_BYTES = limits.MIB


class MemoryBudget:
    def __init__(self) -> None:
        self._held: dict[asyncio.Task[Any], int] = {}
        self._total = 0
        self._exempt: asyncio.Task[Any] | None = None
        self._turn_ends_at, self._turn_size = 0.0, 0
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
                with suppress(TimeoutError):
                    async with asyncio.timeout(_TURN_S):
                        await released.wait()
            finally:
                self._waiting.discard(released)
        self._held[task] = size
        self._total += growth

    def _admits(self, task: asyncio.Task[Any], size: int, growth: int) -> bool:
        budget = limits.ANSWERS_BYTES
        if self._total + growth <= budget or size <= budget // len(self._held):
            return True
        now = time.monotonic()
        # What stalled answers hold stays in memory, so there is a limit to passing them over.
        has_stalled = now > self._turn_ends_at and self._total <= 2 * budget
        if self._exempt is task:
            is_new_turn = size >= self._turn_size + _TURN_BYTES
        else:
            is_new_turn = self._exempt is None or has_stalled
        if is_new_turn:
            self._exempt, self._turn_ends_at, self._turn_size = task, now + _TURN_S, size
        return self._exempt is task

    def _release(self, task: asyncio.Task[Any]) -> None:
        self._total -= self._held.pop(task)
        if self._exempt is task:
            self._exempt = None
        for released in self._waiting:
            released.set()


BUDGET = MemoryBudget()

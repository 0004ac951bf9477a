"""Keeps storage from filling up: first it refuses new tasks, and then it pauses dispatch."""

import asyncio
import logging
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from routebook.broker import streams
from routebook.broker.bus import NoStream, retry_forever
from routebook.broker.objects import latest_object_bytes
from routebook.schemas.limits import KIB, MIB, RESULT_BYTES
from routebook.services.coordinator.leader import Leader

_CHECK_S = 2.0
_BYTES_PER_TASK = 4 * KIB  # its events, Decision and Result, if the answer is short
_DISK_RESERVE_BYTES = 128 * MIB
_ANSWER_BYTES = 8 * MIB  # kept free for each call in flight, unless a larger answer was seen
_FIRST_ANSWER_BYTES = 32 * MIB  # the same, until a task has completed
_ERASURE_RESERVE_BYTES = 4 * MIB  # of the disk, so that the log can still be written
_OVERSHOOT_BYTES = 16 * MIB  # how far open tasks may go past storage.max_bytes
_UNLIMITED = 1 << 40

logger = logging.getLogger("routebook")


class _Headroom(NamedTuple):
    """What one storage limit still allows."""

    task_bytes: int  # for new tasks
    calls: int = _UNLIMITED  # in flight at once


class AdmissionControl:
    def __init__(self, leader: Leader, disk: Path | None) -> None:
        self._bus, self._state, self._disk = leader.bus, leader.state, disk
        self.accepting: bool | None = None
        self._unchecked_bytes = 0  # how much may arrive before the next check
        self._lifecycle = leader.machine.lifecycle
        self._lifecycle.last_ticket = self._check_at_ticket = leader.state.tickets
        self._paused = False
        self._largest_answer_bytes = 0
        self._due = asyncio.Event()
        self._checking = asyncio.Lock()

    def spend(self, size_bytes: int, tasks: int = 0) -> None:
        """Count stored bytes, and check again early if they are many."""
        self._unchecked_bytes -= size_bytes + tasks * _BYTES_PER_TASK
        if self._unchecked_bytes < 0 or self._state.tickets >= self._check_at_ticket:
            self._due.set()

    def admit_child(self, size_bytes: int) -> bool:
        """Count a child that is about to be stored. Refuse a large one while dispatch is paused."""
        if (self._paused or self.accepting is None) and size_bytes > _BYTES_PER_TASK:
            return False
        self.spend(size_bytes)
        return True

    async def run(self) -> None:
        while True:
            await retry_forever(self.check)
            self._due.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._due.wait(), _CHECK_S)

    async def check(self) -> None:
        async with self._checking:
            # Read first: an answer that is stored meanwhile is then counted twice, not missed.
            tickets = self._state.tickets
            held = sum(len(lease.held) for lease in self._lifecycle.leases.values())
            limits = await self._limits()
            calls = min(limit.calls for limit in limits)
            self._lifecycle.last_ticket = tickets + calls - held
            self._check_at_ticket = tickets + (calls - held) // 2
            if self._paused != (calls <= 0):
                self._paused = calls <= 0
                if self._paused:
                    logger.warning(
                        "storage is full: dispatch is paused; erase tasks or add storage"
                    )
                else:
                    logger.info("storage is free again: dispatch goes on")

            free_bytes = min(limit.task_bytes for limit in limits)
            free_bytes -= len(self._state.tasks) * _BYTES_PER_TASK
            accepting = free_bytes > 0 and not self._paused
            self._unchecked_bytes = free_bytes // 4 if accepting else 64 * MIB
            # Set each time: a deposed leader may have changed it since.
            await streams.set_accepting(self._bus, accepting)
            if self.accepting != accepting:
                if not accepting:
                    logger.warning("storage is nearly full: new tasks are refused")
                elif self.accepting is False:
                    logger.info("storage is free again: new tasks are accepted")
                self.accepting = accepting

    async def set_replicas(self, replicas: int) -> None:
        """Change the streams' replicas.

        This takes the lock, because `check` also updates the task stream.
        """
        async with self._checking:
            await streams.set_replicas(self._bus, replicas)

    async def _limits(self) -> list[_Headroom]:
        bus, limits = self._bus, [_Headroom(_UNLIMITED)]
        with suppress(NoStream):
            latest = min(await latest_object_bytes(bus, bus.names.body_bucket), RESULT_BYTES)
            self._largest_answer_bytes = max(self._largest_answer_bytes, latest)
        account = await bus.api("INFO")
        usages = (account, *account.get("tiers", {}).values())
        for usage in usages:
            if (most := usage["limits"]["max_storage"]) > 0:
                limits.append(self._nats_limit(most, usage["storage"], holds_answers=True))
        max_bytes = self._state.registry.settings.storage.max_bytes
        if max_bytes or any(usage["limits"].get("max_bytes_required") for usage in usages):
            infos = await streams.stream_infos(bus)
            bodies = streams.object_stream(bus.names.body_bucket)
            for info in infos:
                if (most := info["config"]["max_bytes"]) > 0:
                    holds_answers = info["config"]["name"] == bodies
                    limits.append(self._nats_limit(most, info["state"]["bytes"], holds_answers))
            if max_bytes:
                stored = sum(info["state"]["bytes"] for info in infos)
                calls = _UNLIMITED if stored < max_bytes + _OVERSHOOT_BYTES else 0
                limits.append(_Headroom(max_bytes * 9 // 10 - stored, calls))
        if self._disk:
            disk = shutil.disk_usage(self._disk)
            reserve = min(_DISK_RESERVE_BYTES, disk.total // 5)
            calls = self._calls_within(disk.free - _ERASURE_RESERVE_BYTES)
            limits.append(_Headroom(disk.free - reserve, calls))
        return limits

    def _nats_limit(self, most: int, stored: int, holds_answers: bool) -> _Headroom:
        """Return a limit's headroom: new tasks may fill 90% of it, and open tasks 98%."""
        free_bytes = most * 49 // 50 - stored
        calls = self._calls_within(free_bytes) if holds_answers or free_bytes <= 0 else _UNLIMITED
        return _Headroom(most * 9 // 10 - stored, calls)

    def _calls_within(self, free_bytes: int) -> int:
        """Return how many calls may be in flight, if their answers have to fit in `free_bytes`."""
        if free_bytes <= self._largest_answer_bytes:
            return 0
        usual = _ANSWER_BYTES if "completed" in self._state.finished else _FIRST_ANSWER_BYTES
        return max(1, free_bytes // max(usual, self._largest_answer_bytes))

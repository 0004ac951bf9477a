"""Refuses new tasks while room is short, so that the open ones can finish."""

import asyncio
import logging
import shutil
from contextlib import suppress
from pathlib import Path

from routebook.broker import streams
from routebook.broker.bus import retry_forever
from routebook.schemas.limits import KIB, MIB
from routebook.services.coordinator.log_writer import LogWriter

_CHECK_S = 2.0
_BYTES_PER_TASK = 4 * KIB  # its events, Decision and Result, if the answer is short
_DISK_RESERVE_BYTES = 128 * MIB

logger = logging.getLogger("routebook")


class AdmissionControl:
    def __init__(self, log: LogWriter, disk: Path | None) -> None:
        self._bus, self._state, self._disk = log.bus, log.state, disk
        self.accepting: bool | None = None
        self._unchecked_bytes = 0  # how much may arrive before the next look
        self._due = asyncio.Event()
        self._checking = asyncio.Lock()

    def spend(self, size_bytes: int, tasks: int = 0) -> None:
        self._unchecked_bytes -= size_bytes + tasks * _BYTES_PER_TASK
        if self._unchecked_bytes < 0:
            self._due.set()

    async def run(self) -> None:
        while True:
            await retry_forever(self.check)
            self._due.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._due.wait(), _CHECK_S)

    async def check(self) -> None:
        async with self._checking:
            room_bytes = await self._room_bytes()
            self._unchecked_bytes = room_bytes // 4 if room_bytes > 0 else 64 * MIB
            # Each time: a leader that had been deposed may have set it since.
            await streams.set_accepting(self._bus, room_bytes > 0)
            if self.accepting != (room_bytes > 0):
                if room_bytes <= 0:
                    logger.warning("storage is nearly full: new tasks are refused")
                elif self.accepting is False:
                    logger.info("there is room again: new tasks are accepted")
                self.accepting = room_bytes > 0

    async def set_replicas(self, replicas: int) -> None:
        """Here, because `check` rewrites the same stream's configuration."""
        async with self._checking:
            await streams.set_replicas(self._bus, replicas)

    async def _room_bytes(self) -> int:
        """The least room under any limit, less a tenth of it and what open tasks will need."""
        bus, rooms = self._bus, [1 << 40]
        if limit := self._state.registry.settings.storage.max_bytes:
            rooms.append(limit * 9 // 10 - await streams.stored_bytes(bus))
        account = await bus.api("INFO")
        for usage in (account, *account.get("tiers", {}).values()):
            if (limit := usage["limits"]["max_storage"]) > 0:
                rooms.append(limit * 9 // 10 - usage["storage"])
        if self._disk:
            disk = shutil.disk_usage(self._disk)
            rooms.append(disk.free - min(_DISK_RESERVE_BYTES, disk.total // 5))
        return min(rooms) - len(self._state.tasks) * _BYTES_PER_TASK

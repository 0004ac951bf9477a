"""Drives the machine's clock, and checks that the streams are still those of the log."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from routebook.broker.bus import NoStream
from routebook.routing.inputs import Tick
from routebook.schemas.errors import DamagedLog, Unreachable
from routebook.services.coordinator.log_writer import LogWriter

_TICK_S = 0.1
_CHECK_S = 1.0
_STALL_S = 3.0
_DOUBTS = 3  # a cluster that is choosing a leader can answer wrongly for a moment


class Watchdog:
    def __init__(self, log: LogWriter, on_reconnect: Callable[[], None]) -> None:
        self._log, self._bus, self._state = log, log.bus, log.state
        self._on_reconnect = on_reconnect
        self._in_touch_at = time.monotonic()
        self._stalled = False
        self._reconnects = self._bus.reconnects
        self._task_stream_created = ""

    async def tick(self) -> None:
        while True:
            stalled = self._stalled or time.monotonic() - self._in_touch_at > _STALL_S
            self._stalled = False
            self._log.submit(Tick(stalled))
            await self._log.room()
            await asyncio.sleep(0 if self._log.machine.is_behind else _TICK_S)

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_S)
            if self._reconnects != self._bus.reconnects:
                self._reconnects, self._stalled = self._bus.reconnects, True
                self._task_stream_created = ""
                self._on_reconnect()
            with suppress(Unreachable):
                await self.check()

    async def check(self) -> None:
        for _ in range(_DOUBTS):
            if not (fault := await self._fault()):
                now = time.monotonic()
                self._stalled |= now - self._in_touch_at > _STALL_S
                self._in_touch_at = now
                return
            await asyncio.sleep(_CHECK_S / 2)
        raise DamagedLog(
            f"{fault}, so it no longer matches the log and tasks could be lost; "
            "restore all streams from one backup, or use a new namespace"
        )

    async def _fault(self) -> str | None:
        bus, names, state = self._bus, self._bus.names, self._state
        tasks_read, last_task_at, results_read = (
            state.tasks_read,
            state.last_task_at,
            state.results_read,
        )
        log_written = self._log.chain.sequence
        try:
            log_end = await bus.last_sequence(names.log_stream)
            tasks = await bus.info(names.task_stream)
            results_end = await bus.last_sequence(names.result_stream)
        except NoStream:
            return "one of the namespace's streams has been deleted"
        # An idle leader makes no append that would tell it.
        if self._log.is_idle:
            await self._log.appender.check_last_writer(log_end)
        for stream, end, read in (
            (names.log_stream, log_end, log_written),
            (names.task_stream, tasks["state"]["last_seq"], tasks_read),
            (names.result_stream, results_end, results_read),
        ):
            if end < read:
                return f"the stream {stream} has lost messages"
        if tasks["created"] != self._task_stream_created:
            last = await bus.get(names.task_stream, tasks_read) if tasks_read else None
            if last and last.time_ms != last_task_at:
                return f"the stream {names.task_stream} has been replaced"
            self._task_stream_created = tasks["created"]
        return None

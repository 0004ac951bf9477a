"""Drives the machine's clock, and checks each second that the streams still match the log."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from routebook.broker.bus import NoStream
from routebook.broker.trimming import reopen_log
from routebook.routing.inputs import Tick
from routebook.schemas.errors import Unreachable
from routebook.services.coordinator.leader import Leader
from routebook.store.damage import lost_messages, refuse_if_damaged

_TICK_S = 0.1
_CHECK_S = 1.0
_STALL_S = 3.0


class Watchdog:
    """Sends the machine its ticks, and checks the streams.

    It also notices a stall of NATS or of this process, during which no lease may lapse.
    """

    def __init__(self, leader: Leader, on_reconnect: Callable[[], None]) -> None:
        self._leader, self._bus, self._state = leader, leader.bus, leader.state
        self._on_reconnect = on_reconnect
        self._checked_at = time.monotonic()
        self._stalled = False
        self._reconnects = self._bus.reconnects

    async def tick(self) -> None:
        while True:
            stalled = self._stalled or time.monotonic() - self._checked_at > _STALL_S
            self._stalled = False
            self._leader.submit(Tick(stalled))
            await self._leader.log.wait_for_capacity()
            await asyncio.sleep(0 if self._leader.machine.is_behind else _TICK_S)

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_S)
            if self._reconnects != self._bus.reconnects:
                self._reconnects, self._stalled = self._bus.reconnects, True
                self._on_reconnect()
            with suppress(Unreachable):
                await self.check()

    async def check(self) -> None:
        """Check the streams.

        Raises `NeedsRepair`, or `Deposed` if another coordinator has written.
        """
        await refuse_if_damaged(self._bus, self._find_damage)
        now = time.monotonic()
        self._stalled |= now - self._checked_at > _STALL_S
        self._checked_at = now

    async def _find_damage(self) -> list[str]:
        bus, leader = self._bus, self._leader
        with suppress(NoStream):
            was_paused, info = leader.log.is_paused, await bus.info(bus.names.log_stream)
            if not (was_paused or leader.log.is_paused):
                await reopen_log(bus, info["config"])
            log_end = info["state"]["last_seq"]
            # An idle leader makes no append that would tell it that it is deposed.
            if leader.log.is_idle:
                await leader.log.appender.check_last_writer(log_end)
        return await lost_messages(bus, self._state, leader.log.chain)

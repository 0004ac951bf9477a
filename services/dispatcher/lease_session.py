"""A dispatcher's time under one name: its lease, its heartbeats and the reports that they carry."""

import asyncio
import secrets
import time
from contextlib import suppress
from typing import Literal

import msgspec

from routebook.broker.bus import Bus
from routebook.schemas.dispatch import HEARTBEAT_MS, LEASE_MS, Heartbeat, Lease, Report
from routebook.schemas.errors import Unreachable

_SAFETY_S = 2.0  # the end of a lease, in which nothing is sent
_REPLY_S = 2.0
_RETRY_S = 0.05
_REPORTS_PER_BEAT = 250  # at their longest, these fit in one message

_decode_lease = msgspec.json.Decoder(Lease).decode


class Released(Exception):
    """Nothing more may be sent under this name."""


class LeaseSession:
    def __init__(self, bus: Bus, capacity: int) -> None:
        self.name = secrets.token_hex(8)
        self.seen = 0
        self.phase: Literal["joining", "working", "draining", "gone"] = "joining"
        self.reports: list[Report] = []  # not yet in the log
        self.slow_polls = 0  # how many deliveries are polling a long task
        self._bus = bus
        self._capacity = capacity
        self._safe_until = self._safe_until_wall = 0.0
        self._abandoned = False
        self._closed = asyncio.Event()
        self._renewed = asyncio.Event()
        self._due = asyncio.Event()

    def may_send(self) -> bool:
        # The monotonic clock stands still while the machine sleeps; the other can be set back.
        return time.monotonic() < self._safe_until and time.time() < self._safe_until_wall

    async def wait_for_lease(self) -> None:
        while not self.may_send():
            if self._closed.is_set():
                raise Released
            self._renewed.clear()
            await self._renewed.wait()

    async def rest(self, seconds: float) -> None:
        """A pause before another send, which ends early if there will be none."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._closed.wait()
                raise Released

    def close(self) -> None:
        self._safe_until = 0.0
        self._closed.set()
        self._renewed.set()

    def abandon(self) -> None:
        """Falls silent, so that the leader treats all that is held as in doubt."""
        self.close()
        self._abandoned = True

    def report(self, report: Report) -> None:
        self.reports.append(report)
        self.beat_now()

    def beat_now(self) -> None:
        self._due.set()

    async def beat(self) -> Lease:
        """Waits until a heartbeat is due, and repeats it until a leader answers."""
        if self.phase != "joining" and not self.reports:
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_MS / 1000):
                    await self._due.wait()
        while not self._abandoned:
            with suppress(Unreachable):
                return await self._beat_once()
            await asyncio.sleep(_RETRY_S)
        return Lease(granted=False)

    async def _beat_once(self) -> Lease:
        self._due.clear()
        reports = self.reports[:_REPORTS_PER_BEAT]
        heartbeat = Heartbeat(self.name, self._capacity, self.seen, reports, self.phase)
        sent_at, sent_at_wall = time.monotonic(), time.time()
        reply = await self._bus.request(
            self._bus.names.heartbeats, msgspec.json.encode(heartbeat), timeout_s=_REPLY_S
        )
        lease = _decode_lease(reply)
        del self.reports[: len(reports)]
        if not lease.granted or heartbeat.phase == "gone":
            self.close()
            return Lease(granted=False)
        if self.phase == "joining":
            self.phase = "draining" if self._closed.is_set() else "working"
        if not self._closed.is_set():
            safe_s = LEASE_MS / 1000 - _SAFETY_S
            self._safe_until, self._safe_until_wall = sent_at + safe_s, sent_at_wall + safe_s
            self._renewed.set()
        return lease

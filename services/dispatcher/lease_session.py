"""A dispatcher's session under one name: its lease, its heartbeats and their reports."""

import asyncio
import secrets
import time
from contextlib import suppress
from typing import Literal

import msgspec

from routebook.broker.bus import Bus
from routebook.schemas.dispatch import (
    HEARTBEAT_MS,
    LEASE_MS,
    Assignment,
    Heartbeat,
    Lease,
    Report,
    ReportKind,
)
from routebook.schemas.errors import Unreachable
from routebook.schemas.events import Fault
from routebook.schemas.messages import Remote

_SAFETY_S = 2.0  # nothing is sent this close to the end of a lease
_REPLY_S = 2.0
_RETRY_S = 0.05
_REPORTS_PER_BEAT = 250  # at their longest, these fit in one message
# This clock keeps running while the machine sleeps, as the leader's clock does.
_LEASE_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)

_decode_lease = msgspec.json.Decoder(Lease).decode


class LeaseSession:
    def __init__(self, bus: Bus, capacity: int) -> None:
        self.name = secrets.token_hex(8)
        self.seen = 0  # the highest ticket taken
        self.phase: Literal["joining", "working", "draining", "gone"] = "joining"
        self.reports: list[Report] = []  # not yet in the log
        self.unsent: set[int] = set()  # tickets given back unsent, until that is in the log
        self.slow_polls = 0  # how many deliveries are polling a long task
        self._bus = bus
        self._capacity = capacity
        self._safe_until = 0.0
        self._abandoned = False
        self._closed = asyncio.Event()
        self._renewed = asyncio.Event()
        self._due = asyncio.Event()

    def may_send(self) -> bool:
        return time.clock_gettime(_LEASE_CLOCK) < self._safe_until

    async def wait_for_lease(self) -> bool:
        """Wait until a message may be sent. Return False if the session closes first."""
        while not self.may_send():
            if self._closed.is_set():
                return False
            self._renewed.clear()
            await self._renewed.wait()
        return True

    async def sleep(self, seconds: float) -> bool:
        """Pause before another send. Return False at once if the session closes."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._closed.wait()
        return not self._closed.is_set()

    def close(self) -> None:
        """Never send to an agent under this name again."""
        self._safe_until = 0.0
        self._closed.set()
        self._renewed.set()

    def abandon(self) -> None:
        """Stop the heartbeats, so that the leader treats every held attempt as in doubt."""
        self.close()
        self._abandoned = True

    def report(
        self,
        assignment: Assignment,
        kind: ReportKind,
        remote: Remote | None = None,
        fault: Fault | None = None,
    ) -> None:
        self.reports.append(Report(assignment.ticket, assignment.task_id, kind, remote, fault))
        self.beat_now()

    def give_back(self, assignment: Assignment, kind: ReportKind, was_unsent: bool) -> None:
        if was_unsent:
            self.unsent.add(assignment.ticket)
        self.report(assignment, kind)

    def beat_now(self) -> None:
        self._due.set()

    async def beat(self) -> Lease:
        """Wait until a heartbeat is due, and repeat it until a leader answers."""
        if self.phase != "joining" and not self.reports:
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_MS / 1000):
                    await self._due.wait()
        # Not `retry_forever`: its growing pauses would use up the lease during a takeover.
        while not self._abandoned:
            with suppress(Unreachable):
                return await self._beat_once()
            await asyncio.sleep(_RETRY_S)
            # "failing" is a hint that the next failure repeats. A leader of 0.1.0 answers no
            # heartbeat that has one, so keeping it would lapse the lease during an upgrade.
            self.reports[:] = [each for each in self.reports if each.kind != "failing"]
        return Lease(granted=False)

    async def _beat_once(self) -> Lease:
        self._due.clear()
        reports = self.reports[:_REPORTS_PER_BEAT]
        heartbeat = Heartbeat(self.name, self._capacity, self.seen, reports, self.phase)
        sent_at = time.clock_gettime(_LEASE_CLOCK)
        reply = await self._bus.request(
            self._bus.names.heartbeats, msgspec.json.encode(heartbeat), timeout_s=_REPLY_S
        )
        lease = _decode_lease(reply)
        del self.reports[: len(reports)]
        if not lease.granted or heartbeat.phase == "gone":
            self.close()
            return Lease(granted=False)
        self.unsent -= {report.ticket for report in reports if report.kind != "failing"}
        if self.phase == "joining":
            self.phase = "draining" if self._closed.is_set() else "working"
        if not self._closed.is_set():
            self._safe_until = sent_at + LEASE_MS / 1000 - _SAFETY_S
            self._renewed.set()
        return lease

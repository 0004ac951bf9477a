"""A producer that remembers what NATS accepted."""

import asyncio
import random
from contextlib import suppress
from dataclasses import dataclass

import routebook
from bench.faults.agents import DECLINE, TOPICS
from bench.faults.site import PATIENCE_S

# topic, trust domain, route: share
_MIX = {
    ("refunds", "internal", None): 30,
    ("refunds", "partner", None): 10,
    ("refunds", None, None): 15,
    ("network", "internal", None): 5,
    ("network", None, None): 15,
    ("parcels", None, None): 15,
    ("parcels", None, "hasty"): 5,  # ends undeliverable in a short outage
    ("travel", None, None): 4,
    ("travel", "internal", None): 1,  # unroutable
}
WITH_HELD = _MIX | {("payouts", None, None): 5}  # these need a reviewer
_STEP_S = 0.02


@dataclass(frozen=True)
class Sent:
    topic: str
    domain: str | None


class Load:
    def __init__(self, book, seed=0):
        self.book = book
        self.accepted = {}
        self.unconfirmed = {}  # refused or given up, perhaps after a try that was stored
        self._random = random.Random(seed)
        self._count = 0

    async def send(self, topic, domain=None, route=None):
        """Repeats the publish under one id, as a careful producer does, and returns the id."""
        self._count += 1
        task_id = f"task-{self._count}"
        text = f"{TOPICS[topic]} {DECLINE if self._count % 20 == 0 else ''} #{task_id}"
        self.unconfirmed[task_id] = Sent(topic, domain)
        async with asyncio.timeout(PATIENCE_S):
            while task_id not in self.accepted:
                with suppress(routebook.Unreachable):
                    await self.book.publish(text, id=task_id, trust_domain=domain, route=route)
                    self.accepted[task_id] = self.unconfirmed.pop(task_id)
        return task_id

    async def ask(self, topic, domain=None):
        return await self.book.result(await self.send(topic, domain), timeout=PATIENCE_S)

    async def send_mix(self, count, per_s, mix=_MIX):
        kinds = self._random.choices(list(mix), list(mix.values()), k=count)
        step = max(1, round(per_s * _STEP_S))
        async with asyncio.TaskGroup() as group:
            for start in range(0, count, step):
                for kind in kinds[start : start + step]:
                    group.create_task(self.send(*kind))
                await asyncio.sleep(step / per_s)

    async def drained(self, timeout_s=PATIENCE_S):
        async with asyncio.timeout(timeout_s):
            while True:
                with suppress(routebook.Unreachable):
                    status = await self.book.status()
                    if not status.open_tasks and not status.unread_tasks:
                        return
                await asyncio.sleep(0.2)

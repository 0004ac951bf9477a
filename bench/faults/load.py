"""Producers that remember what NATS accepted."""

import asyncio
import json
import random
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import routebook
from bench.faults.agents import DECLINE, TOPICS
from bench.faults.site import PATIENCE_S
from routebook.schemas.subjects import Sender, full_id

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
    ("refunds+parcels", None, "splitting"): 6,
    ("network+refunds", "internal", "splitting"): 3,
}
_PRODUCERS = {None: 3, "flood": 15, "quiet": 1, "other": 1}  # with their shares; all reuse ids
WITH_HELD = _MIX | {("payouts", None, None): 5}  # these need a reviewer
_STEP_S = 0.02


@dataclass(frozen=True)
class Sent:
    topic: str  # or several, joined by +
    domain: str | None


class Load:
    def __init__(self, book, seed=0, bus=None):
        """With `bus`, most of the mix comes from named producers."""
        self.book, self._bus = book, bus
        self.accepted = {}
        self.unconfirmed = {}  # refused or given up, perhaps after a try that was stored
        self._random = random.Random(seed)
        self._counts = Counter()

    async def send(self, topic, domain=None, route=None, producer=None):
        """Repeats the publish under one id, as a careful producer does, and returns the id."""
        self._counts[producer] += 1
        own_id = f"task-{self._counts[producer]}"
        task_id, topics = full_id(producer, own_id), topic.split("+")
        text = f"{TOPICS[topics[0]]} {DECLINE * (self._counts[producer] % 20 == 0)} #{task_id}"
        if len(topics) > 1:
            requests = (f"{TOPICS[one]} #{task_id}/{n}" for n, one in enumerate(topics, 1))
            text = " and also ".join(requests)
        task = {"id": own_id, "text": text, "trust_domain": domain}
        self.unconfirmed[task_id] = Sent(topic, domain)
        async with asyncio.timeout(PATIENCE_S):
            while task_id not in self.accepted:
                with suppress(routebook.Unreachable):
                    await self._publish(task, route, producer)
                    self.accepted[task_id] = self.unconfirmed.pop(task_id)
        return task_id

    async def _publish(self, task, route, producer):
        if producer is None:
            return await self.book.publish(task, route=route)
        # These servers have no users, so the name is put where a server with users would put it.
        subject = f"{self._bus.names.tasks()}.{route or 'default'}{Sender(producer, True).suffix}"
        return await self._bus.publish(subject, json.dumps(task).encode())

    async def ask(self, topic, domain=None):
        return await self.book.result(await self.send(topic, domain), timeout=PATIENCE_S)

    async def send_mix(self, count, per_s, mix=_MIX):
        kinds = self._random.choices(list(mix), list(mix.values()), k=count)
        step = max(1, round(per_s * _STEP_S))
        async with asyncio.TaskGroup() as group:
            for start in range(0, count, step):
                for kind in kinds[start : start + step]:
                    [producer] = self._random.choices(list(_PRODUCERS), list(_PRODUCERS.values()))
                    group.create_task(self.send(*kind, producer if self._bus else None))
                await asyncio.sleep(step / per_s)

    async def drained(self, timeout_s=PATIENCE_S):
        async with asyncio.timeout(timeout_s):
            while True:
                with suppress(routebook.Unreachable):
                    status = await self.book.status()
                    if not status.open_tasks and not status.unread_tasks:
                        return
                await asyncio.sleep(0.2)

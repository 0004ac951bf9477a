"""Producers that remember what NATS accepted."""

import asyncio
import json
import random
import time
from collections import Counter
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import cache

import routebook
from bench.faults.agents import DECLINE, TOPICS
from bench.faults.site import PATIENCE_S
from routebook.schemas.subjects import Sender, full_id, split_id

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
_STEP_S = 0.05
_RETRY_S = 0.2
_CATCH_UP = 1.5  # times the rate, after a pause


@dataclass(frozen=True)
class Sent:
    topic: str  # or several, joined by +
    domain: str | None


_shared_sent = cache(Sent)


def _task(task_id, sent):
    own_id, topics = split_id(task_id)[1], sent.topic.split("+")
    declines = own_id.endswith(("00", "20", "40", "60", "80"))
    text = f"{TOPICS[topics[0]]} {DECLINE * declines} #{task_id}"
    if len(topics) > 1:
        requests = (f"{TOPICS[one]} #{task_id}/{n}" for n, one in enumerate(topics, 1))
        text = " and also ".join(requests)
    task = {"id": own_id, "text": text, "trust_domain": sent.domain}
    # Half of the tasks name their skill. So do the unroutable ones: by text alone, they might
    # rightly go to an agent that has learned a similar example.
    if len(topics) == 1 and (own_id[-1] in "01234" or sent == Sent("travel", "internal")):
        task["required_skills"] = topics
    return task


class Load:
    def __init__(self, book, seed=0, bus=None):
        """With `bus`, most of the mix comes from named producers."""
        self.book, self._bus = book, bus
        self.accepted = {}
        self.unconfirmed = {}  # refused or given up, perhaps after a try that was stored
        self.resent = set()  # the ids that were sent again after they had been archived
        self.count = 0  # of the tasks that were sent, with the children that they split into
        self._random = random.Random(seed)
        self._counts = Counter()

    async def send(self, topic, domain=None, route=None, producer=None, prefix="task-"):
        """Send a new task, and return its id once NATS has acknowledged it."""
        self._counts[producer] += 1
        self.count += 3 if "+" in topic else 1
        task_id = full_id(producer, f"{prefix}{self._counts[producer]}")
        self.unconfirmed[task_id] = sent = _shared_sent(topic, domain)
        await self._store(_task(task_id, sent), route, producer)
        self.accepted[task_id] = self.unconfirmed.pop(task_id)
        return task_id

    async def resend(self, task_id):
        await self._store(_task(task_id, self.accepted[task_id]), None, split_id(task_id)[0])
        self.resent.add(task_id)

    async def _store(self, task, route, producer):
        """Repeat the publish under one id, as a careful producer does."""
        give_up_at = time.monotonic() + PATIENCE_S
        while True:
            try:
                return await self._publish(task, route, producer)
            except routebook.Unreachable:
                if time.monotonic() > give_up_at:
                    raise
                await asyncio.sleep(_RETRY_S)

    async def _publish(self, task, route, producer):
        if producer is None:
            return await self.book.publish(task, route=route)
        # These servers have no users, so the name is put where a server with users would put it.
        subject = f"{self._bus.names.tasks()}.{route or 'default'}{Sender(producer, True).suffix}"
        return await self._bus.publish(subject, json.dumps(task).encode())

    async def ask(self, topic, domain=None):
        return await self.book.result(await self.send(topic, domain), timeout=PATIENCE_S)

    async def send_mix(self, count, per_s, mix=_MIX):
        async with asyncio.TaskGroup() as group, aclosing(self.paced(per_s, mix)) as sends:
            for _ in range(count):
                group.create_task(self.send(*await anext(sends)))

    async def paced(self, per_s, mix):
        """Yield arguments for `send` at a steady rate, which counts a split task's children."""
        kinds, shares = list(mix), list(mix.values())
        producers = _PRODUCERS if self._bus else {None: 1}
        due_at = time.monotonic()
        while True:
            step_began, tasks = time.monotonic(), 0
            while due_at <= step_began and tasks < per_s * _STEP_S * _CATCH_UP:
                [kind] = self._random.choices(kinds, shares)
                [producer] = self._random.choices(list(producers), list(producers.values()))
                size = 3 if "+" in kind[0] else 1
                due_at, tasks = due_at + size / per_s, tasks + size
                yield *kind, producer
            await asyncio.sleep(_STEP_S)

    async def drained(self, timeout_s=PATIENCE_S):
        async with asyncio.timeout(timeout_s):
            while True:
                with suppress(routebook.Unreachable):
                    status = await self.book.status()
                    if not status.open_tasks and not status.unread_tasks:
                        return
                await asyncio.sleep(0.2)

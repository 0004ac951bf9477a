"""The coordinator's side of the dispatch protocol, worked by hand, facing a real Dispatcher."""

import asyncio
import json
import uuid
from contextlib import asynccontextmanager

import msgspec

from routebook.agents.cards import CardFetcher
from routebook.schemas.agents import Access, Agent
from routebook.schemas.clock import now_ms
from routebook.schemas.dispatch import Assignment, Assignments, Heartbeat, Lease
from routebook.schemas.messages import Progress
from routebook.services.dispatcher import Dispatcher
from routebook.store.results import find_result
from tests.support.waiting import eventually


async def endpoint_of(url, access=None, **settings):
    agent = Agent(name="agent", uri="", url=url, access=access or Access(), **settings)
    async with CardFetcher() as fetcher:
        return msgspec.structs.replace(agent, card=await fetcher.fetch(agent)).endpoint


class Desk:
    def __init__(self, bus):
        self.bus = bus
        self.dispatcher = Dispatcher(bus, capacity=100)
        self.heartbeats, self.reports, self.progress = [], [], []
        self.lapsed = set()
        self.silent = False
        self.tickets = 0

    @property
    def name(self):
        return self.heartbeats[-1].dispatcher

    @asynccontextmanager
    async def open(self):
        names = self.bus.names
        async with (
            self.bus.listening(names.heartbeats, self._on_heartbeat),
            self.bus.listening(names.progress("*"), self._on_progress),
        ):
            self.running = asyncio.create_task(self.dispatcher.run())
            try:
                await self.dispatcher.ready.wait()
                yield self
            finally:
                self.running.cancel()
                await asyncio.wait([self.running])

    def write(self, task="ping", **fields):
        """An Order that has not been sent. `task` is its text, its fields or its JSON."""
        task = {"text": task} if isinstance(task, str) else task
        self.tickets += 1
        now = now_ms()
        defaults = {
            "task_id": uuid.uuid4().hex,
            "attempt": 1,
            "route": "default",
            "agent": "agent",
            "sequence": 1,
            "received_at": now,
            "started_at": now,
            "give_up_at": now + 60_000,
            "message_id": uuid.uuid4().hex,
            "context_id": uuid.uuid4().hex,
            "body": msgspec.Raw(task if isinstance(task, bytes) else json.dumps(task)),
        }
        return Assignment(self.tickets, **defaults | fields)

    async def post(self, orders):
        await self.bus.tell(self.bus.names.assignments(self.name), msgspec.json.encode(orders))

    async def order(self, to, task="ping", **fields):
        """`to` is an Endpoint, or an agent whose card gives one."""
        endpoint = to if isinstance(to, msgspec.Struct) else await endpoint_of(to.url)
        order = self.write(task, **fields)
        await self.post(Assignments(0, [order], {order.agent: endpoint}))
        return order

    async def cancel(self, order):
        await self.post(Assignments(0, cancel=[order.ticket]))

    async def result(self, order):
        return await eventually(lambda: find_result(self.bus, order.task_id))

    async def ask(self, to, task="ping", **fields):
        return await self.result(await self.order(to, task, **fields))

    async def report(self, order, kind):
        def matching():
            return [r for r in self.reports if (r.ticket, r.kind) == (order.ticket, kind)]

        return (await eventually(matching))[0]

    async def _on_heartbeat(self, message):
        if self.silent:
            return
        heartbeat = msgspec.json.decode(message.data, type=Heartbeat)
        self.heartbeats.append(heartbeat)
        self.reports += heartbeat.reports
        await message.respond(msgspec.json.encode(Lease(heartbeat.dispatcher not in self.lapsed)))

    async def _on_progress(self, message):
        self.progress.append(msgspec.json.decode(message.data, type=Progress))

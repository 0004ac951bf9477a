import asyncio
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass

import pytest

from routebook.broker.app import open_app
from routebook.broker.connection import NatsSettings, open_bus
from routebook.broker.consumer import scan
from routebook.client.asynchronous import open_client
from routebook.client.configs import read_config
from routebook.services.coordinator.service import Coordinator
from routebook.services.dispatcher import Dispatcher
from routebook.store.batches import Chain
from routebook.store.reader import read_log
from tests.support.scripted_agent import ScriptedAgent
from tests.support.system import write_config

REFUND = "Please refund my invoice"


@dataclass
class Running:
    service: object
    job: asyncio.Task

    async def crash(self):
        self.job.cancel()
        await asyncio.gather(self.job, return_exceptions=True)


class Rig:
    """Services that a test starts and stops one by one, with one agent, `billing`."""

    def __init__(self, stack, folder):
        self.stack, self.folder = stack, folder

    async def open(self, url, namespace):
        enter = self.stack.enter_async_context
        self.settings = NatsSettings(url, namespace)
        skills = [{"id": "refunds", "examples": [REFUND, "I was charged twice"]}]
        self.agent = await enter(ScriptedAgent("billing", skills=skills))
        self.bus = await enter(open_bus(self.settings))
        self.names = self.bus.names
        self.book = await enter(open_client(self.settings))
        return self

    def config(self, toml=""):
        text = f'[agents.billing]\nurl = "{self.agent.url}"\n{toml}'
        return read_config(write_config(self.folder / "routebook.toml", text))

    async def coordinator(self, toml="", keys="keys", **options):
        app = await self.stack.enter_async_context(open_app(self.settings))
        return await self._run(Coordinator(app, self.folder / keys, self.config(toml), **options))

    async def dispatcher(self):
        return await self._run(
            Dispatcher(await self.stack.enter_async_context(open_bus(self.settings)))
        )

    async def messages(self, stream, subject=None):
        async with aclosing(scan(self.bus, stream, subject=subject)) as pages:
            return [message async for page in pages for message in page]

    async def events(self, kind=object):
        batches = [batch async for batch, _ in read_log(self.bus, Chain())]
        return [event for batch in batches for event in batch.events if isinstance(event, kind)]

    async def _run(self, service):
        running = Running(service, asyncio.create_task(service.run()))
        self.stack.push_async_callback(running.crash)
        ready = asyncio.create_task(service.ready.wait())
        await asyncio.wait([running.job, ready], return_when=asyncio.FIRST_COMPLETED)
        ready.cancel()
        if running.job.done():
            running.job.result()
        return running


@pytest.fixture
async def open_rig(tmp_path, namespace):
    async with AsyncExitStack() as stack:
        yield lambda url: Rig(stack, tmp_path).open(url, namespace)


@pytest.fixture
async def rig(open_rig, nats_url):
    return await open_rig(nats_url)

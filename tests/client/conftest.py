"""A real server with real streams, on which the test itself decides when a Result comes."""

from contextlib import aclosing

import pytest

import routebook
from routebook.broker.consumer import scan
from routebook.schemas.messages import Result
from routebook.schemas.tasks import parse_task
from routebook.store.results import stamp, store_result
from tests.support.waiting import eventually


class Desk:
    def __init__(self, bus):
        self.bus = bus

    async def tasks(self, at_least=0):
        stream = self.bus.names.task_stream

        async def enough():
            return await self.bus.last_sequence(stream) >= at_least

        await eventually(enough)
        async with aclosing(scan(self.bus, stream)) as pages:
            return [message async for page in pages for message in page]

    async def answer(self, message, /, **fields):
        task, route = parse_task(message.data), self.bus.names.route_of(message.subject)
        result = Result(**{"task_id": task.id, "status": "completed", "text": task.text, **fields})
        await store_result(self.bus, stamp(result, task, route, message.sequence, message.time_ms))

    async def store(self, *task_ids, **fields):
        for task_id in task_ids:
            await store_result(
                self.bus, Result(task_id=task_id, **{"status": "completed", **fields})
            )


@pytest.fixture
def desk(bus):
    return Desk(bus)


@pytest.fixture
async def book(desk, nats_url, namespace):
    async with routebook.connect(nats_url, namespace=namespace) as book:
        yield book

"""An audit of a system at work must raise no false alarm."""

import asyncio

import pytest

from routebook.broker.connection import NatsSettings, open_bus
from routebook.replay.explain import explain
from routebook.replay.export import export
from routebook.replay.recompute import replay
from routebook.replay.sources import LiveLog, open_file
from routebook.replay.verify import verify
from tests.replay.story import PARCEL
from tests.support.office import DNS, REFUND


async def test_tasks_duplicates_and_erasures_in_flight(office, nats_url, namespace, tmp_path):
    book = office.book

    async def work(worker):
        for number in range(12):
            task_id, text = f"{worker}-{number}", (DNS, REFUND, "Zebra quilting")[number % 3]
            await book.ask(text, id=task_id, conversation=f"{worker}" if number % 4 else None)
            if number % 3 == 0:
                await book.erase(task_id)
            if number % 2 == 0:
                await book.publish(text, id=task_id)

    async def audit():
        assert (await verify(LiveLog(bus))).problems == []
        done = await export(LiveLog(bus), path := tmp_path / "audit.jsonl", with_content=True)
        assert done.problems == []
        with open_file(path) as file:
            assert (await verify(file, checkpoints=[done.checkpoint])).problems == []
            return await replay(file, rematch=True)

    async with open_bus(NatsSettings(nats_url, namespace)) as bus:
        traffic = asyncio.gather(*map(work, range(6)))
        while not traffic.done():
            assert (await audit()).ok
        await traffic
        report = await audit()
    assert (report.ok, report.matched, report.rematch.drifted) == (True, 72, 0)


@pytest.mark.parametrize("verb", ["explain", "verify"])
async def test_a_task_whose_result_is_stored_is_not_called_open(desk, bus, verb):
    desk.send("quick", PARCEL)
    desk.commit()
    desk.finish("quick")
    desk.commit()
    subject, ending = desk.outbox.pop()
    await desk.publish(bus)

    class Lagging(LiveLog):
        """The ending is logged only once the log has been read."""

        async def pages(self, after):
            is_first_pass = not after.position
            async for page in super().pages(after):
                yield page
            if is_first_pass:
                await bus.publish(subject, ending)

    if verb == "explain":
        assert (await explain(Lagging(bus), "quick")).status == "completed"
    else:
        tasks = (await verify(Lagging(bus))).tasks
        assert (tasks.open, tasks.finished) == (0, 1)

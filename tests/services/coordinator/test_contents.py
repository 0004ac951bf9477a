"""The coordinator's access to the messages of open tasks."""

import asyncio

from routebook.services.coordinator import contents


async def test_tasks_that_are_not_cached_are_read_side_by_side(rig, monkeypatch):
    await rig.coordinator()
    texts = [f"text {number}" for number in range(3)]
    for text in texts:
        await rig.book.publish(text)
    read_task, all_have_begun = contents.read_task, asyncio.Barrier(len(texts))

    async def read_with_the_others(bus, sequence):
        await all_have_begun.wait()
        return await read_task(bus, sequence)

    monkeypatch.setattr(contents, "read_task", read_with_the_others)
    tasks = await contents.Contents(rig.bus).tasks([3, 1, 2])
    assert [task.text for task in tasks] == [texts[2], texts[0], texts[1]]

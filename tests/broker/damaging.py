"""Ways to damage a namespace, and the checks that a repaired one must pass."""

import pytest

from routebook.broker.bulk import FENCE
from routebook.broker.streams import declare, delete_stream
from routebook.replay.sources import LiveLog
from routebook.replay.verify import verify
from routebook.store.damage import NeedsRepair
from tests.support.rig import REFUND

IDS = [f"t{number}" for number in range(6)]


async def stop(*running):
    for each in running:
        if hasattr(each.service, "drain"):
            await each.service.drain()
        else:
            each.service.stop()
        await each.job


async def finish_tasks(rig):
    """Runs `IDS` to their end, and stops the services."""
    coordinator, dispatcher = await rig.coordinator(), await rig.dispatcher()
    for task_id in IDS:
        await rig.book.ask(f"{REFUND} {task_id}", id=task_id, conversation=f"with-{task_id}")
    await verify(LiveLog(rig.bus))  # which waits until the last Result is logged
    await stop(dispatcher, coordinator)


async def rewrite(rig, stream, change):
    """Makes the stream again, with the messages that `change` returns."""
    messages = change(await rig.messages(stream))
    await delete_stream(rig.bus, stream)
    await declare(rig.bus, 1)
    for last, message in enumerate(messages):
        await rig.bus.publish(message.subject, message.data, {FENCE: str(last)})


def first_half(messages):
    return messages[: len(messages) // 2]


def without_the_middle(messages):
    return first_half(messages) + messages[len(messages) // 2 + 1 :]


async def assert_refuses(rig):
    with pytest.raises(NeedsRepair, match="routebook repair"):
        await rig.coordinator()


async def assert_sound(rig):
    """It leads, runs no old task again, routes new ones, verifies, replays and erases."""
    await rig.coordinator()
    await rig.dispatcher()
    sends = len(rig.agent.sends)
    for task_id in IDS:
        await rig.book.publish(REFUND, id=task_id)
    assert (await rig.book.ask(REFUND, id="afterwards")).status == "completed"
    assert len(rig.agent.sends) == sends + 1
    await rig.book.erase(conversation="with-t5")
    await rig.book.erase("t0")
    for stream in (rig.names.task_stream, rig.names.result_stream):
        stored = b"".join(message.data for message in await rig.messages(stream))
        assert f"{REFUND} t5".encode() not in stored and f"{REFUND} t0".encode() not in stored
    decisions = b"".join(m.data for m in await rig.messages(rig.names.decision_stream))
    assert b'"t5"' not in decisions
    report = await verify(LiveLog(rig.bus))
    assert report.problems == []
    assert report.repairs and "A repair at" in report.caveats[0]
    assert (await rig.book.replay()).ok

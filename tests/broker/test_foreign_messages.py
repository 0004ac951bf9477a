import asyncio

import pytest

from routebook.broker.objects import chunk_subject, get_object, info_subject, put_object
from routebook.broker.streams import declare, delete_stream
from routebook.replay.sources import LiveLog
from routebook.replay.verify import verify
from routebook.schemas.messages import Result
from routebook.store.results import find_refusal, store_refusal
from tests.broker.damaging import stop
from tests.support.rig import REFUND
from tests.support.waiting import eventually


async def decided(rig, count):
    return sorted([decision.task_id async for decision in rig.book.decisions(count=count)])


@pytest.mark.parametrize("while_leading", [True, False])
async def test_stray_messages_cost_no_decision(rig, while_leading):
    leader = await rig.coordinator()
    await rig.dispatcher()
    await rig.book.ask(REFUND, id="a")
    if not while_leading:
        await stop(leader)
    for stray in (b"junk", b"{}", b""):
        await rig.bus.publish(rig.names.decisions("default"), stray)
    for task_id in "bc":
        await rig.book.publish(REFUND, id=task_id)
    if not while_leading:
        leader = await rig.coordinator()
    await rig.book.ask(REFUND, id="d")
    assert await decided(rig, 4) == list("abcd")
    assert (await rig.book.status()).decisions == 4
    report = await verify(LiveLog(rig.bus))
    assert (report.problems, report.stored_decisions >= 4) == ([], True)
    assert any("displaced" in caveat for caveat in report.caveats)

    await stop(leader)
    await delete_stream(rig.bus, rig.names.decision_stream)
    await rig.coordinator()
    assert await decided(rig, 4) == list("abcd")
    await rig.book.erase("b")
    stored = await rig.messages(rig.names.decision_stream)
    assert len(stored) == 3 and not any(b'"b"' in message.data for message in stored)
    assert (await verify(LiveLog(rig.bus))).problems == []
    assert (await rig.book.replay()).ok


async def test_a_new_leader_finds_a_decision_whose_place_was_taken(rig):
    leader = await rig.coordinator()
    for task_id in "abc":
        await rig.book.ask("a recipe for pasta", id=task_id)
    await stop(leader)
    first, _, third = await rig.messages(rig.names.decision_stream)
    await delete_stream(rig.bus, rig.names.decision_stream)
    await declare(rig.bus, 1)
    for message in (first, first, third):  # the stray one is a valid Decision
        await rig.bus.publish(message.subject, message.data)
    await rig.coordinator()
    assert await decided(rig, 4) == list("aabc")


async def test_a_waiting_client_passes_over_junk_on_its_result_subject(rig):
    await rig.coordinator()
    asking = asyncio.create_task(rig.book.ask(REFUND, id="a"))
    await eventually(lambda: rig.bus.get(rig.names.task_stream, 1))
    await rig.bus.publish(rig.names.results("a"), b"junk")
    await rig.dispatcher()
    assert (await asking).status == "completed"


async def test_junk_hides_no_object_and_no_refusal(bus):
    bucket = bus.names.body_bucket
    name = await put_object(bus, bucket, "a", b"body")
    for subject in (info_subject(bucket, name), chunk_subject(bucket, name)):
        await bus.publish(subject, b"junk")
    assert await get_object(bus, bucket, name) == b"body"
    await store_refusal(bus, refusal := Result(task_id="a", status="rejected"))
    await bus.publish(bus.names.notes("a", "refusal"), b"junk")
    assert await find_refusal(bus, "a") == refusal

"""Runs of messages. The atomic cases need nats-server 2.15, which `scripts/test` fetches."""

import asyncio
import json
from pathlib import Path

import pytest

from routebook.broker.bulk import GroupCommit, publish_in_sequence
from routebook.broker.bus import Conflict
from routebook.broker.streams import declare
from routebook.schemas.errors import Refused
from routebook.schemas.limits import TASK_BYTES
from routebook.services.local_server import find_program, local_server, version_of
from tests.support.rig import REFUND
from tests.support.waiting import eventually

NEWEST = Path(__file__).parents[2] / ".tools/nats-newest/usr/sbin/nats-server"
PROGRAM = str(NEWEST) if NEWEST.exists() else find_program()

needs_batches = pytest.mark.skipif(
    version_of(PROGRAM) < (2, 15), reason="this nats-server flushes each message"
)


@pytest.fixture
def server(tmp_path):
    with local_server(tmp_path / "data", sync=False, program=PROGRAM) as running:
        yield running


def run_of(rig, numbers):
    return [(rig.names.decisions(f"route{n % 2}"), b"%d" % n) for n in numbers]


async def stored(rig):
    return [(m.subject, m.data) for m in await rig.messages(rig.names.decision_stream)]


@pytest.mark.parametrize("atomic", [False, pytest.param(True, marks=needs_batches)])
async def test_a_run_is_stored_in_order_and_only_once(server, open_rig, atomic):
    rig = await open_rig(server.url)
    await declare(rig.bus, 1)
    await publish_in_sequence(rig.bus, run_of(rig, range(40)), 0, atomic=atomic)
    with pytest.raises(Conflict):
        await publish_in_sequence(rig.bus, run_of(rig, range(40)), 0, atomic=atomic)
    await publish_in_sequence(rig.bus, run_of(rig, range(40, 80)), 40, atomic=atomic)
    assert await stored(rig) == run_of(rig, range(80))
    last = await rig.bus.get(rig.names.decision_stream, 80)
    assert ("Nats-Batch-Commit" in last.headers) == atomic


@needs_batches
async def test_a_batch_that_the_server_refuses_goes_one_by_one(server, open_rig):
    rig = await open_rig(server.url)
    await declare(rig.bus, 1)
    await publish_in_sequence(
        rig.bus, run_of(rig, range(1100)), 0, atomic=True
    )  # its limit is 1,000
    assert await stored(rig) == run_of(rig, range(1100))


@needs_batches
async def test_a_backlog_of_decisions_shares_flushes(server, open_rig):
    rig = await open_rig(server.url)
    await declare(rig.bus, 1)
    ids = await asyncio.gather(*(rig.book.publish(REFUND) for _ in range(300)))
    await rig.coordinator()

    async def all_published():
        return len(await stored(rig)) == len(ids)

    await eventually(all_published)
    assert [decision.task_id async for decision in rig.book.decisions(count=300)] == ids
    messages = await rig.messages(rig.names.decision_stream)
    assert any("Nats-Batch-Commit" in message.headers for message in messages)


CREATE_ONCE = {"Nats-Expected-Last-Subject-Sequence": "0"}


async def publish_together(rig, messages, headers=None):
    group = GroupCommit(rig.bus)
    sending = (group.publish(subject, data, headers) for subject, data in messages)
    return await asyncio.gather(*sending, return_exceptions=True)


def batches_in(messages):
    return sum("Nats-Batch-Commit" in (message.headers or ()) for message in messages)


@needs_batches
async def test_tasks_sent_in_bulk_and_their_results_share_flushes(server, open_rig):
    rig = await open_rig(server.url)
    await declare(rig.bus, 1)
    ids = await asyncio.gather(*(rig.book.publish(REFUND, route="nowhere") for _ in range(300)))
    tasks = await rig.messages(rig.names.task_stream)
    assert [json.loads(message.data)["id"] for message in tasks] == ids
    assert batches_in(tasks)

    await rig.coordinator()
    results = await asyncio.gather(*map(rig.book.result, ids))
    assert [result.task_id for result in results] == ids
    assert batches_in(await rig.messages(rig.names.result_stream))


@pytest.mark.parametrize("allows_batches", [False, pytest.param(True, marks=needs_batches)])
async def test_a_conflict_in_a_group_fails_only_its_own_message(server, open_rig, allows_batches):
    rig = await open_rig(server.url)
    config = {"name": "ONCE", "subjects": ["once.*"]}
    await rig.bus.api(
        "STREAM.CREATE.ONCE", config | {"allow_atomic": True} if allows_batches else config
    )
    await rig.bus.publish("once.70", b"earlier")
    messages = [(f"once.{number}", b"new") for number in range(400)]
    errors = await publish_together(rig, messages, CREATE_ONCE)
    assert {n: type(error) for n, error in enumerate(errors) if error} == {70: Conflict}
    found = await rig.messages("ONCE")
    expected = [("once.70", b"earlier"), *messages[:70], *messages[71:]]
    assert [(message.subject, message.data) for message in found] == expected
    assert batches_in(found) == allows_batches  # the group after the conflict is a batch again


async def test_a_group_takes_the_largest_task_and_refuses_only_a_larger_one(server, open_rig):
    rig = await open_rig(server.url)
    await declare(rig.bus, 1)
    sizes = [10] * 50 + [TASK_BYTES, 2 * rig.bus.connection.max_payload] + [10] * 50
    errors = await publish_together(rig, [(rig.names.tasks(), b"x" * size) for size in sizes])
    assert {n: type(error) for n, error in enumerate(errors) if error} == {51: Refused}
    del sizes[51]
    assert [len(message.data) for message in await rig.messages(rig.names.task_stream)] == sizes


@needs_batches
async def test_a_message_whose_sender_gave_up_while_it_queued_is_not_sent(server, open_rig):
    rig = await open_rig(server.url)
    await declare(rig.bus, 1)
    group, subject = GroupCommit(rig.bus), rig.names.tasks()
    sending = [asyncio.create_task(group.publish(subject, b"%d" % n)) for n in range(400)]
    await asyncio.sleep(0)
    sending.pop(350).cancel()
    await asyncio.gather(*sending)
    found = [int(message.data) for message in await rig.messages(rig.names.task_stream)]
    assert found == [*range(350), *range(351, 400)]

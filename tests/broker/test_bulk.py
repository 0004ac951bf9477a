"""Runs of messages. The atomic cases need nats-server 2.15, which `scripts/test` fetches."""

import asyncio
from pathlib import Path

import pytest

from routebook.broker.bulk import ONE_FLUSH_SINCE, publish_in_sequence
from routebook.broker.bus import Conflict
from routebook.broker.streams import declare
from routebook.services.local_server import find_program, local_server, version_of
from tests.support.rig import REFUND
from tests.support.waiting import eventually

NEWEST = Path(__file__).parents[2] / ".tools/nats-newest/usr/sbin/nats-server"
PROGRAM = str(NEWEST) if NEWEST.exists() else find_program()

needs_batches = pytest.mark.skipif(
    version_of(PROGRAM) < ONE_FLUSH_SINCE, reason="this nats-server flushes each message"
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

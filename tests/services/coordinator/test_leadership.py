import asyncio
import json

import pytest

from routebook.broker.streams import declare, object_stream
from routebook.routing.state import State, encode_state
from routebook.schemas import events
from routebook.schemas.errors import DamagedLog
from routebook.store.batches import Chain
from routebook.store.keys import WrongKeys
from routebook.store.snapshots import list_snapshots
from routebook.store.states import catch_up, nearest_state
from routebook.store.writer import Deposed, append
from tests.support.rig import REFUND
from tests.support.waiting import eventually


async def test_of_two_writers_at_one_position_only_one_commits(rig):
    await declare(rig.bus, 1)
    first, second = Chain(), Chain()
    await append(rig.bus, first, "one", [])
    with pytest.raises(Deposed):
        await append(rig.bus, second, "two", [])
    assert (first.position, second.position) == (1, 0)


async def test_an_append_that_already_landed_counts_as_committed(rig):
    await declare(rig.bus, 1)
    await append(rig.bus, Chain(), "one", [])
    await append(rig.bus, again := Chain(), "one", [])
    assert again.position == len(await rig.messages(rig.names.log_stream)) == 1


async def test_a_standby_takes_over_and_goes_on_from_the_log(rig):
    leader, standby = await rig.coordinator(), await rig.coordinator()
    assert (leader.service.role, standby.service.role) == ("leader", "standby")
    waiting = [await rig.book.publish(REFUND) for _ in range(20)]
    await leader.crash()
    await rig.dispatcher()
    results = [await rig.book.result(task_id) for task_id in waiting]
    assert {result.status for result in results} == {"completed"}
    assert standby.service.role == "leader"
    assert len(rig.agent.sends) == len(await rig.events(events.Decided)) == 20


async def test_a_leader_that_was_written_past_stands_down_even_when_idle(rig):
    leader = await rig.coordinator()

    async def usurp():
        state, chain = State(), Chain()
        await catch_up(rig.bus, state, chain)
        await append(rig.bus, chain, "other", [b'{"type":"LeaderChanged","at":1,"leader":"x"}'])

    await eventually(lambda: rig.events(events.Signed))
    await usurp()

    async def leaders():
        return len(await rig.events(events.LeaderChanged)) == 3

    await eventually(leaders)  # it found nobody leading, and took over again
    assert not leader.job.done()


async def test_a_coordinator_with_other_keys_refuses_to_lead(rig):
    await (await rig.coordinator()).crash()
    with pytest.raises(WrongKeys, match="same --keys folder"):
        await rig.coordinator(keys="others")


async def test_the_keys_are_private(rig):
    await rig.coordinator()
    folder = rig.folder / "keys"
    assert len([path for path in folder.iterdir() if path.is_file()]) == 2
    assert all(path.stat().st_mode & 0o077 == 0 for path in (folder, *folder.iterdir()))


async def test_a_coordinator_stops_at_an_event_that_it_does_not_know(rig):
    await (await rig.coordinator()).crash()
    await catch_up(rig.bus, State(), chain := Chain())
    await append(rig.bus, chain, "future", [b'{"type":"Teleported","at":1}'])
    with pytest.raises(DamagedLog, match="newer Routebook"):
        await rig.coordinator()


@pytest.mark.parametrize("refilled", [0, 3])
async def test_a_task_stream_that_was_made_anew_stops_the_coordinator(rig, refilled):
    leader = await rig.coordinator()
    await rig.book.ask("a recipe for pasta")
    await leader.crash()
    await rig.bus.api(f"STREAM.DELETE.{rig.names.task_stream}")
    await declare(rig.bus, 1)
    for _ in range(refilled):
        await rig.book.publish(REFUND)
    with pytest.raises(DamagedLog, match="TASKS has"):
        await rig.coordinator()


async def test_decisions_that_their_stream_lost_are_published_again(rig):
    leader = await rig.coordinator()
    await rig.dispatcher()
    for _ in range(30):
        await rig.book.ask(REFUND)
    leader.service.stop()
    await leader.job
    before = [message.data for message in await rig.messages(rig.names.decision_stream)]
    await rig.bus.api(f"STREAM.DELETE.{rig.names.decision_stream}")
    await rig.coordinator('uri = "acme://billing"')

    async def restored():
        return [message.data for message in await rig.messages(rig.names.decision_stream)] == before

    assert len(before) == 30
    await eventually(restored)


async def test_a_task_for_a_dispatcher_that_has_just_died_is_not_left_in_doubt(rig):
    await rig.coordinator()
    await (await rig.dispatcher()).crash()
    task_id = await rig.book.publish(REFUND)
    await eventually(lambda: rig.events(events.Decided))
    await rig.dispatcher()
    assert (await rig.book.result(task_id)).status == "completed"


async def test_a_result_that_precedes_its_task_is_adopted(rig):
    await rig.coordinator()
    stray = json.dumps({"task_id": "early", "status": "completed"}).encode()
    await rig.bus.publish(rig.names.results("junk"), b"not a Result")
    await rig.bus.publish(rig.names.results("early"), stray)
    await eventually(lambda: rig.events(events.Adopted))
    await rig.book.publish(REFUND, id="early")
    await eventually(lambda: rig.events(events.Duplicated))
    assert await rig.events(events.Received) == []


async def snapshot_after_a_task(rig, task_id):
    await rig.book.ask(REFUND, id=task_id)
    used = len(await rig.events(events.Received))

    async def taken():
        return any(s.used_ids == used for s in await list_snapshots(rig.bus))

    await eventually(taken)


async def test_a_snapshot_and_the_tail_give_the_same_state_as_the_whole_log(rig):
    leader = await rig.coordinator(snapshot_every_events=3)
    await rig.dispatcher()
    for task_id in ("first", "second"):
        await snapshot_after_a_task(rig, task_id)
    await leader.crash()
    state, chain = await nearest_state(rig.bus)
    assert chain.position > 0
    await catch_up(rig.bus, state, chain)
    await catch_up(rig.bus, whole := State(), Chain())
    assert encode_state(state) == encode_state(whole)


async def test_an_id_stays_used_where_a_snapshot_has_lost_a_part(rig):
    leader = await rig.coordinator(snapshot_every_events=3)
    await rig.dispatcher()
    for task_id in ("first", "second"):
        await snapshot_after_a_task(rig, task_id)
    await leader.crash()
    await rig.bus.api(f"STREAM.MSG.DELETE.{object_stream(rig.names.snapshot_bucket)}", {"seq": 1})
    await rig.coordinator()
    await asyncio.gather(*(rig.book.publish(REFUND, id=name) for name in ("first", "second")))

    async def both_refused():
        return len(await rig.events(events.Duplicated)) == 2

    await eventually(both_refused)
    assert len(rig.agent.sends) == 2

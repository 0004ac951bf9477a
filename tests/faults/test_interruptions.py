import asyncio
import shutil

import msgspec
import pytest

import routebook
from routebook.broker.requests import command
from routebook.broker.streams import set_accepting
from routebook.replay.sources import LiveLog
from routebook.replay.verify import verify
from routebook.routing.state import State
from routebook.schemas import events
from routebook.schemas.dispatch import Heartbeat, Lease
from routebook.services.coordinator.inputs import watchdog
from routebook.services.local_server import local_server
from routebook.store.batches import Chain
from routebook.store.states import catch_up
from routebook.store.writer import append
from tests.services.coordinator.test_erasure import MARKER, files_holding
from tests.support.rig import REFUND
from tests.support.waiting import eventually


@pytest.mark.parametrize("deletions", [0, 1, 2])
async def test_an_erasure_that_a_crash_cut_short_is_finished(open_rig, tmp_path, deletions):
    with local_server(tmp_path / "data") as server:
        rig = await open_rig(server.url)
        leader = await rig.coordinator()
        await rig.dispatcher()
        task_id = (await rig.book.ask(f"{REFUND} {MARKER}")).task_id
        bus, allowed, cut = leader.service._bus, iter(range(deletions)), asyncio.Event()

        async def api(path, *rest, really=bus.api, **options):
            if "MSG.DELETE" in path and next(allowed, None) is None:
                cut.set()
                await asyncio.Event().wait()
            return await really(path, *rest, **options)

        bus.api = api
        erasing = asyncio.create_task(rig.book.erase(task_id))
        await cut.wait()
        erasing.cancel()
        await leader.crash()
        assert files_holding(tmp_path / "data")

        await rig.coordinator()
        await eventually(lambda: rig.events(events.Wiped))
        assert files_holding(tmp_path / "data") == []
        assert (await rig.book.result(task_id)).status == "erased"
        assert (await verify(LiveLog(rig.bus))).problems == []
        await rig.stack.aclose()


async def test_a_deposed_leader_does_not_refuse_its_successors_dispatcher(rig, monkeypatch):
    monkeypatch.setattr(watchdog, "_CHECK_S", 3600)  # as if it had only just thawed
    await rig.coordinator()

    async def usurp():
        await catch_up(rig.bus, State(), chain := Chain())
        await append(rig.bus, chain, "other", [b'{"type":"LeaderChanged","at":1,"leader":"x"}'])

    await eventually(lambda: rig.events(events.Signed))
    await usurp()
    heartbeat = msgspec.json.encode(Heartbeat("stranger", 1, seen=7))
    with pytest.raises(routebook.Unreachable):
        await rig.bus.request(rig.names.heartbeats, heartbeat, timeout_s=1)


async def test_a_dispatcher_that_is_ahead_of_a_restored_log_must_join_again(rig):
    await rig.coordinator()

    async def granted(**fields):
        heartbeat = msgspec.json.encode(Heartbeat("old", 1, **fields))
        reply = await rig.bus.request(rig.names.heartbeats, heartbeat)
        return msgspec.json.decode(reply, type=Lease).granted

    assert await granted(phase="joining")
    assert not await granted(seen=7)


async def test_a_request_that_is_repeated_takes_effect_once(rig):
    await rig.coordinator()
    rotate, named = b'{"rotate_key": true}', {"Routebook-Request": "once"}
    await rig.bus.request(rig.names.control("checkpoint"), rotate, named)
    await rig.bus.tell(rig.names.control("checkpoint"), rotate, named)
    await command(rig.bus, "checkpoint", {}, object)
    assert len(await rig.events(events.KeyRotated)) == 1


async def test_a_gate_that_a_deposed_leader_shut_is_opened_again(rig):
    await rig.coordinator()
    await rig.book.status()
    await set_accepting(rig.bus, False)
    await rig.book.status()
    assert await rig.book.publish(REFUND)


@pytest.fixture
def disk(monkeypatch, tmp_path):
    """`disk(n)` makes every disk seem to have n bytes free."""
    usage = shutil.disk_usage(tmp_path)._replace(total=1 << 40)
    return lambda free: monkeypatch.setattr(
        shutil, "disk_usage", lambda _: usage._replace(free=free)
    )


async def test_a_nearly_full_disk_refuses_new_tasks_until_it_has_room(rig, disk):
    disk(1 << 30)
    await rig.coordinator(disk=rig.folder)
    still_open = await rig.book.publish(REFUND)
    disk(100 << 20)
    assert not (await rig.book.status()).accepting
    with pytest.raises(routebook.Refused, match="nearly full"):
        await rig.book.publish(REFUND)
    await rig.dispatcher()
    assert (await rig.book.result(still_open)).status == "completed"
    disk(1 << 30)
    assert (await rig.book.status()).accepting
    assert (await rig.book.ask(REFUND)).status == "completed"


async def test_the_local_server_is_restarted_once_a_full_disk_has_room(open_rig, tmp_path, disk):
    with local_server(tmp_path / "data") as server:
        rig = await open_rig(server.url)
        await rig.coordinator()
        waiting = await rig.book.publish(REFUND)
        assert not server.needs_restart()
        disk(0)
        assert not server.needs_restart()
        disk(1 << 30)
        assert server.needs_restart()
        await asyncio.to_thread(server.restart)
        assert not server.needs_restart()
        await rig.dispatcher()
        assert (await rig.book.result(waiting)).status == "completed"

        with server.log_file.open("a") as log:  # full for too short a time to be seen
            log.write("[ERR] JetStream failed to store a msg: no space left on device\n")
        assert server.needs_restart()
        await rig.stack.aclose()


def test_the_local_server_is_not_started_on_a_full_disk(tmp_path, disk):
    disk(0)
    with pytest.raises(routebook.Refused, match="is full; free some"), local_server(tmp_path):
        pass

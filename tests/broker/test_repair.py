import asyncio
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from routebook.broker.bus import Bus
from routebook.broker.streams import delete_stream, object_stream, stream_configs
from routebook.replay.sources import LiveLog
from routebook.replay.verify import verify
from routebook.schemas import events
from routebook.schemas.errors import DamagedLog, Refused
from routebook.services.local_server import local_server
from routebook.store.damage import NeedsRepair
from routebook.store.keys import WrongKeys
from tests.broker.damaging import (
    IDS,
    assert_refuses,
    assert_sound,
    finish_tasks,
    first_half,
    rewrite,
    stop,
    without_the_middle,
)
from tests.support.rig import REFUND, Rig
from tests.support.servers import fresh_namespace
from tests.support.system import run_routebook
from tests.support.waiting import eventually


def purge(rig, stream):
    return rig.bus.api(f"STREAM.PURGE.{stream}")


DAMAGE = {
    "log deleted": lambda rig: delete_stream(rig.bus, rig.names.log_stream),
    "log cut short": lambda rig: rewrite(rig, rig.names.log_stream, first_half),
    "log with a hole": lambda rig: rewrite(rig, rig.names.log_stream, without_the_middle),
    "tasks deleted": lambda rig: delete_stream(rig.bus, rig.names.task_stream),
    "tasks purged": lambda rig: purge(rig, rig.names.task_stream),
    "results deleted": lambda rig: delete_stream(rig.bus, rig.names.result_stream),
    "results purged": lambda rig: purge(rig, rig.names.result_stream),
    "results cut short": lambda rig: rewrite(rig, rig.names.result_stream, first_half),
    "bodies deleted": lambda rig: delete_stream(rig.bus, object_stream(rig.names.body_bucket)),
}


def repair(rig, yes=True):
    return rig.book.repair(rig.folder / "keys", yes=yes)


@pytest.mark.parametrize("damage", DAMAGE)
async def test_damage_is_refused_and_then_repaired(rig, damage):
    await finish_tasks(rig)
    assert (await repair(rig, yes=False)).findings == []
    await DAMAGE[damage](rig)
    await assert_refuses(rig)
    plan = await repair(rig, yes=False)
    assert plan.findings and plan.actions and not plan.repaired
    await assert_refuses(rig)

    assert (await repair(rig)).repaired
    assert (await repair(rig)).findings == []
    await assert_sound(rig)
    result = await rig.book.result("t4")
    if damage.startswith("results"):
        assert (result.status, result.error.code) == ("erased", "result_lost")
    else:
        assert result.status == "completed"


async def test_a_task_that_may_have_started_ends_unknown_once_the_log_is_lost(rig):
    coordinator = await rig.coordinator()
    await rig.book.publish(REFUND, id="logged")
    await eventually(lambda: rig.events(events.Decided))
    kept = len(await rig.messages(rig.names.log_stream))
    await rig.book.publish(REFUND, id="unlogged")
    await eventually(lambda: rig.bus.get(rig.names.decision_stream, 2))
    await stop(coordinator)
    await rewrite(rig, rig.names.log_stream, lambda messages: messages[:kept])
    await assert_refuses(rig)
    assert any("`unknown`" in action and ": 2;" in action for action in (await repair(rig)).actions)
    await rig.coordinator()
    await rig.dispatcher()
    for task_id in ("logged", "unlogged"):
        result = await rig.book.result(task_id)
        assert (result.status, result.error.code) == ("unknown", "log_lost")
    assert rig.agent.sends == []


async def test_tasks_in_a_stream_that_was_made_again_run_once_and_in_order(rig):
    await finish_tasks(rig)
    await rewrite(rig, rig.names.task_stream, lambda _: [])
    texts = [f"{REFUND} {number}" for number in range(9)]
    for text in texts:
        ids = await rig.book.publish(text, conversation="new")
    await assert_refuses(rig)
    await repair(rig)
    await rig.coordinator()
    await rig.dispatcher()
    await rig.book.result(ids)
    assert rig.agent.texts[len(IDS) :] == texts
    assert (await verify(LiveLog(rig.bus))).problems == []


async def test_a_repair_can_be_interrupted_at_every_write(rig, monkeypatch):
    await finish_tasks(rig)
    await DAMAGE["log with a hole"](rig)
    await DAMAGE["results cut short"](rig)
    damaged = [message.data for message in await rig.messages(rig.names.log_stream)]
    send, allowed = Bus.send, 0

    class Interrupted(Exception):
        pass

    async def send_until_interrupted(bus, subject, *rest, **options):
        nonlocal writes
        is_read = any(word in subject for word in ("INFO", "MSG.GET", "CONSUMER", "leader"))
        if not is_read and (writes := writes + 1) > allowed:
            raise Interrupted
        return await send(bus, subject, *rest, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Bus, "send", send_until_interrupted)
        while True:
            writes, allowed = 0, allowed + 1
            try:
                await repair(rig)
                break
            except Interrupted:
                assert (await repair(rig, yes=False)).findings
    assert allowed > 10
    evidence = (await rig.events(events.Repaired))[-1].evidence
    assert [message.data for message in await rig.messages(evidence)] == damaged
    await assert_sound(rig)


async def test_an_empty_store_is_refused_but_another_namespace_starts(rig, nats_url):
    await finish_tasks(rig)
    other = await Rig(rig.stack, rig.folder).open(nats_url, fresh_namespace())
    await other.coordinator()
    for stream in stream_configs(rig.names):
        await delete_stream(rig.bus, stream)
    await assert_refuses(rig)
    await repair(rig)
    await rig.coordinator()


async def test_keys_of_the_first_release_beside_an_empty_store_are_refused(open_rig, tmp_path):
    with local_server(tmp_path / "data", sync=False) as server:
        rig = await open_rig(server.url)
        await stop(await rig.coordinator())
        shutil.rmtree(rig.folder / "keys" / "namespaces")
        other = await Rig(rig.stack, rig.folder).open(server.url, "second")
        await stop(await other.coordinator())
        shutil.rmtree(rig.folder / "keys" / "namespaces")
        for stream in (*stream_configs(rig.names), *stream_configs(other.names)):
            await delete_stream(rig.bus, stream)
        await assert_refuses(rig)
        await rig.stack.aclose()


async def test_without_its_keys_nothing_is_written(rig):
    await stop(await rig.coordinator())
    log = await rig.messages(rig.names.log_stream)
    with pytest.raises(WrongKeys, match="are missing"):
        await rig.coordinator(keys="forgotten")
    with pytest.raises(WrongKeys):
        await rig.book.repair(rig.folder / "forgotten", yes=True)
    assert not (rig.folder / "forgotten").exists()
    assert await rig.messages(rig.names.log_stream) == log


async def test_a_leader_stops_when_results_are_purged_and_a_waiting_client_is_told(rig):
    await finish_tasks(rig)
    leader = await rig.coordinator()
    await purge(rig, rig.names.result_stream)
    with pytest.raises(DamagedLog, match="ended `completed`, and its Result was deleted"):
        await rig.book.result("t1", timeout=0)
    with pytest.raises(NeedsRepair):
        await leader.job
    assert len((await verify(LiveLog(rig.bus))).problems) == len(IDS)


async def test_a_task_deleted_before_it_is_read_is_reported(rig):
    await stop(await rig.coordinator())
    kept = await rig.book.publish(REFUND)
    asking = asyncio.create_task(rig.book.ask(REFUND))
    await eventually(lambda: rig.bus.get(rig.names.task_stream, 2))
    await rig.bus.api(f"STREAM.MSG.DELETE.{rig.names.task_stream}", {"seq": 2})
    (problem,) = (await verify(LiveLog(rig.bus))).problems
    assert "1 accepted task from message 2" in problem.message
    leader = await rig.coordinator()
    await rig.dispatcher()
    await rig.book.ask(REFUND)
    with pytest.raises(DamagedLog, match="before a coordinator read it"):
        await asking
    assert (await rig.book.result(kept)).status == "completed"
    assert not (await verify(LiveLog(rig.bus))).ok
    with pytest.raises(Refused, match="stop every coordinator"):
        await repair(rig)
    await stop(leader)
    assert (await repair(rig)).findings == ["accepted tasks that were deleted before being read: 1"]
    assert (await verify(LiveLog(rig.bus))).ok


async def test_the_command_repairs_a_data_folder_whose_block_file_was_halved(open_rig, tmp_path):
    data = tmp_path / "data"
    with local_server(data, sync=False) as server:
        rig = await open_rig(server.url)
        await finish_tasks(rig)
        await rig.stack.aclose()
    (block,) = data.glob(f"**/{rig.names.log_stream}/msgs/*.blk")
    block.write_bytes(block.read_bytes()[: block.stat().st_size // 2])
    words = (
        "repair",
        "--data",
        data,
        "--keys",
        tmp_path / "keys",
        "--namespace",
        rig.names.namespace,
    )
    looked = await asyncio.to_thread(run_routebook, *words)
    assert (looked.returncode, "Nothing was changed" in looked.stdout) == (1, True), looked.stderr
    done = await asyncio.to_thread(run_routebook, *words, "--yes")
    assert (done.returncode, "is complete" in done.stdout) == (0, True), done.stderr
    with local_server(data, sync=False) as server:
        await assert_sound(rig := await open_rig(server.url))
        await rig.stack.aclose()


async def test_an_erasure_that_the_log_lost_is_logged_again(rig):
    await finish_tasks(rig)
    kept = len(await rig.messages(rig.names.log_stream))
    leader = await rig.coordinator()
    await rig.book.erase("t2")
    await rig.book.ask("a recipe for pasta")
    await stop(leader)
    await rewrite(rig, rig.names.log_stream, lambda messages: messages[:kept])
    await repair(rig)
    await rig.coordinator()
    await rig.book.publish("my medical bill", id="t2")

    async def is_wiped():
        return not any(b"medical" in m.data for m in await rig.messages(rig.names.task_stream))

    await eventually(is_wiped)
    report = await verify(LiveLog(rig.bus))
    assert (report.problems, report.content.lost) == ([], 0)


async def test_the_manual_restores_a_backup_and_never_mixes_two(open_rig, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "guarantees.md").read_text()
    commands = re.findall(r"^(mkdir .*?)(?: && routebook up)?$", page, re.MULTILINE)
    back_up, restore = (command.replace("/backups/", "") for command in commands)

    def succeeds(command):
        return (
            subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True).returncode == 0
        )

    data = tmp_path / "routebook-data"
    for copy in (back_up, None):
        with local_server(data, sync=False) as server:
            rig = await open_rig(server.url)
            leader = await rig.coordinator(keys="routebook-data/keys")
            last = await rig.book.ask("a recipe for pasta")
            await stop(leader)
            await rig.stack.aclose()
        assert succeeds(back_up) == bool(copy)
    assert not succeeds(restore)
    shutil.rmtree(data)
    assert succeeds(restore)
    with local_server(data, sync=False) as server:
        rig = await open_rig(server.url)
        await rig.coordinator(keys="routebook-data/keys")
        assert (await rig.book.status()).finished == {last.status: 1}
        await rig.stack.aclose()

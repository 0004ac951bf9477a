import asyncio
import json
import shutil
from datetime import UTC, datetime, timedelta

import pytest

from routebook.broker import trimming
from routebook.broker.bus import Bus, retry_forever
from routebook.broker.streams import delete_stream, object_stream
from routebook.replay import archiving
from routebook.replay.sources import LiveLog
from routebook.replay.verify import verify
from routebook.schemas.errors import DamagedLog, InvalidInput, NotFound, Refused, Unreachable
from routebook.services.coordinator.control import archiver
from routebook.services.local_server import local_server
from routebook.store.archive import clearing
from routebook.store.archive.locations import Folder
from routebook.store.snapshots import list_snapshots
from tests.archive.conftest import Desk
from tests.support.lagging import make_leader_lag
from tests.support.rig import REFUND
from tests.support.waiting import eventually


async def resend(desk, task_id):
    """Send an id again, and return once the coordinator has read it and has nothing open."""
    await desk.book.publish(REFUND, id=task_id)
    end = await desk.bus.last_sequence(desk.bus.names.task_stream)
    await desk.until(lambda state: state.tasks_read >= end and not state.tasks)


async def test_finished_tasks_leave_nats_and_open_ones_stay(desk):
    names, book = desk.bus.names, desk.book
    await desk.bus.publish(names.notes("=gateway", "secret"), b"stays")
    await desk.ask("a", "b", conversation="chat")
    await book.feedback("a", "billing", teach=True)
    await eventually(lambda: list_snapshots(desk.bus))
    await book.pause("billing")
    await book.publish(REFUND, id="open")
    await desk.ask("unroutable", required_skills=["none"])

    report = await desk.archive()

    assert (report.segments, report.tasks, report.coordinator_problem) == (1, 3, None)
    assert (await desk.stored(names.log_stream))["first_seq"] == report.position + 1
    streams = names.task_stream, names.result_stream, names.note_stream
    assert [(await desk.stored(each))["messages"] for each in streams] == [1, 0, 1]
    assert all(each.sequence > report.position for each in await list_snapshots(desk.bus))
    assert "secret-a." in desk.archived_text()
    await desk.restart()
    assert [(each.examples, each.lost) for each in (await book.examples()).sources] == [(1, 0)]
    await book.resume("billing")
    assert (await book.result("open")).status == "completed"
    await desk.ask("c", conversation="chat")
    assert (await book.explain("c")).method == "conversation"
    await desk.assert_sound()
    assert (await desk.archive()).tasks == 2
    assert (await desk.stored(names.task_stream))["messages"] == 0
    await desk.assert_sound()


async def test_an_archived_id_never_runs_again(desk, tmp_path):
    index = tmp_path / "index"
    await desk.restart(index_folder=index)
    await desk.ask("a")
    await desk.archive()
    await resend(desk, "a")
    await desk.restart(index_folder=index)
    await resend(desk, "a")

    away = desk.folder.rename(tmp_path / "away")
    await delete_stream(desk.bus, object_stream(desk.bus.names.snapshot_bucket))
    await desk.rig.coordinator()  # a standby, with an empty index
    await desk.coordinator.crash()
    await resend(desk, "a")
    await desk.ask("b")

    assert len(desk.rig.agent.calls) == 2
    away.rename(desk.folder)
    await desk.assert_sound(decisions=2)  # this also checks the roots that the standby signed


async def test_a_client_is_told_that_a_task_is_archived(desk):
    await desk.ask("a")
    await desk.archive()
    book = desk.book
    asks = book.result("a"), book.result("a", timeout=0), book.ask(REFUND, id="a"), book.retry("a")
    for error in await asyncio.gather(*asks, return_exceptions=True):
        assert isinstance(error, NotFound)
        assert "is archived" in str(error)
    with pytest.raises(Refused, match="is archived"):
        await book.feedback("a", "billing")


class Killed(BaseException):
    pass


async def test_the_command_can_be_killed_at_every_step(desk, monkeypatch):
    """It dies before and after each write to the archive and each request to the leader."""
    steps_left = 0

    def step():
        nonlocal steps_left
        if (steps_left := steps_left - 1) == 0:
            raise Killed

    real_put, real_command = Folder.put, archiving.command

    def put(*arguments):
        step()
        real_put(*arguments)

    async def command(*arguments):
        step()
        reply = await real_command(*arguments)
        step()
        return reply

    monkeypatch.setattr(Folder, "put", put)
    monkeypatch.setattr(archiving, "command", command)
    for number in range(1, 100):
        await desk.ask(f"t{number}")
        steps_left = number
        try:
            await desk.archive()
            break
        except Killed:
            assert (await verify(LiveLog(desk.bus))).problems == []
            await desk.archive()
    assert number > 12
    items = map(json.loads, desk.archived_text().splitlines())
    tasks = [item["task"] for item in items if item["content"] == "task"]
    assert tasks == [f"t{n}" for n in range(1, number + 1)]
    await desk.assert_sound(decisions=number)


@pytest.mark.parametrize(
    ("module", "name", "call"),
    [
        (archiver, "write_mark", 1),
        (clearing, "_purge_front", 1),
        (clearing, "_purge_front", 3),
        *((trimming, "_update", call) for call in (1, 2, 3, 4)),
        (clearing, "_delete_remains", 1),
        (clearing, "_delete_remains", 3),
        (archiver, "clear_caches", 1),
    ],
)
async def test_the_leader_can_be_killed_at_every_step(desk, monkeypatch, module, name, call):
    real, calls, reached = getattr(module, name), [], asyncio.Event()

    async def stall(*arguments):
        calls.append(arguments)
        if len(calls) == call:
            reached.set()
            await asyncio.Future()
        return await real(*arguments)

    monkeypatch.setattr(module, name, stall)
    await desk.ask("a")
    run = asyncio.create_task(desk.archive())
    await reached.wait()
    run.cancel()
    await desk.restart()
    await desk.ask("b")
    if module is trimming and call == 2:  # the old leader was only frozen, and sends its limit now
        with pytest.raises(Refused, match="overlap"):
            await real(*calls[1])
    await desk.archive()
    await resend(desk, "a")
    await desk.assert_sound(decisions=2)


async def test_space_is_freed_before_the_slow_overwriting_begins(desk, monkeypatch):
    monkeypatch.setattr(clearing, "_FILE_BYTES", 200)
    names, real, firsts = desk.bus.names, clearing._delete, []

    async def delete(bus, *arguments, **options):
        for stream in (names.log_stream, names.decision_stream, names.result_stream):
            firsts.append((await bus.info(stream))["state"]["first_seq"])
        await real(bus, *arguments, **options)

    monkeypatch.setattr(clearing, "_delete", delete)
    for task_id in "abcdef":
        await desk.ask(task_id)
    await desk.archive()
    assert min(firsts) > 1


@pytest.fixture(params=["with content", "without"])
async def stalled_run(desk, monkeypatch, request):
    """A run that has archived the task `old`, and overwrites no task until the event is set."""
    real, reached, go_on = clearing._delete, asyncio.Event(), asyncio.Event()

    async def delete(bus, stream, *arguments, **options):
        if stream == bus.names.task_stream:
            reached.set()
            await go_on.wait()
        await real(bus, stream, *arguments, **options)

    monkeypatch.setattr(clearing, "_delete", delete)
    await desk.ask("old")
    run = asyncio.create_task(desk.archive(with_content=request.param == "with content"))
    await reached.wait()
    yield go_on
    go_on.set()
    await run


@pytest.mark.usefixtures("stalled_run")
async def test_a_slow_stream_does_not_hold_up_the_overwriting_of_the_others(desk):
    async def are_gone():
        streams = desk.bus.names.decision_stream, desk.bus.names.result_stream
        return not any([(await desk.stored(each))["messages"] for each in streams])

    await eventually(are_gone)


async def test_only_an_archived_tasks_erasure_waits_for_the_overwriting(desk, stalled_run):
    await desk.ask("new")
    erasing_old = asyncio.create_task(desk.book.erase("old"))
    await desk.until(lambda state: "old" in state.erasing)
    await desk.book.erase("new")
    assert not erasing_old.done()
    stalled_run.set()
    await erasing_old
    await desk.until_no_task_is_stored()


async def test_overwriting_goes_on_where_it_was_after_an_outage(desk, monkeypatch):
    real, deleted, purges = Bus.api, [], []

    async def api(bus, path, request=None, **options):
        if path == f"STREAM.MSG.DELETE.{bus.names.task_stream}":
            deleted.append(request["seq"])
            if len(deleted) == 2:
                raise Unreachable("NATS is away")
        return await real(bus, path, request, **options)

    async def purge_content(*arguments):
        purges.append(arguments)
        return await clearing.purge_content(*arguments)

    await desk.ask("a", "b", "c")
    monkeypatch.setattr(Bus, "api", api)
    monkeypatch.setattr(archiver, "purge_content", purge_content)
    await desk.archive()
    assert (sorted(deleted), len(purges)) == ([1, 2, 2, 3], 1)


async def test_no_result_is_left_out_while_its_streams_leader_lags(desk, monkeypatch):
    await desk.ask("a")
    make_leader_lag(monkeypatch, desk.bus.names.result_stream)
    await retry_forever(desk.archive)
    items = map(json.loads, desk.archived_text().splitlines())
    assert [item["task"] for item in items if item["content"] == "result"] == ["a"]


async def test_it_runs_beside_live_traffic(desk, monkeypatch):
    monkeypatch.setattr(archiving, "SEGMENT_BYTES", 20_000)
    monkeypatch.setattr(clearing, "_FILE_BYTES", 2_000)
    await desk.rig.coordinator()
    results, stop = [], asyncio.Event()

    async def send():
        while not stop.is_set():
            results.append(await desk.book.ask(REFUND))

    senders = asyncio.gather(*(send() for _ in range(4)))
    for wanted in (40, 80, 120):
        await eventually(lambda wanted=wanted: len(results) >= wanted)
        await desk.archive()
    stop.set()
    await senders
    await desk.coordinator.crash()
    await desk.ask("last")
    assert {each.status for each in results} == {"completed"}
    assert len(desk.rig.agent.calls) == len(results) + 1
    assert len(desk.files("log.gz")) > 3
    await desk.assert_sound(decisions=len(results) + 1)


async def test_nothing_leaves_nats_if_a_file_is_not_stored_as_written(desk, monkeypatch):
    real = Folder.put

    def put(folder, name, file):
        real(folder, name, file)
        if name.endswith("content.gz"):
            (desk.folder / name).write_bytes((desk.folder / name).read_bytes()[:-9])

    monkeypatch.setattr(Folder, "put", put)
    await desk.ask("a")
    with pytest.raises(DamagedLog, match=r"content\.gz"):
        await desk.archive()
    assert (await desk.book.result("a", timeout=0)).status == "completed"
    assert (await desk.stored(desk.bus.names.log_stream))["first_seq"] == 1


async def test_a_log_has_one_archive_which_can_be_moved(desk, tmp_path):
    await desk.ask("a")
    now = datetime.now(UTC)
    with pytest.raises(InvalidInput, match="--with-content"):
        await desk.book.archive(desk.folder, before=now)
    early = await desk.book.archive(desk.folder, before=now - timedelta(1), drop_content=True)
    assert early.segments == 0
    await desk.archive()
    with pytest.raises(InvalidInput, match="has only one"):
        await desk.archive(tmp_path / "second")
    assert not (tmp_path / "second").exists()

    desk.folder = desk.folder.rename(tmp_path / "moved")
    await desk.archive()
    await desk.assert_sound()
    other = shutil.copytree(desk.folder, tmp_path / "other") / "manifest.json"
    other.write_text(other.read_text().replace('"log": "', '"log": "0'))
    with pytest.raises(InvalidInput, match="archive of another log"):
        await desk.archive(other.parent)


async def test_repair_goes_on_from_the_archive_if_the_live_log_is_lost(desk):
    await desk.ask("a")
    await desk.archive()
    await desk.coordinator.crash()
    await delete_stream(desk.bus, desk.bus.names.log_stream)
    assert (await desk.book.repair(desk.rig.folder / "keys", yes=True)).repaired
    await desk.start()
    await resend(desk, "a")
    await desk.ask("b")
    assert len(desk.rig.agent.calls) == 2
    await desk.archive()
    await desk.assert_sound(decisions=2)


async def test_a_repaired_log_survives_a_restart_of_nats(open_rig, tmp_path):
    with local_server(tmp_path / "data") as server:
        desk = Desk(await open_rig(server.url))
        bus, log = desk.bus, desk.bus.names.log_stream
        await desk.start()
        await desk.archive()
        await desk.coordinator.crash()
        await delete_stream(bus, log)
        assert (await desk.book.repair(desk.rig.folder / "keys", yes=True)).repaired
        repaired = await bus.info(log)
        assert repaired["config"]["deny_purge"] and repaired["config"]["deny_delete"]
        await asyncio.to_thread(server.restart)
        restarted = await retry_forever(lambda: bus.info(log))
        assert restarted["state"]["messages"] == repaired["state"]["messages"] > 0
        assert (await verify(LiveLog(bus))).problems == []


async def test_a_run_waits_for_its_keys_while_no_coordinator_leads(desk, monkeypatch):
    await desk.ask("a", "b")
    bus = desk.book._bus
    real, missed = bus.send_parts, []

    async def send_parts(subject, *arguments):
        if subject == desk.bus.names.control("keys") and len(missed) < 2:
            missed.append(subject)
            subject = "nobody.listens"
        return await real(subject, *arguments)

    monkeypatch.setattr(bus, "send_parts", send_parts)
    report = await desk.archive()
    assert (len(missed), report.tasks) == (2, 2)

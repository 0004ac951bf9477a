"""A task's content follows the run that archives the finished task."""

import gzip
import hashlib
import json

import pytest

from routebook.broker.streams import delete_stream, stream_configs
from routebook.replay import sources
from routebook.replay.archived_log import open_archive
from routebook.replay.explain import explain
from routebook.replay.export import export
from routebook.replay.sources import LiveLog, open_file
from routebook.replay.verify import verify
from routebook.schemas.errors import Refused
from routebook.schemas.events import Finished
from tests.archive.conftest import Desk
from tests.archive.test_moving import resend
from tests.support.rig import REFUND
from tests.support.scripted_agent import ScriptedAgent
from tests.support.waiting import eventually

TEXT = f"{REFUND} secret-open."


async def open_task(desk):
    await desk.book.pause("billing")
    await desk.book.publish(TEXT, id="open", user_id="ann")
    await desk.until(lambda state: "open" in state.tasks)


async def finish(desk, agent="billing"):
    await desk.book.resume(agent)
    await desk.until(lambda state: not state.tasks)


async def assert_counts(desk, tmp_path, checked, dropped):
    """The joined log and its audit file account for every message in the same way."""
    await export(LiveLog(desk.bus), tmp_path / "audit.jsonl", with_content=True)
    with open_file(tmp_path / "audit.jsonl") as file:
        for report in (await verify(LiveLog(desk.bus)), await verify(file)):
            counts = report.content
            assert (report.problems, counts.checked, counts.dropped) == ([], checked, dropped)
    await desk.assert_sound()


@pytest.mark.parametrize("is_kept", [False, True])
@pytest.mark.parametrize("earlier", [False, True])
async def test_the_run_after_a_task_ends_keeps_or_drops_it(desk, tmp_path, earlier, is_kept):
    book, receipt = desk.book, tmp_path / "receipt"
    await open_task(desk)
    for _ in range(2):
        await desk.archive(with_content=earlier)
    assert "secret-open." not in desk.archived_text()
    assert (await book.explain("open")).text == TEXT
    await assert_counts(desk, tmp_path, checked=1, dropped=0)
    await finish(desk)
    await book.receipt("open", receipt, with_content=True)

    await desk.archive(with_content=is_kept)

    assert desk.archived_text().count('"content":"task"') == is_kept
    for source in (LiveLog(desk.bus), open_archive(desk.folder)):
        found = await explain(source, "open")
        assert (found.text, found.erased) == (TEXT if is_kept else None, False)
    await assert_counts(desk, tmp_path, checked=2 * is_kept, dropped=2 * (not is_kept))
    await book.export(tmp_path / "ann.jsonl", user="ann")
    assert (TEXT in (tmp_path / "ann.jsonl").read_text()) == is_kept
    if is_kept:
        assert (await book.receipt("open", receipt, with_content=True)).messages == 2
        assert TEXT.encode() in await open_archive(desk.folder).message("task", 1)
    else:
        with pytest.raises(Refused, match="--drop-content"):
            await book.receipt("open", receipt, with_content=True)
    await book.erase("open")
    assert "secret-open." not in desk.archived_text()
    await desk.assert_sound()


async def test_retention_spares_a_task_that_was_open(desk, tmp_path):
    await desk.ask("old")
    await open_task(desk)
    await desk.archive()
    await desk.book.apply(desk.rig.config('[storage]\ncontent_retention = "1s"\n'))
    await eventually(lambda: not desk.archived_text())
    await desk.book.apply(desk.rig.config())
    await finish(desk)
    for _ in ("in NATS", "archived"):
        found = await desk.book.explain("open")
        assert (found.text, found.erased) == (TEXT, False)
        await desk.book.receipt("open", tmp_path / "receipt", with_content=True)
        await desk.archive()
    await assert_counts(desk, tmp_path, checked=2, dropped=0)


@pytest.mark.parametrize("is_kept", [False, True])
async def test_a_finished_child_goes_with_its_parent(rig, tmp_path, is_kept):
    desk, move = Desk(rig), "I need to change my address"
    async with ScriptedAgent("address", skills=[{"id": "moves", "examples": [move]}]) as address:
        await desk.start(f'[agents.address]\nurl = "{address.url}"\n[routes.default]\nsplit = true')
        await rig.dispatcher()
        await rig.book.pause("address")
        await rig.book.publish(f"{REFUND} and {move}", id="both")
        await eventually(lambda: rig.events(Finished))
        await desk.archive(with_content=not is_kept)
        await assert_counts(desk, tmp_path, checked=4, dropped=0)
        await finish(desk, "address")
    await desk.archive(with_content=is_kept)
    await assert_counts(desk, tmp_path, checked=6 * is_kept, dropped=6 * (not is_kept))


async def test_a_duplicate_of_an_open_task_leaves_at_once(desk, tmp_path):
    await open_task(desk)
    await desk.book.publish("secret-duplicate.", id="open")
    await desk.ask("unroutable", required_skills=["none"])
    await desk.archive(with_content=False)
    await finish(desk)
    await desk.archive()
    await assert_counts(desk, tmp_path, checked=2, dropped=3)


async def test_messages_far_apart_are_all_archived(desk, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_GAP", 1)
    await open_task(desk)
    await desk.ask("between", required_skills=["none"])
    await desk.archive()
    await finish(desk)
    await desk.ask(*"abcdefghijkl")
    await desk.archive()
    await assert_counts(desk, tmp_path, checked=28, dropped=0)


async def test_a_lost_message_of_an_open_task_is_not_taken_for_dropped(desk):
    await open_task(desk)
    await desk.archive(with_content=False)
    await desk.bus.api(f"STREAM.MSG.DELETE.{desk.bus.names.task_stream}", {"seq": 1})
    report = await verify(LiveLog(desk.bus))
    assert (report.content.missing, report.content.dropped) == (1, 0)


async def test_an_empty_server_goes_on_without_an_open_tasks_message(desk, monkeypatch):
    await open_task(desk)
    await desk.archive()
    await desk.coordinator.crash()
    for stream in stream_configs(desk.bus.names):
        await delete_stream(desk.bus, stream)
    monkeypatch.setenv("ROUTEBOOK_ARCHIVE", str(desk.folder))
    assert (await desk.book.repair(desk.rig.folder / "keys", yes=True)).repaired
    await desk.start()
    await desk.book.resume("billing")
    await resend(desk, "open")
    assert (await verify(LiveLog(desk.bus))).problems == []
    await desk.archive()
    for source in (LiveLog(desk.bus), open_archive(desk.folder)):
        assert (await verify(source)).problems == []


async def test_the_list_of_open_messages_is_checked(desk):
    await desk.ask("a")
    await open_task(desk)
    await desk.archive()
    report = await verify(open_archive(desk.folder))
    assert report.ok and "lacks 1 message of tasks that were still open" in report.caveats[0]

    [path], manifest_path = desk.files("open.gz"), desk.folder / "manifest.json"
    manifest = json.loads(manifest_path.read_text())
    for text in (b'[["task",1],["task",2]]', b"{"):
        path.write_bytes(data := gzip.compress(text))
        checksum = {"size_bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        manifest["segments"][0]["files"]["open.gz"] = checksum
        manifest_path.write_text(json.dumps(manifest))
        assert path.name in (await verify(open_archive(desk.folder))).problems[0].message
    path.unlink()
    assert path.name in (await verify(open_archive(desk.folder))).problems[0].message

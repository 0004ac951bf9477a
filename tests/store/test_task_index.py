"""Whatever happens to the task index, it is rebuilt, and a used id never runs twice."""

import asyncio
import shutil
import sqlite3
from contextlib import closing

import pytest

from routebook.broker.streams import object_stream
from routebook.schemas import events
from routebook.services.web.state_projection import StateProjection
from routebook.store.batches import Chain
from routebook.store.snapshots import list_snapshots
from routebook.store.task_blocks import BLOCK_TASKS
from routebook.store.task_index import TaskIndex, index_path, open_index
from routebook.store.task_search import Query
from tests.support.rig import REFUND, Running
from tests.support.waiting import eventually


@pytest.fixture
def path(rig):
    return index_path(rig.folder / "index", rig.names.namespace, "coordinator")


async def start(rig, **options):
    return await rig.coordinator(index_folder=rig.folder / "index", **options)


async def assert_each_ran_once(rig, *task_ids):
    for task_id in task_ids:
        await rig.book.publish(REFUND, id=task_id)
    await rig.book.ask(REFUND, id="last")
    assert [event.task for event in await rig.events(events.Duplicated)] == list(task_ids)
    assert len(rig.agent.sends) == len(task_ids) + 1


def run_sql(statement):
    def change(path):
        with closing(sqlite3.connect(path)) as db, db:
            assert db.execute(statement).rowcount

    return change


def zero_the_pages_after_the_first(path):
    with path.open("r+b") as file:
        file.seek(4096)
        file.write(bytes(100_000))


def index_another_log(path):
    path.unlink()
    with closing(TaskIndex(path)) as other:
        other.apply([events.Received(1, "last", 1, "")], Chain(1, "another head", 1))


SPOILERS = {
    "deleted": lambda path: shutil.rmtree(path.parent),
    "not a database": lambda path: path.write_bytes(b"junk" * 5000),
    "zeroed": zero_the_pages_after_the_first,
    "an id altered": run_sql("UPDATE ids SET low = low + 1 WHERE sequence = 1"),
    "a row lost": run_sql("DELETE FROM tasks WHERE sequence = 1"),
    "another schema": run_sql("UPDATE progress SET schema = 'older'"),
    "of another log": index_another_log,
}


@pytest.mark.parametrize("spoiler", SPOILERS)
async def test_an_index_that_was_spoiled_between_runs(rig, path, spoiler):
    leader = await start(rig)
    await rig.dispatcher()
    await rig.book.ask(REFUND, id="first")
    await leader.crash()
    SPOILERS[spoiler](path)
    await start(rig)
    await assert_each_ran_once(rig, "first")


@pytest.mark.parametrize("spoiler", ["deleted", "not a database"])
async def test_an_index_that_is_spoiled_while_in_use(rig, path, spoiler, caplog):
    leader = await start(rig)
    await rig.dispatcher()
    await rig.book.ask(REFUND, id="first")
    SPOILERS[spoiler](path)
    await assert_each_ran_once(rig, "first")
    assert "is being rebuilt" in caplog.text
    await leader.crash()
    with closing(await open_index(rig.bus, path)) as index:
        assert index.sequence_of("first") == 1


async def test_a_stale_index_catches_up_past_the_snapshot(rig, path, caplog):
    leader = await start(rig)
    await rig.dispatcher()
    await rig.book.ask(REFUND, id="first")
    await leader.crash()
    stale = path.read_bytes()
    leader = await start(rig, snapshot_every_events=1)
    await rig.book.ask(REFUND, id="second")

    async def has_snapshot():
        return any(each.used_ids == 2 for each in await list_snapshots(rig.bus))

    await eventually(has_snapshot)
    await leader.crash()
    path.write_bytes(stale)
    await start(rig)
    await assert_each_ran_once(rig, "first", "second")
    assert "rebuilding" not in caplog.text


async def test_a_standby_in_the_same_folder_keeps_its_own_index(rig, path):
    leader, _ = await start(rig), await start(rig)
    await rig.dispatcher()
    await rig.book.ask(REFUND, id="first")
    assert len(list(path.parent.glob("*.sqlite"))) == 2
    await leader.crash()
    await assert_each_ran_once(rig, "first")


async def test_a_folder_that_cannot_be_written_gives_a_temporary_index(rig, path, caplog):
    path.parent.write_text("a file")
    await start(rig)
    await rig.dispatcher()
    await rig.book.ask(REFUND, id="first")
    await assert_each_ran_once(rig, "first")
    assert "the task index is not kept" in caplog.text


async def test_the_web_servers_index_is_rebuilt_too(rig):
    await start(rig)
    await rig.book.ask("a recipe for pasta", id="first")
    projection = StateProjection(rig.bus, folder := rig.folder / "web")
    rig.stack.push_async_callback(Running(projection, asyncio.create_task(projection.run())).crash)
    await eventually(lambda: projection.loaded == 1)
    lost = projection.index
    shutil.rmtree(folder)
    await rig.book.ask("a recipe for soup", id="second")
    await eventually(lambda: projection.index is not lost and projection.loaded == 1)
    await projection.current()
    assert [row.task_id for row in projection.index.select("1")] == ["first", "second"]
    assert list(folder.glob("*.sqlite"))


async def test_a_deleted_snapshot_bucket_is_made_again(rig):
    await start(rig, snapshot_every_events=1)
    await rig.bus.api(f"STREAM.DELETE.{object_stream(rig.names.snapshot_bucket)}")
    await rig.book.ask("a recipe for pasta", id="first")
    assert (await rig.book.status()).decisions == 1
    assert (await rig.book.explain("first")).ok
    await eventually(lambda: list_snapshots(rig.bus))


def test_a_search_sees_the_changes_that_are_made_while_it_pauses():
    newest = 2 * BLOCK_TASKS
    with closing(TaskIndex()) as index:
        index.add([events.Received(1, f"t{n}", n, "") for n in (1, 2, newest)])
        list(index.blocks())  # so that the blocks are stored
        matches = Query(named={"status": ("open",)}).matches(index)
        assert next(matches)[1]["sequence"].tolist() == [newest]
        index.add([events.Finished(2, "t1", 1, "", "completed")])
        index.flush()
        assert next(matches)[1]["sequence"].tolist() == [2]


def test_a_block_that_keeps_changing_is_not_packed_ahead_each_time():
    with closing(TaskIndex()) as index:
        index.add([events.Received(1, f"t{n}", n, "") for n in (1, 2, BLOCK_TASKS)])
        assert index.pack_next_block()
        index.add([events.Finished(2, "t1", 1, "", "completed")])
        assert not index.pack_next_block()
        found = Query(named={"status": ("completed",)}).matches(index)
        assert [n for _, columns in found for n in columns["sequence"].tolist()] == [1]

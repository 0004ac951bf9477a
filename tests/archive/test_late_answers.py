import routebook
from routebook.replay.archived_log import open_archive
from routebook.replay.explain import explain
from routebook.replay.export import export
from routebook.replay.sources import LiveLog
from routebook.schemas.events import Finished
from routebook.schemas.messages import Problem
from routebook.store.late_answers import late_answers_among, store_late_answer
from routebook.store.results import as_message, store_note, store_result
from tests.archive.conftest import Desk
from tests.support.rig import REFUND
from tests.support.scripted_agent import ScriptedAgent
from tests.support.waiting import eventually


async def test_an_archived_late_answer_is_explained_exported_and_erased(rig, tmp_path):
    desk, bus, audit = Desk(rig), rig.bus, tmp_path / "audit.jsonl"
    await desk.start()  # and no dispatcher: the test ends the task as one would

    await rig.book.publish(REFUND, id="slow")
    await desk.until(lambda state: len(state.tasks) == 1)
    lost = Problem("dispatcher_lost", "nobody knows")
    await store_result(bus, routebook.Result(task_id="slow", status="unknown", error=lost))
    await desk.until(lambda state: len(state.tasks) == 0)
    late = routebook.Result(task_id="slow", status="completed", text="A late zebra")
    await store_late_answer(bus, late)
    await desk.archive()
    assert await rig.book.late_answer("slow") is None

    for source in (LiveLog(bus), open_archive(desk.folder)):
        assert (await explain(source, "slow")).late_answer == late
    await export(LiveLog(bus), audit, with_content=True)
    assert audit.read_text().count(late.text) == 1

    await rig.book.erase("slow")
    assert (await explain(open_archive(desk.folder), "slow")).late_answer is None
    await export(LiveLog(bus), audit, with_content=True)
    assert late.text not in audit.read_text()


async def test_a_childs_late_answer_is_found_in_its_parents_segment(rig):
    """Erasure finds content in the same way."""
    desk, bus = Desk(rig), rig.bus
    move = "I need to change my address"
    async with ScriptedAgent("address", skills=[{"id": "moves", "examples": [move]}]) as address:
        await desk.start(f'[agents.address]\nurl = "{address.url}"\n[routes.default]\nsplit = true')
        await rig.dispatcher()
        await rig.book.pause("address")
        await rig.book.publish(f"{REFUND} and {move}", id="both")
        [finished] = await eventually(lambda: rig.events(Finished))
        assert (await desk.archive()).tasks == 0
        late = routebook.Result(task_id=finished.task, status="completed", text="A late zebra")
        await store_note(bus, finished.task, "late", await as_message(bus, late))
        await rig.book.resume("address")
        await rig.book.result("both")
        await desk.ask("last")
    assert (await desk.archive()).tasks == 4
    items = open_archive(desk.folder).archive.items_of({finished.task})
    assert list(late_answers_among(items)) == [late]

"""The log is lost from the archive's end on."""

import gzip
import json

import pytest

from routebook.broker.streams import delete_stream, object_stream, stream_configs
from routebook.replay import repairing
from routebook.replay.sources import LiveLog
from routebook.replay.verify import verify
from routebook.store.states import load_state
from tests.archive.test_moving import resend
from tests.support.rig import REFUND
from tests.support.scripted_agent import keep_working
from tests.support.waiting import eventually


@pytest.fixture(params=["everything", "all but the baseline"])
def lose_store(request, desk, monkeypatch):
    async def lose():
        await desk.coordinator.crash()
        kept = object_stream(desk.bus.names.archive_bucket)
        for stream in stream_configs(desk.bus.names):
            if request.param == "everything" or stream != kept:
                await delete_stream(desk.bus, stream)
        monkeypatch.setenv("ROUTEBOOK_ARCHIVE", str(desk.folder))

    return lose


def repair(desk, yes=True):
    return desk.book.repair(desk.rig.folder / "keys", yes=yes)


async def restart_and_check(desk):
    """Start a coordinator, let it finish what the repair left to it, and check everything."""
    assert (await repair(desk, yes=False)).findings == []
    await desk.start()
    await desk.until(lambda state: not (state.tasks or state.erasing))
    await desk.ask("new")
    await desk.assert_sound()


async def publish(desk, task_id, until):
    await desk.book.publish(REFUND, id=task_id)
    await desk.until(lambda state: task_id in state.tasks and until(state.tasks[task_id]))


async def hold(desk, task_id):
    await desk.book.apply(desk.rig.config("approval = true\n"))
    await publish(desk, task_id, lambda task: task.hold)
    await desk.book.apply(desk.rig.config())


def edit_content(path, edit):
    items = [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]
    path.write_bytes(gzip.compress("".join(f"{json.dumps(i)}\n" for i in edit(items)).encode()))


async def test_tasks_that_were_open_at_the_archives_end_end_unknown(desk, lose_store):
    agent, book = desk.rig.agent, desk.book
    await desk.ask("done")
    script, agent.script = agent.script, keep_working
    await publish(desk, "running", lambda task: task.holder and len(agent.sends) == 2)
    agent.script = script
    await hold(desk, "held")
    await book.pause("billing")
    await publish(desk, "queued", lambda task: task.agent)
    await desk.archive()
    await lose_store()

    for report in (await repair(desk, yes=False), await repair(desk)):
        assert any("every event after the archive's end" in each for each in report.findings)
        assert any("`unknown`" in each for each in report.actions)
    await desk.start()
    await book.resume("billing")
    for task_id in ("running", "held", "queued"):
        result = await book.result(task_id)
        assert (result.status, result.error.code) == ("unknown", "log_lost")
    assert len(agent.sends) == 2
    await desk.coordinator.crash()
    await restart_and_check(desk)


async def test_a_repair_that_stopped_after_the_baseline_still_knows_of_the_loss(
    desk, lose_store, monkeypatch
):
    await hold(desk, "held")
    await desk.archive()
    await lose_store()

    async def interrupt(*_, **__):
        raise InterruptedError

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(repairing.streams, "repair", interrupt)
        await repair(desk)
    assert not any("expired" in each for each in (await repair(desk)).findings)
    await restart_and_check(desk)
    assert (await desk.book.result("held")).error.code == "log_lost"


async def test_later_erasures_are_named_and_logged_again(desk, lose_store):
    book = desk.book
    await desk.ask("early", "late", "kept")
    await desk.archive()
    await book.erase("early")
    await hold(desk, "held")
    await book.publish(REFUND, id="kept", user_id="kim")
    await desk.ask("last")
    await desk.archive()
    await book.approve("held")
    await book.result("held")
    for task_id in ("late", "held"):
        await book.erase(task_id)
    await book.erase(user="kim")
    # Older archives hold the message of an open task too.
    mark = {"content": "task", "sequence": 4, "task": "held", "key": "", "erased": "request"}
    edit_content(desk.files("content.gz")[-1], lambda items: [*items, mark])
    await lose_store()

    for report in (await repair(desk, yes=False), await repair(desk)):
        tasks, duplicates = [each for each in report.findings if "marks as erased" in each]
        assert tasks.endswith(": 2 (held, late)") and duplicates.endswith(": 1 (kept)")
    await restart_and_check(desk)
    assert (await book.result("held")).status == "erased"
    assert "secret-kept." in desk.archived_text()
    await resend(desk, "late")
    assert "late" in (await load_state(desk.bus)).erased_on_request


async def test_a_later_expiry_is_counted_and_logged_again(desk, lose_store):
    await desk.ask("a")
    await desk.archive()
    await desk.book.apply(desk.rig.config('[storage]\ncontent_retention = "1s"\n'))
    await eventually(lambda: not desk.archived_text())
    await lose_store()
    assert any("content has expired" in each for each in (await repair(desk)).findings)
    await restart_and_check(desk)


@pytest.mark.parametrize(
    "edit", [lambda items: items[1:], lambda _: []], ids=["a line", "a newer segment's lines"]
)
async def test_content_that_was_just_deleted_still_fails_verify(desk, lose_store, edit):
    for task_id in ("a", "b"):
        await desk.ask(task_id)
        await desk.archive()
    edit_content(desk.files("content.gz")[-1], edit)
    await lose_store()
    await repair(desk)
    await desk.start()
    problems = (await verify(LiveLog(desk.bus))).problems
    assert problems and all("'b' is gone" in each.message for each in problems)

import json

import pytest

from routebook.replay import archiving
from routebook.schemas.errors import InvalidInput, Refused
from routebook.store.states import load_state
from tests.archive.test_moving import resend
from tests.support.waiting import eventually


async def test_erasure_reaches_the_archive_and_leaves_its_log_alone(desk, tmp_path):
    book = desk.book
    await desk.ask("alone", "other")
    await desk.ask("turn", conversation="chat")
    await desk.ask("hers", user_id="ann")
    await book.publish("secret-duplicate.", id="other", user_id="ann")
    await book.result(retry := await book.retry("alone"))
    await desk.ask("last")
    await desk.archive()
    await desk.restart()
    logs = {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in desk.files("log.gz")}

    await book.export(tmp_path / "ann.jsonl", user="ann")
    _, hers, duplicate = map(json.loads, (tmp_path / "ann.jsonl").read_text().splitlines())
    assert "secret-hers." in hers["task"]["text"]
    assert (hers["result"]["status"], hers["decisions"][0]["agent"]) == ("completed", "billing")
    assert duplicate["task"]["text"] == "secret-duplicate."

    assert (await book.erase("alone")).task_ids == ["alone", retry]
    assert (await book.erase(conversation="chat")).task_ids == ["turn"]
    assert (await book.erase(user="ann")).task_ids == ["hers"]

    text = desk.archived_text()
    assert [
        n for n in ("alone", "turn", "hers", "duplicate", "other") if f"secret-{n}" in text
    ] == ["other"]
    assert logs == {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in logs}
    assert (await book.result("alone")).status == "erased"
    assert (await book.explain("alone")).erased
    await desk.assert_sound()


async def test_an_erased_id_stays_erased_and_leaves_the_state(desk):
    await desk.ask("a")
    await desk.book.erase("a")
    await desk.archive()
    await desk.restart()
    assert (await load_state(desk.bus)).erased_on_request == {}
    await resend(desk, "a")
    await desk.until_no_task_is_stored()
    await desk.assert_sound()


@pytest.mark.parametrize("is_archived", [False, True])
async def test_a_conversation_is_erased_for_one_producer_alone(desk, is_archived):
    book, tasks = desk.book, desk.bus.names.tasks()
    for producer in ("shop", "bank"):
        for task_id, field in (("turn", "text"), ("typo", "txt")):
            task = json.dumps({"id": task_id, field: "Refund my invoice", "conversation": "chat"})
            await desk.bus.publish(f"{tasks}.default.from.{producer}", task.encode())
            await book.result(f"@{producer}::{task_id}")
    task = b'{"id": "only", "text": "Refund my invoice", "conversation": "call"}'
    await desk.bus.publish(f"{tasks}.default.from.bank", task)
    await book.result("@bank::only")
    await desk.ask("last")
    if is_archived:
        await desk.archive()

    with pytest.raises(InvalidInput, match="@shop::chat, @bank::chat"):
        await book.erase(conversation="chat")
    erased = await book.erase(conversation="@shop::chat")
    assert erased.task_ids == ["@shop::turn", "@shop::typo"]
    assert (await book.erase(conversation="call")).task_ids == ["@bank::only"]


async def test_an_export_has_the_text_that_outlives_its_task_as_an_example(desk, tmp_path):
    await desk.ask("hers", user_id="ann")
    await desk.book.feedback("hers", "billing", teach=True)
    await desk.archive(with_content=False)
    await desk.book.export(tmp_path / "ann.jsonl", user="ann")
    _, hers = map(json.loads, (tmp_path / "ann.jsonl").read_text().splitlines())
    assert "task" not in hers and "secret-hers." in hers["example_text"]


async def test_erasure_is_refused_while_the_archive_cannot_be_reached(desk, tmp_path):
    await desk.ask("old", conversation="chat", user_id="ann")
    await desk.archive()
    await desk.ask("new")
    desk.folder.rename(tmp_path / "away")
    desk.folder.mkdir()  # as a share that is not mounted
    for what in ({"task_id": "old"}, {"conversation": "chat"}, {"user": "ann"}):
        with pytest.raises(Refused, match="cannot be reached"):
            await desk.book.erase(**what)
    assert (await desk.book.erase("new")).task_ids == ["new"]


async def test_an_erasure_during_a_run_is_not_archived(desk, monkeypatch):
    real, pending = archiving._ArchiveRun._ask_to_add, ["a"]

    async def erase_first(run, request):
        if pending:
            assert "secret-a." in desk.archived_text()
            await desk.book.erase(pending.pop())
            assert "secret-a." not in desk.archived_text()
        return await real(run, request)

    monkeypatch.setattr(archiving._ArchiveRun, "_ask_to_add", erase_first)
    await desk.ask("a", "b")
    await desk.archive()
    assert ("secret-a." in desk.archived_text(), "secret-b." in desk.archived_text()) == (
        False,
        True,
    )
    await desk.assert_sound()


async def test_retention_reaches_the_archive_and_its_examples(desk):
    await desk.ask("a", "not-an-example")
    await desk.book.feedback("a", "billing", teach=True)
    await desk.archive()
    await desk.book.apply(desk.rig.config('[storage]\ncontent_retention = "1s"\n'))

    async def is_gone():
        return not desk.archived_text() and not (await desk.book.examples()).sources

    await eventually(is_gone)
    await desk.assert_sound()

"""Work on many archived tasks reads and writes the archive once, and not once for every few."""

import json

from routebook.store.archive.files import Archive


def count_calls(monkeypatch, name):
    calls, real = [], getattr(Archive, name)

    def counted(archive, wanted):
        calls.append(wanted)
        return real(archive, wanted)

    monkeypatch.setattr(Archive, name, counted)
    return calls


async def test_a_persons_archived_tasks_are_erased_together(desk, monkeypatch):
    task_ids = [f"ann-{number}" for number in range(60)]
    await desk.ask(*task_ids, user_id="ann")
    await desk.ask("other")
    await desk.archive()
    monkeypatch.setattr("routebook.store.pace._SLICE_S", float("inf"))  # one batch logs them all
    passes = count_calls(monkeypatch, "erase")

    assert sorted((await desk.book.erase(user="ann")).task_ids) == sorted(task_ids)
    assert list(map(len, passes)) == [60]
    assert ("secret-ann" in desk.archived_text(), "secret-other" in desk.archived_text()) == (
        False,
        True,
    )


async def test_an_export_of_several_pages_searches_the_archive_once(desk, monkeypatch, tmp_path):
    async def exported():
        await desk.book.export(file := tmp_path / "ann.jsonl", user="ann")
        return [json.loads(line)["task_id"] for line in file.read_text().splitlines()[1:]]

    monkeypatch.setattr("routebook.services.coordinator.control.users._PAGE_MESSAGES", 2)
    searches = count_calls(monkeypatch, "arrivals")
    for task_id in "abc":
        await desk.ask(task_id, user_id="ann")
    await desk.archive()
    await desk.ask("d", user_id="ann")
    assert (await exported(), len(searches)) == (list("abcd"), 1)
    await desk.archive()
    assert (await exported(), len(searches)) == (list("abcd"), 2)

import json

import pytest

from tests.support.waiting import eventually


async def exported(desk, path):
    await desk.book.export(path, user="ada")
    return [json.loads(line) for line in path.read_text().splitlines()[1:]]


@pytest.mark.parametrize("with_content", [True, False])
@pytest.mark.parametrize("is_archived", [True, False])
async def test_an_erased_task_is_exported_as_erased_after_a_later_run(
    desk, tmp_path, is_archived, with_content
):
    await desk.ask("a", user_id="ada")
    if is_archived:
        await desk.archive(with_content=with_content)
    await desk.book.erase(user="ada")
    await desk.ask("b", user_id="ada")
    await desk.archive(with_content=with_content)
    erased, kept = await exported(desk, tmp_path / "ada.jsonl")
    assert (erased, kept["status"]) == ({"task_id": "a", "status": "erased"}, "completed")


async def test_a_task_that_expired_in_the_archive_is_exported_as_erased(desk, tmp_path):
    await desk.ask("a", user_id="ada")
    await desk.archive()
    await desk.book.apply(desk.rig.config('[storage]\ncontent_retention = "1s"\n'))
    await eventually(lambda: not desk.archived_text())
    assert await exported(desk, tmp_path / "ada.jsonl") == [{"task_id": "a", "status": "erased"}]

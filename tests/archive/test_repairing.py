"""The bucket that holds the baseline and the archived ids is lost."""

import json

import pytest

from routebook.broker.objects import chunk_subject
from routebook.broker.streams import delete_stream, object_stream, stream_configs
from routebook.schemas.errors import DamagedLog, Refused
from routebook.store.archive.baseline import load_baseline
from routebook.store.results import store_note
from tests.archive.test_moving import resend


@pytest.fixture
async def archived(desk):
    """Two segments. The note is not in the log, so a rebuilt baseline gets another digest."""
    await desk.ask("a")
    await store_note(desk.bus, "a", "refusal", b"{}")
    await desk.bus.publish(desk.bus.names.log, b"foreign")
    await desk.archive()
    await desk.ask("b")
    await desk.archive()
    await desk.ask("live")
    desk.stream, desk.keys = object_stream(desk.bus.names.archive_bucket), desk.rig.folder / "keys"
    return desk


async def delete_bucket(desk):
    await delete_stream(desk.bus, desk.stream)


async def purge_first_ids(desk):
    baseline, _ = await load_baseline(desk.bus)
    subject = chunk_subject(desk.bus.names.archive_bucket, f"{baseline.summaries[0]}.*")
    await desk.bus.api(f"STREAM.PURGE.{desk.stream}", {"filter": subject})


@pytest.mark.parametrize("damage", [delete_bucket, purge_first_ids])
async def test_the_ids_are_rebuilt_from_the_archive(archived, damage):
    desk, book = archived, archived.book
    await damage(desk)
    with pytest.raises(Refused, match="a coordinator is running"):
        await book.repair(desk.keys, yes=True)
    await desk.coordinator.crash()
    with pytest.raises(DamagedLog, match="routebook repair"):
        await desk.start()
    planned = await book.repair(desk.keys)
    assert desk.stream in planned.findings[0] and str(desk.folder) in planned.actions[0]

    done = await book.repair(desk.keys, yes=True)
    assert (done.repaired, done.findings) == (True, planned.findings)
    await desk.start()
    for task_id in ("a", "b", "live"):
        await resend(desk, task_id)
    assert len(desk.rig.agent.calls) == 3
    await desk.assert_sound(decisions=3)
    await book.erase("a")
    await desk.archive()
    assert "secret-a." not in desk.archived_text()
    await desk.assert_sound(decisions=3)


async def test_without_the_whole_archive_nobody_leads_and_repair_says_why(archived, tmp_path):
    desk, manifest = archived, archived.folder / "manifest.json"
    await desk.coordinator.crash()
    await delete_bucket(desk)

    async def assert_refused(cause):
        with pytest.raises(DamagedLog, match=rf"{cause}.*archived tasks \(2\) could run again"):
            await desk.book.repair(desk.keys, yes=True)
        with pytest.raises(DamagedLog):
            await desk.start()

    desk.files("log.gz")[-1].unlink()
    await assert_refused("log.gz of the archive .* is missing")
    listed = json.loads(manifest.read_text())
    manifest.write_text(json.dumps(listed | {"segments": listed["segments"][:1]}))
    await assert_refused("lacks the newest segments")
    desk.folder.rename(tmp_path / "away")
    await assert_refused("cannot be reached")


async def test_an_empty_server_goes_on_from_the_archive_that_is_named(archived, monkeypatch):
    desk, book = archived, archived.book
    await desk.coordinator.crash()
    for stream in stream_configs(desk.bus.names):
        await delete_stream(desk.bus, stream)
    assert any("ROUTEBOOK_ARCHIVE" in each for each in (await book.repair(desk.keys)).actions)

    monkeypatch.setenv("ROUTEBOOK_ARCHIVE", str(desk.folder))
    assert (await book.repair(desk.keys, yes=True)).repaired
    await desk.start()
    await resend(desk, "a")
    await desk.ask("new")
    assert len(desk.rig.agent.calls) == 4
    await desk.archive()
    await desk.assert_sound(decisions=3)

"""Erasure when a part of the archive cannot be read or written."""

import asyncio
import gzip
import os

import pytest

from routebook.broker.requests import call
from routebook.replay.history import history
from routebook.replay.sources import LiveLog
from routebook.schemas.control import Erase, Erasure
from routebook.schemas.errors import Refused
from routebook.schemas.subjects import Sender
from routebook.services.coordinator.control.archiver import Archiver
from routebook.store.states import load_state
from tests.archive.test_moving import resend
from tests.archive.test_s3 import RCLONE, URL, s3  # noqa: F401
from tests.support.system import Process
from tests.support.waiting import TIMEOUT_S, eventually


async def two_segments(desk, **fields):
    for task_id in ("a", "b"):
        await desk.ask(task_id, **fields)
        await desk.archive()
    return desk.files("content.gz")


async def erase(desk, *task_id, **what):
    return await asyncio.wait_for(desk.book.erase(*task_id, **what), TIMEOUT_S)


def has_text(path):
    return b"secret-" in gzip.decompress(path.read_bytes())


@pytest.mark.parametrize(
    ("size_bytes", "cause"),
    [(None, "is missing"), (0, "has been altered"), (60, "has been altered")],
)
async def test_a_bad_content_file_is_named_and_blocks_no_other_segment(desk, size_bytes, cause):
    first, second = await two_segments(desk)
    backup = first.read_bytes()
    first.unlink() if size_bytes is None else os.truncate(first, size_bytes)

    with pytest.raises(Refused, match=f"nothing was done.*{first.name}.*{cause}"):
        await erase(desk, "a")
    assert not (await load_state(desk.bus)).erased_on_request
    await erase(desk, "b")
    assert not has_text(second)

    first.write_bytes(backup)
    await erase(desk, "a")
    assert not has_text(first)
    await desk.assert_sound()


@pytest.mark.parametrize("ending", ["content.gz", "log.gz"])
@pytest.mark.parametrize("what", [{"user": "ann"}, {"conversation": "chat"}])
async def test_the_tasks_in_sound_segments_are_erased_and_the_rest_is_reported(desk, what, ending):
    first, second = await two_segments(desk, user_id="ann", conversation="chat")
    backup = (bad := desk.files(ending)[0]).read_bytes()
    bad.unlink()
    with pytest.raises(Refused, match=f"incomplete.*{bad.name}.*is missing"):
        await erase(desk, **what)
    assert not has_text(second)

    bad.write_bytes(backup)
    assert (await erase(desk, **what)).task_ids == ["a", "b"]
    assert not has_text(first)


async def test_a_name_is_not_guessed_while_a_segment_cannot_be_searched(desk):
    await desk.ask("a", user_id="ann", conversation="chat")
    await desk.archive()
    task = b'{"id": "b", "text": "Refund my invoice", "user_id": "ann", "conversation": "chat"}'
    await desk.bus.publish(f"{desk.bus.names.tasks()}.default.from.shop", task)
    await desk.book.result("@shop::b")
    desk.files("log.gz")[0].unlink()
    for what in ({"user": "ann"}, {"conversation": "chat"}):
        with pytest.raises(Refused, match=r"nothing was done.*log\.gz"):
            await erase(desk, **what)


async def test_erasure_does_without_a_labels_file(desk):
    first, second = await two_segments(desk, user_id="ann")
    desk.files("labels")[0].unlink()
    await erase(desk, "b")
    assert (has_text(first), has_text(second)) == (True, False)
    await erase(desk, user="ann")
    assert not has_text(first)


async def test_a_segment_that_is_lost_whole_blocks_no_other(desk):
    first, second = await two_segments(desk)
    for path in desk.folder.glob(f"{first.name.split('.')[0]}.*"):
        path.unlink()
    with pytest.raises(Refused, match=r"incomplete.*is missing"):
        await erase(desk, "b")
    assert not has_text(second)


@pytest.mark.parametrize("restarts", [False, True])
async def test_a_logged_erasure_is_reported_and_finished_later(desk, monkeypatch, restarts):
    first, second = await two_segments(desk)
    backup, real = first.read_bytes(), Archiver.erase

    async def lose_file_first(*arguments):
        first.unlink()
        return await real(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Archiver, "erase", lose_file_first)
        with pytest.raises(Refused, match=f"incomplete.*{first.name}.*is missing"):
            await erase(desk, "a")
    if restarts:
        await desk.restart()
    await resend(desk, "a")
    await desk.until_no_task_is_stored()
    await erase(desk, "b")
    assert not has_text(second)
    assert list((await load_state(desk.bus)).erasing) == ["a"]

    (draft := first.with_name("restored")).write_bytes(backup)
    draft.replace(first)
    await desk.until(lambda state: not state.erasing)
    assert not has_text(first)
    await desk.assert_sound()


async def test_retention_passes_a_bad_segment(desk):
    first, second = await two_segments(desk)
    first.unlink()
    first.mkdir()  # it can be neither read nor replaced
    await desk.book.apply(desk.rig.config('[storage]\ncontent_retention = "1s"\n'))
    await eventually(lambda: not has_text(second))


@pytest.mark.skipif(not RCLONE, reason="no S3 server; run scripts/install-s3-server")
@pytest.mark.usefixtures("s3")
async def test_nothing_is_erased_if_the_archive_is_read_only(desk, tmp_path, monkeypatch):
    await desk.ask("a", user_id="ann")
    await desk.archive(URL)
    words = [RCLONE, "serve", "s3", tmp_path / "s3", "--addr", "127.0.0.1:0", "--read-only"]
    words += ["--auth-key", "dummy,dummy-secret", "--config", "", "--cache-dir", tmp_path / "c"]
    with Process(words, tmp_path / "read-only.log") as server:
        address = await asyncio.to_thread(server.wait_for, r"http://127\.0\.0\.1:\d+")
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", address[0])
        for what in ({"task_id": "a"}, {"user": "ann"}):
            with pytest.raises(
                Refused, match=r"nothing was done.*content\.gz.*cannot be rewritten"
            ):
                await erase(desk, **what)
    assert not (await load_state(desk.bus)).erased_on_request


async def test_the_log_names_who_asked_for_the_part_that_was_erased(desk):
    first, _ = await two_segments(desk, user_id="ann")
    first.unlink()
    subject = desk.bus.names.control("erase") + Sender("olga", is_producer=False).suffix
    with pytest.raises(Refused, match="nothing was done"):
        await call(desk.bus, subject, Erase(task_id="a"), Erasure, TIMEOUT_S)
    with pytest.raises(Refused, match="incomplete"):
        await call(desk.bus, subject, Erase(user_id="ann"), Erasure, TIMEOUT_S)
    calls = (await history(LiveLog(desk.bus))).requests
    assert [(each.caller, each.verb, each.task_id) for each in calls] == [("olga", "erase", "b")]

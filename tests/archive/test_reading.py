import asyncio
import gzip
import json

import msgspec
import pytest

from routebook.broker.requests import command
from routebook.replay.archived_log import open_archive
from routebook.replay.explain import explain
from routebook.replay.export import export
from routebook.replay.history import history
from routebook.replay.recompute import replay
from routebook.replay.sources import LiveLog, open_file
from routebook.replay.verify import verify
from routebook.schemas.control import Checkpoint, TakeCheckpoint
from routebook.schemas.errors import NotFound, Refused
from tests.support.system import run_routebook


@pytest.fixture
async def archived(desk):
    """Three segments, of the tasks a, b and c, and the live task d."""
    for task_id in "abc":
        await desk.ask(task_id)
        desk.checkpoint = await command(desk.bus, "checkpoint", TakeCheckpoint(), Checkpoint)
        await desk.archive()
    await desk.ask("d")
    return desk


async def test_an_outsider_checks_an_archive_with_no_server(archived, tmp_path):
    (kept := tmp_path / "checkpoint.json").write_bytes(msgspec.json.encode(archived.checkpoint))
    expected = {
        ("verify", "--checkpoint", kept): "verified: signed by the trusted key",
        ("explain", "b"): "secret-b.",
        ("report", tmp_path / "audit.html"): "Replayed 3 decisions: 3 matched",
    }
    for words, text in expected.items():
        done = await asyncio.to_thread(run_routebook, *words, "--from", archived.folder)
        assert (done.returncode, text in done.stdout) == (0, True), done
    manifest = archived.folder / "manifest.json"
    later = await asyncio.to_thread(run_routebook, "explain", "d", "--from", manifest)
    assert "the archive has no task with the id 'd'; it ends at" in later.stderr


async def test_the_live_log_is_joined_to_its_archive(archived, tmp_path):
    bus = archived.bus
    report = await verify(LiveLog(bus), checkpoints=[archived.checkpoint])
    assert (report.problems, report.tasks.finished, report.content.checked) == ([], 4, 8)
    for task_id in "abd":
        assert f"secret-{task_id}." in (await explain(LiveLog(bus), task_id)).text
        assert (await replay(LiveLog(bus), task_id)).checked == 1
    with pytest.raises(NotFound, match="no task with the id"):
        await explain(LiveLog(bus), "never")
    assert len((await history(LiveLog(bus))).revisions) == 1

    await archived.restart()  # with an empty index
    await archived.book.receipt("b", tmp_path / "b.receipt", with_content=True)
    done = await asyncio.to_thread(run_routebook, "verify", "--from", tmp_path / "b.receipt")
    assert done.returncode == 0, done


async def test_without_the_archive_each_says_what_it_could_not_see(archived, tmp_path, monkeypatch):
    bus, away = archived.bus, archived.folder.rename(tmp_path / "away")
    for report in [await read(LiveLog(bus)) for read in (verify, replay, history)]:
        assert report.ok
        assert any("Not read: positions 1 to" in each for each in report.caveats)
    assert "was not read" in (await verify(LiveLog(bus))).verdict
    assert (await explain(LiveLog(bus), "d")).ok
    with pytest.raises(NotFound, match="are archived"):
        await explain(LiveLog(bus), "a")
    with pytest.raises(Refused, match="are archived"):
        await export(LiveLog(bus), tmp_path / "audit.jsonl")
    monkeypatch.setenv("ROUTEBOOK_ARCHIVE", str(away))
    assert (await replay(LiveLog(bus))).checked == 4


async def test_a_missing_or_altered_file_is_named(archived):
    for path in archived.folder.glob("0*"):
        data = path.read_bytes()
        middle = len(data) // 2
        flipped = data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]
        for damaged, fault in ((flipped, "altered"), (b"", "altered"), (None, "missing")):
            path.unlink() if damaged is None else path.write_bytes(damaged)
            report = await verify(open_archive(archived.folder))
            assert any(path.name in p.message and fault in p.message for p in report.problems[:2])
        path.write_bytes(data)
    (last := archived.files("log.gz")[-1]).unlink()
    for read in (verify, replay, history):
        assert last.name in (await read(LiveLog(archived.bus))).problems[0].message


async def test_content_that_was_rewritten_or_marked_erased_is_caught(archived):
    path = archived.files("content.gz")[0]
    first, *rest = gzip.decompress(path.read_bytes()).splitlines(keepends=True)
    marked = {name: json.loads(first)[name] for name in ("content", "sequence", "task")}
    marked = json.dumps(marked | {"key": "", "erased": "request"}).encode() + b"\n"
    for line in (first.replace(b"secret", b"public"), b"", marked):
        path.write_bytes(gzip.compress(b"".join([line, *rest])))
        assert "task 'a'" in (await verify(LiveLog(archived.bus))).problems[0].message
        alone = await verify(open_archive(archived.folder))
        assert "marks 1 message as erased" in alone.caveats[0] if line == marked else not alone.ok


async def test_a_manifest_cannot_pass_off_deleted_content_as_dropped(archived):
    path = archived.folder / "manifest.json"
    manifest = json.loads(path.read_text())
    first, *rest = manifest["segments"]
    for change in {"last_at": 0}, {"with_content": False}:
        path.write_text(json.dumps(manifest | {"segments": [first | change, *rest]}))
        (problem,) = (await verify(open_archive(archived.folder))).problems
        assert f"does not describe the segment {first['name']}" in problem.message


@pytest.mark.parametrize("suffix", ["state.gz", "labels"])
async def test_a_file_that_was_replaced_with_its_digest_is_named(archived, suffix):
    path, (first, second, _) = archived.folder / "manifest.json", archived.files(suffix)
    manifest = json.loads(path.read_text())
    second.write_bytes(first.read_bytes())
    manifest["segments"][1]["files"][suffix] = manifest["segments"][0]["files"][suffix]
    path.write_text(json.dumps(manifest))
    (problem,) = (await verify(open_archive(archived.folder))).problems
    assert second.name in problem.message and "does not follow from the log" in problem.message


async def test_dropped_content_is_accounted_for(desk, tmp_path):
    await desk.ask("a")
    await desk.archive(with_content=False)
    await desk.ask("b")
    assert desk.files("content.gz") == []
    await desk.assert_sound(decisions=2)
    assert (await desk.book.explain("a")).status == "completed"
    await export(LiveLog(desk.bus), tmp_path / "audit.jsonl", with_content=True)
    with open_file(tmp_path / "audit.jsonl") as file:
        report = await verify(file)
    assert (report.problems, report.content.dropped, report.content.checked) == ([], 2, 2)


async def test_a_receipt_says_that_the_content_was_dropped(desk, tmp_path):
    await desk.ask("old")
    await desk.archive(with_content=False)
    with pytest.raises(Refused, match="deleted by `archive --drop-content`"):
        await desk.book.receipt("old", tmp_path / "receipt", with_content=True)
    assert (await desk.book.receipt("old", tmp_path / "receipt")).events

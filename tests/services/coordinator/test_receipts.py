"""Receipts from a running coordinator, through the client and the commands."""

import asyncio

import pytest

from routebook.replay.explain import explain
from routebook.replay.receipts.reader import ReceiptFile
from routebook.replay.receipts.verify import verify_receipt
from routebook.schemas.errors import DamagedLog, InvalidInput, NotFound
from tests.cli.running import run
from tests.store.test_reader import verify_as_outsider
from tests.support.rig import REFUND


@pytest.fixture
async def running(rig):
    await rig.coordinator('[matcher]\nmodel = "none"')
    await rig.dispatcher()
    return rig


async def test_an_outsider_checks_one_task_with_no_server(running, tmp_path, capsys):
    where = "--nats", running.settings.url, "--namespace", running.settings.namespace
    receipt, checkpoint = tmp_path / "receipt.jsonl", tmp_path / "checkpoint.json"
    await running.book.ask("I was charged twice", id="neighbour")
    checkpoint.write_text((await run("checkpoint", *where)).out)
    await running.book.ask(REFUND, id="mine")
    await run("checkpoint", "--rotate-key", *where)
    made = await run(
        "receipt", "mine", receipt, "--with-content", "--checkpoint", checkpoint, *where
    )
    assert made.status == 0, made.err
    assert b"neighbour" not in receipt.read_bytes()
    assert (receipt.stat().st_size < 32_000, receipt.stat().st_mode & 0o77) == (True, 0)

    verified = await run("verify", "--from", receipt, "--checkpoint", checkpoint)
    assert verified.status == 0
    assert "goes on from the checkpoint" in verified.out
    assert "mine: completed" in verified.out
    verify_as_outsider(receipt, checkpoint)
    assert "goes on from the checkpoint" in capsys.readouterr().out
    replayed = await run("replay", "--from", receipt)
    assert (replayed.status, "1 matched" in replayed.out) == (0, True)
    for words in ([], ["mine"]):
        explained = await run("explain", *words, "--from", receipt)
        assert (explained.status, f"Text: {REFUND}" in explained.out) == (0, True)
    assert "of the task 'mine'" in (await run("explain", "neighbour", "--from", receipt)).err
    assert "is a receipt" in (await run("history", "--from", receipt)).err

    receipt.write_bytes(b"\xef\xbb\xbf" + receipt.read_bytes().replace(b"\n", b"\r\n"))
    assert (await run("replay", "--from", receipt)).status == 0
    assert "saved again" in (await run("verify", "--from", receipt)).out
    receipt.write_bytes(receipt.read_bytes().replace(b"completed", b"failed", 1))
    for command in ("verify", "replay", "explain"):
        assert (await run(command, "--from", receipt)).status == 1


async def test_every_altered_or_dropped_byte_is_caught(running, tmp_path):
    await running.book.ask(REFUND, id="mine")
    await running.book.receipt("mine", path := tmp_path / "receipt.jsonl", with_content=True)
    data = path.read_bytes()

    def is_accepted(altered):
        try:
            file = ReceiptFile(altered)
        except DamagedLog:
            return False
        return not (file.damage or file.is_resaved)

    assert is_accepted(data)
    sealed_bytes = data.index(b"\n")
    for at, byte in enumerate(data):
        # Past the sealed line, a change of letter case or a dropped byte might mean the same.
        others = [[byte ^ 1]] if at < sealed_bytes else [[byte ^ 1], [byte ^ 32], []]
        for other in others:
            assert not is_accepted(data[:at] + bytes(other) + data[at + 1 :]), (at, other)
    lines = data.splitlines(keepends=True)
    assert len(lines) == 4
    for altered in (lines[:1], lines[:2], lines[:3], [*lines, lines[3]]):
        assert not is_accepted(b"".join(altered))


async def test_open_and_erased_tasks(running, tmp_path):
    async def check(task_id):
        await running.book.receipt(task_id, path := tmp_path / "receipt.jsonl", with_content=True)
        report = await verify_receipt(ReceiptFile(data := path.read_bytes()))
        assert report.problems == []
        return report.status, report.erased, report.content_checked, b"narwhal" in data

    await running.book.ask(f"{REFUND} for the narwhal", id="private")
    assert await check("private") == ("completed", False, 2, True)
    await running.book.erase("private")
    assert await check("private") == ("completed", True, 0, False)
    await running.book.pause("billing")
    await running.book.publish(REFUND, id="waiting")
    assert await check("waiting") == ("open", False, 1, False)


async def test_another_persons_duplicate_stays_out_of_a_receipt(running, tmp_path, capsys):
    book, path = running.book, tmp_path / "receipt.jsonl"
    await book.ask(REFUND, id="mine", user_id="carl")
    await book.publish("A narwhal", id="mine", user_id="eve")
    await book.ask(REFUND)  # so the duplicate has been logged
    await book.receipt("mine", path, with_content=True)
    assert (b"Duplicated" in path.read_bytes(), b"narwhal" in path.read_bytes()) == (True, False)
    await book.erase(user="eve")
    await book.receipt("mine", path, with_content=True)
    file = ReceiptFile(path.read_bytes())
    report = await verify_receipt(file)
    assert (report.problems, report.content_checked, (await explain(file, "mine")).ok) == (
        [],
        2,
        True,
    )
    verify_as_outsider(path)
    assert "consistent" in capsys.readouterr().out


async def test_mistakes_are_named_and_lose_nothing(running, tmp_path):
    await running.book.ask(REFUND, id="mine")
    with pytest.raises(NotFound, match="nobody"):
        await running.book.receipt("nobody", tmp_path / "receipt.jsonl")
    (notes := tmp_path / "notes.txt").write_text("Keep me")
    with pytest.raises(InvalidInput, match="not a receipt"):
        await running.book.receipt("mine", notes)
    with pytest.raises(InvalidInput, match="not a checkpoint"):
        await running.book.receipt("mine", tmp_path / "receipt.jsonl", checkpoints=[notes])
    assert (notes.read_text(), (tmp_path / "receipt.jsonl").exists()) == ("Keep me", False)


async def test_receipts_under_traffic_and_after_the_index_is_rebuilt(rig, tmp_path):
    async def proves(task_id):
        await rig.book.receipt(task_id, path := tmp_path / f"{task_id}.jsonl")
        report = await verify_receipt(ReceiptFile(path.read_bytes()))
        return report.ok and report.status == "completed"

    async def ask_and_prove(task_id):
        await rig.book.ask(REFUND, id=task_id)
        return task_id[-1] != "0" or await proves(task_id)

    toml = '[matcher]\nmodel = "none"'
    first = await rig.coordinator(toml, snapshot_every_events=50)
    await rig.dispatcher()
    assert all(await asyncio.gather(*(ask_and_prove(f"task-{n}") for n in range(100))))
    await first.crash()
    await rig.coordinator(toml)
    assert await proves("task-7")
    where = "--nats", rig.settings.url, "--namespace", rig.settings.namespace
    assert (await run("verify", *where)).status == 0

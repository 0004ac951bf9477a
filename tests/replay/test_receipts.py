"""Receipts of scripted logs. tests/services/coordinator/test_receipts.py has the running system."""

import json
import random
import re
from contextlib import closing, suppress
from functools import reduce
from operator import getitem

import msgspec
import pytest
from msgspec.structs import replace

from routebook.replay.explain import explain
from routebook.replay.receipts.format import seal_line
from routebook.replay.receipts.issue import issue_receipt
from routebook.replay.receipts.reader import ReceiptFile
from routebook.replay.receipts.verify import verify_receipt
from routebook.replay.recompute import replay
from routebook.replay.sources import open_file
from routebook.replay.verify import verify
from routebook.schemas.control import AskReceipt, Checkpoint
from routebook.schemas.errors import DamagedLog, Refused, RoutebookError
from routebook.schemas.messages import Remote
from routebook.schemas.task_lists import Related
from routebook.store.batches import Chain
from routebook.store.keys import Keys
from routebook.store.signatures import receipt_statement, sign_log
from routebook.store.task_index import TaskIndex
from tests.replay.forging import batches_in, dump, sealed
from tests.replay.scribe import Scribe
from tests.replay.story import PARCEL, PASSWORD, REFUND, open_desk
from tests.replay.write_stored import STORED
from tests.store.test_reader import verify_as_outsider


def batches_of(scribe):
    scribe.commit()
    return [data for subject, data in scribe.outbox if subject == scribe.names.log]


@pytest.fixture
def issue(tmp_path):
    """Makes receipts as a coordinator would, from a scribe's log or from the given batches."""

    async def make(scribe, task_id, *checkpoints, batches=None):
        batches, chain, path = batches or batches_of(scribe), Chain(), tmp_path / "log.jsonl"
        path.write_bytes(sealed(batches, scribe.names.namespace))
        key = scribe.keys.signing_key(scribe.state.public_key)
        with closing(TaskIndex()) as index, open_file(path) as source:
            for data in batches:
                index.apply(chain.read(data).events, chain)
            head = sign_log(key, scribe.names.namespace, chain, index.tree.frontier)
            request = AskReceipt(task_id, checkpoints=list(checkpoints))
            return await issue_receipt(request, source, index.tree, head, key)

    return make


def task_ids(batches):
    logged = [event for batch in batches for event in json.loads(batch)["events"]]
    return [event["task"] for event in logged if event["type"] in ("Received", "Adopted")]


def resealed(data, scribe, change):
    """What the holder of the key could do."""
    change(receipt := json.loads(data.splitlines()[0]))
    statement = receipt_statement(scribe.names.namespace, line := dump(receipt))
    seal = scribe.keys.signing_key(scribe.state.public_key).sign(statement).hex()
    return b"%s\n%s\n" % (line, seal_line(seal))


async def problems_of(data, **trusted):
    report = await verify_receipt(ReceiptFile(data), **trusted)
    return " ".join(problem.message for problem in report.problems)


async def test_every_task_of_the_story_is_told_as_from_the_whole_log(story, issue, plain_file):
    for task_id in task_ids(story.batches):
        file = ReceiptFile(await issue(story.scribe, task_id, batches=story.batches))
        report = await verify_receipt(file, checkpoints=[story.checkpoint])
        assert (report.problems, report.signer_checked) == ([], True), task_id
        told = await explain(file, task_id)
        whole = await explain(plain_file, task_id)
        # A receipt says nothing of other tasks: neither turns and retries, nor how children ended.
        steps = [
            replace(s, what=re.sub(r"(Joined as \w+);.*", r"\1", s.what)) for s in whole.timeline
        ]
        assert told == replace(whole, timeline=steps, related=Related())
        assert told.ok
        assert (await replay(file)).matched == len(told.attempts)


async def test_the_tasks_of_the_released_version_are_told_as_from_the_whole_log(story, issue):
    """The stored log's key is not at hand, so only the seal fails."""
    path = STORED / "format-1" / "log.jsonl"
    for task_id in task_ids(batches := batches_in(path)):
        file = ReceiptFile(await issue(story.scribe, task_id, batches=batches))
        assert file.subtrees
        with open_file(path) as whole:
            told, expected = await explain(file, task_id), await explain(whole, task_id)
        assert (told.attempts, told.timeline) == (expected.attempts, expected.timeline)
        assert not any(attempt.differences for attempt in told.attempts)


async def test_a_receipt_holds_nothing_of_another_turn_or_task(desk, issue):
    def turn(number, text, status):
        desk.send(f"turn-{number}", text, conversation="chat")
        desk.run(f"other-{number}", REFUND)
        remote = Remote(f"question-{number}", f"context-{number}")
        desk.finish(f"turn-{number}", status, remote=remote)

    turn(1, PASSWORD, "input_required")
    turn(2, PARCEL, "completed")
    desk.send("mine", "The work one", conversation="chat")
    desk.send("turn-4", "Thanks", conversation="chat")
    desk.finish("mine")
    data = await issue(desk, "mine")

    logged = [event for batch in batches_of(desk) for event in json.loads(batch)["events"]]
    others = [event for event in logged if event.get("task", "mine") != "mine"]
    secrets = {event[field] for event in others for field in ("task", "digest") if field in event}
    secrets |= {"question-", "context-", "The work one", desk.state.secret_check}
    assert len(secrets) > 15
    assert [secret for secret in secrets if secret.encode() in data] == []
    report = await replay(file := ReceiptFile(data))
    assert file.receipt.inputs[-1].conversation.waiting_agents == ("accounts",)
    assert (report.ok, report.matched) == (True, 1)
    for word in ("success rate", "down", "load", "conversation"):
        assert word in " ".join(report.taken_as_recorded)
    assert "history" not in " ".join(report.recomputed)


async def test_the_seal_exposes_a_dropped_event_or_another_input(desk, issue):
    desk.run("mine", REFUND)
    line, seal = (await issue(desk, "mine")).splitlines()
    receipt = json.loads(line)
    receipt["inputs"][-1]["paused"] = ["accounts"]
    assert "seal" in await problems_of(b"%s\n%s\n" % (dump(receipt), seal))

    receipt, last = json.loads(line), ReceiptFile(line).receipt.events[-1]
    receipt["events"].pop()
    receipt["proof"].append([last.number, last.number + 1, last.hash().hex()])
    assert "seal" in await problems_of(b"%s\n%s\n" % (dump(receipt), seal))


async def test_not_even_the_keys_holder_can_alter_an_event(desk, issue):
    desk.send("mine", REFUND)
    desk.report("mine", "declined")
    desk.finish("mine")
    data = await issue(desk, "mine")
    entries = ReceiptFile(data).receipt.events

    def alter(part, old, new):
        def change(receipt):
            entry = next(each for each in receipt[part] if old in each["event"])
            entry["event"] = entry["event"].replace(old, new)

        return resealed(data, desk, change)

    def drop(index):
        def change(receipt):
            del receipt["events"][index]
            number = entries[index].number
            receipt["proof"].append([number, number + 1, entries[index].hash().hex()])

        return resealed(data, desk, change)

    def unproved(receipt):
        receipt["configuration"][0]["salt"] = ""

    assert await problems_of(resealed(data, desk, lambda _: None)) == ""
    assert "another root" in await problems_of(alter("events", "completed", "failed"))
    assert "another root" in await problems_of(alter("configuration", '"low"', '"high"'))
    assert "has no proof" in await problems_of(resealed(data, desk, unproved))
    assert "arrival" in await problems_of(drop(0))
    for index in range(1, 5):  # Decided, Dispatched, Declined and the second Decided
        assert "left out" in await problems_of(drop(index))


async def test_no_value_in_a_sealed_receipt_crashes_a_command(story, issue):
    data = await issue(story.scribe, "turn-2", batches=story.batches)

    def places(value, path=()):
        yield path
        if isinstance(value, dict | list):
            for key in value if isinstance(value, dict) else range(min(len(value), 3)):
                yield from places(value[key], (*path, key))

    chance = random.Random(0)
    for *path, last in list(places(json.loads(data.splitlines()[0])))[1:]:

        def change(receipt, path=path, last=last):
            parent = reduce(getitem, path, receipt)
            odd = {int: (-1, 0, 2**70), str: ("", "zz", "{}"), bool: (True,), list: ([],)}
            parent[last] = chance.choice(odd.get(type(parent[last]), ({},)))

        with suppress(RoutebookError):
            file = ReceiptFile(resealed(data, story.scribe, change))
            await verify_receipt(file, checkpoints=[story.checkpoint])
            await replay(file)
            await explain(file, "turn-2")


async def test_what_each_checkpoint_proves(desk, issue):
    def traffic(name):
        for number in range(9):
            desk.run(f"{name}-{number}", PARCEL)
        return desk.sign()

    async def outcome(data, checkpoint):
        report = await verify_receipt(ReceiptFile(data), checkpoints=[checkpoint])
        assert report.ok
        asks = any("ask for" in caveat.lower() for caveat in report.caveats)
        assert asks == (report.comparisons[0].outcome == "unproved")
        return report.comparisons[0].outcome

    before = traffic("first")
    traffic("second")
    desk.run("mine", REFUND)
    after = traffic("third")
    traffic("fourth")
    data = await issue(desk, "mine")
    assert await outcome(data, after) == "holds_all"
    assert await outcome(data, before) == "unproved"
    assert await outcome(await issue(desk, "mine", before), before) == "extended"
    for name in "abcde":
        much_later = traffic(name)
    assert await outcome(data, much_later) == "unproved"
    assert await outcome(await issue(desk, "mine"), much_later) == "holds_all"
    released = Checkpoint(*msgspec.structs.astuple(after)[:5])
    assert await outcome(await issue(desk, "mine", released), released) == "unproved"

    altered = replace(after, peaks=(after.peaks[0][::-1], *after.peaks[1:]))
    assert "not validly signed" in await problems_of(data, checkpoints=[altered])


async def test_a_checkpoint_exposes_another_history_under_the_same_key(desk, issue, monkeypatch):
    desk.run("mine", REFUND)
    kept = desk.sign()
    monkeypatch.setattr(desk.keys, "new_signing_key", lambda: desk.state.public_key)
    open_desk(forger := Scribe(desk.keys, desk.names.namespace))
    forger.run("mine", REFUND, "failed")
    forger.run("later", REFUND)
    data = await issue(forger, "mine")
    assert await problems_of(data, key=kept.public_key) == ""
    assert "contradicts" in await problems_of(data, checkpoints=[kept])
    with pytest.raises(Refused, match="rewritten"):
        await issue(forger, "mine", kept)


async def test_trust_goes_forward_through_rotations_only(desk, issue, tmp_path):
    desk.run("mine", REFUND)
    first_key, earlier = desk.state.public_key, await issue(desk, "mine")
    desk.rotate_key()
    desk.rotate_key()
    later = await issue(desk, "mine")
    for key in ReceiptFile(later).receipt.keys:
        assert await problems_of(later, key=key) == ""
    assert "ask for a new receipt" in await problems_of(earlier, key=desk.state.public_key)

    open_desk(
        stranger := Scribe(Keys(tmp_path / "other", desk.names.namespace), desk.names.namespace)
    )
    stranger.run("mine", REFUND)
    rotation = {"public_key": stranger.state.public_key, "endorsement": "00" * 64}
    claimed = resealed(
        await issue(stranger, "mine"),
        stranger,
        lambda receipt: receipt.update(first_key=first_key, rotations=[rotation]),
    )
    assert "not endorsed" in await problems_of(claimed, key=first_key)


async def test_verify_refuses_a_log_whose_signed_root_is_wrong(desk, tmp_path):
    desk.run("mine", REFUND)
    desk.tree.extend([bytes(32)])  # a leaf for an event that the log does not have
    desk.sign()
    (path := tmp_path / "log.jsonl").write_bytes(sealed(batches_of(desk), desk.names.namespace))
    with open_file(path) as file:
        [problem] = (await verify(file)).problems
    assert re.search("root .* not that of the log's events", problem.message)
    with pytest.raises(SystemExit, match="root is wrong"):
        verify_as_outsider(path)


async def test_the_outsiders_script_agrees(story, desk, issue, tmp_path, capsys):
    def check(data, checkpoint=story.checkpoint):
        (path := tmp_path / "receipt.jsonl").write_bytes(data)
        (kept := tmp_path / "checkpoint.json").write_bytes(msgspec.json.encode(checkpoint))
        verify_as_outsider(path, kept)
        return capsys.readouterr().out

    for task_id in ("private", "orphan", "stray", "tie"):
        data = await issue(story.scribe, task_id, batches=story.batches)
        assert "every event is in the checkpoint's log" in check(data)

    def alter(receipt):
        receipt["events"][-1]["event"] = receipt["events"][-1]["event"].replace("compl", "Compl")

    for problem, arguments in {
        "altered": [data.replace(b'"with_content":false', b'"with_content":true')],
        "not in the signed log": [resealed(data, story.scribe, alter)],
        "did not sign": [data, desk.sign()],
    }.items():
        with pytest.raises(SystemExit, match=problem):
            check(*arguments)


async def test_no_receipt_is_made_from_an_index_of_another_log(desk, story, plain_file):
    desk.run("plain", REFUND)
    key, chain = desk.keys.signing_key(desk.state.public_key), Chain()
    with closing(TaskIndex()) as index:
        for data in batches_of(desk):
            index.apply(chain.read(data).events, chain)
        head = sign_log(key, desk.names.namespace, chain, index.tree.frontier)
        with pytest.raises(DamagedLog, match="does not match the log"):
            await issue_receipt(AskReceipt("plain"), plain_file, index.tree, head, key)

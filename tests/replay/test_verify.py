import json

import pytest
from msgspec.structs import replace

from routebook.replay.sources import LiveLog, open_file
from routebook.replay.verify import verify
from routebook.schemas.messages import Result
from routebook.schemas.subjects import key_of
from routebook.store.keys import Keys
from tests.replay.forging import dump, edited, find, rechained, sealed
from tests.replay.scribe import Scribe, encode
from tests.replay.story import PARCEL, REFUND, tell


@pytest.fixture
def verifying(story, tmp_path):
    async def check(batches, **trust):
        (path := tmp_path / "forged.jsonl").write_bytes(sealed(batches, story.namespace))
        with open_file(path) as file:
            return await verify(file, **trust)

    return check


def later(event, _):
    event["at"] += 1


async def test_a_sound_log_accounts_for_every_task(source):
    report = await verify(source)
    assert (report.ok, report.verdict) == (True, "consistent, signer not checked")
    tasks = report.tasks
    assert (tasks.received, tasks.finished, tasks.open, tasks.duplicate) == (31, 28, 1, 2)
    assert (tasks.open_ids, tasks.erased) == (["still-open"], 1)
    assert (report.signatures, report.unsigned_tail, report.content.checked) == (2, 0, 57)


async def test_the_first_key_the_last_key_and_a_checkpoint_each_vouch(source, story):
    first, last = (await verify(source)).public_keys
    for trust in ({"key": first}, {"key": last}, {"checkpoints": [story.checkpoint]}):
        report = await verify(source, **trust)
        assert (report.ok, report.signer_checked) == (True, True)
        assert report.verdict.endswith(f"up to position {story.checkpoint.position}")


async def test_another_key_does_not(source):
    report = await verify(source, key="ab" * 32)
    assert (report.ok, report.signer_checked) == (False, False)


async def test_the_unsigned_tail_is_counted(desk, bus):
    desk.sign()
    desk.run("one", REFUND)
    await desk.publish(bus)
    report = await verify(LiveLog(bus))
    assert (report.ok, report.unsigned_tail, report.content.unchecked) == (True, 4, 2)


DAMAGE = {
    "changed": lambda b: edited(b, "Finished", "tie", later)[0],
    "event dropped": lambda b: edited(b, "Finished", "tie", lambda e, es: es.remove(e))[0],
    "event inserted": lambda b: edited(b, "Finished", "tie", lambda e, es: es.append(e))[0],
    "unknown event": lambda b: edited(b, "Finished", "tie", lambda e, _: e.update(type="New"))[0],
    "batch dropped": lambda b: b[:14] + b[15:],
    "batch inserted": lambda b: b[:14] + b[13:],
    "batches swapped": lambda b: [*b[:14], b[15], b[14], *b[16:]],
    "garbled": lambda b: [*b[:14], b[14][:50], *b[15:]],
    "link changed": lambda b: [*b[:14], b[14][:40] + b"x" + b[14][41:], *b[15:]],
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_damage_is_named_at_its_position(source_of, story, damage):
    assert find(story.batches, "Finished", "tie")[0] == 15
    source = await source_of(DAMAGE[damage](story.batches))
    # Anyone can publish a copy of a batch to the live log, which skips it as foreign.
    is_foreign = damage == "batch inserted" and isinstance(source, LiveLog)
    assert (await verify(source)).first_bad_position == (None if is_foreign else 15)


async def test_a_rechained_log_fails_its_signature(verifying, story):
    batches, position = edited(story.batches, "Finished", "later", later)
    report = await verifying(rechained(batches))
    signed_before = find(story.batches, "Signed")[2]["position"]
    assert signed_before < report.first_bad_position <= position
    assert "rewritten" in report.problems[0].message


async def test_only_a_checkpoint_exposes_a_log_signed_again(verifying, story):
    batches = rechained(edited(story.batches, "Finished", "tie", later)[0], story.scribe.keys)
    assert (await verifying(batches, key=story.checkpoint.public_key)).ok
    report = await verifying(batches, checkpoints=[story.checkpoint])
    assert "rewritten" in report.problems[0].message


async def test_only_a_checkpoint_exposes_a_shortened_log(verifying, story):
    assert (await verifying(story.batches[:20])).ok
    report = await verifying(story.batches[:20], checkpoints=[story.checkpoint])
    assert (report.first_bad_position, "shortened" in report.problems[0].message) == (21, True)


async def test_a_log_under_a_strangers_keys_is_consistent_and_no_more(verifying, story, tmp_path):
    tell(forger := Scribe(Keys(tmp_path, story.namespace), story.namespace))
    batches = [data for subject, data in forger.outbox if subject == forger.names.log]
    assert (await verifying(batches)).ok
    assert not (await verifying(batches, key=story.checkpoint.public_key)).ok
    assert not (await verifying(batches, checkpoints=[story.checkpoint])).ok


async def test_a_key_must_be_endorsed(verifying, story):
    stranger = story.scribe.keys.new_signing_key()
    batches, position = edited(
        story.batches, "KeyRotated", None, lambda e, _: e.update(public_key=stranger)
    )
    report = await verifying(rechained(batches, story.scribe.keys))
    assert (report.first_bad_position, "endorsed" in report.problems[0].message) == (position, True)


async def test_an_altered_checkpoint_is_refused(source, story):
    report = await verify(source, checkpoints=[replace(story.checkpoint, position=3)])
    assert "not validly signed" in report.problems[0].message


async def test_an_id_cannot_be_received_twice(verifying, story):
    batches, _ = edited(story.batches, "Duplicated", None, lambda e, _: e.update(type="Received"))
    report = await verifying(rechained(batches, story.scribe.keys))
    assert "'plain' is received twice" in report.problems[0].message


async def test_a_task_that_the_log_stepped_over(desk, bus):
    desk.run("one", REFUND)
    desk.store("task", bus.names.tasks(), "hidden", b'{"text": "Never logged"}')
    desk.run("two", REFUND)
    desk.store("task", bus.names.tasks(), "next", b'{"text": "Not read yet"}')
    await desk.publish(bus)
    report = await verify(LiveLog(bus))
    assert [p.message for p in report.problems] == ["message 2 of the task stream was skipped"]
    assert report.tasks.unread == 1


@pytest.mark.parametrize(
    ("subject", "field", "problem"),
    [
        ("decisions", "selected_agent", "Decision of task 'one' differs in selected_agent"),
        ("results", "text", "the Result of task 'one' does not match its digest"),
        ("tasks", "text", "the message of task 'one' does not match its digest"),
    ],
)
async def test_a_stored_message_that_differs_from_the_log(desk, bus, subject, field, problem):
    desk.run("one", REFUND)
    desk.outbox = [
        (where, dump(json.loads(data) | {field: "other"}) if subject in where else data)
        for where, data in desk.outbox
    ]
    await desk.publish(bus)
    async with desk.giving_keys(bus):
        (found,) = (await verify(LiveLog(bus))).problems
    assert problem in found.message


@pytest.mark.parametrize("stream", ["task_stream", "decision_stream", "result_stream"])
async def test_a_message_deleted_without_an_erasure(desk, bus, stream):
    for number in range(12):
        desk.run(f"t{number}", PARCEL)
    await desk.publish(bus)
    await bus.api(f"STREAM.MSG.DELETE.{getattr(bus.names, stream)}", {"seq": 5})
    (problem,) = (await verify(LiveLog(bus))).problems
    assert "of task 't4' is gone, and no erasure is logged" in problem.message


@pytest.mark.parametrize("task_id", ["one", "@support::one"])
async def test_a_decision_and_a_result_that_the_log_does_not_have(desk, bus, task_id):
    desk.run(task_id, REFUND)
    second = encode(Result(task_id=task_id, status="failed"))
    desk.store("result", bus.names.results(key_of(task_id)), task_id, second)
    await desk.publish(bus)
    await bus.publish(bus.names.decisions("default"), b"{}")
    messages = [problem.message for problem in (await verify(LiveLog(bus))).problems]
    assert f"a stored Result of task {task_id!r} is not the logged one" in messages
    assert "the decision stream has 1 message that the log does not" in messages

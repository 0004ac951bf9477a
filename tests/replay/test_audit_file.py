import hashlib
import json
import random
import re
import runpy
from pathlib import Path

import msgspec
import pytest

from routebook.replay.explain import explain
from routebook.replay.export import export
from routebook.replay.history import history
from routebook.replay.proposal import propose
from routebook.replay.recompute import replay
from routebook.replay.sources import LiveLog, open_file
from routebook.replay.verify import verify
from routebook.replay.what_if import what_if
from routebook.routing.inputs import Outcome
from routebook.schemas.control import Apply
from routebook.schemas.errors import InvalidInput, Unreachable
from routebook.schemas.messages import Result
from routebook.store.results import store_result
from tests.replay.forging import dump, find, rechained, sealed
from tests.replay.story import PARCEL, PASSWORD, REFUND, WORDS

EXAMPLE = Path(__file__).parents[2] / "examples" / "verify_audit.py"
outsiders_verify = runpy.run_path(str(EXAMPLE))["verify"]


@pytest.fixture
def verifying(tmp_path):
    async def check(data):
        (path := tmp_path / "copy.jsonl").write_bytes(data)
        with open_file(path) as file:
            return await verify(file)

    return check


def resealed(data):
    """What a forger who has read the format would do last."""
    body, end = data.rstrip(b"\n").rsplit(b"\n", 1)
    total = hashlib.sha256(body + b"\n").hexdigest()
    return body + b"\n" + dump(json.loads(end) | {"sha256": total}) + b"\n"


def test_a_default_export_holds_no_user_text(story):
    plain, full = story.plain.read_text(), story.full.read_text()
    for words in ("The work one", "ticket-7", "chargebacks", WORDS, "Which account?"):
        assert words in full
        assert words not in plain
    assert "medical" not in plain + full
    assert story.scribe.keys.task_key("private").hex() not in full
    assert story.plain.stat().st_mode & 0o077 == 0


async def test_every_byte_is_covered(desk, bus, tmp_path, verifying):
    desk.run("one", PASSWORD)
    desk.sign()
    await desk.publish(bus)
    async with desk.giving_keys(bus):
        await export(LiveLog(bus), path := tmp_path / "audit.jsonl", with_content=True)
    data = path.read_bytes()
    assert (await verifying(data)).ok
    edges = [*range(120), *range(len(data) - 200, len(data))]
    breaks = [found.start() for found in re.finditer(b"\n", data)]
    for at in [*edges, *breaks, *range(0, len(data), 23)]:
        flipped = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
        assert not (await verifying(flipped)).ok, data[at - 20 : at + 20]


async def test_a_file_cut_off_anywhere_is_caught(story, verifying):
    data = story.full.read_bytes()
    line_ends = [found.end() for found in re.finditer(b"\n", data)]
    for size in [0, 5, *line_ends[:-1:5], line_ends[-2], line_ends[-2] + 9, len(data) - 1]:
        assert not (await verifying(data[:size])).ok
    report = await verifying(data[: line_ends[-7]])
    first_missing = data[: line_ends[-7]].count(b'\n{"position"') + 1
    assert report.first_bad_position == first_missing
    assert "cut off" in report.problems[0].message
    assert not (await verifying(data + data)).ok


async def test_a_file_cut_off_before_its_first_batch_is_not_called_forged(story, verifying):
    data = story.full.read_bytes()
    report = await verifying(data[: data.index(b'\n{"position"') + 1])
    messages = " ".join(problem.message for problem in report.problems)
    assert "cut off" in messages
    assert not re.search("another namespace|vouch", messages)


async def test_the_last_batch_is_covered_by_the_end(story, verifying):
    *body, last, end = story.plain.read_bytes().splitlines(keepends=True)
    for lines in ([*body, end], [*body, last.replace(b"leader-2", b"leader-3"), end]):
        assert (await verifying(b"".join(lines))).first_bad_position == len(story.batches)


CONTENT_FORGERIES = {
    "does not match its digest": lambda d: d.replace(b"The work one", b"The home one"),
    "is gone": lambda d: re.sub(rb'\{"content":"note".*\n', b"", d),
    "does not vouch for": lambda d: d.replace(
        b"\n", b'\n{"content":"task","sequence":99,"task":"x","key":"00"}\n', 1
    ),
    "another namespace": lambda d: d.replace(b'"namespace":"', b'"namespace":"x', 1),
}


@pytest.mark.parametrize("problem", CONTENT_FORGERIES)
async def test_a_forgery_that_mends_the_seal(story, verifying, tmp_path, problem):
    report = await verifying(resealed(CONTENT_FORGERIES[problem](story.full.read_bytes())))
    assert [problem in each.message for each in report.problems] == [True]
    with pytest.raises(SystemExit):
        outsiders_verify(tmp_path / "copy.jsonl")


async def test_a_large_result_travels_with_its_body(desk, bus, tmp_path, verifying):
    desk.send("large", PARCEL)
    await desk.publish(bus)
    await store_result(bus, Result(task_id="large", status="completed", text="wide " * 300_000))
    stored = await bus.get(bus.names.result_stream, 1)
    desk.step(Outcome("large", 1, desk.keys.digest("large", stored.data), "completed"))
    await desk.publish(bus)
    async with desk.giving_keys(bus):
        assert (await verify(LiveLog(bus))).content.checked == 2
        await export(LiveLog(bus), path := tmp_path / "audit.jsonl", with_content=True)
    assert (await verifying(path.read_bytes())).ok
    outsiders_verify(path)
    report = await verifying(resealed(path.read_bytes().replace(b"wide", b"WIDE", 1)))
    assert "the Result of task 'large' does not match" in report.problems[0].message


@pytest.mark.parametrize(
    ("cause", "save"),
    [
        ("CRLF line ends", lambda data: data.replace(b"\n", b"\r\n")),
        ("a byte-order mark", lambda data: b"\xef\xbb\xbf" + data),
        ("blank lines", lambda data: b"\n" + data + b"\n"),
        ("no line break at its end", lambda data: data[:-1]),
    ],
)
async def test_a_resaved_file_replays_and_verify_names_the_cause(
    story, verifying, tmp_path, cause, save
):
    (problem,) = (await verifying(save(story.full.read_bytes()))).problems
    assert cause in problem.message
    with open_file(tmp_path / "copy.jsonl") as copy, open_file(story.full) as original:
        assert await replay(copy) == await replay(original)


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b'{"text": "hello"}\n', "not an audit file"), ("{}".encode("utf-16"), "UTF-16")],
)
async def test_another_kind_of_file(verifying, data, cause):
    with pytest.raises(InvalidInput, match=cause):
        await verifying(data)


async def test_an_export_never_overwrites_other_work_nor_leaves_half_a_file(desk, bus, tmp_path):
    desk.run("one", REFUND)
    await desk.publish(bus)
    (folder := tmp_path / "out").mkdir()
    (other := folder / "routebook.toml").write_text("[agents]")
    with pytest.raises(InvalidInput, match="not an audit file"):
        await export(LiveLog(bus), other)
    await export(LiveLog(bus), path := folder / "audit.jsonl")
    before = path.read_bytes()
    with pytest.raises(Unreachable, match="needs the tasks' keys"):
        await export(LiveLog(bus), path, with_content=True)
    assert (path.read_bytes(), set(folder.iterdir())) == (before, {other, path})


def test_the_outsiders_verifier(story, tmp_path, capsys):
    assert "import routebook" not in (text := EXAMPLE.read_text()) and "from routebook" not in text
    for path in (story.plain, story.full):
        outsiders_verify(path, story.folder / "checkpoint.json")
        assert "matches the checkpoint" in capsys.readouterr().out
    position, batch, event = find(story.batches, "Finished", "tie")
    event["status"] = "failed"
    changed = [*story.batches[: position - 1], dump(batch), *story.batches[position:]]
    for batches in (changed, rechained(changed), rechained(changed, story.scribe.keys)):
        (path := tmp_path / "forged").write_bytes(sealed(batches, story.namespace))
        with pytest.raises(SystemExit, match=r"broken|rewritten"):
            outsiders_verify(path, story.folder / "checkpoint.json")


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _places(value[key])


@pytest.mark.parametrize("seed", range(4))
async def test_no_value_in_a_log_crashes_a_command(story, tmp_path, seed):
    chance = random.Random(seed)
    odd = {
        int: [0, -1, -(10**30), 10**30, 10**400, 2**63, 7],
        str: ["", "?", "billing", "plain", "tie", "\x1b[2J", "zz"],
        list: [[]],
        dict: [{}, None],
    }
    for _ in range(25):
        batches = [json.loads(batch) for batch in story.batches]
        places = [place for batch in batches for place in _places(batch["events"])]
        for holder, key in chance.sample(places, 25):
            holder[key] = chance.choice(odd.get(type(holder[key]), [None]))
        forged = sealed(rechained(list(map(dump, batches))), story.namespace)
        (path := tmp_path / "odd.jsonl").write_bytes(forged)
        with open_file(path) as file:
            reports = [await verify(file), await replay(file, rematch=True), await history(file)]
            assert not reports[0].ok
            for task_id in chance.sample(list(story.scribe.state.used), 3):
                reports.append(await explain(file, task_id))
            try:
                reports.append(await what_if(file, (await propose(file, Apply())).registry))
            except InvalidInput:
                continue  # the altered log's own configuration is unsound
            finally:
                msgspec.json.encode(reports)

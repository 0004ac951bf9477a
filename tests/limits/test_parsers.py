"""Slightly wrong input is read, or refused with one of our errors. It never crashes a parser."""

import gzip
import json
import random
import re
import tomllib
from contextlib import suppress
from datetime import UTC, datetime

import msgspec
import pytest
import tomli_w

from routebook.agents.answers import AgentAnswer
from routebook.agents.errors import AmbiguousError, Failure
from routebook.agents.reading import Decoder
from routebook.client.labelled import LabelledReader
from routebook.replay.archived_log import open_archive
from routebook.replay.explain import explain
from routebook.replay.receipts.reader import ReceiptFile
from routebook.replay.receipts.verify import verify_receipt
from routebook.replay.recompute import replay
from routebook.replay.verify import verify
from routebook.schemas.access import load_access
from routebook.schemas.errors import DamagedLog, InvalidInput, RoutebookError
from routebook.store.task_search import FIELDS, Query
from tests.cli.running import run
from tests.client.test_labelled import AGENTS, CSV, workbook
from tests.limits.mutating import ODD_TEXTS, damaged, mutated
from tests.replay.forging import batches_in, rechained, sealed
from tests.replay.write_stored import STORED
from tests.support.rig import REFUND


@pytest.fixture
def chance():
    return random.Random(1)


def test_an_access_file(chance, tmp_path):
    valid = 'namespace = "a"\n[users.me]\nrole = "producer"\nroutes = ["r"]\nsecret_env = "ME"\n'
    files = [damaged(valid.encode(), chance) for _ in range(100)]
    for _ in range(200):
        with suppress(ValueError, TypeError, RecursionError):  # TOML cannot spell it
            tables = json.loads(mutated(tomllib.loads(valid), chance))
            files.append(tomli_w.dumps(tables).encode())
    for data in files:
        (path := tmp_path / "access.toml").write_bytes(data)
        try:
            assert load_access(path).users
        except InvalidInput as error:
            assert str(error).startswith(f"{path}: ")


def test_labelled_tables(chance, tmp_path):
    case = {"text": "a", "agent": ["billing"], "conversation": 1, "reply": "b", "asks": True}
    sheet = workbook(["text", "agent"], ["a", "billing"])
    for data in [
        *(damaged(CSV.encode(), chance) for _ in range(150)),
        *(mutated(case, chance) for _ in range(150)),
        *(damaged(sheet, chance) for _ in range(30)),
    ]:
        (path := tmp_path / "cases").write_bytes(data)
        try:
            cases = LabelledReader(AGENTS).cases(path)
        except InvalidInput as error:
            assert str(error).startswith(str(path))
        else:
            assert all(case.text and set(case.agents) <= AGENTS for case in cases)
            assert msgspec.json.encode(cases)


@pytest.mark.parametrize("zone", [UTC, None])
def test_the_filters_of_a_search(zone):
    times = ["0001-01-01", "9999-12-31", "2030-01-31", "today", "25:00", "9:00", "9999999d"]
    for field in FIELDS:
        for text in ODD_TEXTS + times:
            try:
                Query.parse({field: text}, zone)
            except InvalidInput as error:
                assert str(error).startswith(f'"{field}"')


def test_an_agents_events(chance):
    parts = [{"text": "a", "metadata": {}}, {"data": {"value": 1}}, {"file": {"bytes": "YQ=="}}]
    message = {"messageId": "m", "role": "agent", "parts": parts}
    artifact = {"artifactId": "a", "parts": parts}
    status = {"state": "input-required", "message": message}
    events = [
        {"task": {"id": "t", "status": status, "history": [message], "artifacts": [artifact]}},
        {"taskId": "t", "status": status | {"state": "working"}},
        {"taskId": "t", "artifact": artifact, "append": True},
        message,
    ]
    events = json.loads(json.dumps(events))  # so that no two share a value
    for _ in range(200):
        answer, decoder = AgentAnswer("mine"), Decoder()
        try:
            for event in chance.choices(events, k=3):
                answer.take(decoder.decode(mutated(event, chance)))
        except (Failure, AmbiguousError) as error:
            assert "nested more than" in str(error) or "is not JSON" in str(error)
        else:
            answer.reply_ended()
            assert msgspec.json.encode([answer.text, answer.message, answer.artifacts])


async def test_an_altered_receipt_never_verifies(running, chance, tmp_path):
    await running.book.ask(REFUND, id="one")
    await running.book.receipt("one", tmp_path / "receipt")
    first, rest = (tmp_path / "receipt").read_bytes().split(b"\n", 1)
    for line in {mutated(json.loads(first), chance) for _ in range(100)} - {first}:
        with suppress(DamagedLog):
            file = ReceiptFile(line + b"\n" + rest)
            assert not (await verify_receipt(file)).ok
            assert not (await replay(file)).ok


async def test_an_archives_manifest_and_content(running, chance, tmp_path):
    await running.book.ask(REFUND, id="one")
    await running.book.receipt("one", tmp_path / "receipt")  # it waits for the log
    folder = tmp_path / "archive"
    await running.book.archive(folder, before=datetime.now(UTC), with_content=True)
    manifest, content = folder / "manifest.json", next(folder.glob("*.content.gz"))
    valid = {path: path.read_bytes() for path in (manifest, content)}
    first, rest = gzip.decompress(valid[content]).split(b"\n", 1)
    for _ in range(15):
        for path, data in [
            (manifest, mutated(json.loads(valid[manifest]), chance)),
            (content, gzip.compress(mutated(json.loads(first), chance) + b"\n" + rest)),
            (content, damaged(valid[content], chance)),
        ]:
            path.write_bytes(data)
            with suppress(RoutebookError):
                await verify(open_archive(folder))
                assert (await explain(open_archive(folder), "one")).text in (REFUND, None, "")
            path.write_bytes(valid[path])


async def test_control_requests(running, chance):
    await running.book.ask(REFUND, id="one", user_id="ada")
    valid = {
        "waiting": {"task_id": "one"},
        "review": {"route": "default", "after": 0, "limit": 5},
        "approve": {"task_id": "one", "attempt": 1, "by": "me", "agent": "billing"},
        "tasks": {"filters": {"id": "o", "since": "1h", "user_id": "ada"}, "before": 9},
        "user": {"user_id": "ada", "after": 0},
        "preview": {"task": {"text": "a", "conversation": "c"}, "route": "default"},
        "archived": {"task_ids": ["one"]},
    }
    for verb, body in [
        ("user", b'{"user_id": "ada", "after": 9223372036854775808}'),
        *((verb, mutated(body, chance)) for verb, body in valid.items() for _ in range(30)),
    ]:
        reply = await running.bus.request(running.names.control(verb), body)
        assert b"internal error" not in reply, (verb, body[:200])
    await running.still_works()


async def test_a_list_of_tasks_from_a_log_with_a_huge_number(tmp_path):
    batches = batches_in(STORED / "format-1" / "log.jsonl")
    huge = [re.sub(rb'"sequence":\d+', b'"sequence":%d' % 10**30, each) for each in batches]
    (file := tmp_path / "audit.jsonl").write_bytes(sealed(rechained(huge), "routebook"))
    done = await run("tasks", "--from", file)
    assert (done.status, "it was altered" in done.err) == (1, True)

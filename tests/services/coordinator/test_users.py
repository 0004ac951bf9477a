"""One person's tasks: `user_id`, `erase --user` and `export --user`."""

import asyncio
import json

import pytest

import routebook
from routebook.cli.options import Nats, person_in
from routebook.replay.export import export
from routebook.replay.sources import LiveLog, open_file
from routebook.replay.verify import verify
from routebook.schemas import events
from routebook.schemas.tasks import salvage_user_id
from routebook.store.late_answers import store_late_answer
from routebook.store.results import store_result
from tests.services.coordinator.test_erasure import (  # noqa: F401, three are fixtures
    assert_still_sound,
    data,
    files_holding,
    rig,
    server,
)
from tests.services.web.gateway.calling import http_service, message
from tests.store.test_reader import verify_as_outsider
from tests.support.rig import REFUND
from tests.support.scripted_agent import ScriptedAgent, echo, in_turn, replying
from tests.support.system import run_routebook
from tests.support.waiting import eventually

# ruff: noqa: F811
ADA = "ada@example.com"


def lines_of(path):
    header, *lines = map(json.loads, path.read_text().splitlines())
    return header, {(line["task_id"], line["status"]): line for line in lines}


async def test_a_persons_tasks_are_exported_and_erased_and_nobody_elses(rig, data, tmp_path):
    await rig.coordinator()
    await rig.dispatcher()
    book, tasks = rig.book, rig.bus.names.tasks()

    async def command(*words):
        where = "--nats", rig.settings.url, "--namespace", rig.settings.namespace
        return await asyncio.to_thread(run_routebook, *words, *where)

    await book.ask(f"{REFUND} walrus", id="bob-1", user_id="bob")
    await book.ask(f"{REFUND} zebra", id="ada-1", user_id=ADA)
    retry = await book.retry("ada-1")
    await book.result(retry)
    agent = (await book.result("ada-1")).agent
    await book.feedback("ada-1", agent, teach=True)
    await rig.bus.publish(tasks, b'{"id": "typo", "txt": "zebra", "user_id": "%b"}' % ADA.encode())
    await book.publish("zebra, under Bob's id", id="bob-1", user_id=ADA)
    await book.publish("narwhal, under Ada's id", id="ada-1", user_id="bob")
    await book.result("typo")
    await book.pause(agent)
    await book.publish(f"{REFUND} okapi", id="ada-open", user_id=ADA)

    done = await command("export", tmp_path / "ada.jsonl", "--user", ADA)
    assert (done.returncode, "ada-open" in done.stderr) == (0, True)
    header, lines = lines_of(tmp_path / "ada.jsonl")
    assert header["user_id"] == ADA
    printed = (await command("export", "--user", ADA)).stdout.splitlines()
    assert list(map(json.loads, printed[1:])) == list(lines.values())
    assert list(lines) == [
        ("ada-1", "completed"),
        (retry, "completed"),
        ("typo", "invalid"),
        ("bob-1", "duplicate"),
        ("ada-open", "open"),
    ]
    first = lines["ada-1", "completed"]
    assert (first["task"]["text"], first["example_for"]) == (f"{REFUND} zebra", agent)
    assert "zebra" in first["result"]["text"]
    assert [each["agent"] for each in first["decisions"]] == [agent]
    assert "zebra" in lines["typo", "invalid"]["message"]
    assert not any(word in str(lines) for word in ("walrus", "narwhal", "'bob'"))

    done = await command("erase", "--user", ADA)
    assert (done.returncode, "ada-open" in done.stderr) == (1, True)
    assert files_holding(data, "zebra") == []
    assert files_holding(data, "okapi")
    assert "walrus" in (await book.result("bob-1")).text
    assert not any(each.examples for each in (await book.examples()).sources)

    await book.cancel("ada-open")
    erasure = await book.erase(user=ADA)
    assert (erasure.task_ids, erasure.open_task_ids) == (["ada-1", retry, "typo", "ada-open"], [])
    assert files_holding(data, ADA) == []
    await book.export(tmp_path / "ada.jsonl", user=ADA)
    assert {status for _, status in lines_of(tmp_path / "ada.jsonl")[1]} == {"erased"}
    await assert_still_sound(rig, 4)
    assert (await command("export", tmp_path / "audit.jsonl", "--with-content")).returncode == 0
    verify_as_outsider(tmp_path / "audit.jsonl")
    with pytest.raises(routebook.NotFound):
        await book.erase(user=ADA.upper())


async def test_children_and_answers_inherit_the_user_over_http_and_a2a(rig):
    move, book = "I need to change my address", rig.book
    async with (
        ScriptedAgent("address", skills=[{"id": "moves", "examples": [move]}]) as address,
        http_service(rig.settings.url, rig.settings.namespace) as web,
    ):
        toml = f'[agents.address]\nurl = "{address.url}"\n[routes.default]\nsplit = true'
        await rig.coordinator(toml)
        await rig.dispatcher()
        rig.agent.script = in_turn(replying(lambda c: c.task("input_required", said="?")), echo)
        asked = await web.ask(message(REFUND), metadata={"routebook": {"user_id": ADA}})
        await web.ask(message("Number 12", taskId=asked["id"]))

        await book.pause("address")
        both = {"id": "both", "text": f"{REFUND} and {move}", "user_id": ADA}
        await web.post("/api/tasks", json=both, headers={"Prefer": "respond-async"})

        async def one_child_has_ended():
            return len(await rig.events(events.Finished)) == 3

        await eventually(one_child_has_ended)
        erasure = await book.erase(user=ADA)
        assert erasure.task_ids == [asked["id"], f"{asked['id']}-2"]
        assert len(erasure.open_task_ids) == 3
        await book.resume("address")
        result = await book.result("both")
        assert result.text == f"{REFUND}\n\n{move}"
        family = {"both", *(child.task_id for child in result.children)}
        assert family == set(erasure.open_task_ids) < set((await book.erase(user=ADA)).task_ids)


async def test_a_late_answer_is_exported_and_erased(rig, data, tmp_path):
    await rig.coordinator()  # and no dispatcher: the test ends the task as one would

    async def is_decided():
        return (await rig.book.status()).decisions

    await rig.book.publish(REFUND, id="slow", user_id=ADA)
    await eventually(is_decided)
    await store_result(rig.bus, routebook.Result(task_id="slow", status="unknown"))
    late = routebook.Result(task_id="slow", status="completed", text="A late zebra")
    await store_late_answer(rig.bus, late)

    await rig.book.export(tmp_path / "ada.jsonl", user=ADA)
    assert (
        lines_of(tmp_path / "ada.jsonl")[1]["slow", "unknown"]["late_answer"]["text"] == late.text
    )
    await export(LiveLog(rig.bus), audit := tmp_path / "audit.jsonl", with_content=True)
    assert late.text in audit.read_text()
    with open_file(audit) as source:
        report = await verify(source)
    assert report.ok and "1 late answer" in str(report.caveats)
    verify_as_outsider(audit)

    await rig.book.erase(user=ADA)
    assert files_holding(data, "zebra") == []


async def test_the_same_user_id_of_two_producers_is_two_people(rig, tmp_path):
    await rig.coordinator()
    await rig.dispatcher()
    for producer in ("shop", "bank"):
        task = json.dumps({"id": "t", "text": f"{REFUND} at the {producer}", "user_id": "42"})
        await rig.bus.publish(f"{rig.bus.names.tasks()}.default.from.{producer}", task.encode())
        await rig.book.result(f"@{producer}::t")
    with pytest.raises(routebook.InvalidInput, match="@shop::42, @bank::42"):
        await rig.book.export(tmp_path / "42.jsonl", user="42")
    await rig.book.export(tmp_path / "42.jsonl", user="@bank::42")
    assert "shop" not in (tmp_path / "42.jsonl").read_text()

    await rig.book.ask(REFUND, id="own", user_id="42")
    erasure = await rig.book.erase(user="42")
    assert (erasure.task_ids, erasure.same_id_elsewhere) == (["own"], ["@shop::42", "@bank::42"])
    assert (await rig.book.erase(user="@shop::42")).task_ids == ["@shop::t"]
    assert (await rig.book.result("@bank::t")).status == "completed"


@pytest.mark.parametrize(
    ("sent", "user_id"),
    [
        (b'\xef\xbb\xbf{"user_id": "ada"}', "ada"),
        (b'{"user_id": 42, "text": "hello"}', "42"),
        (b'{"text": "cut off", "user_id": "ada", "parts": [', "ada"),
        (b'{"metadata": {"user_id": "ada"}}', None),
        (b"\xff", None),
    ],
)
def test_the_user_of_an_invalid_message(sent, user_id):
    assert salvage_user_id(sent) == user_id


@pytest.mark.parametrize(
    ("variables", "options", "person", "signs_in_as"),
    [
        ({}, {"user": "ada"}, "ada", None),
        ({}, {"user": "ops", "password": "p"}, None, "ops"),
        ({"NATS_PASSWORD": "p"}, {"user": "ops", "password": "p"}, None, "ops"),
        ({"NATS_USER": "ops", "NATS_PASSWORD": "p"}, {"user": "ops", "password": "p"}, None, "ops"),
        (
            {"NATS_USER": "ops", "NATS_PASSWORD": "p"},
            {"user": "ada", "password": "p"},
            "ada",
            "ops",
        ),
        ({"NATS_USER": "ops", "NATS_PASSWORD": "p"}, {"user": "kim", "password": "q"}, None, "kim"),
    ],
)
def test_user_still_signs_in_with_a_password(monkeypatch, variables, options, person, signs_in_as):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    found, nats = person_in(None, Nats(**options))
    assert (found, nats.user) == (person, signs_in_as)

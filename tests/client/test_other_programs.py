"""The schema files, the examples in other stacks, and the code in the docs, on a whole system."""

import asyncio
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from routebook.schemas.tasks import InvalidTask, parse_task
from tests.support.office import DNS, REFUND
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]
SCHEMAS = ROOT / "schemas" / "json"
NODE_CLIENT = ROOT / "examples" / "node_client"


def validator(name):
    schema = json.loads((SCHEMAS / f"{name}.schema.json").read_text())
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)


async def output_of(*words, **options):
    done = await asyncio.to_thread(
        subprocess.run, words, capture_output=True, text=True, timeout=100, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_schema_files_are_what_the_code_generates():
    generated = runpy.run_path(str(ROOT / "scripts" / "wire_schemas.py"))["documents"]()
    stored = {file.name: json.loads(file.read_text()) for file in SCHEMAS.iterdir()}
    assert stored == generated, "run python scripts/wire_schemas.py"


@pytest.mark.parametrize(
    "task",
    [
        {},
        {"text": " "},
        {"text": "a", "id": None, "parts": "", "agent": []},
        {"text": "a", "trust_domian": "x"},
        {"text": "a", "id": "x" * 201},
        {"text": "a", "required_skills": "x"},
        {"text": "a", "required_skills": ["x"] * 65},
        {"text": "a", "deadline": "2030-01-31T17:00:00Z", "metadata": 1, "context": [1]},
        {"parts": [{"data": 0, "text": None, "mediaType": "application/json"}]},
        {"parts": [{"text": "a", "url": "b"}]},
        {"parts": [{"kind": "text", "text": "a"}]},
    ],
)
def test_the_task_schema_agrees_with_the_parser(task):
    try:
        parsed = bool(parse_task(json.dumps(task).encode()))
    except InvalidTask:
        parsed = False
    assert validator("task").is_valid(task) == parsed


async def test_real_messages_fit_the_channels_that_asyncapi_names(office, namespace):
    document = json.loads((SCHEMAS / "asyncapi.json").read_text())
    office.billing.script = lambda call: call.stream(
        [call.status("working", "Looking"), call.chunk("Done"), call.status("completed")]
    )
    bus, heard = office.book._bus, {name: [] for name in document["channels"]}
    for name, channel in document["channels"].items():

        async def keep(message, name=name):
            heard[name].append(json.loads(message.data))

        subject = re.sub(r"{\w+}", "*", channel["address"].replace("routebook", namespace))
        await bus.connection.subscribe(subject, cb=keep)
    await office.book.add_route("urgent")
    await office.book.ask(REFUND, route="urgent", metadata={"a": 1}, conversation="c")
    await office.book.ask(DNS, required_skills=["none has this"])
    await office.book.ask(DNS, id="gone")
    await office.book.erase("gone")
    await eventually(lambda: all(heard.values()))
    assert {"completed", "unroutable", "erased"} <= {m["status"] for m in heard["results"]}
    for name, channel in document["channels"].items():
        [message_name] = channel["messages"]
        check = validator(message_name.lower())
        for message in heard[name]:
            check.validate(message)
            assert set(message) <= set(check.schema["properties"])


@pytest.mark.skipif(not (NODE_CLIENT / "node_modules").is_dir(), reason="scripts/test needs npm")
async def test_the_node_client(office):
    node = ("node", NODE_CLIENT / "client.js")
    answer = json.loads(await output_of(*node, "ask", REFUND, "order 7.1"))
    assert (answer["agent"], answer["text"]) == ("billing", REFUND)

    async def at_length(call):
        return "é" * 2**20

    office.network.script = at_length
    await office.book.ask(DNS, id="large")
    assert json.loads(await output_of(*node, "result", "large"))["text"] == "é" * 2**20
    assert await output_of(*node, "result", "nothing") == "null\n"

    async def follow(count):
        child = await asyncio.create_subprocess_exec(
            *node, "follow", "archive", stdout=subprocess.PIPE, limit=2**24
        )
        try:
            rows = [json.loads(await child.stdout.readline()) for _ in range(count)]
            await eventually(all_acknowledged)
            return [row["task_id"] for row in rows]
        finally:
            child.kill()
            await child.wait()

    async def all_acknowledged():
        bus = office.book._bus
        info = await bus.api(f"CONSUMER.INFO.{bus.names.result_stream}.archive")
        return not info["num_ack_pending"]

    assert await follow(2) == ["order 7.1", "large"]
    await office.book.ask(REFUND, id="later")
    assert await follow(1) == ["later"]


async def test_the_faststream_app(office):
    broker = runpy.run_path(str(ROOT / "examples" / "faststream_app" / "tickets.py"))["broker"]
    connection = office.book._bus.connection
    answers = await connection.subscribe("tickets.answered")
    await broker.start()
    try:
        for _ in range(2):  # nats-py's first ping can overtake a subscription that it has queued
            await broker.connection.flush()
        ticket = json.dumps({"number": 7, "body": REFUND}).encode()
        assert (await connection.request("tickets.opened", ticket, timeout=30)).data == b"ticket-7"
        answer = json.loads((await answers.next_msg(timeout=30)).data)
    finally:
        await broker.stop()
    assert (answer["task_id"], answer["agent"], answer["text"]) == ("ticket-7", "billing", REFUND)


@pytest.mark.parametrize(
    ("page", "language", "program", "words"),
    [
        ("python.md", "python", [sys.executable, "-c"], ["completed network", "urgent completed"]),
        ("commands.md", "sh", ["sh", "-ec"], ["ticket-8", "→ network", "Durability"]),
    ],
)
async def test_the_docs_run(office, monkeypatch, page, language, program, words):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    blocks = re.findall(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    output = await output_of(*program, "\n".join(blocks))
    assert all(word in output for word in words), output

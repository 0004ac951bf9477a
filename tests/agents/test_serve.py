"""`routebook.serve`, called as an A2A client calls it, and through a whole system."""

import asyncio
import functools
import signal
import sys
import threading
from dataclasses import dataclass
from datetime import date

import numpy
import pydantic
import pytest

import routebook
from routebook.agents import function_handler
from tests.services.web.gateway.calling import (
    CARD,
    Caller,
    answer_of,
    message,
    remark_of,
    state_of,
)
from tests.support.system import Process, agents_toml
from tests.support.waiting import eventually

SECRET = "hunter2-private"


@pytest.fixture
async def agent():
    """An agent that calls `agent.function`."""

    def call(text):
        return caller.function(text)

    server = routebook.AgentServer(call, description="Any")
    async with server, Caller(server.url) as caller:
        yield caller


async def shout(text):
    """Shouts.

    Not part of the description.
    """
    return text.upper()


def spell(text):
    """Spells."""
    yield from text.upper()


async def spell_async(text):
    """Spells."""
    for letter in text.upper():
        yield letter


async def test_every_kind_of_function_is_routed_to(start_system):
    functions = [str.upper, shout, spell, spell_async, functools.partial(shout), lambda t: spell(t)]
    agents = [routebook.serve(f, description="Capitals", background=True) for f in functions]
    try:
        book = await start_system(agents_toml({f"a{n}": a.url for n, a in enumerate(agents)}))
        for number in range(len(agents)):
            result = await book.ask("a refund", agent=f"a{number}")
            assert (result.status, result.text) == ("completed", "A REFUND")
    finally:
        await asyncio.gather(*(asyncio.to_thread(each.close) for each in agents))


async def test_the_card_comes_from_the_function():
    server = routebook.AgentServer(shout, examples=["Louder"])
    async with server, Caller(server.url) as caller:
        card = (await caller.get(CARD)).json()
    assert server.url.startswith("http://127.0.0.1:")
    assert (card["name"], card["description"]) == ("shout", "Shouts.")
    assert [(skill["id"], skill["examples"]) for skill in card["skills"]] == [("shout", ["Louder"])]


@dataclass
class Refund:
    cents: int
    day: date


class Invoice(pydantic.BaseModel):
    number: int


async def test_values_other_than_text(agent):
    async def parts_for(value):
        agent.function = lambda text: value
        task = await agent.ask()
        assert state_of(task) == "completed"
        return [part for artifact in task.get("artifacts", ()) for part in artifact["parts"]]

    for value, text, data in [
        ({"id": 2**53 + 1}, '{"id":9007199254740993}', {"id": 2**53 + 1}),
        ([1, "é"], '[1,"é"]', [1, "é"]),
        (0, "0", 0),
        (False, "false", False),
        ({}, "{}", {}),
        (
            Refund(5, date(2030, 1, 2)),
            '{"cents":5,"day":"2030-01-02"}',
            {"cents": 5, "day": "2030-01-02"},
        ),
        (Invoice(number=7), '{"number":7}', {"number": 7}),
        (numpy.arange(2), "[0,1]", [0, 1]),
    ]:
        assert await parts_for(value) == [{"text": text}, {"data": data}]
    assert await parts_for(None) == []
    assert (await parts_for(b"\x00\xff"))[0]["raw"] == "AP8="
    agent.function = lambda text: object()
    assert "returned a object" in remark_of(await agent.ask())


async def test_a_function_may_ask_for_more_than_the_text():
    def echo(text, parts, metadata, conversation):
        """Echoes."""
        return [text, parts[1], metadata, conversation]

    sent = message("hi", contextId="c-1", metadata={"n": 1})
    sent["parts"].append({"data": {"n": 2**53 + 1}})
    async with routebook.AgentServer(echo) as server, Caller(server.url) as caller:
        task = await caller.ask(sent)
    assert task["artifacts"][0]["parts"][1]["data"] == ["hi", sent["parts"][1], {"n": 1}, "c-1"]


async def test_blocking_calls_run_side_by_side(agent):
    everyone = threading.Barrier(50, timeout=60)  # more than a default thread pool holds
    agent.function = lambda text: everyone.wait() * 0
    tasks = await asyncio.gather(*(agent.ask() for _ in range(everyone.parties)))
    assert {state_of(task) for task in tasks} == {"completed"}


async def test_chunks_arrive_live_and_cancel_stops_the_generator(agent):
    go_on, closed = threading.Event(), threading.Event()

    def endless(text):
        try:
            while True:
                yield "more"
                go_on.wait(60)
        finally:
            closed.set()

    agent.function = endless
    async for event in agent.events("SendStreamingMessage", message=message()):
        if update := event.get("artifactUpdate"):
            await agent.rpc("CancelTask", id=update["taskId"])
            go_on.set()
    assert state_of(event["statusUpdate"]) == "canceled"
    await eventually(closed.is_set)


@pytest.mark.parametrize("error", [ValueError, SystemExit, StopIteration, asyncio.CancelledError])
async def test_an_exception_fails_the_task_and_leaks_nothing(agent, caplog, error):
    def fail(text):
        raise error(SECRET)

    agent.function = fail
    task = await agent.ask()
    assert state_of(task) == "failed" and "call raised" in remark_of(task)
    assert SECRET not in f"{task} {caplog.text}" and "test_serve.py:" in caplog.text
    agent.function = str.upper
    assert answer_of(await agent.ask(message("ok"))) == "OK"


async def test_only_the_latest_tasks_are_kept_and_listed(agent, monkeypatch):
    monkeypatch.setattr(function_handler, "KEPT_TASKS", 3)
    agent.function = str.upper
    ids = [(await agent.ask(message(contextId="c")))["id"] for _ in range(4)]
    assert (await agent.rpc("GetTask", id=ids[0]))["error"]["code"] == -32001
    first = (await agent.rpc("ListTasks", contextId="c", pageSize=2))["result"]
    rest = (await agent.rpc("ListTasks", pageToken=first["nextPageToken"]))["result"]
    assert [task["id"] for task in first["tasks"] + rest["tasks"]] == ids[:0:-1]


async def test_stopping_fails_a_running_task_and_frees_the_port():
    started = asyncio.Event()

    async def wait(text):
        """Waits."""
        started.set()
        await asyncio.Event().wait()

    server = routebook.AgentServer(wait)
    async with Caller(server.url) as caller:
        async with server:
            asking = asyncio.create_task(caller.ask())
            await started.wait()
        assert "was stopped" in remark_of(await asking)
    routebook.AgentServer(wait, port=int(server.url.rpartition(":")[2])).close()


async def test_web_pages_and_callers_without_the_token_are_refused(agent):
    assert (await agent.post("/", headers={"Origin": "http://other.test"})).status_code == 403
    assert (await agent.get(CARD, headers={"Host": "other.test"})).status_code == 400
    async with routebook.AgentServer(shout, token=SECRET) as server, Caller(server.url) as caller:
        assert (await caller.post("/")).status_code == 401
        caller.headers["Authorization"] = f"Bearer {SECRET}"
        assert state_of(await caller.ask()) == "completed"


async def test_mistakes_are_named_at_once(agent):
    for function, options, words in [
        ("shout", {}, "needs a function"),
        (lambda: 1, {"description": "x"}, "text first"),
        (lambda text, other: 1, {"description": "x"}, "'other'"),
        (lambda text: 1, {}, "give serve a description"),
        (shout, {"skills": [{"name": "x"}]}, "`id`"),
        (shout, {"token": ""}, "token is empty"),
        (shout, {"port": int(agent.url.rpartition(":")[2])}, "the port is in use"),
    ]:
        with pytest.raises(routebook.InvalidInput, match=words):
            routebook.serve(function, **options)


# Only the call's thread can take the signal, so the main thread's wait is not interrupted.
BLOCKING_AGENT = """
import routebook, signal, threading

def wait(text):
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    threading.Event().wait()

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
routebook.serve(wait, name="a", description="Waits")
"""


async def test_a_script_serves_until_ctrl_c_even_while_a_call_blocks(tmp_path):
    with Process([sys.executable, "-c", BLOCKING_AGENT], tmp_path / "agent.log") as process:
        url = (await asyncio.to_thread(process.wait_for, r"^a is at (\S+)$"))[1]
        async with Caller(url) as caller:
            assert state_of(await caller.ask(wait=False)) == "working"
        process.send_signal(signal.SIGINT)
        assert await asyncio.to_thread(process.wait, 60) == 0
    assert process.output == f"a is at {url}\n"

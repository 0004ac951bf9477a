"""Questions and cancels for a task that was split."""

import json

import pytest

from tests.services.coordinator import test_splitting
from tests.services.coordinator.test_splitting import BOTH, MOVE, VAGUE, asks, fails
from tests.services.web.gateway.calling import (
    REFUND,
    answer_of,
    http_service,
    message,
    remark_of,
    state_of,
)
from tests.support.scripted_agent import echo, in_turn, keep_working, replying
from tests.support.waiting import eventually

desk = test_splitting.desk
asks_where = replying(lambda call: call.task("input_required", said="Where to?"))


@pytest.fixture
async def web(desk, nats_url, namespace):
    async with http_service(nats_url, namespace) as caller:
        yield caller


@pytest.fixture
async def both(desk):
    desk.agent.streaming = True
    await desk.start()
    desk.agent.script, desk.address.script = in_turn(asks, echo), in_turn(asks_where, echo)
    return desk


def shown(task):
    return state_of(task), remark_of(task)


def continued_its_task(agent):
    first, *later = agent.sends
    return later and all(call.message.get("taskId") == first.task_id for call in later)


async def test_an_answer_goes_to_the_child_that_asked(both, web):
    both.address.script = echo
    asked = await web.ask(message(BOTH))
    done = await web.ask(message(f"{MOVE}, can you do that?", taskId=asked["id"]))
    assert state_of(done) == "completed"
    assert continued_its_task(both.agent) and len(both.address.sends) == 1


async def test_questions_are_asked_one_at_a_time(both, web):
    async def listed(state):
        page = (await web.rpc("ListTasks", status=f"TASK_STATE_{state}"))["result"]
        return [task["id"] for task in page.get("tasks", [])]

    both.agent.script = in_turn(asks, asks, echo)
    task_id = (first := await web.ask(message(BOTH)))["id"]
    again = await web.ask(message("The last", taskId=task_id))
    assert shown(first) == shown(again) == ("input_required", "Which invoice?")
    second = await web.ask(reply := message("Number 12. ", taskId=task_id))
    assert shown(second) == ("input_required", "Where to?")
    assert await web.task(task_id) == await web.ask(reply) == second
    assert (await listed("INPUT_REQUIRED"), await listed("COMPLETED")) == ([task_id], [])

    done = await web.ask(message("Elm Street", taskId=task_id))
    assert (state_of(done), answer_of(done)) == ("completed", "Number 12. Elm Street")
    assert continued_its_task(both.agent) and continued_its_task(both.address)
    assert (await listed("INPUT_REQUIRED"), await listed("COMPLETED")) == ([], [task_id])
    await both.book.erase(task_id)  # only the first turn
    assert answer_of(await web.task(task_id)).endswith("Elm Street")


async def test_a_streamed_answer_ends_with_the_next_question(both, web):
    async def streams(call):
        return await call.stream(
            [call.status("working"), call.chunk("Ok"), call.status("completed")]
        )

    both.agent.script = in_turn(asks, streams)
    reply = message("12", taskId=(await web.ask(message(BOTH)))["id"])
    events = [event async for event in web.events("SendStreamingMessage", message=reply)]
    assert shown(events[-1]["statusUpdate"]) == ("input_required", "Where to?")
    chunks = [event["artifactUpdate"] for event in events if "artifactUpdate" in event]
    [artifact] = (await web.task(reply["taskId"]))["artifacts"]
    assert {chunk["artifact"]["artifactId"] for chunk in chunks} == {artifact["artifactId"]}


async def test_a_failed_answer_leaves_the_next_question_open_and_fails_the_task(both, web):
    both.agent.script = in_turn(asks, fails)
    task_id = (await web.ask(message(BOTH)))["id"]
    second = await web.ask(message("12", taskId=task_id))
    assert shown(second) == ("input_required", "The register is closed.Where to?")
    done = await web.ask(message("Elm Street", taskId=task_id))
    assert (state_of(done), answer_of(done)) == ("failed", "Elm Street")
    assert f"{task_id}-2" in remark_of(done)


async def test_an_agent_that_asked_twice_is_answered_on_its_latest_task(desk, web, llm):
    requests = [f"{REFUND} 17", f"{REFUND} 18"]
    llm.anthropic.text = json.dumps({"selected_uri": "", "reasoning": "Two.", "requests": requests})
    await desk.start(route=f'min_confidence = 0.01\ntiebreaker = {{ base_url = "{llm.url}" }}')
    desk.agent.script = in_turn(asks, asks_where, echo)
    asked = await web.ask(message(VAGUE))
    assert shown(asked) == ("input_required", "Where to?")
    second = await web.ask(message("My card", taskId=asked["id"]))
    assert shown(second) == ("input_required", "Which invoice?")
    assert desk.agent.sends[2].message["taskId"] == desk.agent.sends[1].task_id


@pytest.mark.parametrize("script", [None, asks, echo, keep_working])
async def test_cancel_drops_every_question(both, web, script):
    both.agent.script = in_turn(asks, script or echo, echo)
    task_id = (await web.ask(message(BOTH, contextId="chat")))["id"]
    if script:
        await web.ask(message("12", taskId=task_id), wait=script is not keep_working)
        await eventually(lambda: len(both.agent.sends) == 2)
    assert state_of((await web.rpc("CancelTask", id=task_id))["result"]) == "canceled"
    assert state_of(await web.task(task_id)) == "canceled"
    for agent, name in ((both.agent, "billing"), (both.address, "address")):
        await web.ask(message(contextId="chat"), metadata={"routebook": {"agent": name}})
        assert "taskId" not in agent.sends[-1].message


@pytest.mark.parametrize("script", [echo, asks])
async def test_a_cancel_that_stops_only_some_children_returns_the_task(desk, web, script):
    await desk.start(agent="approval = true")
    desk.agent.script = in_turn(script, echo)
    task_id = (await web.ask(message(BOTH, contextId="chat"), wait=False))["id"]

    async def is_held():
        return (await desk.book.review()).tasks

    await eventually(is_held)
    task = (await web.rpc("CancelTask", id=task_id))["result"]
    assert task["metadata"]["routebook"]["status"] == "partial"
    assert task == await web.task(task_id)
    assert (await web.rpc("CancelTask", id=task_id))["error"]["code"] == -32002
    await web.ask(message(contextId="chat"))
    assert "taskId" not in desk.agent.sends[-1].message

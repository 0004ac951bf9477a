"""A turn that answers a question continues the agent's task."""

import pytest

from tests.support.scripted_agent import echo, in_turn, replying
from tests.support.waiting import eventually

ask_which = replying(lambda call: call.task("input_required", said="Which week?"))


def following(result):
    return {"continues": result.remote.task_id, "context_id": result.remote.context_id}


@pytest.mark.parametrize("streaming", [False, True])
async def test_the_next_turn_resumes_the_task(desk, start_agent, version, streaming):
    agent = await start_agent(in_turn(ask_which, echo), version=version, streaming=streaming)
    question = await desk.ask(agent)
    answer = await desk.ask(agent, "last week", **following(question))
    assert (answer.status, answer.text) == ("completed", "last week")
    assert answer.remote == question.remote


@pytest.mark.parametrize("fate", ["finished", "forgotten"])
async def test_a_follow_up_to_a_task_that_is_over_starts_a_new_one(desk, start_agent, fate):
    agent = await start_agent(in_turn(ask_which, echo))
    question = await desk.ask(agent)
    agent.finish(question.remote.task_id, "old") if fate == "finished" else agent.tasks.clear()
    answer = await desk.ask(agent, "last week", **following(question))
    assert (answer.status, answer.text) == ("completed", "last week")
    assert answer.remote.task_id != question.remote.task_id
    assert answer.remote.context_id == question.remote.context_id


@pytest.mark.parametrize("streaming", [False, True])
async def test_the_old_question_is_not_taken_for_a_new_one(desk, start_agent, streaming):
    unchanged = replying(lambda call: call.agent.tasks[call.task_id])
    agent = await start_agent(in_turn(ask_which, unchanged), streaming=streaming)
    question = await desk.ask(agent)
    order = await desk.order(agent, "last week", **following(question))
    await eventually(lambda: len(agent.asked("get")) >= 2)
    agent.finish(question.remote.task_id, "3 outages")
    assert (await desk.result(order)).text == "3 outages"


@pytest.mark.usefixtures("impatient")
async def test_an_agent_may_ask_the_very_same_question_again(desk, start_agent):
    unchanged = replying(lambda call: call.agent.tasks[call.task_id])
    agent = await start_agent(in_turn(ask_which, unchanged))
    again = await desk.ask(agent, "eh?", **following(await desk.ask(agent)))
    assert (again.status, again.text) == ("input_required", "Which week?")


async def test_an_agent_that_ends_every_answer_in_input_required(desk, start_agent, version):
    chatty = replying(lambda call: call.task("input_required", f"re: {call.text}", said="More?"))
    agent = await start_agent(chatty, version=version)
    first = await desk.ask(agent, "one")
    second = await desk.ask(agent, "two", **following(first))
    assert (first.text, second.text) == ("re: one\nMore?", "re: two\nMore?")
    assert len(second.artifacts) == 2


async def test_a_new_answer_under_an_unchanged_status_needs_no_wait(desk, start_agent):
    agent = await start_agent(replying(lambda call: call.task("input_required", call.text)))
    second = await desk.ask(agent, "two", **following(await desk.ask(agent, "one")))
    assert (second.text, len(agent.asked("get"))) == ("two", 1)


async def test_a_lost_follow_up_is_recovered_from_its_task(desk, start_agent):
    def answer_then_hang_up(call):
        call.task(text="3 outages")
        return call.hang_up()

    agent = await start_agent(in_turn(ask_which, replying(answer_then_hang_up)), version="0.3")
    answer = await desk.ask(agent, "last week", **following(await desk.ask(agent)))
    assert (answer.text, len(agent.sends)) == ("3 outages", 2)

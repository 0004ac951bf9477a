"""What hosted and unusual agents need, through a coordinator and a dispatcher."""

import pytest

from tests.support.scripted_agent import error, keep_working, replying
from tests.support.waiting import eventually

PDF = {"raw": "AA==", "mediaType": "application/pdf"}


@pytest.fixture
async def book(start_system):
    return await start_system()


@pytest.mark.parametrize("state", ["completed", "working"])
async def test_work_that_went_on_after_a_sign_in_is_not_run_again(book, start_agent, state):
    agent = await start_agent(replying(lambda call: call.task("auth_required", said="Sign in.")))
    await book.add_agent("agent", agent.url)
    task_id = (await book.ask("Pay", agent="agent", conversation="c")).remote.task_id
    agent.finish(task_id, "Paid." if state == "completed" else None, state)

    def finish_at_the_first_poll(request):
        if state == "working" and len(agent.asked("get")) == 1:
            agent.finish(task_id, "Paid.")

    agent.guard = finish_at_the_first_poll
    result = await book.ask("Done", agent="agent", conversation="c")
    assert (result.status, result.text, agent.texts) == ("completed", "Paid.", ["Pay"])


async def test_turns_polls_and_a_cancel_reach_one_session(book, start_agent):
    async def script(call):
        return "Hello." if call.text == "first" else await keep_working(call)

    agent = await start_agent(script)
    await book.add_agent("agent", agent.url, session_header="X-Session")
    await book.ask("first", agent="agent", conversation="c")
    await book.publish("second", id="second", agent="agent", conversation="c")
    await eventually(lambda: agent.asked("get"))
    await book.cancel("second")
    await eventually(lambda: agent.asked("cancel"))
    sessions = {call.request.headers["X-Session"] for call in agent.calls}
    assert sessions == {agent.sends[0].message["contextId"]}


async def test_an_agent_that_issues_its_contexts_keeps_a_conversation(book, start_agent):
    async def script(call):
        if call.message.get("contextId", "mine") != "mine":
            return error(-32602, "No such thread")
        return call.task(text=call.message.get("contextId", "new")) | {"contextId": "mine"}

    await book.add_agent("agent", (await start_agent(script)).url)
    turns = [await book.ask("Hello", agent="agent", conversation="c") for _ in range(2)]
    assert [result.text for result in turns] == ["new", "mine"]


async def test_a_pdf_goes_to_the_equal_agent_that_takes_it(book, start_agent):
    for name, mode, cost in [("plain", "text/plain", "low"), ("pdf", "application/pdf", "high")]:
        agent = await start_agent(skills=["read"])
        agent.card_changes = {"defaultInputModes": [mode]}
        await book.add_agent(name, agent.url, cost_class=cost)
    result = await book.ask("Read this", parts=[PDF], required_skills=["read"])
    assert (result.status, result.agent) == ("completed", "pdf")

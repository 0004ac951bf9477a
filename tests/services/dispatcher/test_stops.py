"""Cancels, deadlines and time-outs end the task, and reach the agent."""

import asyncio

import pytest
from aiohttp import web

from routebook.schemas.clock import now_ms
from routebook.schemas.dispatch import Assignments
from routebook.schemas.messages import Remote
from tests.services.dispatcher.desk import endpoint_of
from tests.support.scripted_agent import error, hang, keep_working, replying
from tests.support.waiting import eventually


async def stream_and_hang(call):
    async def events():
        yield call.status("working")
        yield call.chunk("so far")
        await hang(call)

    return await call.stream(events())


@pytest.mark.parametrize("script", [keep_working, stream_and_hang])
async def test_a_cancel_reaches_the_agent(desk, start_agent, version, script):
    agent = await start_agent(script, version=version, streaming=script is stream_and_hang)
    order = await desk.order(agent)
    accepted = await desk.report(order, "accepted")
    await desk.cancel(order)
    result = await desk.result(order)
    assert (result.status, result.error) == ("canceled", None)
    assert [call.params["id"] for call in agent.asked("cancel")] == [accepted.remote.task_id]


async def test_a_timeout_is_a_failure_and_reaches_the_agent(desk, start_agent):
    agent = await start_agent(keep_working)
    result = await desk.ask(await endpoint_of(agent.url, timeout_ms=200))
    assert (result.status, result.error.code) == ("failed", "timeout")
    await eventually(lambda: agent.asked("cancel"))


@pytest.mark.parametrize("status", [401, 404, 429, 500])
async def test_a_stop_names_the_error_that_hid_the_task(desk, start_agent, status):
    agent = await start_agent(keep_working)
    order = await desk.order(agent)
    await eventually(lambda: agent.asked("get"))
    refused = []

    def refuse(request):
        refused.append(request)
        return web.Response(status=status)

    agent.guard = refuse
    await eventually(lambda: len(refused) > 2)
    await desk.cancel(order)
    result = await desk.result(order)
    assert result.error.code == "cancel_unconfirmed"
    assert f"HTTP {status}" in result.error.message.partition("the latest poll failed: ")[2]


async def test_a_deadline_expires_a_running_task(desk, start_agent):
    agent = await start_agent(keep_working)
    first = await desk.order(agent)
    remote = (await desk.report(first, "accepted")).remote
    result = await desk.ask(agent, accepted=remote, deadline=now_ms() + 200)
    assert (result.status, result.error.code) == ("expired", "deadline")
    assert len(agent.asked("cancel")) == 1


async def test_nothing_is_sent_after_a_deadline_or_a_cancel(desk, start_agent):
    agent = await start_agent()
    late, unwanted = desk.write(deadline=now_ms() - 1), desk.write()
    endpoints = {"agent": await endpoint_of(agent.url)}
    await desk.post(Assignments(0, [late, unwanted], endpoints, cancel=[unwanted.ticket]))
    assert (await desk.result(late)).status == "expired"
    assert (await desk.result(unwanted)).status == "canceled"
    assert agent.calls == []


async def test_a_cancel_ends_the_wait_after_throttling(desk, start_agent):
    busy = replying(lambda call: web.Response(status=429, headers={"Retry-After": "60"}))
    agent = await start_agent(busy)
    order = await desk.order(agent, give_up_at=now_ms() + 600_000)
    await eventually(lambda: agent.sends)
    await desk.cancel(order)
    assert ((await desk.result(order)).status, len(agent.calls)) == ("canceled", 1)


async def test_an_agent_that_names_its_task_late_is_still_told(desk, start_agent):
    go_on = asyncio.Event()

    async def slow_to_start(call):
        await go_on.wait()
        return call.task("working")

    agent = await start_agent(slow_to_start, version="0.3")
    order = await desk.order(agent)
    await eventually(lambda: agent.sends)
    await desk.cancel(order)
    result = await desk.result(order)
    assert (result.status, result.error.code) == ("canceled", "cancel_unconfirmed")
    go_on.set()
    await eventually(lambda: agent.asked("cancel"))


async def test_an_agent_that_never_answers_times_out(desk, start_agent):
    agent = await start_agent(hang)
    result = await desk.ask(await endpoint_of(agent.url, timeout_ms=100))
    assert (result.status, result.error.code) == ("failed", "timeout")
    assert "not confirmed" in result.error.message


async def test_an_agent_that_will_not_cancel_is_said_not_to_have(desk, start_agent):
    agent = await start_agent(keep_working)
    order = await desk.order(agent)
    await desk.report(order, "accepted")
    agent.guard = lambda request: error(-32002, "Task cannot be canceled")
    await desk.cancel(order)
    result = await desk.result(order)
    assert (result.status, result.error.code) == ("canceled", "cancel_unconfirmed")


async def test_an_answer_that_beat_the_cancel_is_kept(desk, start_agent):
    agent = await start_agent(stream_and_hang, streaming=True)
    order = await desk.order(agent)
    agent.finish((await desk.report(order, "accepted")).remote.task_id, "just in time")
    await desk.cancel(order)
    result = await desk.result(order)
    assert (result.status, result.text) == ("completed", "just in time")


async def test_an_answer_that_waited_for_a_dispatcher_outlives_the_timeout(desk, start_agent):
    agent = await start_agent()
    remote = (await desk.ask(agent, "long ago")).remote
    result = await desk.ask(agent, accepted=Remote(remote.task_id), elapsed_ms=10**9)
    assert (result.status, result.text) == ("completed", "long ago")
    assert agent.asked("cancel") == []

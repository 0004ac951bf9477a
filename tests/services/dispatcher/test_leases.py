"""The dispatcher's side of leases, orders, stopping and taking over."""

import asyncio

import pytest
from aiohttp import web

from routebook.schemas.dispatch import Assignments
from routebook.services.dispatcher import lease_session
from routebook.store.results import find_result
from tests.services.dispatcher.desk import endpoint_of
from tests.support.scripted_agent import hang, keep_working, replying
from tests.support.waiting import eventually


def held_until(event):
    async def script(call):
        await event.wait()
        return call.text

    return script


async def test_orders_are_taken_once_and_never_across_a_gap(desk, start_agent):
    agent = await start_agent()
    endpoints = {"agent": await endpoint_of(agent.url)}
    one, two = desk.write("one"), desk.write("two")
    await desk.post(Assignments(one.ticket, [two], endpoints))
    await desk.post(Assignments(0, [one], endpoints))
    await desk.result(one)
    assert agent.texts == ["one"]
    await desk.post(Assignments(0, [one, two], endpoints))
    await desk.result(two)
    assert agent.texts == ["one", "two"]
    await eventually(lambda: desk.heartbeats[-1].seen == two.ticket)
    assert [beat.phase for beat in desk.heartbeats[:2]] == ["joining", "working"]


async def test_nothing_is_sent_while_the_lease_is_in_doubt(desk, start_agent, monkeypatch):
    agent = await start_agent()
    with monkeypatch.context() as patch:
        patch.setattr(lease_session, "LEASE_MS", 0)
        beats = len(desk.heartbeats)
        await eventually(lambda: len(desk.heartbeats) > beats + 1)
        order = await desk.order(agent)
        await eventually(lambda: desk.heartbeats[-1].seen == order.ticket)
        assert agent.calls == []
    assert (await desk.result(order)).status == "completed"


async def test_a_report_is_repeated_until_a_leader_answers(desk, start_agent, monkeypatch):
    monkeypatch.setattr(lease_session, "_REPLY_S", 0.05)
    agent = await start_agent(keep_working)
    desk.silent = True
    order = await desk.order(agent)
    await eventually(lambda: len(agent.asked("get")) > 8)
    desk.silent = False
    assert (await desk.report(order, "accepted")).remote.task_id in agent.tasks


async def test_after_a_lapse_calls_finish_and_nothing_more_is_sent(desk, start_agent):
    go_on = asyncio.Event()
    slow = await start_agent(held_until(go_on))
    busy = await start_agent(
        replying(lambda call: web.Response(status=429, headers={"Retry-After": "0"}))
    )
    running, waiting = await desk.order(slow), await desk.order(busy, agent="busy")
    await eventually(lambda: slow.sends and busy.sends)
    desk.lapsed.add(old := desk.name)
    await eventually(lambda: desk.name != old)
    go_on.set()
    assert (await desk.result(running)).status == "completed"
    tries = len(busy.sends)
    assert (await desk.ask(slow, "under the new name")).status == "completed"
    await desk.dispatcher.drain()
    assert len(busy.sends) == tries
    assert await find_result(desk.bus, waiting.task_id) is None


async def test_stopping_hands_back_what_it_can_and_waits_for_the_rest(desk, start_agent):
    go_on = asyncio.Event()
    agents = {
        "busy": await start_agent(replying(lambda call: web.Response(status=429))),
        "working": await start_agent(keep_working),
        "slow": await start_agent(held_until(go_on)),
    }
    unsent, accepted, running = [await desk.order(a, agent=name) for name, a in agents.items()]
    await eventually(lambda: all(agent.sends for agent in agents.values()))
    stopping = asyncio.create_task(desk.dispatcher.drain())
    await desk.report(unsent, "stopping")
    await desk.report(accepted, "stopping")
    await desk.report(await desk.order(agents["slow"], "too late"), "stopping")
    assert desk.heartbeats[-1].phase == "draining"
    go_on.set()
    await stopping
    await desk.running
    assert desk.heartbeats[-1].phase == "gone"
    assert [r.kind for r in desk.reports if r.ticket == accepted.ticket] == ["accepted", "stopping"]
    assert (await find_result(desk.bus, running.task_id)).status == "completed"
    assert agents["slow"].texts == ["ping"]
    assert agents["working"].asked("cancel") == []


async def test_a_call_still_out_at_the_end_is_not_handed_back(desk, start_agent):
    agent = await start_agent(hang)
    await desk.order(agent)
    await eventually(lambda: agent.sends)
    await desk.dispatcher.drain(timeout_s=0.1)
    await desk.running
    assert (desk.heartbeats[-1].phase, desk.heartbeats[-1].seen, desk.reports) == ("gone", 1, [])


async def test_an_accepted_task_is_only_followed(desk, start_agent, version):
    agent = await start_agent(version=version)
    remote = (await desk.ask(agent, "earlier")).remote
    assert (await desk.ask(agent, accepted=remote)).text == "earlier"
    assert len(agent.sends) == 1


async def test_a_task_id_too_long_for_the_log_is_not_reported(desk, start_agent):
    async def long_id(call):
        call.task_id = "x" * 201
        return call.task("working")

    agent = await start_agent(long_id)
    order = await desk.order(agent)
    await eventually(lambda: len(agent.asked("get")) > 6)
    agent.finish("x" * 201, "done")
    assert ((await desk.result(order)).text, desk.reports) == ("done", [])


async def test_a_call_in_doubt_is_recovered_by_its_message_id(desk, start_agent):
    agent = await start_agent()
    for text in ("first", "second"):
        await desk.ask(agent, text, message_id=text, context_id="c")
    result = await desk.ask(agent, message_id="first", context_id="c", in_doubt=True)
    assert (result.text, len(agent.sends)) == ("first", 2)


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize(("idempotent", "status"), [(False, "unknown"), (True, "completed")])
async def test_a_call_in_doubt_that_cannot_be_found(desk, start_agent, version, idempotent, status):
    agent = await start_agent(version=version)
    result = await desk.ask(await endpoint_of(agent.url, idempotent=idempotent), in_doubt=True)
    assert (result.status, len(agent.sends)) == (status, int(idempotent))


async def test_a_call_in_doubt_whose_result_is_stored_is_left_alone(desk, start_agent):
    agent = await start_agent()
    endpoint = await endpoint_of(agent.url, idempotent=True)
    await desk.ask(endpoint, task_id="t")
    await desk.order(endpoint, task_id="t", in_doubt=True)
    await desk.ask(endpoint, "next")
    await desk.dispatcher.drain()
    assert [call.operation for call in agent.calls] == ["send", "send"]
    assert desk.reports == []

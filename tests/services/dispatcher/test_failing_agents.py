"""A failing agent costs at most its concurrency, through the real services."""

import asyncio
from collections import Counter

import pytest
from aiohttp import web

from routebook.agents import send_gate
from tests.support.scripted_agent import error, hang, replying
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("impatient")

CONCURRENCY = 4


def toml_for(**agents):
    return "".join(
        f'[agents.{name}]\nurl = "{agent.url}"\nconcurrency = {CONCURRENCY}\n'
        for name, agent in agents.items()
    )


def answering(status, body=None, **headers):
    """A guard that fails every call, and leaves the card alone."""
    return lambda request: (
        web.json_response(body, status=status, headers=headers)
        if request.method == "POST"
        else None
    )


async def publish(book, count):
    return await asyncio.gather(
        *(book.publish("work", required_skills=["work"]) for _ in range(count))
    )


async def statuses(book, task_ids):
    return Counter(result.status for result in await asyncio.gather(*map(book.result, task_ids)))


async def status_of(book, name):
    return next(agent for agent in (await book.status()).agents if agent.name == name)


@pytest.mark.parametrize(
    ("guard", "cause", "lost"),
    [
        (answering(500), "http_error", CONCURRENCY),
        (answering(401), "unauthorized", CONCURRENCY),
        (answering(503), "gateway_error", CONCURRENCY),
        (answering(503, **{"Retry-After": "30"}), "throttled", 0),
        (answering(500, {"error": "Internal Server Error"}), "agent_error", CONCURRENCY),
        (answering(200, {"error": {"code": -32603}}), "agent_error", CONCURRENCY),
        (answering(402), "refused", CONCURRENCY),
    ],
)
async def test_a_twin_does_the_work_of_a_failing_agent(
    start_system, start_agent, guard, cause, lost
):
    good, bad = await start_agent(skills=["work"]), await start_agent(skills=["work"])
    bad.guard = guard
    book = await start_system(toml_for(good=good, bad=bad))
    assert (await statuses(book, await publish(book, 60)))["completed"] >= 60 - lost
    status = await status_of(book, "bad")
    assert status.state == "down"
    assert cause in status.problem


async def test_a_twin_does_the_work_that_waits_for_a_hanging_agent(start_system, start_agent):
    good, bad = await start_agent(skills=["work"]), await start_agent(hang, skills=["work"])
    book = await start_system(toml_for(good=good, bad=bad))
    task_ids = await publish(book, 60)
    await eventually(lambda: len(good.sends) == 60 - CONCURRENCY)
    await bad.stop()
    assert await statuses(book, task_ids) == {"completed": 60 - CONCURRENCY, "unknown": CONCURRENCY}


@pytest.mark.parametrize(
    ("guard", "lost"),
    [
        (answering(502), "unknown"),
        (answering(500, {"error": {"code": 500, "message": "no upstream"}}), "failed"),
        (answering(400), "undeliverable"),
    ],
)
async def test_a_backlog_outlasts_a_failing_proxy(start_system, start_agent, guard, lost):
    agent = await start_agent(skills=["work"])
    agent.guard = guard
    book = await start_system(toml_for(only=agent))
    task_ids = await publish(book, 60)

    async def is_down():
        return (await status_of(book, "only")).state == "down"

    await eventually(is_down)
    agent.guard = None
    ended = await statuses(book, task_ids)
    assert ended.keys() == {"completed", lost}
    assert ended[lost] <= CONCURRENCY


async def test_a_burst_to_an_idle_agent_that_is_broken_loses_one_task(
    start_system, start_agent, monkeypatch
):
    monkeypatch.setattr(send_gate, "_HOLD_S", 60)
    monkeypatch.setattr(send_gate, "_FIRST_REPLY_S", 60)
    agent = await start_agent(skills=["work"])
    book = await start_system(toml_for(only=agent))
    agent.guard = answering(502)
    await book.pause("only")
    task_ids = await publish(book, 10)
    await book.resume("only")
    await book.result(task_ids[0])
    agent.guard = None
    assert await statuses(book, task_ids) == {"unknown": 1, "completed": 9}


async def test_a_burst_does_not_wait_for_a_slow_first_answer(start_system, start_agent):
    agent = await start_agent(hang, skills=["work"])
    await publish(await start_system(toml_for(only=agent)), 10)
    await eventually(lambda: len(agent.sends) == CONCURRENCY)
    await agent.stop()


async def test_a_call_that_is_lost_while_tasks_wait_for_a_probe_marks_the_agent_down(
    start_system, start_agent, monkeypatch
):
    monkeypatch.setattr(send_gate, "_HOLD_S", 60)
    may_fail = asyncio.Event()

    async def script(call):
        if call.text == "slow":
            await may_fail.wait()
        return web.Response(status=502)

    agent = await start_agent(script, skills=["work"])
    book = await start_system(toml_for(only=agent))
    slow = await book.publish("slow", agent="only")
    await eventually(lambda: agent.sends)
    agent._look_up = lambda call: web.Response(status=502)
    assert await statuses(book, await publish(book, 1)) == {"unknown": 1}
    requests = len(agent.requests)
    await publish(book, 1)
    await eventually(lambda: len(agent.requests) >= requests + 3)
    assert (await status_of(book, "only")).state == "up"
    may_fail.set()

    async def is_down():
        return "gateway_error" in ((await status_of(book, "only")).problem or "")

    await eventually(is_down)
    assert ((await book.result(slow)).status, len(agent.sends)) == ("unknown", 2)


@pytest.mark.parametrize("version", ["1.0", "0.3"])
async def test_after_a_lost_call_no_task_is_sent_until_a_probe_is_answered(
    start_system, start_agent, monkeypatch, version
):
    monkeypatch.setattr(send_gate, "_HOLD_S", 60)
    agent = await start_agent(skills=["work"], version=version)
    book = await start_system(toml_for(only=agent))
    agent.guard = answering(502)
    assert await statuses(book, await publish(book, 1)) == {"unknown": 1}
    task_ids, requests = await publish(book, 10), len(agent.requests)
    await eventually(lambda: len(agent.requests) >= requests + 2)
    agent.guard = None
    assert await statuses(book, task_ids) == {"completed": 10}


async def test_an_agent_that_fails_every_probe_still_gets_tasks_after_a_lost_call(
    start_system, start_agent
):
    script = replying(lambda call: web.Response(status=500) if call.text == "poison" else "done")
    agent = await start_agent(script, skills=["work"])
    agent._look_up = lambda call: web.Response(status=500)
    book = await start_system(toml_for(only=agent))
    for _ in range(2):  # as when its user tries again
        assert (await book.ask("poison", agent="only")).status == "unknown"
    assert await statuses(book, await publish(book, 10)) == {"completed": 10}


async def test_errors_from_a_lone_agent_that_passes_the_probe_leave_it_up(
    start_system, start_agent
):
    agent = await start_agent(replying(lambda call: error(-32603)), skills=["work"])
    book = await start_system(toml_for(only=agent))
    assert await statuses(book, await publish(book, 10)) == {"failed": 10}
    assert ((await status_of(book, "only")).state, len(agent.sends)) == ("up", 10)


async def test_a_task_that_crashes_its_agents_handler_stops_no_other(start_system, start_agent):
    script = replying(lambda call: web.Response(status=500) if call.text == "poison" else "done")
    book = await start_system(toml_for(only=await start_agent(script, skills=["work"])))
    assert (await book.result(await book.publish("poison", agent="only"))).status == "unknown"
    assert await statuses(book, await publish(book, 10)) == {"completed": 10}
    assert (await status_of(book, "only")).state == "up"


async def test_a_required_skill_that_a_late_card_brings_is_routed(start_system, start_agent):
    agent = await start_agent(skills=["work"])
    await agent.stop()
    book = await start_system(toml_for(late=agent))
    task_ids = await publish(book, 1)

    async def is_waiting():
        return (await book.status()).open_tasks

    await eventually(is_waiting)
    await agent.start()
    assert await statuses(book, task_ids) == {"completed": 1}

"""What becomes of an attempt whose dispatcher loses its lease, stops, or is too old."""

import asyncio

import msgspec
import pytest
from aiohttp import web

from routebook.schemas.errors import Refused
from routebook.schemas.messages import Problem, Result
from routebook.services.dispatcher import holders
from routebook.services.dispatcher.holders import settle
from routebook.store.late_answers import find_late_answer
from routebook.store.results import find_result, store_result
from tests.cli.running import run
from tests.services.dispatcher.desk import endpoint_of
from tests.services.dispatcher.test_leases import held_until
from tests.support.office import DNS
from tests.support.scripted_agent import hang, in_turn, keep_working, replying
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("impatient")


@pytest.fixture(autouse=True)
def ask_often(monkeypatch):
    monkeypatch.setattr(holders, "_ASK_EVERY_S", 0.01)


async def take_over(desk, agent, first):
    """Let the lease lapse, and assign the attempt again under the dispatcher's next name."""
    desk.lapsed.add(old := desk.name)
    await eventually(lambda: desk.name != old)
    same = {name: getattr(first, name) for name in ("task_id", "message_id", "context_id")}
    return await desk.order(agent, in_doubt=True, first_holder=(old, first.ticket), **same)


async def test_an_attempt_is_not_ended_while_its_first_holder_waits(desk, start_agent):
    go_on, questions = asyncio.Event(), []
    agent = await start_agent(held_until(go_on))
    first = await desk.order(agent)
    await eventually(lambda: agent.sends)

    async def overhear(message):
        questions.append(message)

    async with desk.bus.listening(desk.bus.names.holder(desk.name), overhear):
        await take_over(desk, agent, first)
        await eventually(lambda: len(questions) > 2)
    go_on.set()
    assert ((await desk.result(first)).status, len(agent.sends)) == ("completed", 1)


async def test_an_attempt_that_its_first_holder_never_sent_is_given_back(desk, start_agent):
    agent = await start_agent(replying(lambda call: web.Response(status=429)))
    first = await desk.order(agent)
    await eventually(lambda: agent.sends)
    await desk.report(await take_over(desk, agent, first), "never_sent")
    assert await find_result(desk.bus, first.task_id) is None


async def test_a_late_refusal_cannot_call_a_resent_task_undeliverable(desk, start_agent):
    refuse_now = asyncio.Event()

    async def refuse(call):
        await refuse_now.wait()
        return web.Response(status=403)

    agent = await start_agent(in_turn(refuse, keep_working))
    endpoint = await endpoint_of(agent.url, idempotent=True)
    first = await desk.order(endpoint)
    await eventually(lambda: agent.sends)
    accepted = await desk.report(await take_over(desk, endpoint, first), "accepted")
    refuse_now.set()
    await eventually(lambda: len(desk.dispatcher._held) < 2)
    agent.finish(accepted.remote.task_id, "done")
    assert (await desk.result(first)).status == "completed"


async def test_an_attempt_that_is_about_to_end_undeliverable_is_not_resent(desk, start_agent):
    agent = await start_agent()
    await settle(desk.bus, "t", 1, "undeliverable")
    endpoint = await endpoint_of(agent.url, idempotent=True)
    result = await desk.ask(endpoint, task_id="t", in_doubt=True)
    assert (result.status, agent.sends) == ("undeliverable", [])


async def test_an_attempt_whose_first_holder_is_dead_ends_unknown(desk, start_agent):
    agent = await start_agent()
    result = await desk.ask(agent, in_doubt=True, first_holder=("dead", 1))
    assert (result.status, result.error.code, agent.sends) == ("unknown", "dispatcher_lost", [])


@pytest.mark.parametrize(("status", "text"), [("unknown", "ping"), ("erased", None)])
async def test_an_answer_that_comes_after_the_result(desk, start_agent, status, text):
    go_on = asyncio.Event()
    agent = await start_agent(held_until(go_on))
    assignment = await desk.order(agent)
    await eventually(lambda: agent.sends)
    await store_result(desk.bus, Result(task_id=assignment.task_id, status=status))
    go_on.set()
    await desk.dispatcher.drain()
    late = await find_late_answer(desk.bus, assignment.task_id)
    assert (late and late.text) == text


@pytest.mark.parametrize("keeps", ["no task", "no pieces", "all"])
async def test_a_stop_hands_back_only_a_stream_that_the_agent_records(desk, start_agent, keeps):
    go_on = asyncio.Event()

    async def events(call):
        yield call.status("working")
        if keeps == "all":
            call.task("working", "Hel")
        elif keeps == "no task":
            call.agent.tasks.clear()
        yield call.chunk("Hel")
        await go_on.wait()
        yield call.chunk("lo", append=True)
        yield call.status("completed")

    agent = await start_agent(lambda call: call.stream(events(call)), streaming=True)
    order = await desk.order(agent)
    await eventually(lambda: len(desk.progress) > 1)
    stopping = asyncio.create_task(desk.dispatcher.drain(10))
    if keeps == "all":
        await desk.report(order, "stopping")
    else:
        await eventually(lambda: agent.asked("get"), timeout_s=10)
        go_on.set()
        assert (await desk.result(order)).text == "Hello"
    await stopping


async def test_a_stop_says_that_it_waits_and_can_be_cut_short(desk, start_agent, caplog):
    agent = await start_agent(hang)
    await desk.order(agent)
    await eventually(lambda: agent.sends)
    stopping = asyncio.create_task(desk.dispatcher.drain())
    await eventually(lambda: "waiting for 1 call" in caplog.text)
    assert not stopping.done()
    desk.dispatcher.stop_waiting()
    await stopping
    assert desk.heartbeats[-1].phase == "gone"


async def test_an_assignment_with_an_unknown_field_stops_the_dispatcher(desk, start_agent):
    agent, subject = await start_agent(), desk.bus.names.assignments(desk.name)
    await desk.bus.tell(subject, b"not ours")
    assert (await desk.ask(agent)).status == "completed"
    newer = {"ticket": 2, "task_id": "t", "only_on": "Tuesdays"}
    await desk.bus.tell(subject, msgspec.json.encode({"after": 1, "orders": [newer]}))
    with pytest.raises(Refused, match="upgrade Routebook"):
        await desk.running
    assert (desk.heartbeats[-1].phase, desk.heartbeats[-1].seen) == ("gone", 1)


async def test_a_task_that_went_on_after_a_sign_in_gets_no_message(desk, start_agent):
    agent = await start_agent(replying(lambda call: call.task("auth_required", said="Sign in")))
    remote = (await desk.ask(agent)).remote
    agent.finish(remote.task_id, "paid")
    result = await desk.ask(agent, "done", continues=remote.task_id, after_sign_in=True)
    assert (result.status, result.text, len(agent.sends)) == ("completed", "paid", 1)


async def test_a_late_answer_is_shown_and_is_erased_with_its_task(office, bus):
    go_on = asyncio.Event()
    office.network.script = held_until(go_on)
    await office.book.publish(DNS, id="t")
    await eventually(lambda: office.network.sends)
    lost = Problem("dispatcher_lost", "a dispatcher stopped during the call")
    await store_result(bus, Result(task_id="t", status="unknown", error=lost))
    go_on.set()
    assert (await eventually(lambda: office.book.late_answer("t"))).text == DNS
    shown = await run("result", "t")
    assert (shown.status, shown.out) == (1, f"{DNS}\n")
    [row] = (await run("result", "t", "--json")).rows
    assert (row["status"], row["late_answer"]["text"]) == ("unknown", DNS)
    assert f"answered after that (completed): {DNS}" in (await run("explain", "t")).out
    await office.book.erase("t")
    assert await office.book.late_answer("t") is None

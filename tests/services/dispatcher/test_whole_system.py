"""Trouble with agents, through a real coordinator and dispatcher."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest
from aiohttp import web

from routebook.broker.connection import NatsSettings
from routebook.services.system import open_system
from tests.cli.running import run
from tests.support.scripted_agent import decline, echo, hang, in_turn, keep_working, replying
from tests.support.system import write_config
from tests.support.waiting import eventually

DNS = {"id": "dns", "name": "DNS", "description": "Diagnoses DNS resolution failures"}
REFUNDS = {"id": "refunds", "name": "Refunds", "description": "Refunds invoices and payments"}
LOOKUP, REFUND = "Diagnose this DNS resolution failure", "Refund my invoice payment"


def table(name, agent, *lines):
    return "\n".join([f"[agents.{name}]", f'url = "{agent.url}"', *lines, ""])


def first_and_second(first, second, *lines):
    """Equally relevant, and the first is always preferred."""
    return table("first", first, 'cost_class = "low"', *lines) + table("second", second)


async def reaches(book, name, **wanted):
    async def matches():
        (status,) = [agent for agent in await book.agents() if agent.name == name]
        return all(getattr(status, key) == value for key, value in wanted.items())

    await eventually(matches)


async def test_an_outage_holds_up_only_its_own_tasks_and_loses_none(start_system, start_agent):
    dns, billing = await start_agent(skills=[DNS]), await start_agent(skills=[REFUNDS])
    book = await start_system(table("dns", dns) + table("billing", billing))
    await dns.stop()
    texts = [f"{LOOKUP} {number}" for number in range(200)]
    waiting = await asyncio.gather(*map(book.publish, texts))
    await reaches(book, "dns", state="down", queued=200)
    assert (await book.ask(REFUND)).agent == "billing"
    await dns.start()
    results = await asyncio.gather(*map(book.result, waiting))
    assert [(result.agent, result.text) for result in results] == [("dns", text) for text in texts]
    assert (sorted(dns.texts), billing.texts) == (sorted(texts), [REFUND])
    await reaches(book, "dns", state="up", queued=0, in_flight=0)


async def test_an_equal_agent_takes_over_from_one_that_is_down(start_system, start_agent):
    first, second = await start_agent(skills=[DNS]), await start_agent(skills=[DNS])
    book = await start_system(first_and_second(first, second))
    assert (await book.ask(LOOKUP)).agent == "first"
    await first.stop()
    assert (await book.ask(LOOKUP)).agent == "second"
    await first.start()
    await reaches(book, "first", state="up")
    assert (await book.ask(LOOKUP)).agent == "first"


async def test_a_wait_past_max_wait_is_undeliverable(start_system, start_agent):
    dns = await start_agent(skills=[DNS])
    book = await start_system(table("dns", dns) + '[routes.default]\nmax_wait = "300ms"')
    await dns.stop()
    assert (await book.ask(LOOKUP)).status == "undeliverable"


async def test_with_no_card_read_a_task_waits_as_in_an_outage(start_system, start_agent):
    dns = await start_agent(skills=[DNS])
    await dns.stop()
    waits = '[rules]\ncard_wait = "1ms"\n[routes.brief]\nmax_wait = "300ms"'
    book = await start_system(table("dns", dns) + waits)
    patient = await book.publish(LOOKUP)
    late = await book.ask(LOOKUP, route="brief")
    assert (late.status, late.error.code) == ("undeliverable", "no_card")
    await dns.start()
    assert (await book.result(patient)).agent == "dns"


async def test_an_unroutable_task_is_told_what_it_can_mend(start_system, start_agent):
    dns, billing = await start_agent(skills=[DNS]), await start_agent(skills=[REFUNDS])
    book = await start_system(table("dns", dns) + '[rules]\ncard_wait = "1ms"')

    async def complaint(text, **fields):
        result = await book.ask(text, **fields)
        assert (result.status, result.error["code"]) == ("unroutable", "no_candidates")
        return result.error.message

    assert 'no agent "dsn"' in await complaint(LOOKUP, agent="dsn")
    assert 'required skill "pcap"' in await complaint(LOOKUP, required_skills=["DNS", "pcap"])
    assert 'trust domain "vault"' in await complaint(LOOKUP, trust_domain="vault")
    await billing.stop()
    await book.add_agent("billing", billing.url)
    assert "billing has not shown its card" in await complaint(REFUND)


async def test_an_idempotent_agent_that_dies_gets_the_task_again(start_system, start_agent):
    dns = await start_agent(in_turn(hang, echo), skills=[DNS])
    book = await start_system(table("dns", dns, "idempotent = true"))
    task_id = await book.publish(LOOKUP)
    await eventually(lambda: dns.sends)
    await dns.stop()
    await reaches(book, "dns", state="down")
    await dns.start()
    assert ((await book.result(task_id)).status, len(dns.sends)) == ("completed", 2)


@pytest.mark.parametrize(("script", "status"), [(echo, "completed"), (decline, "rejected")])
async def test_an_agent_that_declines_is_left_out(start_system, start_agent, script, status):
    first, second = (
        await start_agent(decline, skills=[DNS]),
        await start_agent(script, skills=[DNS]),
    )
    result = await (await start_system(first_and_second(first, second))).ask(LOOKUP)
    assert (result.status, result.agent, result.attempts) == (status, "second", 2)
    assert result.text in (LOOKUP, "Not my line of work.")
    assert (len(first.sends), len(second.sends)) == (1, 1)


async def test_a_failure_is_not_retried_elsewhere(start_system, start_agent):
    first = await start_agent(replying(lambda call: call.task("failed")), skills=[DNS])
    second = await start_agent(skills=[DNS])
    result = await (await start_system(first_and_second(first, second))).ask(LOOKUP)
    assert (result.status, second.sends) == ("failed", [])


async def test_throttling_does_not_count_against_an_agent(start_system, start_agent):
    dns = await start_agent(replying(lambda call: web.Response(status=429)), skills=[DNS])
    book = await start_system(table("dns", dns) + '[routes.default]\nmax_wait = "200ms"')
    assert (await book.ask(LOOKUP)).status == "undeliverable"
    await reaches(book, "dns", state="up", in_flight=0, history=0.5)


async def test_a_paused_agents_tasks_wait_and_can_still_end(start_system, start_agent):
    dns = await start_agent(skills=[DNS])
    book = await start_system(table("dns", dns))
    await book.pause("dns")
    kept, unwanted = await book.publish(f"{LOOKUP} later"), await book.publish(LOOKUP)
    late = await book.ask(LOOKUP, deadline=datetime.now(UTC) + timedelta(seconds=0.3))
    await book.cancel(unwanted)
    assert (late.status, (await book.result(unwanted)).status) == ("expired", "canceled")
    assert dns.sends == []
    await book.resume("dns")
    assert (await book.result(kept)).status == "completed"
    assert dns.texts == [f"{LOOKUP} later"]


async def test_a_cancel_reaches_a_running_task(start_system, start_agent):
    dns = await start_agent(keep_working, skills=[DNS])
    book = await start_system(table("dns", dns))
    task_id = await book.publish(LOOKUP)
    await eventually(lambda: dns.asked("get"))
    await book.cancel(task_id)
    assert ((await book.result(task_id)).status, len(dns.asked("cancel"))) == ("canceled", 1)


@pytest.mark.parametrize("change", ["removed", "no longer trusted"])
async def test_a_queue_moves_when_its_agent_may_not_have_it(
    start_system, start_agent, tmp_path, change
):
    first, second = await start_agent(keep_working, skills=[DNS]), await start_agent(skills=[DNS])
    inside, outside = 'trust_domain = "inside"', 'trust_domain = "outside"'
    kept = table("second", second, inside)
    book = await start_system(
        table("first", first, inside, 'cost_class = "low"', "concurrency = 1") + kept
    )
    running, queued = [await book.publish(LOOKUP, trust_domain="inside") for _ in range(2)]
    await reaches(book, "first", in_flight=1, queued=1)
    await eventually(lambda: first.tasks)
    revised = kept if change == "removed" else kept + table("first", first, outside)
    await book.apply(write_config(tmp_path / "revised.toml", revised), prune=True)
    assert (await book.result(queued)).agent == "second"
    first.finish(*first.tasks, "finished all the same")
    assert ((await book.result(running)).text, len(first.sends)) == ("finished all the same", 1)


async def test_a_changed_card_becomes_a_revision(start_system, start_agent):
    agent = await start_agent(skills=[DNS])
    book = await start_system(table("agent", agent))
    before = (await book.status()).revision
    assert (await book.ask(REFUND)).status == "unroutable"
    await agent.stop()
    waiting = await book.publish(LOOKUP)
    await reaches(book, "agent", state="down")
    agent.skills, agent.version, agent.path = [DNS, REFUNDS], "0.3", "/moved"
    await agent.start()
    assert (await book.result(waiting)).status == "completed"
    assert (await book.ask(REFUND)).status == "completed"
    assert (await book.status()).revision == before + 1


async def test_a_long_task_survives_a_restart_of_the_dispatcher(
    start_system, start_agent, nats_url, namespace, tmp_path
):
    dns = await start_agent(keep_working, skills=[DNS], version="0.3")
    book = await start_system(table("dns", dns), only="coordinator")
    async with open_system(NatsSettings(nats_url, namespace), tmp_path, only="dispatcher"):
        task_id = await book.publish(LOOKUP, metadata={"ticket": 7})
        await eventually(lambda: dns.asked("get"))
    dns.finish(*dns.tasks, "an hour later")
    await start_system(only="dispatcher")
    result = await book.result(task_id)
    assert (result.text, result.metadata, result.attempts) == ("an hour later", {"ticket": 7}, 1)
    assert len(dns.sends) == 1


@pytest.mark.parametrize("state", ["input_required", "auth_required"])
async def test_a_question_is_resumed_by_the_next_turn(start_system, start_agent, state):
    ask = replying(lambda call: call.task(state, said="Which resolver?"))
    dns = await start_agent(in_turn(ask, echo), skills=[DNS])
    book = await start_system(table("dns", dns))
    turns = [await book.ask(text, conversation="c") for text in (LOOKUP, "the second", "thanks")]
    assert [turn.status for turn in turns] == [state, "completed", "completed"]
    continued = [call.message.get("taskId") for call in dns.sends]
    assert continued == [None, turns[0].remote.task_id, None]
    assert len({call.message["contextId"] for call in dns.sends}) == 1


async def test_ending_in_input_required_does_not_capture_a_conversation(start_system, start_agent):
    chatty = replying(lambda call: call.task("input_required", "Fixed.", said="Anything else?"))
    dns, billing = await start_agent(chatty, skills=[DNS]), await start_agent(skills=[REFUNDS])
    book = await start_system(table("dns", dns) + table("billing", billing))
    assert (await book.ask(LOOKUP, conversation="c")).text == "Fixed.\nAnything else?"
    assert (await book.ask(REFUND, conversation="c")).agent == "billing"
    assert "taskId" not in billing.sends[0].message


async def test_the_commands_show_health_and_chunks(start_system, start_agent, nats_url, namespace):
    def events(call):
        chunks = [call.chunk("Hel"), call.chunk("lo", append=True)]
        return call.stream([call.status("working", "Looking"), *chunks, call.status("completed")])

    dns = await start_agent(events, skills=[DNS], streaming=True)
    book = await start_system(table("dns", dns))
    where = "--nats", nats_url, "--namespace", namespace
    sent = await run("send", LOOKUP, *where)
    assert (sent.status, sent.out.count("Hel"), sent.out.count("Hello")) == (0, 1, 1)
    assert (await run("agents", "--check", *where)).status == 0
    await dns.stop()
    await book.publish(LOOKUP)
    await reaches(book, "dns", state="down", queued=1)
    (row,) = (await run("agents", "--json", *where)).rows
    assert (row["name"], row["state"], row["queued"]) == ("dns", "down", 1)
    assert (await run("agents", *where)).out.splitlines()[1].split()[:2] == ["dns", "down"]
    checked = await run("agents", "--check", *where)
    assert (checked.status, "nothing is listening" in checked.out) == (1, True)


@pytest.mark.parametrize("change", ["pause", "trust"])
async def test_a_throttled_call_does_not_outlast_a_pause_or_a_change_of_trust(
    start_system, start_agent, change
):
    throttle = replying(lambda _: web.Response(status=429, headers={"Retry-After": "50"}))
    first, second = await start_agent(throttle, skills=[DNS]), await start_agent(skills=[DNS])
    inside = 'trust_domain = "inside"'
    book = await start_system(first_and_second(first, second, inside) + inside)
    task_id = await book.publish(LOOKUP, trust_domain="inside")
    await eventually(lambda: first.sends)
    if change == "pause":
        await book.pause("first")
    else:
        await book.add_agent("first", first.url, trust_domain="outside")
    result = await book.result(task_id, timeout=30)
    assert (result.status, result.agent, len(first.sends)) == ("completed", "second", 1)

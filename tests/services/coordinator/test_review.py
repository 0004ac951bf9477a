"""Held tasks, with a real coordinator, dispatcher and agents."""

import asyncio
import time
from datetime import UTC, datetime, timedelta

import pytest

from routebook.broker.requests import call
from routebook.schemas import control, events
from routebook.schemas.errors import InvalidInput, NotFound, Refused
from tests.cli.running import run
from tests.support.office import DNS, REFUND
from tests.support.scripted_agent import decline
from tests.support.waiting import eventually

ODD = "Zebra quilting jamboree"


async def waits_for(book, task_id, cause):
    async def found():
        waiting = await book.waiting_for(task_id)
        return waiting.cause == cause and waiting

    return await eventually(found)


async def hold(book, task_id, text=REFUND, **fields):
    await book.publish(text, id=task_id, **fields)
    await waits_for(book, task_id, "reviewer")


@pytest.fixture
async def book(office):
    await office.book.add_agent("billing", approval=True)
    return office.book


async def test_a_reviewer_approves_redirects_and_denies(book, office):
    for task_id in ("yes", "elsewhere", "no"):
        await hold(book, task_id)
    first = await book.review(limit=2)
    second = await book.review(after=first.next)
    assert [task.task_id for task in first.tasks + second.tasks] == ["yes", "elsewhere", "no"]
    assert (first.total, second.next, (await book.status()).held_tasks) == (3, None, 3)
    task = first.tasks[0]
    assert (task.reason, task.proposed_agent, task.text) == ("approval", "billing", REFUND)
    assert office.billing.texts == []

    approved = await book.approve("yes", by="kim")
    redirected = await book.approve("elsewhere", "network", by="kim")
    assert (approved.outcome, approved.taught) == ("approved", False)
    assert (redirected.outcome, redirected.taught) == ("redirected", True)
    assert (await book.deny("no", by="lee")).outcome == "denied"
    results = [await book.result(task_id) for task_id in ("yes", "elsewhere", "no")]
    endings = [(result.status, result.agent) for result in results]
    assert endings == [("completed", "billing"), ("completed", "network"), ("denied", None)]

    assert (await book.approve("yes")).outcome == "already_decided"
    assert (await book.deny("no")).outcome == "already_decided"
    with pytest.raises(Refused, match="a reviewer has denied it"):
        await book.approve("no")
    with pytest.raises(Refused, match="a reviewer has sent it to billing"):
        await book.deny("yes")
    assert office.billing.texts == office.network.texts == [REFUND]
    status, report = await book.status(), await book.replay()
    assert (status.held_tasks, status.reviews) == (0, {"kim": 2, "lee": 1})
    assert (report.ok, report.matched, report.recorded.reviews) == (True, 6, 3)
    assert (await book.explain("no")).summary == "Task no was denied by lee."


async def test_a_reviewer_stays_within_the_tasks_limits(book):
    await book.add_agent("billing", trust_domain="internal")
    for fields, why in [
        ({"trust_domain": "internal"}, "another trust domain"),
        ({"required_skills": ["refunds"]}, "lacks a required skill"),
        ({"agent": "billing"}, "pinned to billing"),
    ]:
        await hold(book, why, **fields)
        with pytest.raises(Refused, match=why):
            await book.approve(why, "network")
    with pytest.raises(NotFound, match="billing"):
        await book.approve(why, "biling")
    assert (await book.review()).total == 3


async def test_an_unsure_task_is_held_and_the_choice_is_learned(office):
    book = office.book
    await book.add_route("default", on_unsure="review")
    await book.add_route("forgetful", on_unsure="review", learn=False)
    await hold(book, "unlearned", ODD, route="forgetful")
    assert not (await book.approve("unlearned", "network")).taught
    await hold(book, "odd", ODD)
    with pytest.raises(InvalidInput, match="no agent is proposed"):
        await book.approve("odd")
    assert (await book.approve("odd", "network")).taught

    async def is_learned():
        return (await book.preview(ODD)).decision.selected_agent == "network"

    await eventually(is_learned)
    assert [(one.source, one.examples) for one in (await book.examples()).sources] == [
        ("reviewer", 1)
    ]


async def test_a_failed_strategy_holds_the_task(office):
    book = office.book
    await book.add_route("default", strategy="absent", on_strategy_failure="review")
    await book.add_route("patient", strategy="absent")
    await hold(book, "t", DNS)
    (task,) = (await book.review()).tasks
    assert (task.reason, task.proposed_agent) == ("strategy_failed", "network")
    await book.approve("t")
    assert (await book.result("t")).status == "completed"
    await waits_for(book, await book.publish(DNS, route="patient"), "strategy")


async def test_a_held_task_ends_by_cancel_deadline_or_max_wait(book, office):
    await book.add_route("hasty", max_wait="0.2s")
    await hold(book, "canceled")
    await book.cancel("canceled")
    results = await asyncio.gather(
        book.result("canceled"),
        book.ask(REFUND, deadline=datetime.now(UTC) + timedelta(seconds=0.3)),
        book.ask(REFUND, route="hasty"),
    )
    assert [(result.status, result.error.code) for result in results] == [
        ("canceled", "canceled"),
        ("expired", "deadline"),
        ("undeliverable", "not_reviewed"),
    ]
    with pytest.raises(Refused, match="not held: it has ended"):
        await book.approve("canceled")
    assert ((await book.review()).total, office.billing.texts) == (0, [])


async def test_a_new_leader_whose_clock_is_ahead_ends_no_wait_early(rig, monkeypatch):
    leader = await rig.coordinator("approval = true\n")
    await hold(rig.book, "t")
    await leader.crash()
    real_ns = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: real_ns() + 2 * 3600 * 10**9)
    await rig.coordinator("approval = true\n")
    await rig.book.add_route("hasty", max_wait="0.2s")
    assert (await rig.book.ask(REFUND, route="hasty")).error.code == "not_reviewed"
    assert (await rig.book.waiting_for("t")).cause == "reviewer"


async def test_each_turn_retry_and_queued_task_needs_its_own_approval(office):
    book = office.book
    await book.pause("billing")
    await book.publish(REFUND, id="queued", conversation="c")
    await waits_for(book, "queued", "agent_paused")
    await book.add_agent("billing", approval=True)
    await book.resume("billing")
    await waits_for(book, "queued", "reviewer")
    await book.publish("Thanks", id="next", conversation="c")
    assert (await waits_for(book, "next", "earlier_turn")).turn == "queued"
    await book.approve("queued")
    await waits_for(book, "next", "reviewer")
    await book.deny("next")
    await waits_for(book, await book.retry("queued"), "reviewer")
    rerun = await book.feedback((await book.ask(DNS)).task_id, "billing", rerun=True)
    await waits_for(book, rerun.rerun_id, "reviewer")
    assert office.billing.texts == [REFUND]


async def test_a_hold_and_its_review_outlast_the_leader(rig):
    """The approved agent declines, so the task is held again when the request is repeated."""
    rig.agent.script = decline
    toml = f'approval = true\n[agents.other]\nurl = "{rig.agent.url}"\napproval = true\n'
    leader = await rig.coordinator(toml)
    await hold(rig.book, "t")
    await leader.crash()
    leader = await rig.coordinator(toml)

    async def approve():
        subject, request = rig.names.control("approve"), control.Approve("t")
        return await call(rig.bus, subject, request, control.Reviewed, 10, "one request")

    assert (await approve()).outcome == "approved"
    await waits_for(rig.book, "t", "dispatcher")
    await rig.dispatcher()
    await waits_for(rig.book, "t", "reviewer")
    await leader.crash()
    await rig.coordinator(toml)
    assert (await approve()).outcome == "already_decided"
    with pytest.raises(Refused, match="held for another choice"):
        await rig.book.approve("t", attempt=1)
    with pytest.raises(Refused, match="approved before, and is now held for"):
        await rig.book.approve("t")
    assert (await rig.book.review()).total == len(await rig.events(events.Dispatched)) == 1


async def test_the_commands(book, monkeypatch):
    said = []
    monkeypatch.setattr("routebook.cli.send.PATIENCE_S", 0.01)
    monkeypatch.setattr("routebook.cli.send.warn", said.append)
    assert (await run("review")).out == "No task is held.\n"
    sending = asyncio.create_task(run("send", REFUND, "--id", "t"))
    await eventually(lambda: any("held for a reviewer" in line for line in said))
    await book.deny("t")
    assert (await sending).status == 1

    text = f"{REFUND} \x1b[2J" + " please" * 100
    await hold(book, "a", text, metadata={"amount": 9000})
    await hold(book, "b")
    listed = await run("review", "--limit", 1)
    assert "(and more)" in listed.out
    assert "1 of 2 held tasks" in listed.err
    (row,) = (await run("review", "--json", "--after", listed.err.split()[-1])).rows
    assert row["task_id"] == "b"
    shown = (await run("review", "a")).out
    assert '{"amount":9000}' in shown
    assert text.replace("\x1b", "\\x1b") in shown
    assert (await run("approve", "a", "--by", "kim")).out == "Approved a: it goes to billing.\n"
    assert (await run("deny", "b")).out == "Denied b.\n"
    assert "Approved for billing by kim (self-declared)" in (await run("explain", "a")).out
    assert "1 by kim" in (await run("status")).out

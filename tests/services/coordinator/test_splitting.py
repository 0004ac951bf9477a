"""A task with several requests, on a route with `split = true`, through real services."""

import asyncio
import json
from datetime import timedelta

import pytest

import routebook
from routebook.replay.recompute import replay
from routebook.replay.sources import LiveLog
from routebook.replay.verify import verify
from routebook.schemas import events
from routebook.schemas.limits import CHILDREN, TASK_BYTES
from routebook.services.coordinator.effects.children import ChildSender
from routebook.services.coordinator.inputs import admission
from tests.cli.running import run
from tests.services.web.gateway.calling import http_service, message, remark_of, state_of
from tests.support.lagging import make_leader_lag
from tests.support.llm import pick
from tests.support.rig import REFUND
from tests.support.scripted_agent import ScriptedAgent, echo, in_turn, keep_working, replying
from tests.support.waiting import eventually

MOVE = "I need to change my address"
BOTH = f"{REFUND} and {MOVE}"
VAGUE = "Sort out both of those things for order 17"
fails = replying(lambda call: call.task("failed", said="The register is closed."))
asks = replying(lambda call: call.task("input_required", said="Which invoice?"))


@pytest.fixture
async def desk(rig):
    """The rig, with a second agent. `start` takes more keys for that agent and for the route."""
    skills = [{"id": "moves", "examples": [MOVE, "I have moved house"]}]
    async with ScriptedAgent("address", skills=skills) as rig.address:

        def toml(agent="", route=""):
            table = f'[agents.address]\nurl = "{rig.address.url}"\n{agent}\n'
            return f"{table}[routes.default]\nsplit = true\n{route}\n"

        async def start(**keys):
            leader = await rig.coordinator(toml(**keys))
            await rig.dispatcher()
            return leader

        rig.toml, rig.start = toml, start
        yield rig


def endings(result):
    return [(child.agent, child.status) for child in result.children]


async def assert_sound(desk):
    async def has_logged_all():
        return not (await desk.book.status()).open_tasks

    await eventually(has_logged_all)
    replayed, verified = await replay(LiveLog(desk.bus)), await verify(LiveLog(desk.bus))
    assert (replayed.ok, verified.problems) == (True, [])


async def test_answers_are_joined_whole_while_the_result_streams_leader_lags(desk, monkeypatch):
    await desk.start()
    make_leader_lag(monkeypatch, desk.names.result_stream)
    result = await desk.book.ask(f"{MOVE}. {REFUND}")
    assert (result.text, result.error) == (f"{MOVE}\n\n{REFUND}", None)


async def test_a_text_part_with_a_file_name_goes_whole_to_each_child(desk):
    await desk.start()
    file = {"text": "order,amount", "filename": "b.csv", "mediaType": "text/csv"}
    await desk.book.ask(f"{MOVE}. {REFUND}", parts=[file])
    for agent, request in ((desk.address, MOVE), (desk.agent, REFUND)):
        assert agent.sends[0].message["parts"] == [{"text": request}, file]


async def test_each_request_is_a_task_and_the_answers_are_joined_in_order(desk):
    await desk.start()
    file = {"raw": "aGk=", "filename": "a.txt", "mediaType": "text/plain"}
    trace = {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01"}
    result = await desk.book.ask(
        f"{MOVE}. {REFUND}", id="t" * 200, parts=[file], metadata={"n": 1}, trace=trace
    )
    assert (result.status, result.text) == ("completed", f"{MOVE}\n\n{REFUND}")
    assert endings(result) == [("address", "completed"), ("billing", "completed")]
    for agent in (desk.address, desk.agent):
        [call] = agent.sends
        assert call.message["parts"][1:] == [file]
        assert "1" * 32 in call.request.headers["traceparent"]
    for child in result.children:
        own = await desk.book.result(child.task_id)
        assert (own.parent, own.metadata) == (result.task_id, {"n": 1})
        [attempt] = (await desk.book.explain(child.task_id)).attempts
        assert (attempt.decision.parent, attempt.differences) == (result.task_id, [])
    told = await desk.book.explain(result.task_id)
    assert "was split" in told.summary and result.children[1].task_id in told.timeline[2].what
    await assert_sound(desk)

    pinned = await desk.book.ask(BOTH, agent="billing")
    assert (pinned.text, pinned.children) == (BOTH, [])


async def test_a_failed_child_makes_it_partial_and_is_retried_alone(desk, nats_url, namespace):
    await desk.start()
    desk.address.script = in_turn(fails, fails, echo)
    result = await desk.book.ask(BOTH)
    assert (result.status, endings(result)[1]) == ("partial", ("address", "failed"))
    assert result.text.startswith(REFUND) and "The register is closed" in result.error.message

    async with http_service(nats_url, namespace) as web:
        task = await web.ask(message(BOTH))
        assert state_of(task) == "failed" and "request 2" in remark_of(task)
        assert task["artifacts"][0]["parts"] == [{"text": REFUND}]
        posted = (await web.post("/api/tasks", json={"text": BOTH})).json()
        assert [child["agent"] for child in posted["children"]] == ["billing", "address"]

    failed = result.children[1].task_id
    with pytest.raises(routebook.Refused, match=failed):
        await desk.book.retry(result.task_id)
    assert (await desk.book.result(await desk.book.retry(failed))).text == MOVE


async def test_retrying_by_status_runs_each_request_once(desk, nats_url, namespace):
    async def retry_all():
        where = "--nats", nats_url, "--namespace", namespace
        statuses = "--status", "failed", "--status", "partial"
        done = await run("retry", *statuses, "--since", "1h", "--json", *where)
        assert done.status == 0
        return done.rows

    await desk.start()
    desk.agent.script, desk.address.script = in_turn(fails, fails, echo), fails
    failed, retried_whole, partial = [await desk.book.ask(BOTH) for _ in range(3)]
    assert [each.status for each in (failed, retried_whole, partial)] == [
        *["failed"] * 2,
        "partial",
    ]
    desk.address.script = echo
    await desk.book.pause("address")
    whole_retry = await desk.book.retry(retried_whole.task_id)  # it stays open for now

    rows = await retry_all()
    children = [child.task_id for child in (*failed.children, partial.children[1])]
    assert sorted(row["retry_of"] for row in rows) == sorted(children)
    await desk.book.resume("address")
    for task_id in (whole_retry, *(row["task_id"] for row in rows)):
        assert (await desk.book.result(task_id)).status == "completed"
    assert await retry_all() == []
    assert (len(desk.agent.sends), len(desk.address.sends)) == (5, 6)


async def test_an_http_caller_learns_that_a_child_is_held(desk, nats_url, namespace):
    await desk.start(agent="approval = true")
    async with http_service(nats_url, namespace) as web:

        async def says_held():
            task, prefer = {"id": "both", "text": BOTH}, {"Prefer": "respond-async"}
            answer = await web.post("/api/tasks", json=task, headers=prefer)
            return answer.json().get("held") == "approval"

        await eventually(says_held)


async def test_the_next_turn_answers_the_child_that_asked(desk):
    await desk.start()
    desk.agent.script = in_turn(asks, echo)
    await desk.book.publish(BOTH, id="first", conversation="chat")
    second = await desk.book.ask("The blue one", conversation="chat")
    first = await desk.book.result("first")
    assert (first.status, first.text) == ("input_required", f"Which invoice?\n\n{MOVE}")
    assert (second.agent, second.status) == ("billing", "completed")
    assert desk.agent.sends[1].message["taskId"] == desk.agent.sends[0].task_id
    await assert_sound(desk)


async def test_cancel_drops_the_question_of_a_child(desk):
    await desk.start()
    desk.agent.script = in_turn(asks, echo)
    first = await desk.book.ask(BOTH, conversation="chat")
    await desk.book.cancel(first.task_id)
    await desk.book.ask(REFUND, conversation="chat")
    assert "taskId" not in desk.agent.sends[1].message
    await assert_sound(desk)


async def test_cancel_and_the_deadline_reach_the_children(desk):
    await desk.start()
    desk.agent.script = keep_working
    await desk.book.pause("address")
    await desk.book.publish(BOTH, id="both")
    await eventually(lambda: desk.agent.sends)
    with pytest.raises(routebook.Refused, match="still open"):
        await desk.book.erase("both")
    await desk.book.cancel("both")
    result = await desk.book.result("both")
    assert (result.status, len(result.children)) == ("canceled", 2)

    desk.agent.script = echo
    late = await desk.book.ask(BOTH, deadline=timedelta(seconds=1))
    assert endings(late)[1][1] == "expired" and not desk.address.sends


async def test_limits_and_approval_reach_the_children(desk):
    await desk.start(agent='approval = true\ntrust_domain = "inside"')
    assert (await desk.book.ask(BOTH, required_skills=["refunds"])).agent == "billing"
    await desk.book.publish(BOTH, id="both")

    async def held():
        waiting = await desk.book.waiting_for("both")
        return waiting.cause == "reviewer" and await desk.book.review()

    [child] = (await eventually(held)).tasks
    await desk.book.deny(child.task_id)
    result = await desk.book.result("both")
    assert (result.status, endings(result)[1]) == ("partial", (None, "denied"))
    assert not desk.address.sends


async def test_erasing_any_of_them_erases_all(desk):
    await desk.start()
    for index in (0, 2):
        result = await desk.book.ask(BOTH)
        family = [result.task_id, *(child.task_id for child in result.children)]
        assert sorted((await desk.book.erase(family[index])).task_ids) == sorted(family)
    for stream in (desk.names.task_stream, desk.names.result_stream):
        assert not [m for m in await desk.messages(stream) if b"address" in m.data]
    await assert_sound(desk)


async def test_retention_keeps_a_childs_answer_until_it_is_joined(desk):
    await desk.start(route='[storage]\ncontent_retention = "1s"')
    await desk.book.pause("address")
    waiting = asyncio.create_task(desk.book.ask(BOTH))
    await eventually(lambda: desk.events(events.Finished))
    await desk.book.ask(REFUND)  # ends after the first child, and is erased before it
    await eventually(lambda: desk.events(events.Wiped))
    await desk.book.resume("address")
    assert (await waiting).text == f"{REFUND}\n\n{MOVE}"


async def test_the_llm_rewrites_the_requests_and_a_new_leader_stores_them(desk, llm, monkeypatch):
    requests = [f"{REFUND} 17", *(f"{MOVE} to house {n}" for n in range(CHILDREN))]
    llm.anthropic.text = json.dumps({"selected_uri": "", "reasoning": "Two.", "requests": requests})
    route = f'min_confidence = 0.01\ntiebreaker = {{ base_url = "{llm.url}", timeout = "60s" }}'
    route += "\nlearn = false"
    with monkeypatch.context() as patch:
        patch.setattr(ChildSender, "send", lambda *_: lambda position: None)
        leader = await desk.start(route=route)
        await desk.book.publish(VAGUE, id="vague")
        await eventually(lambda: desk.events(events.Decided))
        await leader.crash()
    await desk.coordinator(desk.toml(route=route))
    result = await desk.book.result("vague")
    assert (result.status, len(result.children)) == ("completed", CHILDREN)
    assert result.text.replace("\n\n", "\n").splitlines() == requests
    [asked] = llm.anthropic.requests
    assert "requests" in asked["output_config"]["format"]["schema"]["required"]
    assert not [m for m in await desk.messages(desk.names.log_stream) if b"house 1" in m.data]
    await assert_sound(desk)

    llm.anthropic.text = pick("urn:routebook:agent:billing")
    assert not (await desk.book.ask(VAGUE)).children
    await desk.book.erase("vague")
    assert not [m for m in await desk.messages(desk.names.note_stream) if b"house" in m.data]


async def test_a_copied_header_makes_no_child(desk):
    await desk.start()
    await desk.book.ask(BOTH)
    child = (await desk.messages(desk.names.task_stream))[1]
    forged = json.dumps({"id": "forged", "text": REFUND}).encode()
    await desk.bus.publish(child.subject, forged, child.headers)
    assert (await desk.book.result("forged")).parent is None
    await desk.bus.publish(child.subject, child.data, child.headers)
    await eventually(lambda: desk.events(events.Duplicated))
    assert len(desk.agent.sends) == 2


async def test_an_accepted_task_is_split_while_new_ones_are_refused(desk):
    await (await desk.coordinator(desk.toml(route='[storage]\nmax_bytes = "1MB"'))).crash()
    await desk.book.publish(BOTH, id="both", metadata="x" * 950_000)
    await desk.start()
    assert not (await desk.book.status()).accepting
    assert (await desk.book.result("both")).status == "completed"


async def test_a_split_task_can_be_canceled_while_dispatch_is_paused(desk, monkeypatch):
    monkeypatch.setattr(admission, "_OVERSHOOT_BYTES", 0)
    await (await desk.coordinator(desk.toml(route='[storage]\nmax_bytes = "1MB"'))).crash()
    await desk.book.publish(REFUND, metadata="x" * 600_000)
    await desk.book.publish(BOTH, id="both", metadata="x" * 600_000)
    await desk.start()

    async def is_split():
        return (await desk.book.waiting_for("both")).cause == "children"

    await eventually(is_split)
    await desk.book.cancel("both")
    assert (await desk.book.result("both")).status == "canceled"
    children = await desk.messages(desk.names.task_stream, desk.names.children("default"))
    assert [len(child.data) < 1_000 for child in children] == [True, True]
    with pytest.raises(routebook.NotFound, match="retry its parent"):
        await desk.book.retry((await desk.book.result("both")).children[0].task_id)


async def test_a_task_too_large_to_copy_says_so(desk):
    await desk.start()
    empty = json.dumps({"id": "big", "text": BOTH, "context": ""})
    padded = empty.replace('""', f'"{"x" * (TASK_BYTES - len(empty) - 50)}"')
    await desk.bus.publish(desk.names.tasks(), padded.encode())
    result = await desk.book.result("big")
    assert result.status == "invalid" and "too large to copy" in result.error.message

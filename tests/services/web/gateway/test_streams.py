import asyncio

from routebook.broker.connection import NatsSettings
from routebook.services.system import open_system
from tests.services.web.gateway.calling import (
    REFUND,
    answer_of,
    http_service,
    message,
    remark_of,
    state_of,
)
from tests.support.scripted_agent import in_turn, keep_working, replying
from tests.support.waiting import eventually


def assembled(events):
    """The artifacts, put together as the specification says."""
    artifacts = {}
    for event in events:
        for artifact in event.get("task", {}).get("artifacts", ()):
            artifacts[artifact["artifactId"]] = artifact
        if update := event.get("artifactUpdate"):
            artifact = update["artifact"]
            if update.get("append"):
                artifacts[artifact["artifactId"]]["parts"] += artifact["parts"]
            else:
                artifacts[artifact["artifactId"]] = artifact
    return list(artifacts.values())


def in_two_halves(go_on):
    async def script(call):
        async def events():
            yield call.task("working")
            yield call.status("working", "Looking it up")
            first = call.chunk("Re")
            first["artifact"]["name"] = "verdict"
            yield first
            await go_on.wait()
            yield call.chunk("funded", append=True)
            yield call.status("completed")

        return await call.stream(events())

    return script


async def test_chunks_arrive_live_and_once(web, agent):
    agent.script = in_two_halves(go_on := asyncio.Event())
    events = []
    async for event in web.events("SendStreamingMessage", message=message()):
        events.append(event)
        if "artifactUpdate" in event:
            go_on.set()
    updates = [event["statusUpdate"] for event in events if "statusUpdate" in event]
    assert "Looking it up" in [remark_of(u) for u in updates if "message" in u["status"]]
    assert state_of(events[-1]["statusUpdate"]) == "completed"
    assert sum("artifactUpdate" in event for event in events) == 2
    task = await web.task(events[0]["task"]["id"])
    assert assembled(events) == task["artifacts"] and answer_of(task) == "Refunded"


async def test_a_stream_is_taken_up_at_a_restarted_gateway(book, agent, nats_url, namespace):
    agent.script = in_two_halves(go_on := asyncio.Event())
    async with http_service(nats_url, namespace) as web:
        async for event in web.events("SendStreamingMessage", message=message()):
            if "artifactUpdate" in event:
                task_id = event["artifactUpdate"]["taskId"]
                break
    async with http_service(nats_url, namespace) as web:
        events = []
        async for event in web.events("SubscribeToTask", id=task_id):
            events.append(event)
            go_on.set()
        assert state_of(events[0]["task"]) == "working"
        assert assembled(events) == (await web.task(task_id))["artifacts"]
        assert (await web.rpc("SubscribeToTask", id=task_id))["error"]["code"] == -32004
    assert len(agent.sends) == 1


async def test_cancel_at_another_gateway_ends_a_stream(web, agent, nats_url, namespace):
    agent.script = keep_working
    events = web.events("SendStreamingMessage", message=message())
    task_id = (await anext(events))["task"]["id"]
    async with http_service(nats_url, namespace) as other:
        await other.rpc("CancelTask", id=task_id)
    assert state_of([event async for event in events][-1]["statusUpdate"]) == "canceled"


async def test_a_question_ends_a_stream_of_version_0_3(web, agent):
    agent.script = replying(lambda call: call.task("input_required", said="Which invoice?"))
    sent = message(role="user", parts=[{"kind": "text", "text": REFUND}])
    *_, last = [event async for event in web.events("message/stream", message=sent)]
    assert (last["status"]["state"], last["final"]) == ("input-required", True)


async def test_work_goes_on_when_the_caller_hangs_up(web, agent):
    agent.script, sent = keep_working, message()
    waiting = asyncio.create_task(web.ask(sent))
    (remote_id,) = await eventually(lambda: list(agent.tasks))
    waiting.cancel()
    agent.finish(remote_id, "Refunded")
    assert answer_of(await web.ask(sent)) == "Refunded" and len(agent.sends) == 1


async def test_tasks_are_taken_and_found_while_no_coordinator_runs(
    agent, start_system, nats_url, namespace, tmp_path
):
    async with open_system(NatsSettings(nats_url, namespace), tmp_path / "keys") as system:
        await system.ready()
    async with http_service(nats_url, namespace) as web:
        tasks = [await web.ask(wait=False) for _ in range(20)]
    async with http_service(nats_url, namespace) as web:
        assert [await web.task(task["id"]) for task in tasks] == tasks
        assert {state_of(task) for task in tasks} == {"submitted"}
        await start_system(f'[agents.billing]\nurl = "{agent.url}"')
        for task in tasks:
            assert answer_of(await web.reaches(task["id"], "completed")) == REFUND


async def test_a_subscription_waits_with_a_question(web, agent):
    ask = replying(lambda call: call.task("input_required", said="Which invoice?"))
    agent.script = in_turn(ask, ask, replying(lambda call: "Refunded"))
    answered, canceled = (await web.ask())["id"], (await web.ask())["id"]
    streams = [web.events("SubscribeToTask", id=task_id) for task_id in (answered, canceled)]
    for events in streams:
        assert state_of((await anext(events))["task"]) == "input_required"
    done = await web.ask(message("12", taskId=answered))
    await web.rpc("CancelTask", id=canceled)
    first, second = [[event async for event in events] for events in streams]
    assert assembled(first) == done["artifacts"]
    assert [state_of(rest[-1]["statusUpdate"]) for rest in (first, second)] == [
        "completed",
        "canceled",
    ]

import asyncio
import json
from decimal import Decimal

import pytest

from routebook.broker.connection import NatsSettings, open_bus
from routebook.broker.streams import declare
from routebook.schemas.limits import MIB
from routebook.services.web.gateway.ids import TaskIds
from tests.services.web.gateway.calling import (
    REFUND,
    Caller,
    answer_of,
    http_service,
    message,
    remark_of,
    state_of,
)
from tests.support.scripted_agent import decline, in_turn, keep_working, raw_result, replying
from tests.support.servers import fresh_namespace
from tests.support.waiting import eventually

NUMBERS = '{"count":800,"big":9007199254740993,"whole":2.0,"fine":0.12345678901234567890123}'
ask_which = replying(lambda call: call.task("input_required", said="Which invoice?"))


def older(text=REFUND, **fields):
    parts = [{"kind": "text", "text": text}]
    return message(role="user", kind="message", parts=parts) | fields


async def test_a_message_becomes_a_task_and_its_context_the_conversation(web, book, agent):
    sent = message(contextId="ticket 7", metadata={"customer": "c-1"})
    task = await web.ask(sent)
    assert (state_of(task), answer_of(task), task["contextId"]) == ("completed", REFUND, "ticket 7")
    assert task["history"] == [sent | {"taskId": task["id"]}]
    assert task["metadata"]["routebook"]["agent"] == "billing"
    assert await web.task(task["id"]) == task
    assert "history" not in await web.task(task["id"], historyLength=0)
    result = await book.result(task["id"])
    assert (result.conversation, result.metadata) == ("ticket 7", {"customer": "c-1"})

    later = await web.ask(message("and the other one?", contextId="ticket 7"))
    assert later["id"] != task["id"] and state_of(later) == "completed"
    assert len({call.message["contextId"] for call in agent.sends}) == 1


@pytest.mark.parametrize("method", ["SendMessage", "SendStreamingMessage", "message/send"])
async def test_numbers_pass_exactly_in_both_directions(web, agent, method):
    parts = f'[{{"data":{NUMBERS},"metadata":{NUMBERS}}},{{"data":[1,2.5],"metadata":{{"n":1}}}}]'
    answer = (
        '{"task":{"id":"t","status":{"state":"TASK_STATE_COMPLETED"},'
        f'"artifacts":[{{"artifactId":"a","metadata":{NUMBERS},"parts":{parts}}}]}}}}'
    )
    agent.script = replying(lambda call: raw_result(answer))
    sent = older() if "/" in method else message()
    sent["parts"].append({"kind": "data", "data": "NUMBERS"})
    params = {"message": sent | {"metadata": "NUMBERS"}}
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
    headers = {} if "/" in method else {"A2A-Version": "1.0"}
    reply = await web.post("/", content=body.replace('"NUMBERS"', NUMBERS), headers=headers)
    assert agent.sends[0].body.decode().count(NUMBERS) == 2
    assert reply.text.count(NUMBERS) == 5  # three in the answer, and two in the history
    assert "[1,2.5]" in reply.text and '"n":1' in reply.text


async def test_version_0_3_gets_its_own_shapes(web, agent):
    file = {"kind": "file", "file": {"bytes": "AP8=", "name": "a.bin", "mimeType": "x/y"}}
    listed = {"kind": "data", "data": {"value": [1]}, "metadata": {"data_part_compat": True}}
    agent.script = replying(
        lambda call: call.task(artifacts=[{"artifactId": "a", "parts": call.message["parts"]}])
    )
    sent = older()
    sent["parts"] += [file, listed]
    task = (await web.rpc("message/send", message=sent))["result"]
    assert (task["kind"], task["status"]["state"]) == ("task", "completed")
    assert task["artifacts"][0]["parts"] == sent["parts"]
    assert agent.sends[0].message["parts"][1:] == [
        {"raw": "AP8=", "filename": "a.bin", "mediaType": "x/y"},
        {"data": [1]},
    ]
    assert (await web.rpc("tasks/get", id=task["id"]))["result"] == task


async def test_a_file_arrives_whole_or_is_refused(web, agent):
    def sending(content):
        newer, old = message(), older()
        newer["parts"].append({"raw": content})
        old["parts"].append({"kind": "file", "file": {"bytes": content}})
        return [("SendMessage", newer), ("message/send", old)]

    for method, sent in sending("-_-_\nAP8"):
        assert "result" in await web.rpc(method, message=sent)
        assert agent.sends[-1].message["parts"][1] == {"raw": "+/+/AP8="}
    for method, sent in sending("data:image/jpeg;base64,AP8=") + sending("é"):
        reply = await web.rpc(method, message=sent)
        assert (reply["id"], reply["error"]["code"]) == (7, -32602)
        assert "is not base64" in reply["error"]["message"]
    body = {"message": sending("a.b")[0][1]}
    reply = await web.post("/message:send", json=body, headers={"A2A-Version": "1.0"})
    assert (reply.status_code, len(agent.sends)) == (400, 2)
    assert (await web.rpc("tasks/get", id="a", historyLength=2**31))["error"]["code"] == -32602


async def test_large_and_deep_answers_come_back_whole(web, agent):
    deep = json.loads("[" * 100 + "1" + "]" * 100)
    parts = [{"text": "é" * MIB}, {"data": deep}]
    agent.script = replying(lambda call: call.task(artifacts=[{"artifactId": "a", "parts": parts}]))
    assert (await web.ask())["artifacts"][0]["parts"] == parts


async def test_what_an_agent_writes_outside_the_specification_is_kept_as_data(web, agent):
    odd = [{"picture": 1}, {"text": 5}]
    agent.script = replying(lambda call: call.task(artifacts=[{"name": 3, "parts": odd}]))
    (artifact,) = (await web.ask())["artifacts"]
    assert artifact["artifactId"] and artifact["parts"] == [{"data": part} for part in odd]


async def test_an_answer_that_is_only_a_message_is_the_status(web, agent):
    agent.script = replying(lambda call: call.say("Refunded."))
    task = await web.ask()
    assert (state_of(task), remark_of(task)) == ("completed", "Refunded.")
    assert task["status"]["message"]["taskId"] == task["id"]


async def test_a_repeated_message_runs_once_at_any_gateway(web, agent, nats_url, namespace):
    sent = message()
    async with http_service(nats_url, namespace) as other:
        tasks = await asyncio.gather(*(each.ask(sent) for each in (web, other) * 3))
        tasks.append(await other.ask(sent | {"contextId": tasks[0]["contextId"]}))
    assert all(task == tasks[0] for task in tasks) and len(agent.sends) == 1


async def test_callers_who_reuse_a_message_id_do_not_collide(web, agent):
    texts = [REFUND, f"{REFUND} twice"]
    for context in ({}, {"contextId": "shared"}):
        tasks = [await web.ask(message(text, messageId="1", **context)) for text in texts * 2]
        assert [answer_of(task) for task in tasks] == texts * 2
        assert tasks[:2] == tasks[2:] and tasks[0]["id"] != tasks[1]["id"]
        assert (tasks[0]["contextId"] == tasks[1]["contextId"]) == bool(context)
    assert agent.texts == texts * 2

    agent.script = in_turn(ask_which, replying(lambda call: call.text))
    asked = await web.ask(message(messageId="2"))
    assert answer_of(await web.ask(message("12", messageId="2", taskId=asked["id"]))) == "12"


async def test_a_question_is_answered_on_the_same_task(web, agent, book):
    agent.script = in_turn(ask_which, ask_which, replying(lambda call: "Refunded."))
    asked = await web.ask()
    assert (state_of(asked), remark_of(asked)) == ("input_required", "Which invoice?")
    assert state_of(await web.ask(message("the last", taskId=asked["id"]))) == "input_required"
    reply = message("number 12", taskId=asked["id"])
    done = await web.ask(reply)
    assert (done["id"], state_of(done), answer_of(done)) == (asked["id"], "completed", "Refunded.")
    said = [entry["parts"][0]["text"] for entry in done["history"]]
    assert said == [REFUND, "Which invoice?", "the last", "Which invoice?", "number 12"]
    assert len({call.task_id for call in agent.sends}) == 1
    assert await web.ask(reply) == done and len(agent.sends) == 3
    late = await web.rpc("SendMessage", message=message("more", taskId=asked["id"]))
    assert late["error"]["code"] == -32004


async def test_of_two_answers_at_once_one_is_taken_and_the_other_is_told(web, agent):
    agent.script = in_turn(ask_which, replying(lambda call: call.text))
    task_id = (await web.ask())["id"]
    replies = await asyncio.gather(
        *(web.rpc("SendMessage", message=message(text, taskId=task_id)) for text in "ab")
    )
    ((text, taken),) = [pair for pair in zip("ab", replies, strict=True) if "result" in pair[1]]
    assert answer_of(taken["result"]["task"]) == text and agent.texts == [REFUND, text]


async def test_an_answer_goes_to_the_agent_that_asked(web, agent, book):
    await book.add_agent("weather", agent.url, skills=["forecast"], examples=["Will it rain?"])
    agent.script = in_turn(ask_which, replying(lambda call: "Refunded."))
    asked = await web.ask(metadata={"routebook": {"agent": "billing"}})
    done = await web.ask(message("Will it rain?", taskId=asked["id"]))
    assert done["metadata"]["routebook"]["agent"] == "billing"


async def test_cancel(web, agent):
    agent.script = in_turn(keep_working, ask_which, replying(lambda call: "done"))
    running = await web.ask(wait=False)
    await web.reaches(running["id"], "working")
    await eventually(lambda: agent.tasks)
    assert state_of((await web.rpc("CancelTask", id=running["id"]))["result"]) == "canceled"
    assert agent.asked("cancel")

    asking = await web.ask()
    assert state_of((await web.rpc("CancelTask", id=asking["id"]))["result"]) == "canceled"
    assert state_of(await web.task(asking["id"])) == "canceled"
    late = await web.rpc("SendMessage", message=message("12", taskId=asking["id"]))
    assert late["error"]["code"] == -32004

    done = await web.ask()
    assert (await web.rpc("CancelTask", id=done["id"]))["error"]["code"] == -32002


@pytest.mark.parametrize("after_detour", [False, True])
async def test_a_later_message_does_not_answer_a_canceled_question(web, agent, book, after_detour):
    await book.add_agent("weather", agent.url, skills=["forecast"], examples=["Will it rain?"])

    def send(name):
        return web.ask(message(contextId="chat"), metadata={"routebook": {"agent": name}})

    agent.script = ask_which
    asking = await send("billing")
    if after_detour:
        await send("weather")
    await web.rpc("CancelTask", id=asking["id"])
    await send("billing")
    first, later = agent.sends[0].message, agent.sends[-1].message
    assert "taskId" not in later and later["contextId"] == first["contextId"]
    timeline = (await book.explain(asking["id"])).timeline
    assert any("question was canceled" in step.what for step in timeline)


async def test_canceling_an_answered_task_keeps_the_next_question(web, agent):
    agent.script = ask_which
    answered = await web.ask(message(contextId="chat"))
    asking = await web.ask(message("12", contextId="chat"))
    await web.rpc("CancelTask", id=answered["id"])
    await web.ask(message("13", taskId=asking["id"]))
    assert agent.sends[2].message["taskId"] == agent.sends[0].task_id


async def test_endings_that_no_agent_gave_say_why(web, agent, book):
    async def ending(text=REFUND, **options):
        task = await web.ask(message(text), metadata={"routebook": options})
        return state_of(task), task["metadata"]["routebook"]["status"], remark_of(task)

    assert await ending("zebra xylophone") == (
        "rejected",
        "unroutable",
        "unroutable: no agent fits this task; its Decision says why",
    )
    assert (await ending(trust_domain="secret"))[:2] == ("rejected", "unroutable")
    assert await ending(deadline="2001-01-01T00:00:00Z") == (
        "failed",
        "expired",
        "expired: the deadline passed",
    )
    assert not agent.sends
    await book.add_route("default", max_wait="1s")
    await agent.stop()
    assert (await ending())[:2] == ("failed", "undeliverable")
    await agent.start()
    await book.add_route("default")
    agent.script = decline
    assert await ending() == ("rejected", "rejected", "Not my line of work.")
    agent.version, agent.script = "0.3", replying(lambda call: call.hang_up())
    await book.add_agent("billing", agent.url)
    state, status, words = await ending()
    assert (state, status) == ("failed", "unknown") and "may have acted" in words


async def test_an_erased_task_is_gone_and_does_not_run_again(web, agent, book):
    sent = message()
    task = await web.ask(sent)
    await eventually(lambda: _is_idle(book))
    await book.erase(task["id"])
    assert (await web.rpc("GetTask", id=task["id"]))["error"]["code"] == -32001
    assert "erased" in (await web.rpc("SendMessage", message=sent))["error"]["message"]
    assert len(agent.sends) == 1


async def _is_idle(book):
    return not (await book.status()).open_tasks


async def test_bad_requests_get_the_error_that_names_the_cause(web, agent, book):
    other = await book.ask(REFUND)
    push = {"taskPushNotificationConfig": {"url": agent.url}}
    for method, params, code, words in [
        ("SendMessage", {"message": message(" ")}, -32602, "needs text or parts"),
        ("SendMessage", {"message": message(parts=[{}])}, -32602, "has no content"),
        ("SendMessage", {"message": message(parts=[{"text": "a"}] * 1001)}, -32602, "1,000 parts"),
        ("SendMessage", {"message": message(messageId="")}, -32602, "messageId"),
        ("SendMessage", {"message": message("x" * MIB)}, -32602, "over the limit"),
        ("SendMessage", {"message": message(taskId="a2a-" + "0" * 24)}, -32001, "no such task"),
        ("SendMessage", {"message": message(), "configuration": push}, -32003, ""),
        ("SendMessage", {"message": message(parts=5)}, -32602, ""),
        ("SendStreamingMessage", {}, -32602, "messageId"),
        (
            "SendMessage",
            {"message": message(), "metadata": {"routebook": {"trust_domian": "x"}}},
            -32602,
            "did you mean trust_domain?",
        ),
        ("GetTask", {"id": other.task_id}, -32001, ""),
        ("CancelTask", {"id": "a b.>"}, -32001, ""),
        ("ListTasks", {"pageToken": "x"}, -32602, "pageToken"),
        ("ListTasks", {"pageSize": 0}, -32602, ""),
        ("ListTasks", {"status": 99}, -32602, "status"),
        ("Nonsense", {}, -32601, ""),
    ]:
        error = (await web.rpc(method, **params))["error"]
        assert error["code"] == code and words in error["message"], (method, error)
    for body in (b"{", b"\xff", b"[" * 100_000, b'{"a":NaN}', b'"\\ud800"'):
        reply = json.loads((await web.post("/", content=body)).text, parse_float=Decimal)
        assert reply["error"]["code"] == -32700
    assert len(agent.sends) == 1


async def test_a_route_is_chosen_by_url_or_metadata_and_kept_for_answers(web, agent, book):
    await book.add_route("vip", fallback="billing")
    agent.script = in_turn(ask_which, replying(lambda call: "Refunded."))
    asked = await web.ask(message("zebra"), metadata={"routebook": {"route": "vip"}})
    await web.ask(message("12", taskId=asked["id"]))
    assert (await book.result(asked["id"] + "-2")).route == "vip"

    card = (await web.get("/routes/vip/.well-known/agent-card.json")).json()
    assert card["url"] == f"{web.url}/routes/vip/"
    async with Caller(card["url"]) as vip:
        assert (await book.result((await vip.ask())["id"])).route == "vip"
        both = await vip.rpc(
            "SendMessage", message=message(), metadata={"routebook": {"route": "x"}}
        )
        assert "not the route in the URL" in both["error"]["message"]
    wrong = await web.rpc("SendMessage", message=message(), metadata={"routebook": {"route": "x"}})
    assert wrong["error"]["message"] == 'there is no route "x"; use default, vip'
    assert (await web.get("/routes/x/.well-known/agent-card.json")).status_code == 404


async def test_http_json(web, agent):
    web.headers["A2A-Version"] = "1.0"
    sent = message(metadata={"n": 2**53 + 1})
    task = (await web.post("/message:send", json={"message": sent})).json()["task"]
    assert (answer_of(task), task["history"][0]["metadata"]) == (REFUND, sent["metadata"])
    assert (await web.get(f"/tasks/{task['id']}")).json() == task
    stream = (await web.post("/message:stream", json={"message": message()})).text
    assert state_of(json.loads(stream.rpartition("data: ")[2])["statusUpdate"]) == "completed"
    assert (await web.get("/tasks/unknown")).status_code == 404
    for body in (b"", b"{", b"[]", b"\xff", b"[" * 100_000, b'{"message":{"parts":5}}'):
        assert (await web.post("/message:send", content=body)).status_code == 400


async def test_a_task_id_cannot_confirm_a_guess_at_the_message(bus, nats_url):
    ids, request = TaskIds(bus), b"a guess"
    async with open_bus(NatsSettings(nats_url, fresh_namespace())) as elsewhere:
        await declare(elsewhere, 1)
        guessed = await TaskIds(elsewhere).for_message(request, "c")
    assert await ids.for_message(request, "c") == await TaskIds(bus).for_message(request, "c")
    assert await ids.for_message(request, "c") != guessed


async def test_a_held_task_says_so_and_a_denied_one_is_rejected(web, book, agent):
    await book.add_agent("billing", approval=True)
    task_id = (await web.ask(wait=False))["id"]

    async def held():
        return "message" in (task := await web.task(task_id))["status"] and task

    task = await eventually(held)
    assert (state_of(task), remark_of(task)) == ("submitted", "The task is held for a reviewer.")
    await book.deny(task_id)
    assert remark_of(await web.reaches(task_id, "rejected")) == "denied: a reviewer denied the task"
    assert agent.texts == []

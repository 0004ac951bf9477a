"""The plain HTTP API. Every answer is also checked against the OpenAPI document."""

import asyncio
import json

import jsonschema
import pytest

from routebook.broker.connection import NatsSettings
from routebook.schemas.limits import MIB
from routebook.services.system import open_system
from tests.services.web.gateway.calling import REFUND, http_service
from tests.support.scripted_agent import keep_working
from tests.support.waiting import eventually

FORM = {"Content-Type": "application/x-www-form-urlencoded"}  # what `curl -d` sends
ASYNC = {"Prefer": "respond-async"}


@pytest.fixture
async def api(web):
    document = (await web.get("/api/openapi.json")).json()

    async def check(response):
        path = response.request.url.path
        path = "/api/tasks/{id}" if path.startswith("/api/tasks/") else path
        operation = document["paths"][path][response.request.method.lower()]
        media_type = response.headers["content-type"].partition(";")[0]
        schema = operation["responses"][str(response.status_code)]["content"][media_type]["schema"]
        await response.aread()
        body = response.json() if "json" in media_type else response.text
        jsonschema.validate(body, schema | {"components": document["components"]})

    web.event_hooks["response"].append(check)
    return web


def post(api, task, query="", headers=None, path="/api/tasks"):
    body = task if isinstance(task, bytes) else json.dumps(task)
    return api.post(path + query, content=body, headers=FORM | (headers or {}))


async def test_a_task_gets_its_result_on_any_route(api, book):
    text = f"{REFUND}: 100% + a&b=c"
    result = (await post(api, {"text": text, "metadata": {"n": 2**53 + 1}})).json()
    assert (result["status"], result["text"], result["route"]) == ("completed", text, "default")
    assert result["metadata"] == {"n": 2**53 + 1}
    assert (await api.get(f"/api/tasks/{result['task_id']}")).json() == result
    await book.add_route("secret", trust_domain="secret")
    reply = await post(api, b"\xef\xbb\xbf" + json.dumps({"text": text}).encode(), "?route=secret")
    assert (reply.status_code, reply.json()["status"]) == (200, "unroutable")


@pytest.mark.parametrize("task_id", [None, "a/b c?d#é%41\n", ".."])
async def test_an_open_task_is_fetched_later(api, agent, task_id):
    agent.script = keep_working
    accepted = await post(api, {"text": REFUND, "id": task_id}, headers=ASYNC)
    location = accepted.headers["Location"]
    for reply in (accepted, await api.get(location)):
        assert reply.status_code == 202 and reply.json() == accepted.json()
    (remote_id,) = await eventually(lambda: list(agent.tasks))
    waiting = asyncio.create_task(api.get(location, headers={"Prefer": "wait=50"}))
    agent.finish(remote_id, "Refunded")
    assert (result := (await waiting).json())["text"] == "Refunded"
    assert result["task_id"] == (task_id or accepted.json()["task_id"])


async def test_a_resend_runs_once_and_another_use_of_the_id_is_refused(api, agent):
    task = {"text": REFUND, "id": "ticket-7"}
    assert (await post(api, task)).json() == (await post(api, task)).json()
    for headers in ({}, ASYNC):
        reply = await post(api, task | {"text": "Refund it twice"}, headers=headers)
        assert (reply.status_code, reply.json()["error"]["code"]) == (409, "id_conflict")
    assert len(agent.sends) == 1


async def test_bad_input_has_the_cause_of_an_invalid_result(api, book, bus, agent):
    for number, (fields, route, status) in enumerate(
        [
            (',"txet":"a"}', "default", 400),
            (',"text":5}', "default", 400),
            (',"text":"a","text":"b"}', "default", 400),
            (",", "default", 400),
            (',"text":"a"}', "nowhere", 404),
        ]
    ):
        body = f'{{"id":"bad-{number}"{fields}'.encode()
        replies = [
            await post(api, body, f"?route={route}", path=p) for p in ("/api/tasks", "/api/route")
        ]
        await bus.publish(bus.names.tasks(route), body)
        error = (await book.result(f"bad-{number}")).error
        for reply in replies:
            assert reply.status_code == status
            assert reply.json()["error"] == {"code": error.code, "message": error.message}
    for query in ("?rout=secret", "?route=a.>", "?route=", "?route=default&route=secret"):
        assert (await post(api, {"text": REFUND}, query)).status_code == 400
    assert (await post(api, {"text": "x" * MIB})).status_code == 400
    assert (await post(api, {"text": "x" * 2 * MIB})).status_code == 413
    assert (await api.get("/api/tasks/never-sent")).status_code == 404
    assert not agent.sends


@pytest.mark.parametrize(
    ("method", "path"), [("POST", "/api/tasks/"), ("POST", "/api/task"), ("GET", "/api/route")]
)
async def test_a_wrong_path_or_method_is_told_the_operations(web, method, path):
    reply = await web.request(method, path)
    assert reply.status_code == 404
    assert "use POST /api/tasks, GET /api/tasks/ID" in reply.json()["error"]["message"]


async def test_a_page_of_another_site_cannot_send_a_task(api, agent):
    for headers in ({"Origin": "http://other.test"}, {"Sec-Fetch-Site": "cross-site"}):
        assert (await post(api, {"text": REFUND}, headers=headers)).status_code == 403
    assert not agent.sends


async def test_a_preview_sends_and_logs_nothing(api, book, agent):
    decision = (await post(api, {"text": REFUND}, path="/api/route")).json()
    assert decision["selected_agent"] == "billing"
    assert (await book.status()).decisions == 0 and not agent.sends


async def test_a_task_is_found_while_no_coordinator_runs(nats_url, namespace, tmp_path):
    async with open_system(NatsSettings(nats_url, namespace), tmp_path / "keys") as system:
        await system.ready()
    async with http_service(nats_url, namespace) as api:
        accepted = await post(api, {"text": REFUND, "id": "early"}, headers={"Prefer": "wait=1"})
        assert accepted.status_code == (await api.get("/api/tasks/early")).status_code == 202

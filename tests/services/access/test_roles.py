"""Every role against every operation, through NATS, the HTTP API and the A2A gateway."""

import asyncio
import json
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass
from functools import partial

import nats
import pytest

import routebook
from routebook.replay.history import history
from routebook.replay.sources import LiveLog
from routebook.schemas.access import load_access
from routebook.schemas.control import Apply
from routebook.schemas.rules import Route
from routebook.schemas.subjects import Names
from routebook.services.access.accounts import local_accounts
from routebook.services.local_server import local_server
from routebook.services.web.address import HttpSettings
from routebook.services.web.host import Host
from tests.services.access.attempts import check_cannot_write
from tests.services.web.gateway.calling import Caller, message, state_of
from tests.support.scripted_agent import ScriptedAgent, hang, replying
from tests.support.system import agents_toml
from tests.support.waiting import eventually

ROLES = {
    "support": "producer",
    "sales": "producer",
    "rita": "reader",
    "vera": "reviewer",
    "audrey": "auditor",
    "olga": "operator",
}
PRODUCERS = {"support", "sales"}
SENDERS = {*PRODUCERS, "olga"}
READERS = set(ROLES) - PRODUCERS
TASK = {"text": "Refund me", "agent": "worker"}


@pytest.fixture
def namespace():
    return "routebook"


@pytest.fixture
def access(tmp_path, monkeypatch):
    tables = []
    for name, role in ROLES.items():
        monkeypatch.setenv(f"{name}_SECRET", f"{name} secret")
        routes = 'routes = ["default"]\n' * (name == "support")
        tables.append(f'[users.{name}]\nrole = "{role}"\nsecret_env = "{name}_SECRET"\n{routes}')
    (tmp_path / "access.toml").write_text("".join(tables))
    return load_access(tmp_path / "access.toml")


@pytest.fixture
def nats_url(tmp_path, access, home):
    accounts = partial(local_accounts, Names(), access=access)
    with local_server(tmp_path / "data", sync=False, accounts=accounts) as server:
        yield server.url


@dataclass
class Company:
    owner: routebook.Client
    agent: ScriptedAgent
    books: dict[str, routebook.Client]
    http: dict[str, Caller]


@pytest.fixture
async def company(start_system, nats_url, access):
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        agent = await enter(ScriptedAgent("worker", streaming=True))
        host = Host(HttpSettings(users=tuple(access.users.values())))
        toml = agents_toml({"worker": agent.url}) + "concurrency = 1\n[routes.urgent]\n"
        company = Company(await start_system(toml, http=host), agent, {}, {})
        for name in ROLES:
            secret = f"{name} secret"
            company.books[name] = await enter(
                routebook.connect(nats_url, user=name, password=secret)
            )
            bearer = {"Authorization": f"Bearer {secret}"}
            company.http[name] = await enter(Caller(host.url, headers=bearer))
        yield company


async def first_of(feed):
    async with aclosing(feed):
        return await anext(feed)


THROUGH_NATS = {
    "send": (SENDERS, lambda book: book.publish(TASK)),
    "send on another route": ({"sales", "olga"}, lambda book: book.publish(TASK, route="urgent")),
    "follow Results": (READERS, lambda book: first_of(book.results())),
    "follow Decisions": (READERS, lambda book: first_of(book.decisions("durable"))),
    "status": (READERS, lambda book: book.status()),
    "cancel": (SENDERS, lambda book: book.cancel("done")),
    "ask what a task waits for": (set(ROLES), lambda book: book.waiting_for("done")),
    "list held tasks": ({"vera", "olga"}, lambda book: book.review()),
    "explain": ({"audrey", "olga"}, lambda book: book.explain("done")),
    "read a task": ({"audrey", "olga"}, lambda book: book._bus.get("ROUTEBOOK_TASKS", 1)),
    "read notes": ({"audrey", "olga"}, lambda book: book._bus.get("ROUTEBOOK_NOTES", 1)),
    "feedback": ({"vera", "olga"}, lambda book: book.feedback("done", "worker")),
    "resume": ({"olga"}, lambda book: book.resume("worker")),
    "apply": ({"olga"}, lambda book: book.add_route("new")),
    "erase": ({"olga"}, lambda book: book.erase("done")),
}


async def test_each_role_through_nats(company, nats_url):
    for name in SENDERS:
        await company.books[name].ask(TASK, id="done")
    for operation, (allowed, call) in THROUGH_NATS.items():
        could = set()
        for name, book in company.books.items():
            try:
                await call(book)
                could.add(name)
            except routebook.Refused as error:
                assert " may " in str(error)
        assert could == allowed, operation
    with pytest.raises(nats.errors.Error, match="Authorization"):
        await nats.connect(nats_url, allow_reconnect=False)


async def test_each_role_through_http(company):
    rpc = {"jsonrpc": "2.0", "id": 1, "method": "GetTask", "params": {"id": "none"}}
    for method, path, body, allowed in [
        ("POST", "/api/tasks", TASK, SENDERS),
        ("POST", "/api/tasks?route=urgent", TASK, {"sales", "olga"}),
        ("POST", "/api/route", TASK, {"olga"}),
        ("POST", "/", rpc, SENDERS),
        ("GET", "/.well-known/agent-card.json", None, SENDERS),
        ("GET", "/routes/urgent/.well-known/agent-card.json", None, {"sales", "olga"}),
        ("GET", "/metrics", None, READERS),
        ("GET", "/agents", None, {"audrey", "olga"}),
    ]:
        for name, http in company.http.items():
            response = await http.request(method, path, json=body)
            assert response.status_code == (200 if name in allowed else 403), (path, name)
        for token in ("", "Bearer wrong"):
            response = await http.request(method, path, json=body, headers={"Authorization": token})
            assert response.status_code == 401


async def test_only_services_write(company):
    await company.books["support"].ask(TASK)
    for book in company.books.values():
        await check_cannot_write(book._bus, company.owner._bus)


async def test_producers_have_their_own_ids_results_and_conversations(company):
    support, sales, reader = (company.books[name] for name in ("support", "sales", "rita"))
    ticket = {"id": "ticket 7", "agent": "worker", "conversation": "c"}
    heard = await sales._bus.connection.subscribe(">")
    first = await support.ask("for support", **ticket)
    await support.ask(TASK, id="x")
    await sales._bus.connection.flush()
    assert heard.pending_msgs == 0
    with pytest.raises(routebook.NotFound):
        await sales.cancel("@support::ticket 7")
    for at in (1, "routebook.results.*", "routebook.results.>", ">", "*.results.support~x"):
        with pytest.raises(routebook.Refused):
            await sales._bus.get("ROUTEBOOK_RESULTS", at)
    assert not await sales._bus.get("ROUTEBOOK_RESULTS", "routebook.results.support~x")
    for task_id in ("ticket 7", "@support::ticket 7"):
        assert (await company.http["sales"].get(f"/api/tasks/{task_id}")).status_code == 404

    second = await sales.ask("for sales", **ticket)
    assert (first.task_id, first.producer, first.text) == ("ticket 7", "support", "for support")
    assert (second.task_id, second.producer, second.text) == ("ticket 7", "sales", "for sales")
    assert first.remote.context_id != second.remote.context_id
    assert (await support.result("ticket 7")).text == "for support"
    assert (await company.http["sales"].get("/api/tasks/ticket 7")).json()["text"] == "for sales"
    assert (await reader.result("@sales::ticket 7")).text == "for sales"
    decision = await first_of(reader.decisions(since=first.received_at))
    assert (decision.task_id, decision.producer) == ("ticket 7", "support")

    operator = company.books["olga"]
    with pytest.raises(routebook.InvalidInput, match="@support::ticket 7, @sales::ticket 7"):
        await operator.erase("ticket 7")
    assert (await operator.erase(conversation="@sales::c")).task_ids == ["@sales::ticket 7"]
    assert (await sales.result("ticket 7")).status == "erased"
    assert (await support.result("ticket 7")).text == "for support"
    assert (await company.books["audrey"].replay()).ok


async def test_a_producer_alone_hears_its_progress_and_gets_its_large_result(company):
    company.agent.script = lambda call: call.stream(
        [call.status("working", "Looking"), call.chunk("x" * 2**21), call.status("completed")]
    )
    support, sales = company.books["support"], company.books["sales"]
    own, other = [
        await b._bus.connection.subscribe("routebook.progress.*") for b in (support, sales)
    ]
    stored = await support._bus.connection.subscribe("routebook.stored.big")
    result = await support.ask(TASK, id="big")
    assert result.text == "x" * 2**21
    assert json.loads((await own.next_msg(30)).data)["task_id"] == "big"
    assert json.loads((await stored.next_msg(30)).data)["task_id"] == "big"
    assert other.pending_msgs == 0
    for sequence in range(1, 8):
        assert await sales._bus.get("OBJ_ROUTEBOOK_BODIES", sequence) is None


async def test_gateway_callers_cannot_reach_each_others_tasks(company):
    support, sales = company.http["support"], company.http["sales"]
    company.agent.script = hang
    task = await support.ask(message(), wait=False, metadata={"routebook": {"agent": "worker"}})
    for method in ("GetTask", "CancelTask"):
        assert (await sales.rpc(method, id=task["id"]))["error"]["code"] == -32001
    assert state_of((await support.rpc("GetTask", id=task["id"]))["result"]) != "canceled"
    assert (await company.owner.explain(f"@support::{task['id']}")).producer == "support"
    await company.owner.cancel(task["id"])


async def test_the_log_names_who_asked_and_nobody_claims_another_name(company):
    support, operator, auditor = (company.books[name] for name in ("support", "olga", "audrey"))
    await support.ask(TASK, id="by-nats")
    await company.http["sales"].post("/api/tasks", json=TASK | {"id": "@support::by-http"})
    await operator.ask(TASK, id="by-operator")
    await operator.feedback("by-nats", "worker")
    await operator.remove_agent("worker", by="somebody else")

    explained = await auditor.explain("by-nats")
    assert explained.producer == "support"
    assert any("olga" in step.what for step in explained.timeline)
    assert (await auditor.explain("@sales::@support::by-http")).producer == "sales"
    assert (await auditor.explain("by-operator")).producer == "olga"
    found = await history(LiveLog(auditor._bus))
    assert (found.revisions[-1].by, found.revisions[-1].authenticated) == ("olga", True)
    assert [(call.caller, call.verb, call.task_id) for call in found.requests] == [
        ("olga", "feedback", "@support::by-nats")
    ]


async def test_an_operators_retry_stays_the_producers_and_is_erased_with_it(company):
    support, operator = company.books["support"], company.books["olga"]
    await support.ask(TASK, id="first")
    retry = await operator.retry("first")
    assert (await support.result(retry.removeprefix("@support::"))).status == "completed"
    assert (told := await operator.explain(retry)).producer == "olga"
    assert [each.task_id for each in told.related.retries] == ["@support::first", retry]
    assert (await operator.erase("first")).task_ids == ["@support::first", retry]


async def test_a_producer_may_use_any_id(company):
    support = company.books["support"]
    for task_id in ("é" * 200, "@sales::" + "x" * 192, "a.b >"):
        assert (await support.ask(TASK, id=task_id)).task_id == task_id
        assert (await support.result(task_id)).status == "completed"
    await support._bus.publish("routebook.tasks", b'{"id": "bad"}')
    assert (await support.result("bad")).status == "invalid"


async def test_an_operators_request_may_be_larger_than_one_message(company):
    routes = tuple(Route(f"r{number}", description="x" * 400_000) for number in range(3))
    assert len((await company.books["olga"].apply(Apply(routes=routes))).changes) == 3


async def test_a_flood_does_not_starve_another_producer(company):
    support, sales = company.books["support"], company.books["sales"]
    await company.owner.pause("worker")
    await asyncio.gather(*(support.publish("flood", agent="worker") for _ in range(200)))
    task_id = await sales.publish("just one", agent="worker")

    async def all_wait():
        return (await company.owner.agents())[0].queued == 201

    await eventually(all_wait)
    await company.owner.resume("worker")
    await sales.result(task_id)
    assert company.agent.texts.index("just one") < 3
    await company.owner.pause("worker")


async def test_a_producer_lists_only_its_own_gateway_tasks(company):
    support, sales = company.http["support"], company.http["sales"]
    company.agent.script = replying(lambda call: call.task("input_required", said="Which?"))
    sent, pinned = message(messageId="1", contextId="c"), {"routebook": {"agent": "worker"}}
    tasks = {caller: await caller.ask(sent, metadata=pinned) for caller in (support, sales)}
    assert state_of((await sales.rpc("CancelTask", id=tasks[sales]["id"]))["result"]) == "canceled"
    for caller, state in ((support, "input_required"), (sales, "canceled")):
        for params in ({}, {"contextId": "c"}, {"status": f"TASK_STATE_{state.upper()}"}):
            (task,) = (await caller.rpc("ListTasks", **params))["result"]["tasks"]
            assert (task["id"], state_of(task)) == (tasks[caller]["id"], state)
    barred = {"json": {"message": message()}, "headers": {"A2A-Version": "1.0"}}
    assert (await support.post("/routes/urgent/message:send", **barred)).status_code == 403


async def test_only_a_reviewer_or_an_operator_decides_a_held_task(company):
    await company.owner.add_agent("worker", approval=True)
    support, http = company.books["support"], company.http["support"]
    for task_id in ("yes", "no"):
        await support.publish(TASK, id=task_id)

    async def both_held():
        return (await company.books["vera"].review()).total == 2

    await eventually(both_held)
    assert (await support.waiting_for("yes")).cause == "reviewer"
    with pytest.raises(routebook.NotFound):
        await company.books["sales"].waiting_for("yes")
    reply = await http.get("/api/tasks/yes")
    assert (reply.status_code, reply.json()["held"]) == (202, "approval")
    for name in set(ROLES) - {"vera", "olga"}:
        for decide in (company.books[name].approve, company.books[name].deny):
            with pytest.raises(routebook.Refused, match=" may "):
                await decide("yes")
    await company.books["vera"].approve("yes", by="olga")
    await company.books["olga"].deny("no")
    assert [(await support.result(each)).status for each in ("yes", "no")] == [
        "completed",
        "denied",
    ]
    assert (await company.owner.status()).reviews == {"vera": 1, "olga": 1}
    metrics = (await company.http["olga"].get("/metrics")).text
    assert 'routebook_reviews_total{outcome="approved",reviewer="vera"} 1' in metrics


async def test_the_console_shows_a_reviewer_only_what_it_reviews(company):
    owner, vera = company.owner, company.http["vera"]
    await company.books["support"].ask(TASK | {"text": "A private matter"}, id="plain")
    await owner.add_agent("worker", approval=True)
    await company.books["support"].publish(TASK, id="held")

    async def is_queued():
        return TASK["text"] in (await vera.get("/", follow_redirects=True)).text

    await eventually(is_queued)
    for task_id, status in (("held", 200), ("plain", 403), ("none", 403)):
        response = await vera.get("/task", params={"id": f"@support::{task_id}"})
        assert (response.status_code, "private matter" in response.text) == (status, False)
    for path in ("/traffic?q=private", "/quality", "/agent?name=worker"):
        assert (await vera.get(path)).status_code == 403
    form = {"id": "@support::held", "verb": "approve", "agent": "worker"}
    statuses = {
        name: (await company.http[name].post("/act", data=form)).status_code
        for name in ("support", "rita", "audrey", "vera")
    }
    assert statuses == {"support": 403, "rita": 403, "audrey": 403, "vera": 200}
    await company.books["support"].result("held")
    assert (await vera.post("/act", data=form | {"verb": "feedback"})).status_code == 200
    other = form | {"verb": "feedback", "id": "@support::plain"}
    assert (await vera.post("/act", data=other)).status_code == 403
    steps = [step.what for step in (await owner.explain("@support::held")).timeline]
    assert {"Approved for worker by vera", "The feedback request came from vera"} <= set(steps)
    for producer, count in (("support", 2), ("sales", 0)):
        page = await company.http["olga"].get("/", params={"producer": producer})
        assert page.text.count("data-row") == count

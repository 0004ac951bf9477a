"""Control requests and heartbeats, as a client in another language might write them."""

import msgspec
import pytest

from routebook.broker.requests import call
from routebook.routing.state import encode_state
from routebook.schemas.errors import InvalidInput, Refused
from routebook.schemas.events import DispatcherJoined, Revised
from routebook.schemas.limits import KIB
from routebook.store.states import load_state
from tests.support.rig import REFUND
from tests.support.waiting import eventually

HUGE = 10**30


async def ask(rig, verb, body):
    return await rig.unless_it_dies(call(rig.bus, rig.names.control(verb), body, dict, 30))


def agent(rig, name="other", **fields):
    return {"name": name, "uri": f"test://{name}", "url": rig.agent.url, **fields}


async def test_a_revision_with_odd_values_is_refused_whole(running):
    long_skill = {"skills": [{"id": "x" * 501}]}
    agents = [
        [agent(running, concurrency=0)],
        [agent(running, concurrency=HUGE)],
        [agent(running, timeout_ms=-1)],
        [agent(running, uri="u" * 501)],
        [agent(running, url="http://[")],
        [agent(running, url="http://127.0.0.1:port")],
        [agent(running, card=long_skill)],
        [agent(running, card={"description": "x" * 513 * KIB})],
        [agent(running, examples=["x" * 449 * KIB], card={})],
        [agent(running, access={"token_env": "X" * 65 * KIB})],
        [agent(running, "?")],
        [agent(running, "a\nb")],
        [agent(running), agent(running, uri="test://twin")],
    ]
    routes = [
        {"weights": {"cost_fit": -1}},
        {"weights": {"cost_fit": HUGE}},
        {"strategy": "a b"},
        {"strategy": "a\n"},
        {"strategy": "s" * 5000},
        {"max_wait_ms": HUGE},
        {"max_attempts": 0},
        {"tiebreaker": {"model": "m" * 501}},
        {"tiebreaker": {"base_url": "http://["}},
        {"description": "x" * 449 * KIB},
    ]
    rules = [{"version": 3}, {"scores_listed": 0}, {"history_kept": 20_000}, {"floor": -HUGE}]
    for body in [
        *({"agents": some} for some in agents),
        *({"routes": [{"name": "default", **route}]} for route in routes),
        *({"rules": rule, "agents": [agent(running)]} for rule in rules),
        {"storage": {"max_bytes": HUGE}},
        {"storage": {"replicas": 0}},
        {"message": "x" * 2001},
    ]:
        with pytest.raises(InvalidInput):
            await ask(running, "apply", body)
    await running.still_works()
    assert len(await running.events(Revised)) == 1


async def test_credentials_that_cannot_be_read_are_an_agents_problem(running, monkeypatch):
    monkeypatch.setenv("SECRET", "s")
    oauth = {"token_url": "http://127.0.0.1:port", "client_id": "c", "client_secret_env": "SECRET"}
    for access in ({"token_file": "a\x00b"}, {"oauth": oauth}):
        applied = await ask(running, "apply", {"agents": [agent(running, access=access)]})
        assert "malformed" in applied["unread_cards"]["other"]
    await running.still_works()


async def test_a_request_that_is_no_request_is_answered(running):
    for verb in ("apply", "cancel", "feedback", "erase", "pause", "status", "preview", "keys"):
        for body in (b"[" * 100_000, b'{"task_id":"\\ud800"}', b"\xff", b"null", b'{"task":1}'):
            reply = await running.bus.request(running.names.control(verb), body)
            assert msgspec.json.decode(reply)["error"]["code"] == "invalid"
    await running.still_works()


async def test_a_fault_in_a_verb_fails_only_that_request(running, monkeypatch):
    async def faulty(*_, **__):
        raise ZeroDivisionError

    await running.book.ask(REFUND, id="done")
    monkeypatch.setattr("routebook.services.coordinator.control.verbs.read_result", faulty)
    with pytest.raises(Refused, match="internal error"):
        await ask(running, "feedback", {"task_id": "done", "agent": "billing"})
    await running.still_works()


async def test_odd_heartbeats_do_not_reach_the_log(running):
    for name, capacity in [("a b", 1), ("", 1), ("x" * 900_000, 1), ("big", HUGE), ("less", -1)]:
        heartbeat = {"dispatcher": name, "capacity": capacity, "phase": "joining"}
        await running.bus.tell(running.names.heartbeats, msgspec.json.encode(heartbeat))
    await running.bus.tell(running.names.heartbeats, b'{"x":' + b"[" * 100_000)
    await running.still_works()
    assert len(await running.events(DispatcherJoined)) == 1
    assert encode_state(await load_state(running.bus))


async def test_orders_for_many_agents_with_long_addresses_are_split(rig):
    await rig.coordinator()
    offers = [
        {"url": f"/?{number}={'x' * 4000}", "binding": "JSONRPC", "version": "1.0"}
        for number in range(8)
    ]
    names = [f"agent-{number}" for number in range(48)]
    agents = [agent(rig, name, card={"interfaces": offers}, card_file="card") for name in names]
    await call(rig.bus, rig.names.control("apply"), {"agents": agents}, dict, 30)
    task_ids = [await rig.book.publish(REFUND, agent=name) for name in names]

    async def all_queued():
        return (await rig.book.status()).decisions == len(names)

    await eventually(all_queued)
    await rig.dispatcher()
    for task_id in task_ids:
        assert (await rig.book.result(task_id, timeout=60)).status == "completed"


async def test_teaching_stops_at_the_limit(running, monkeypatch):
    monkeypatch.setattr("routebook.schemas.limits.TAUGHT_EXAMPLES", 1)
    first, second = [(await running.book.ask(REFUND)).task_id for _ in range(2)]
    for _ in range(2):
        assert (await running.book.feedback(first, "billing", teach=True)).taught
    with pytest.raises(Refused, match="limit"):
        await running.book.feedback(second, "billing", teach=True)
    await running.book.erase(first)
    assert (await running.book.feedback(second, "billing", teach=True)).taught

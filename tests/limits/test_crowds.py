"""What piles up has a limit, and a noisy route holds up no other."""

import asyncio

import msgspec
import pytest
from msgspec.structs import replace

from routebook import CoordinatorStrategy, StrategyServer
from routebook.routing.fold import fold
from routebook.schemas.choices import Request
from routebook.schemas.events import Decided, Finished, Received
from routebook.schemas.messages import Remote
from routebook.schemas.rules import Rules
from routebook.services.coordinator.inputs.matchers import Matchers
from tests.limits.conftest import start
from tests.routing.worlds import world
from tests.support.rig import REFUND
from tests.support.waiting import eventually


async def publish_many(rig, count, route="default", **fields):
    data = msgspec.json.encode({"text": REFUND, **fields})
    replies = [await rig.bus.send(rig.names.tasks(route), data, timeout_s=60) for _ in range(count)]
    for reply in replies:
        rig.bus.acknowledged(await reply)


@pytest.mark.parametrize("quiet", ["route", "producer"])
async def test_a_quiet_route_overtakes_a_noisy_ones_backlog(rig, monkeypatch, quiet):
    match, batches = Matchers.match, asyncio.Semaphore(0)

    async def match_when_told(*arguments):
        await batches.acquire()
        return await match(*arguments)

    monkeypatch.setattr(Matchers, "match", match_when_told)
    monkeypatch.setattr("routebook.services.coordinator.inputs.observers._MATCH_BACKLOG", 10)
    await start(rig, "[routes.quiet]")
    await publish_many(rig, 3000)
    if quiet == "route":
        task_id = await rig.book.publish(REFUND, route="quiet")
    else:  # on the subject that its account would give the task
        task_id, task = "@quiet::t", msgspec.json.encode({"id": "t", "text": REFUND})
        await rig.book._bus.publish(rig.names.tasks("default.from.quiet"), task)

    async def all_are_read():
        return (await rig.book.status()).unread_tasks == 0

    await eventually(all_are_read)
    for _ in range(2):  # the batch that was under way, and the next
        batches.release()
    assert (await rig.book.result(task_id, timeout=60)).status == "completed"
    assert (await rig.book.status()).decisions <= 128


async def test_a_stuck_strategy_has_a_line_of_limited_length(rig, monkeypatch):
    asked, go_on = [], asyncio.Event()

    class Stuck(CoordinatorStrategy):
        async def score(self, task, candidates, weights, context):
            asked.append(task.id)
            await go_on.wait()
            return await super().score(task, candidates, weights, context)

    async def decided():
        return [event for event in await rig.events(Decided) if event.route == "stuck"]

    monkeypatch.setattr("routebook.services.coordinator.inputs.consultations.AWAITING_ADVICE", 100)
    await start(rig, '[routes.stuck]\nstrategy = "stuck"\nstrategy_timeout = "1m"')
    server = StrategyServer(rig.settings.url, namespace=rig.names.namespace)
    server.register("stuck", Stuck())
    async with server:
        await publish_many(rig, 64, "stuck")
        await eventually(lambda: len(asked) == 64)
        await publish_many(rig, 105, "stuck")
        await rig.still_works()
        await eventually(decided)
        go_on.set()

        async def all_decided():
            return len(events := await decided()) == 169 and events

        causes = [event.choice.cause for event in await eventually(all_decided)]
    assert (causes.count("busy"), causes.count(None)) == (5, 164)


async def test_a_conversation_takes_only_so_many_open_turns(running, monkeypatch):
    monkeypatch.setattr("routebook.routing.machine.OPEN_TURNS", 2)
    await running.book.pause("billing")
    turns = [await running.book.publish(REFUND, conversation="c") for _ in range(3)]
    refused = await running.book.result(turns.pop(), timeout=60)
    assert (refused.status, refused.error.code) == ("undeliverable", "conversation_full")
    await running.book.resume("billing")
    for task_id in turns:
        assert (await running.book.result(task_id, timeout=60)).status == "completed"


def test_the_longest_idle_conversations_are_forgotten_and_questions_last():
    state = world(rules=replace(Rules(), conversations_kept=100))
    fold(state, Received(0, "open", 1, "", Request(conversation="open")))
    for number in range(1000):
        name, status = str(number), "completed" if number else "input_required"
        fold(state, Received(number, name, number + 2, "", Request(conversation=name)))
        fold(state, Finished(number, name, number, "", status, Remote("task", "context")))
        assert len(state.conversations) <= 130  # a quarter more, and those in use
    assert {"open", "0", *map(str, range(901, 1000))} <= state.conversations.keys()

"""Nothing leaves the leader on the strength of an event that is not in the log yet."""

import asyncio

import pytest

from routebook import CoordinatorStrategy, NotFound, StrategyServer
from routebook.services.coordinator.leader import Leader
from routebook.store.writer import Appender
from tests.support.llm import pick
from tests.support.rig import REFUND
from tests.support.waiting import eventually


async def test_while_an_append_hangs_nobody_hears_of_its_events(rig, llm, monkeypatch):
    advised, committing, may_append = [], set(), asyncio.Event()
    append, committed = Appender.append, Leader.committed

    class Watcher(CoordinatorStrategy):
        async def discover(self, task, *_):
            advised.append(task.id)

    async def held_append(self, *arguments):
        await may_append.wait()
        await append(self, *arguments)

    async def noted_committed(self):
        committing.add(asyncio.current_task())
        await committed(self)

    await rig.coordinator(
        '[routes.advised]\nstrategy = "s"\nstrategy_timeout = "1m"\n'
        f'[routes.asked]\nmin_confidence = 1.0\ntiebreaker.base_url = "{llm.url}"\n'
        'tiebreaker.timeout = "1m"\n'
    )
    await rig.dispatcher()
    llm.anthropic.text = pick("routebook://billing")
    server = StrategyServer(rig.settings.url, namespace=rig.names.namespace)
    server.register("s", Watcher())
    monkeypatch.setattr(Appender, "append", held_append)
    monkeypatch.setattr(Leader, "committed", noted_committed)

    async with server:
        routes = ("default", "advised", "asked")
        tasks = asyncio.gather(*(rig.book.ask(REFUND, route=route) for route in routes))
        await eventually(lambda: len(committing) >= 2)  # the strategy's turn, and the LLM's
        paused = asyncio.create_task(rig.book.pause("nobody"))
        await eventually(lambda: len(committing) >= 3)
        assert (advised, llm.anthropic.requests, rig.agent.sends) == ([], [], [])
        assert not paused.done() and not await rig.messages(rig.names.decision_stream)

        may_append.set()
        assert [result.status for result in await tasks] == ["completed"] * 3
    with pytest.raises(NotFound):
        await paused
    assert (len(advised), len(llm.anthropic.requests)) == (1, 1)

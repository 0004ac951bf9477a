"""All the answers in a process share one memory budget."""

import asyncio

import pytest

from routebook.agents import memory
from routebook.agents.answers import AgentAnswer
from routebook.agents.errors import Failure
from routebook.agents.memory import MemoryBudget
from routebook.schemas import limits
from tests.agents.calling import send

MB = 1_000_000


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(limits, "RESULT_BYTES", 2 * MB)
    monkeypatch.setattr(limits, "ANSWERS_BYTES", MB)


async def test_endless_streams_stay_in_the_budget_and_large_answers_arrive(client_for, start_agent):
    answers, sizes = {}, []

    async def events(call):
        yield call.status("working")
        for _ in range(30 if call.text == "large" else 10**9):
            sizes.append(sum(answer.size for answer in answers.values()))
            yield call.chunk("x" * 50_000, append=True)
            await asyncio.sleep(0)
        yield call.status("completed")

    async def outcome(text):
        answers[asyncio.current_task()] = answer = AgentAnswer("m")
        try:
            return len((await send(client, text, answer=answer)).text)
        except Failure as failure:
            return failure.code
        finally:
            del answers[asyncio.current_task()]

    agent = await start_agent(lambda call: call.stream(events(call)))
    client = client_for(agent.url, streaming=True)
    outcomes = await asyncio.gather(*map(outcome, ["endless"] * 6 + ["large"] * 4))
    assert outcomes == ["answer_too_large"] * 6 + [1_500_000] * 4
    assert max(sizes) < 2 * limits.ANSWERS_BYTES + limits.RESULT_BYTES


async def test_a_small_answer_never_waits_and_a_large_one_waits_its_turn():
    budget, done = MemoryBudget(), asyncio.Event()

    async def hold(size):
        await budget.reserve(size)
        await done.wait()

    holder = asyncio.create_task(hold(2 * MB))
    large, small = (asyncio.create_task(budget.reserve(size)) for size in (2 * MB, MB // 10))
    await small
    assert not large.done()
    done.set()
    await asyncio.gather(holder, large)


async def test_a_stalled_large_answer_loses_its_turn(monkeypatch):
    monkeypatch.setattr(memory, "_TURN_S", 0.01)
    budget = MemoryBudget()

    async def stall():
        await budget.reserve(MB + 1)
        await asyncio.Event().wait()

    stalled = asyncio.create_task(stall())
    await asyncio.wait_for(asyncio.create_task(budget.reserve(2 * MB)), 10)
    stalled.cancel()

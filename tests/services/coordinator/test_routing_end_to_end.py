"""Routing as a user meets it: the client, a coordinator, a dispatcher and A2A agents."""

import asyncio
import json
from contextlib import AsyncExitStack, aclosing
from typing import get_args

import pytest

from routebook import AgentCandidate, CoordinatorStrategy, Decision, StrategyServer
from routebook.schemas.messages import Method
from tests.support.llm import pick
from tests.support.scripted_agent import ScriptedAgent, in_turn, replying
from tests.support.waiting import eventually

REFUNDS = {
    "id": "refunds",
    "name": "Refunds",
    "description": "Refunds charges and explains invoices",
    "tags": ["support", "billing"],
    "examples": ["I was charged twice", "Refund my invoice"],
}
CRASHES = {
    "id": "crashes",
    "name": "Crashes",
    "description": "Diagnoses app crashes and error messages",
    "tags": ["support"],
    "examples": ["The app crashes on start", "I get an error message"],
}
REFUND, CRASH, WINE = "Refund my invoice, please", "The app crashes with an error", "Which wine?"


@pytest.fixture
async def book(start_system):
    return await start_system()


@pytest.fixture
async def hire(book):
    """Starts an agent and registers it."""
    async with AsyncExitStack() as stack:

        async def hire(name, *skills, **options):
            agent = await stack.enter_async_context(ScriptedAgent(name, skills=skills))
            await book.add_agent(name, agent.url, **options)
            return agent

        yield hire


@pytest.fixture
def server(nats_url, namespace):
    return StrategyServer(nats_url, namespace=namespace)


async def decision_for(book, text, **fields):
    """The Decision of a task that has run to its end."""
    result = await book.ask(text, timeout=60, **fields)
    async with aclosing(book.decisions()) as decisions:
        return await anext(d async for d in decisions if d.task_id == result.task_id)


async def test_required_skills_and_trust_domain(book, hire):
    await hire("inside", REFUNDS, trust_domain="internal")
    await hire("outside", REFUNDS, trust_domain="partner", cost_class="low")
    await hire("technical", CRASHES, trust_domain="internal")
    await book.add_route(
        "route",
        description="Route support ticket to best agent",
        required_skills=["support", "billing"],
        trust_domain="internal",
    )
    decision = await decision_for(book, "Hello", route="route")
    assert (decision.selected_agent, decision.method) == ("inside", "structured")
    assert decision.rejected == [
        {"uri": "routebook://outside", "reason": "trust_domain"},
        {"uri": "routebook://technical", "reason": "missing_skill"},
    ]


async def test_weights(book, hire):
    await hire("cheap", "inference", cost_class="low")
    await hire("fast", "inference", cost_class="high", latency_class="low")
    weights = {"latency_fit": 3.0, "cost_fit": 0.5}
    await book.add_route("urgent", required_skills=["inference"], weights=weights)
    assert (await book.ask("Hello", required_skills=["inference"])).agent == "cheap"
    assert (await book.ask("Hello", route="urgent")).agent == "fast"


async def test_reasoning_modes(book, hire):
    skill, modes = "task-decomposition", ["plan-and-execute", "react"]
    await hire("planner", skill, uri="jamjet://org/planner", reasoning_modes=modes)
    await hire("doer", skill)
    context = {"preferred_reasoning_modes": ["plan-and-execute"]}
    decision = await decision_for(book, "Hello", required_skills=[skill], context=context)
    assert decision.selected_uri == "jamjet://org/planner"
    assert [score.capability_fit for score in decision.scores] == [1.0, 0.8]


async def test_the_tiebreaker_decides_and_a_slow_one_holds_up_only_its_own_task(llm, book, hire):
    await hire("a", "research", cost_class="low")
    await hire("b", "research")
    tiebreaker = {"model": "claude-sonnet-4-6", "threshold": 0.1, "base_url": llm.url}
    await book.add_route(
        "route", required_skills=["research"], tiebreaker=tiebreaker | {"timeout": "1m"}
    )
    llm.anthropic.text = pick("routebook://b", "It breaks research down best.")
    llm.anthropic.hold = asyncio.Event()
    tied = asyncio.create_task(decision_for(book, "Survey the field", route="route"))
    assert (await book.ask("Hello", agent="a")).status == "completed"
    assert not tied.done()
    llm.anthropic.hold.set()
    decision = await tied
    assert (decision.selected_uri, decision.method) == ("routebook://b", "llm_tiebreaker")
    assert decision.reasoning == "It breaks research down best."
    assert decision.rejected == [{"uri": "routebook://a", "reason": "tiebreak"}]
    assert decision.tiebreaker_tokens == {"input": 150, "output": 30}


async def test_a_strategy_with_all_three_stages(book, hire, server):
    class MyStrategy(CoordinatorStrategy):
        async def discover(self, task, required_skills, preferred_skills, trust_domain, context):
            return [
                AgentCandidate(
                    uri="jamjet://org/planner",
                    agent_card={"name": "Planning Agent"},
                    skills=["task-decomposition"],
                    reasoning_modes=["plan-and-execute", "react"],
                    cost_class="medium",
                    latency_class="medium",
                )
            ]

        async def score(self, task, candidates, weights, context):
            return [(candidate, 0.9) for candidate in candidates]

        async def decide(self, task, top_candidates, threshold, tiebreaker_model, context):
            return Decision(
                selected_uri=top_candidates[0].uri,
                method="llm_tiebreaker",
                reasoning=f"Best for: {task}",
                confidence=0.82,
                rejected=[{"uri": "routebook://billing", "reason": "no plan"}],
                tiebreaker_tokens={"input": 150, "output": 30},
            )

    await hire("planner", "task-decomposition", uri="jamjet://org/planner")
    await hire("billing", REFUNDS)
    await book.add_route("default", strategy="my-strategy", strategy_timeout="1m")
    server.register("my-strategy", MyStrategy())
    async with server:
        decision = await decision_for(book, REFUND)
    assert (decision.selected_agent, decision.method) == ("planner", "strategy")
    assert (decision.reasoning, decision.confidence) == (f"Best for: {REFUND}", 0.82)
    assert decision.rejected == [{"uri": "routebook://billing", "reason": "strategy"}]
    assert decision.tiebreaker_tokens == {"input": 150, "output": 30}


class First(CoordinatorStrategy):
    async def decide(self, task, top_candidates, *_):
        return top_candidates[0]


@pytest.mark.parametrize("custom", [CoordinatorStrategy(), First()])
async def test_a_strategys_task_moves_to_an_equal_when_its_agent_is_down(
    book, hire, server, custom
):
    cheap = await hire("cheap", REFUNDS, cost_class="low")
    await hire("dear", REFUNDS)
    await book.add_route("default", strategy="s", strategy_timeout="1m")
    await cheap.stop()
    server.register("s", custom)
    async with server:
        assert (await book.ask(REFUND, timeout=60)).agent == "dear"


class NoLargeTransfers(CoordinatorStrategy):
    async def decide(self, task, top_candidates, threshold, tiebreaker_model, context):
        if context.get("amount", 0) > 1000:
            return Decision(selected_uri=None, reasoning="The amount is too large.")
        return await super().decide(task, top_candidates, threshold, tiebreaker_model, context)


async def test_a_strategy_can_refuse_pinned_tasks_and_later_turns(book, hire, server):
    billing = await hire("billing", REFUNDS)
    await hire("technical", CRASHES)
    await book.add_route("default", strategy="s", strategy_timeout="1m")
    server.register("s", NoLargeTransfers())
    async with server:
        await book.ask(REFUND, conversation="c")
        for fields in ({}, {"agent": "billing"}, {"conversation": "c"}):
            refused = await book.ask(REFUND, context={"amount": 5000}, **fields)
            assert (refused.status, refused.agent) == ("unroutable", None)
        assert len(billing.sends) == 1
        assert (await decision_for(book, "yes", agent="billing")).method == "pinned"
        assert (await decision_for(book, "yes", conversation="c")).method == "conversation"
    assert (await book.replay()).ok


async def test_tasks_wait_for_a_strategy_that_is_down(book, hire, server, caplog):
    billing = await hire("billing", REFUNDS)
    await book.add_route("default", strategy="s", strategy_timeout="1m")
    small = asyncio.create_task(book.ask(REFUND, agent="billing", timeout=60))
    large = asyncio.create_task(book.ask(REFUND, context={"amount": 5000}, timeout=60))
    await eventually(lambda: "the strategy s failed (absent)" in caplog.text)
    assert billing.sends == []
    server.register("s", NoLargeTransfers())
    async with server:
        assert ((await small).status, (await large).status) == ("completed", "unroutable")
    assert len(billing.sends) == 1


class FailsOnPoison(CoordinatorStrategy):
    async def decide(self, task, *_):
        assert "poison" not in task


async def test_a_task_that_the_strategy_fails_on_ends_at_max_wait_alone(book, hire, server):
    billing = await hire("billing", REFUNDS)
    await book.add_route("default", strategy="s", strategy_timeout="1m", max_wait="300ms")
    server.register("s", FailsOnPoison())
    async with server:
        failed, fine = await asyncio.gather(book.ask(f"{REFUND}, poison"), book.ask(REFUND))
    assert (failed.status, failed.error.code) == ("undeliverable", "strategy_failed")
    assert (fine.status, billing.texts) == ("completed", [REFUND])


async def test_a_strategy_reads_the_built_in_confidence(book, hire, server):
    seen = []

    class Reader(CoordinatorStrategy):
        async def decide(self, *arguments):
            seen.append((await super().decide(*arguments)).confidence)

    await hire("billing", REFUNDS)
    await hire("technical", CRASHES)
    await book.add_route("advised", strategy="s", strategy_timeout="1m")
    server.register("s", Reader())
    async with server:
        await book.ask(REFUND, route="advised")
    assert seen == [(await decision_for(book, REFUND)).confidence] != [0.0]


async def test_the_llm_sees_an_unsure_turn_with_its_own_conversation_alone(llm, book, hire):
    billing = await hire("billing", REFUNDS)
    await hire("technical", CRASHES)
    billing.script = replying(lambda call: "Refunded")
    await book.ask("Another customer's invoice", agent="billing", conversation="other")
    await book.add_route("private")
    await book.ask("A private refund", route="private", agent="billing", conversation="c")
    erased = await book.ask("An erased refund", agent="billing", conversation="c")
    await book.ask(REFUND, conversation="c")
    await book.erase(erased.task_id)
    tiebreaker = {"base_url": llm.url, "timeout": "1m"}
    await book.add_route("default", tiebreaker=tiebreaker, min_confidence=1.0, learn=False)
    llm.anthropic.text = pick("routebook://technical")

    decision = await decision_for(book, CRASH, conversation="c")
    assert (decision.selected_agent, decision.method) == ("technical", "llm_tiebreaker")
    assert decision.unsure
    (request,) = llm.anthropic.requests
    shown = json.loads(request["messages"][0]["content"])
    earlier = {"user": REFUND, "agent": "routebook://billing", "reply": "Refunded"}
    assert (shown["conversation"], shown["task"]) == ([earlier], CRASH)
    assert len(shown["candidates"]) == 2 and '"none"' in request["system"]


async def test_a_question_survives_a_detour(book, hire):
    billing = await hire("billing", REFUNDS)
    await hire("technical", CRASHES)
    asking = replying(lambda call: call.task("input_required", said="Which invoice?"))
    billing.script = in_turn(asking, replying(lambda call: "Done"))
    texts = REFUND, "Why does the app crash on start?", "It is number 1234"
    agents = [(await book.ask(text, conversation="c")).agent for text in texts]
    assert agents == ["billing", "technical", "billing"]
    question, answer = billing.sends
    assert answer.message["taskId"] == question.task_id


async def test_history_comes_from_real_results(book, hire):
    flaky = await hire("flaky", REFUNDS)
    await hire("sound", REFUNDS)
    flaky.script = replying(lambda call: call.task("failed"))
    await book.ask(REFUND, agent="flaky")
    await book.ask(REFUND, agent="sound")
    decision = await decision_for(book, REFUND, id="next")
    assert decision.selected_agent == "sound"
    assert [score.historical_performance for score in decision.scores] == [0.6666, 0.3333]


async def test_feedback_reruns_a_misroute_and_teaches_its_paraphrase(book, hire):
    billing = await hire("billing", REFUNDS)
    await hire("technical", CRASHES)
    text = "The app shows an error about my expired payment card at checkout"
    paraphrase = "At checkout the app gives an error: payment card expired"
    assert (await book.ask(paraphrase)).agent == "technical"
    wrong = await book.ask(text)
    noted = await book.feedback(wrong.task_id, "billing", rerun=True, teach=True)
    assert (noted.wrong, noted.taught) == ("technical", True)
    assert (await book.result(noted.rerun_id)).agent == "billing"
    assert billing.texts == [text]
    assert (await book.ask(paraphrase)).agent == "billing"
    assert (await book.ask(CRASH)).agent == "technical"
    await book.erase(wrong.task_id)
    assert (await book.ask(paraphrase)).agent == "technical"


async def test_yes_stays_with_the_agent_that_asked_and_a_new_subject_leaves_it(book, hire):
    billing = await hire("billing", REFUNDS)
    await hire("technical", CRASHES, cost_class="low")
    asking = replying(lambda call: call.task("input_required", said="All of it?"))
    billing.script = in_turn(asking, replying(lambda call: "Done"))
    turns = [
        await book.ask(text, conversation="ticket-7")
        for text in (REFUND, "yes", "and for last week?", CRASH, "thanks")
    ]
    assert [turn.agent for turn in turns] == ["billing"] * 3 + ["technical"] * 2
    assert (turns[0].status, turns[0].text) == ("input_required", "All of it?")
    question, yes, follow_up = billing.sends
    assert yes.message["taskId"] == question.task_id and "taskId" not in follow_up.message
    assert len({call.message["contextId"] for call in billing.sends}) == 1


async def test_a_turn_sent_the_instant_a_result_arrives_sees_that_result(book, hire):
    billing = await hire("billing", REFUNDS)
    await hire("technical", CRASHES)
    billing.script = replying(
        lambda call: "Done" if "taskId" in call.message else call.task("input_required", said="?")
    )

    async def talk(name):
        await book.ask(REFUND, conversation=name)
        return (await book.ask("yes", conversation=name)).text

    assert await asyncio.gather(*(talk(f"c{n}") for n in range(40))) == ["Done"] * 40


async def test_every_method_replays_with_the_llm_and_the_strategy_off(llm, book, hire, server):
    await hire("a", REFUNDS)
    await hire("b", REFUNDS)
    await hire("general", CRASHES)
    tiebreaker = {"base_url": llm.url, "threshold": 1.0, "timeout": "1m"}
    await book.add_route("tied", tiebreaker=tiebreaker)
    await book.add_route("advised", strategy="s", strategy_timeout="1m")
    await book.add_route("backed", fallback="general")

    await book.ask(REFUND, id="first", agent="a", conversation="c")
    await book.ask("yes", id="second", conversation="c")
    await book.ask(REFUND, route="tied")
    llm.anthropic.text = pick("routebook://a")
    await book.ask(REFUND, route="tied")
    server.register("s", First())
    async with server:
        await book.ask(REFUND, route="advised")
    await book.add_route("advised", strategy="s", on_strategy_failure="builtin")
    await book.ask(REFUND, route="advised")
    await book.ask(WINE, route="backed")
    await book.ask(WINE)
    await book.add_route("careful", on_unsure="review")
    await book.publish(WINE, id="held", route="careful")

    async def is_held():
        return (await book.review()).total

    await eventually(is_held)
    await book.deny("held")
    await book.add_route("splitting", split=True)
    await book.ask(f"{REFUND} and {CRASH}", route="splitting")
    for task_id in ("first", "second"):  # so that only exploring gives `a` a task
        await book.feedback(task_id, "b")
    for number in range(40):  # these ids include one that explores
        await book.ask(REFUND, id=f"t{number}")

    assert {decision.method async for decision in book.decisions(count=53)} == set(get_args(Method))
    report = await book.replay()
    assert (report.checked, report.matched, len(llm.anthropic.requests)) == (53, 53, 2)

"""`decide`, `Strategies` and a StrategyServer together, over a real NATS server."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import msgspec
import pytest

from routebook import AgentCandidate, CoordinatorStrategy, Decision, InvalidInput, StrategyServer
from routebook.broker.connection import NatsSettings, open_bus
from routebook.routing.decide import NeedsVerdict
from routebook.schemas.choices import Advice, Tokens
from routebook.schemas.messages import Task
from routebook.schemas.rules import Tiebreaker
from routebook.services.coordinator.inputs.strategies import Strategies
from tests.routing.worlds import agent, choose, world
from tests.support.office import REFUND

X = {"x": 9000}
CHEAP, DEAR, OTHER = "routebook://cheap", "routebook://dear", "routebook://other"
TASK = Task("Refund me")


def desk(**route):
    """`cheap` leads `dear`; `other` is allowed but not relevant; `outsider` is not allowed."""
    return world(
        agent("cheap", "x", cost_class="low", trust_domain="in"),
        agent("dear", "x", trust_domain="in", reasoning_modes=("react",)),
        agent("other", trust_domain="in"),
        agent("outsider", "x", trust_domain="out"),
        **{"strategy": "s", "trust_domain": "in", "strategy_timeout_ms": 60_000} | route,
    )


def strategy(**stages):
    """From plain functions of (self, task, *the stage's other arguments)."""
    return type("Custom", (CoordinatorStrategy,), stages)()


@pytest.fixture
async def bus(nats_url, namespace):
    async with open_bus(NatsSettings(nats_url, namespace)) as bus:
        yield bus


@pytest.fixture
def serving(nats_url, namespace):
    def serving(custom):
        server = StrategyServer(nats_url, namespace=namespace)
        server.register("s", custom)
        return server

    return serving


async def routed(bus, state=None, fits=X, task=TASK, strategies=None):
    state = state or desk()
    route = state.registry.routes["default"]
    consult = (strategies or Strategies(bus)).consult
    advice, words = await consult(choose(state, fits), "t", task, route, state.registry)
    return SimpleNamespace(choice=choose(state, fits, advice=advice), advice=advice, words=words)


@pytest.fixture
def route(bus, serving):
    async def route(custom, *arguments, **options):
        async with serving(custom):
            return await routed(bus, *arguments, **options)

    return route


async def test_each_stage_gets_its_arguments(route):
    seen = {}

    class Watcher(CoordinatorStrategy):
        async def discover(self, task, required_skills, preferred_skills, trust_domain, context):
            seen["task"] = task.upper(), task.text, task.id, task.route, task.metadata
            seen["discover"] = required_skills, preferred_skills, trust_domain, context
            seen["allowed"] = [agent.name for agent in self.allowed_agents]

        async def score(self, task, candidates, weights, context):
            seen["score"] = candidates[1], weights["cost_fit"]

        async def decide(self, task, top_candidates, threshold, tiebreaker_model, context):
            top = [(c.uri, c.composite, c.scores.cost_fit) for c in top_candidates]
            seen["decide"] = top, threshold, tiebreaker_model

    task = Task("Refund me", preferred_skills=["Y"], context={"tier": 1}, metadata=7)
    await route(Watcher(), desk(tiebreaker=Tiebreaker()), task=task)
    assert seen["task"] == ("REFUND ME", "Refund me", "t", "default", 7)
    assert seen["discover"] == ([], ["Y"], "in", {"tier": 1})
    assert seen["allowed"] == ["cheap", "dear", "other"]
    dear, weight = seen["score"]
    assert (dear.uri, dear.agent_card["name"], dear.skills) == (DEAR, "dear", ["x"])
    assert (dear.reasoning_modes, dear.cost_class, weight) == (["react"], "medium", 1.0)
    assert seen["decide"] == ([(CHEAP, 0.82, 1.0), (DEAR, 0.76, 0.7)], 0.1, "claude-sonnet-4-6")


class Delegating(CoordinatorStrategy):
    async def discover(self, *arguments):
        return await super().discover(*arguments)

    async def score(self, *arguments):
        return await super().score(*arguments)

    async def decide(self, *arguments):
        return await super().decide(*arguments)


@pytest.mark.parametrize("custom", [CoordinatorStrategy(), Delegating()])
async def test_a_stage_left_out_is_the_built_in_one_tiebreaker_included(route, custom):
    built_in = choose(desk(strategy=None), X)
    assert (await route(custom)).choice == msgspec.structs.replace(built_in, method="strategy")
    tied = await route(custom, desk(tiebreaker=Tiebreaker()))
    assert tied.choice == NeedsVerdict(Tiebreaker(), ("cheap", "dear"))


@pytest.mark.parametrize(
    "found",
    [
        lambda self: [agent for agent in self.allowed_agents if agent.name == "other"],
        lambda self: (
            [AgentCandidate(OTHER, {"name": "Other"}, ["s"], ["react"], "low", "low")],
            [],
        ),
        lambda self: [OTHER],
        lambda self: {"other"},
        lambda self: [{"uri": OTHER}],
    ],
)
async def test_shapes_that_discover_may_return(route, found):
    choice = (await route(strategy(discover=lambda self, *_: found(self)))).choice
    assert (choice.agent, choice.method, choice.scores[0].composite) == ("other", "strategy", 5800)


@pytest.mark.parametrize(
    "scored",
    [
        lambda cheap, dear: [dear, cheap],
        lambda cheap, dear: ([dear, cheap], 0.3),
        lambda cheap, dear: [(cheap, 0.1), (dear, 0.9)],
        lambda cheap, dear: [(50, cheap), (100, dear)],
        lambda cheap, dear: {CHEAP: -5, "dear": -1},
        lambda cheap, dear: [replace(cheap, composite=0.2), replace(dear, composite=1.4)],
        lambda cheap, dear: [{"uri": CHEAP, "score": 0}, {"agent": "dear", "composite": 1}],
        lambda cheap, dear: ([SimpleNamespace(agent_uri=DEAR, composite=0.9)], 1.0),
    ],
)
async def test_shapes_that_score_may_return(route, scored):
    custom = strategy(score=lambda self, task, candidates, *_: scored(*candidates))
    choice = (await route(custom, desk(tiebreaker=Tiebreaker()))).choice
    assert (choice.agent, choice.method) == ("dear", "strategy")


async def test_the_built_in_stages_heed_what_is_passed_to_them_and_done_with_them(route):
    class Reversing(CoordinatorStrategy):
        async def score(self, task, candidates, weights, context):
            return (await super().score(task, candidates, weights, context))[::-1]

    class Reweighing(CoordinatorStrategy):
        async def score(self, task, candidates, weights, context):
            return await super().score(task, candidates, weights | {"cost_fit": -1}, context)

    class Narrowing(CoordinatorStrategy):
        async def decide(self, task, top_candidates, *rest):
            return await super().decide(task, top_candidates[1:], *rest)

    class Amending(CoordinatorStrategy):
        async def decide(self, *arguments):
            decision = await super().decide(*arguments)
            decision.selected_uri = DEAR
            return decision

    for custom in (Reversing(), Reweighing(), Narrowing(), Amending()):
        assert (await route(custom)).choice.agent == "dear", custom


async def test_a_decision_with_every_field(route):
    decision = Decision(
        selected_uri=DEAR,
        method="llm_tiebreaker",
        reasoning="연구 분해 작업에 가장 적합",
        confidence=0.82,
        rejected=[{"uri": CHEAP, "reason": "too hasty"}],
        tiebreaker_tokens={"input": 150, "output": 30},
    )
    outcome = await route(strategy(decide=lambda *_: decision))
    assert outcome.advice == Advice((("dear", 7600),), True, "dear", 8200, tokens=Tokens(150, 30))
    assert (outcome.choice.method, outcome.words) == ("strategy", decision.reasoning)
    assert outcome.choice.rejected[0] == ("cheap", "strategy")


@pytest.mark.parametrize(
    "decided",
    [
        lambda top: top[-1],
        lambda top: top[-1].agent_uri,
        lambda top: {"selected_uri": DEAR, "confidence": 82},
        lambda top: Decision(selected_agent="dear", confidence=-1, reasoning="\ud800"),
    ],
)
async def test_shapes_that_decide_may_return(route, decided):
    choice = (await route(strategy(decide=lambda self, task, top, *_: decided(top)))).choice
    assert (choice.agent, choice.method) == ("dear", "strategy")
    assert 0 <= choice.confidence <= 10_000


async def test_taking_the_first_candidate_copes_with_an_outage_and_with_none(route):
    first = strategy(decide=lambda self, task, top, *_: Decision(selected_uri=top[0].uri))
    state = desk()
    state.down["cheap"] = 1
    assert (await route(first, state)).choice.agent == "dear"
    assert (await route(first, fits={})).choice.method == "no_candidates"


def raising(*_):
    raise RuntimeError("password=hunter2")


@pytest.mark.parametrize(
    ("stages", "cause", "words"),
    [
        ({"score": raising}, "error", "score raised RuntimeError"),
        ({"score": lambda *_: 7}, "error", "score returned int"),
        ({"score": lambda *_: [1, 2]}, "error", "a list of int"),
        ({"score": lambda *_: {DEAR: float("nan")}}, "error", "not a finite number"),
        ({"decide": lambda *_: 7}, "error", "decide picked"),
        ({"decide": lambda *_: Decision(selected_uri=DEAR, rejected=7)}, "error", "be read"),
        ({"decide": lambda *_: "routebook://outsider"}, "not_permitted", ""),
        ({"decide": lambda *_: "hunter2"}, "not_permitted", ""),
        ({"discover": lambda *_: ["routebook://outsider", DEAR]}, "not_permitted", ""),
    ],
)
async def test_a_faulty_strategy_leaves_the_built_in_choice(route, stages, cause, words):
    outcome = await route(strategy(**stages))
    choice = outcome.choice
    assert (choice.agent, choice.method, choice.cause) == (None, "strategy_failed", cause)
    assert words in outcome.words and "hunter2" not in repr(outcome)


async def test_an_absent_strategy(bus):
    assert (await routed(bus)).choice.cause == "absent"


async def test_a_slow_strategy_is_given_up_and_cancelled(route):
    class Stuck(CoordinatorStrategy):
        async def decide(self, *_):
            await asyncio.Future()

    assert (await route(Stuck(), desk(strategy_timeout_ms=100))).choice.cause == "timeout"


async def test_a_burst_waits_its_turn_while_the_strategy_answers(bus, serving):
    in_hand, most = set(), []

    class Counting(CoordinatorStrategy):
        async def decide(self, task, *_):
            in_hand.add(task)
            most.append(len(in_hand))
            await bus.connection.flush()
            in_hand.remove(task)

    strategies = Strategies(bus, in_flight=2)
    async with serving(Counting()):
        burst = (routed(bus, task=Task(f"t{n}"), strategies=strategies) for n in range(30))
        assert {outcome.choice.method for outcome in await asyncio.gather(*burst)} == {"strategy"}
    assert max(most) <= 2


async def test_a_silent_strategy_does_not_make_a_burst_wait_out_each_timeout(bus):
    asked = []

    async def ignore(question):
        asked.append(question)

    strategies, state = Strategies(bus, in_flight=1), desk(strategy_timeout_ms=100)
    async with bus.listening(bus.names.strategy("s"), ignore):
        burst = (routed(bus, state, strategies=strategies) for _ in range(50))
        assert {outcome.choice.cause for outcome in await asyncio.gather(*burst)} == {"timeout"}
    assert len(asked) < 5


@pytest.mark.parametrize("reply", [b"", b"[1]", b'{"ranking": 3}', b'{"reasoning": "\xff"}'])
async def test_a_server_in_another_language_that_talks_nonsense(bus, reply):
    async def answer(question):
        await bus.tell(question.reply, reply)

    async with bus.listening(bus.names.strategy("s"), answer):
        assert (await routed(bus)).choice.cause == "bad_reply"


async def test_tasks_are_served_at_once_and_each_sees_its_own_candidates(bus, serving):
    together = asyncio.Barrier(2)

    class Meeting(CoordinatorStrategy):
        async def discover(self, *arguments):
            await together.wait()
            return await super().discover(*arguments)

    async with serving(Meeting()):
        both = await asyncio.gather(routed(bus), routed(bus, fits={"other": 9000}))
    assert [outcome.choice.agent for outcome in both] == ["cheap", "other"]


async def test_two_servers_share_the_tasks_even_those_of_several_messages(bus, serving):
    sizes = []
    measuring = strategy(discover=lambda self, task, *_: sizes.append(len(task)))
    async with serving(measuring), serving(measuring):
        tasks = [Task("x" * size) for size in (1, 1_200_000) for _ in range(6)]
        outcomes = await asyncio.gather(*(routed(bus, task=task) for task in tasks))
    assert {outcome.choice.method for outcome in outcomes} == {"strategy"}
    assert sorted(sizes) == [1] * 6 + [1_200_000] * 6


@pytest.mark.parametrize(
    ("name", "custom", "words"),
    [
        ("a.b", CoordinatorStrategy(), "ASCII letters"),
        ("s", CoordinatorStrategy, "register an instance"),
        ("s", print, "not a strategy"),
    ],
)
def test_a_wrong_registration_says_how_to_mend_it(name, custom, words):
    with pytest.raises(InvalidInput, match=words):
        StrategyServer().register(name, custom)


@pytest.mark.parametrize(
    ("high", "low"), [(1800000100, 1800000000), (0.00004, 0.00001), (-1, -1.00001)]
)
async def test_scores_that_are_close_keep_their_order(route, high, low):
    advice = (await route(strategy(score=lambda *_: {CHEAP: low, DEAR: high}))).advice
    composites = dict(advice.ranking)
    assert 0 <= composites["cheap"] < composites["dear"] <= 10_000


async def test_the_strategy_is_asked_again_if_an_agent_is_removed_meanwhile(office, serving):
    async def discover(self, *_):
        shown.append(sorted(each.name for each in self.allowed_agents))
        if len(shown) == 1:
            await office.book.remove_agent("network")
        return self.allowed_agents

    shown = []
    await office.book.add_route("default", strategy="s")
    async with serving(strategy(discover=discover)):
        result = await office.book.ask(REFUND)
    assert (result.status, shown) == ("completed", [["billing", "network"], ["billing"]])

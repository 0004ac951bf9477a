"""What `decide` does with a text in which the matcher finds several requests."""

from routebook.routing.decide import NeedsVerdict, decide
from routebook.routing.decisions import reasoning_of
from routebook.routing.state import Conversation
from routebook.schemas.choices import Advice, Fit, Match, Observations, Part, Request, Verdict
from routebook.schemas.rules import Tiebreaker
from tests.routing.worlds import agent, world


def desk(*more, **route):
    return world(agent("cards"), agent("address"), agent("general"), *more, **route)


def routed(state, verdict=None, advice=None, probability=9_500, declined=(), **request):
    fits = Fit("cards", "cards", 8_000), Fit("address", "address", 7_000)
    parts = Part(0, 14, fits[0], 9_900), Part(19, 36, fits[1], probability)
    match = Match("test", fits, (4_900, probability // 2), parts)
    return decide(state, "t", Request(**request), Observations(match, advice, verdict), declined)


def test_the_other_agents_are_listed_and_the_decision_is_unsure():
    choice = routed(desk(min_confidence=0))
    assert (choice.agent, choice.also, choice.unsure) == ("cards", ("address",), True)
    assert reasoning_of(choice).endswith("several requests, and also asks for address.")


def test_it_stays_unsure_whoever_picks():
    judged = desk(tiebreaker=Tiebreaker(), min_confidence=0)
    question = routed(judged)
    assert isinstance(question, NeedsVerdict)
    by_llm = routed(judged, Verdict(question.among, "address"))
    advice = Advice(decided=True, pick="address", confidence=10_000)
    by_strategy = routed(desk(strategy="any"), advice=advice)
    for choice in (by_llm, by_strategy):
        assert (choice.agent, choice.also, choice.unsure) == ("address", ("cards",), True)

    state = desk()
    state.conversations["chat"] = Conversation(agent="cards")
    turn = routed(state, conversation="chat")
    assert (turn.method, turn.also, turn.unsure) == ("conversation", ("address",), True)


def test_on_unsure_applies():
    assert routed(desk(on_unsure="review")).held == "unsure"
    choice = routed(desk(on_unsure="fallback", fallback="general"))
    assert (choice.agent, choice.also) == ("general", ("cards", "address"))


def test_an_agent_that_covers_both_requests_leaves_no_other():
    choice = routed(desk(agent("both", "cards", "address", cost_class="low")))
    assert (choice.agent, choice.also) == ("both", ())

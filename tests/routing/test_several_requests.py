"""What `decide` does with a text in which the matcher finds several requests."""

import pytest

from routebook import Router
from routebook.routing.children import joined_status, split_of
from routebook.routing.decide import NeedsAdvice, NeedsVerdict, decide
from routebook.routing.decisions import reasoning_of
from routebook.routing.state import ChildState, Conversation, Split
from routebook.schemas.choices import (
    Advice,
    Choice,
    Fit,
    Match,
    Observations,
    Part,
    Request,
    Verdict,
)
from routebook.schemas.errors import DamagedLog
from routebook.schemas.events import Decided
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


def test_a_route_that_splits_does_so_unless_the_task_is_a_child_or_was_declined():
    choice = routed(desk(split=True, on_unsure="review"))
    assert (choice.method, choice.children, choice.also) == ("split", 2, ("cards", "address"))
    assert not (choice.agent or choice.unsure or choice.held or choice.ends_task)
    assert routed(desk(split=True), is_child=True).agent == "cards"
    assert routed(desk(split=True), declined=("general",)).agent == "cards"


def test_the_llm_finds_the_requests_only_where_the_matcher_is_unsure():
    state = desk(split=True, tiebreaker=Tiebreaker())
    assert routed(state).children == 2
    question = routed(state, probability=6_000)
    assert question.may_split

    def given(**answer):
        return routed(state, Verdict(question.among, **answer), probability=6_000)

    assert given(requests=3).children == 3
    assert given(failure="timeout").children == 2
    whole = given(pick="address", requests=1)
    assert (whole.agent, whole.children, whole.also) == ("address", 0, ())


def test_a_split_does_not_get_round_the_strategy():
    def advised(advice, **route):
        return routed(desk(split=True, strategy="any", **route), advice=advice)

    failure = Advice(failure="timeout")
    assert isinstance(advised(None), NeedsAdvice)
    assert advised(Advice((("cards", 9_000),))).children == 2
    assert advised(Advice(decided=True)).ends_task
    assert advised(failure).ends_task
    assert advised(failure, on_strategy_failure="review").held == "strategy_failed"
    assert advised(failure, on_strategy_failure="builtin").children == 2


@pytest.mark.parametrize(
    ("statuses", "joined"),
    [
        (["completed", None], None),
        (["completed", "completed"], "completed"),
        (["completed", "input_required"], "input_required"),
        (["completed", "unknown"], "partial"),
        (["input_required", "failed"], "partial"),
        (["expired", "expired"], "expired"),
        (["undeliverable", "unknown"], "unknown"),
        (["undeliverable", "denied"], "failed"),
    ],
)
def test_the_status_of_a_parent(statuses, joined):
    assert joined_status(Split([ChildState("child", status) for status in statuses])) == joined


def test_a_router_calls_a_function_for_each_request():
    def billing(text):
        """Refunds an invoice or a duplicate charge."""
        return f"billing: {text}"

    def address(text):
        """Changes the postal address after a move."""
        return f"address: {text}"

    sections = {"routes": {"default": {"split": True}}, "matcher": {"model": "none"}}
    router = Router([billing, address], **sections)
    answers = router.call("Refund my invoice and I also need to change my address")
    assert answers == ["billing: Refund my invoice", "address: I also need to change my address"]


def test_a_logged_split_into_too_many_children_is_damage():
    def logged(children):
        choice = Choice(None, "split", 10_000, children=children)
        return Decided(0, "t", 1, 1, 1, "default", choice, Observations())

    assert len(split_of(logged(8)).children) == 8
    with pytest.raises(DamagedLog, match="into more than 8 tasks"):
        split_of(logged(9))

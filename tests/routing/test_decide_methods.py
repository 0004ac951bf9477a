"""Every way in which a choice is made."""

from collections import Counter

import pytest
from msgspec.structs import replace

from routebook.routing.decide import NeedsAdvice, NeedsVerdict
from routebook.routing.decisions import decision_of, reasoning_of
from routebook.routing.state import Conversation
from routebook.schemas.choices import UNKNOWN_NAME, Advice, Observations, Tokens, Verdict
from routebook.schemas.events import Decided
from routebook.schemas.rules import Rules, Tiebreaker
from tests.routing.worlds import agent, choose, record, world

X = {"x": 9000}
TIEBREAKER = Tiebreaker()


def outcome(choice):
    return choice.agent, choice.method


def rivals(**route):
    """`cheap` leads `dear` by 0.06; `other` is not relevant to X."""
    cheap = agent("cheap", "x", cost_class="low", trust_domain="in")
    return world(cheap, agent("dear", "x", trust_domain="in"), agent("other"), **route)


def winners(state, fits=X, tasks=2000):
    return Counter(outcome(choose(state, fits, task=f"t{n}")) for n in range(tasks))


def test_exact_ties_are_spread_evenly_by_the_tasks_id():
    counts = winners(world(*(agent(name, "x") for name in "abcd")))
    assert len(counts) == 4 and min(counts.values()) > 430


def test_confidence_is_the_fit_scaled_by_the_lead_over_another_card():
    assert choose(world(agent("a", "x")), X).confidence == 9000
    assert choose(rivals(), X).confidence == 7200
    assert choose(world(agent("a", "x"), agent("b", "x")), X).confidence == 4500
    copies = world(agent("a", "x", title="X"), agent("b", "x", title="X"))
    assert choose(copies, X).confidence == 9000


def test_a_pin_skips_the_gate_but_not_the_limits():
    assert outcome(choose(rivals(), pin="other")) == ("other", "pinned")
    barred = choose(rivals(fallback="dear"), pin="other", trust_domain="in")
    assert (*outcome(barred), barred.rejected) == (
        None,
        "no_candidates",
        (("other", "trust_domain"),),
    )
    assert choose(rivals(), pin="other", required_skills=("x",)).agent is None
    assert choose(rivals(), pin="other", declined=("other",)).agent is None
    assert choose(rivals(), pin=UNKNOWN_NAME).rejected_counts == (("not_pinned", 3),)


def test_a_removed_route_routes_nothing():
    assert choose(rivals(), X, route="gone").rejected_counts == (("route_removed", 3),)


def test_a_lead_must_exceed_the_threshold():
    assert choose(rivals(tiebreaker=Tiebreaker(threshold=599)), X).method == "structured"
    at = Tiebreaker(threshold=600)
    assert choose(rivals(tiebreaker=at), X) == NeedsVerdict(at, ("cheap", "dear"))


def test_a_tie_is_three_at_most_and_never_copies_of_one_card():
    five = world(*(agent(name, "x") for name in "abcde"), tiebreaker=TIEBREAKER)
    assert len(choose(five, X).among) == 3
    copies = [agent(name, "x", title="X") for name in "abc"]
    assert choose(world(*copies, tiebreaker=TIEBREAKER), X).method == "structured"
    among = choose(world(*copies, agent("z", "x"), tiebreaker=TIEBREAKER), X).among
    assert len(among) == 2 and "z" in among


def test_the_llm_picks_and_the_loser_is_listed():
    choice = choose(rivals(tiebreaker=TIEBREAKER), X, verdict=Verdict(("cheap", "dear"), "dear"))
    assert outcome(choice) == ("dear", "llm_tiebreaker")
    assert choice.rejected == (("cheap", "tiebreak"), ("other", "not_relevant"))


def test_a_near_miss_is_put_to_the_llm_and_wins_only_by_its_word():
    agents = agent("web"), agent("papers", cost_class="low"), agent("far")
    state, fits = world(*agents, tiebreaker=TIEBREAKER), {"web": 6000, "papers": 5000, "far": 4999}
    among = ("web", "papers")
    assert choose(state, fits) == NeedsVerdict(TIEBREAKER, among)
    picked = choose(state, fits, verdict=Verdict(among, "papers"))
    assert outcome(picked) == ("papers", "llm_tiebreaker")
    assert picked.rejected == (("web", "tiebreak"), ("far", "not_relevant"))
    failed = choose(state, fits, verdict=Verdict(among, failure="timeout"))
    assert (*outcome(failed), len(failed.scores)) == ("web", "tiebreaker_failed", 1)
    assert outcome(choose(world(*agents), fits)) == ("web", "structured")
    assert outcome(choose(state, {"web": 3100, "papers": 2999})) == ("web", "structured")
    state.down["papers"] = 1
    assert outcome(choose(state, fits)) == ("web", "structured")


@pytest.mark.parametrize(
    ("said", "cause"),
    [({"failure": "no_key"}, "no_key"), ({"pick": "other"}, "outside_tie"), ({}, "outside_tie")],
)
def test_a_failed_tiebreaker_leaves_the_structured_choice(said, cause):
    choice = choose(rivals(tiebreaker=TIEBREAKER), X, verdict=Verdict(("cheap", "dear"), **said))
    assert (*outcome(choice), choice.cause) == ("cheap", "tiebreaker_failed", cause)


def test_a_pick_that_went_down_while_the_llm_thought_is_passed_over():
    state = world(*(agent(name, "x") for name in "abc"), tiebreaker=TIEBREAKER)
    state.down["a"] = 1
    choice = choose(state, X, verdict=Verdict(("a", "b", "c"), "a"))
    assert choice.agent in "bc" and choice.cause == "overtaken"


def test_one_task_in_twenty_explores_an_equal_that_only_history_holds_back():
    agents = agent("old", "x"), agent("new", "x"), agent("dear", "x", cost_class="high")
    state = world(*agents, agent("other"), rules=Rules())
    record(state, "old", *[True] * 50)
    record(state, "new", *[False] * 5)
    counts = winners(state)
    assert counts.keys() == {("old", "structured"), ("new", "explore")}
    assert 70 < counts["new", "explore"] < 130
    state.paused["new"] = 1
    assert winners(state).keys() == {("old", "structured")}


def test_the_fallback_takes_only_what_no_agent_fits_and_obeys_the_limits():
    state = rivals(fallback="other")
    assert outcome(choose(state, X)) == ("cheap", "structured")
    assert outcome(choose(state, {})) == ("other", "fallback")
    assert outcome(choose(state, {}, trust_domain="in")) == (None, "no_candidates")
    assert outcome(choose(state, {}, declined=("other",))) == (None, "no_candidates")


def test_a_fallback_needs_no_card():
    choice = choose(world(agent("a"), agent("z", card=None), fallback="z"), {})
    assert (choice.agent, choice.rejected) == ("z", (("a", "not_relevant"),))


def test_on_no_match_the_llm_may_pick_or_refuse():
    state = rivals(tiebreaker=TIEBREAKER, on_no_match="llm")
    among = ("other", "cheap", "dear")
    assert choose(state, {"other": 100}) == NeedsVerdict(TIEBREAKER, among, may_refuse=True)
    assert outcome(choose(state, {}, verdict=Verdict(among, "dear"))) == ("dear", "llm_tiebreaker")
    assert outcome(choose(state, {}, verdict=Verdict(among))) == (None, "no_candidates")
    failed = Verdict(among, failure="timeout")
    assert outcome(choose(state, {}, verdict=failed)) == (None, "tiebreaker_failed")
    backed = rivals(tiebreaker=TIEBREAKER, on_no_match="llm", fallback="other")
    assert outcome(choose(backed, {}, verdict=Verdict(among))) == ("other", "fallback")
    assert outcome(choose(backed, {}, verdict=failed)) == ("other", "tiebreaker_failed")


@pytest.mark.parametrize("outage", ["down", "paused"])
def test_an_outage_moves_work_to_an_equal_and_never_to_an_unsuitable_agent(outage):
    state = rivals(fallback="other")
    getattr(state, outage)["cheap"] = 1
    choice = choose(state, X)
    assert (choice.agent, choice.rejected[0]) == ("dear", ("cheap", outage))
    getattr(state, outage)["dear"] = 1
    assert choose(state, X).agent == "cheap"  # the task waits for it


@pytest.mark.parametrize(("question", "margin"), [(None, "stay_margin"), ("q", "question_margin")])
def test_a_turn_stays_unless_another_agent_leads_by_more_than_the_margin(question, margin):
    state = world(agent("a"), agent("b", cost_class="low"))
    state.conversations["c"] = Conversation(agent="a", question=question)
    rules = state.registry.settings.rules

    def turn(**fits):
        return outcome(choose(state, fits, conversation="c"))

    assert turn() == ("a", "conversation")
    for own, base in ((5000, 5000), (0, rules.floor)):
        assert turn(a=own, b=base + getattr(rules, margin)) == ("a", "conversation")
        assert turn(a=own, b=base + getattr(rules, margin) + 1) == ("b", "structured")


def test_a_conversation_does_not_lift_the_limits_or_a_pin():
    state = rivals()
    state.conversations["c"] = Conversation(agent="other", question="q")
    assert choose(state, X | {"other": 9000}, conversation="c", trust_domain="in").agent == "cheap"
    assert outcome(choose(state, conversation="c", pin="dear")) == ("dear", "pinned")


def test_a_strategy_is_shown_the_allowed_agents_and_who_is_out():
    state = rivals(strategy="s")
    state.down["dear"] = 1
    want = choose(state, X)
    assert isinstance(want, NeedsAdvice)
    assert [[m.agent for m in group] for group in (want.relevant, want.others)] == [
        ["cheap", "dear"],
        ["other"],
    ]
    assert want.unavailable == {"dear"}
    assert choose(state, X, trust_domain="in").others == ()


def test_a_strategy_decides():
    advice = Advice((("dear", 9000),), decided=True, pick="dear", confidence=8200)
    choice = choose(rivals(strategy="s"), X, advice=advice)
    assert (*outcome(choice), choice.confidence) == ("dear", "strategy", 8200)
    assert choice.rejected == (("cheap", "strategy"), ("other", "not_relevant"))
    beyond_the_gate = Advice(decided=True, pick="other")
    assert choose(rivals(strategy="s"), X, advice=beyond_the_gate).agent == "other"


def test_a_strategy_whose_pick_went_down_is_asked_again_and_may_insist():
    state, advice = rivals(strategy="s"), Advice(decided=True, pick="dear")
    state.down["dear"] = 1
    assert isinstance(choose(state, X, advice=advice), NeedsAdvice)
    assert choose(state, X, advice=replace(advice, insists=True)).agent == "dear"


def test_a_strategy_may_pick_nobody():
    nobody = Advice(decided=True)
    assert outcome(choose(rivals(strategy="s"), X, advice=nobody)) == (None, "no_candidates")
    choice = choose(rivals(strategy="s", fallback="dear"), X, advice=nobody)
    assert outcome(choice) == ("dear", "fallback")
    assert choice.rejected == (("cheap", "strategy"), ("other", "not_relevant"))


def test_a_ranking_alone_is_settled_here_with_the_tiebreaker():
    state = rivals(strategy="s", tiebreaker=TIEBREAKER)
    clear = Advice((("dear", 9000), ("cheap", 1000)))
    assert outcome(choose(state, X, advice=clear)) == ("dear", "strategy")
    close = Advice((("other", 9000), ("cheap", 8900)))
    assert choose(state, X, advice=close) == NeedsVerdict(TIEBREAKER, ("other", "cheap"))


@pytest.mark.parametrize(
    ("advice", "cause"),
    [
        (Advice(failure="absent"), "absent"),
        (Advice(decided=True, pick="other"), "not_permitted"),
        (Advice(decided=True, pick=UNKNOWN_NAME), "not_permitted"),
        (Advice((("other", 9000), ("dear", 1))), "not_permitted"),
    ],
)
def test_a_failed_strategy_gives_no_agent_or_if_told_the_built_in_choice(advice, cause):
    closed = choose(rivals(strategy="s", trust_domain="in"), X, advice=advice)
    assert (closed.agent, closed.method, closed.cause) == (None, "strategy_failed", cause)
    state = rivals(strategy="s", trust_domain="in", on_strategy_failure="builtin")
    choice = choose(state, X, advice=advice)
    built_in = choose(rivals(trust_domain="in"), X)
    assert choice == replace(built_in, method="strategy_failed", cause=cause)


def test_the_reasoning_of_a_lone_candidate_says_why_the_others_are_out():
    said = reasoning_of(choose(rivals(), {"other": 9000}))
    assert said == "other is the only candidate. Left out: 2 not relevant to the text."


def test_the_public_decision_has_uris_fractions_and_tokens():
    state = rivals(tiebreaker=TIEBREAKER)
    verdict = Verdict(("cheap", "dear"), "dear", tokens=Tokens(150, 30))
    event = Decided(
        at=0,
        task="t",
        number=1,
        attempt=1,
        route="default",
        revision=1,
        observed=Observations(verdict=verdict),
        choice=choose(state, X, verdict=verdict),
    )
    decision = decision_of(event, 7, state.registry, "It suits best.")
    assert (decision.selected_uri, decision.reasoning) == ("routebook://dear", "It suits best.")
    assert decision.tiebreaker_tokens == {"input": 150, "output": 30}
    assert decision.rejected[0] == {"uri": "routebook://cheap", "reason": "tiebreak"}
    assert (decision.confidence, decision.scores[0].composite) == (0.45, 0.72)

"""Discovery and scoring, with the exact values that the docs give."""

import pytest

from routebook.routing.decide import NeedsMatch
from routebook.routing.requests import request_of
from routebook.schemas.agents import Skill
from routebook.schemas.choices import UNKNOWN_NAME, Request, Scores
from routebook.schemas.messages import Task
from routebook.schemas.rules import Weights
from tests.routing.worlds import agent, choose, record, world


def marks(choice):
    return {scored.agent: scored for scored in choice.scores}


def test_the_text_is_matched_among_the_agents_that_the_limits_allow():
    state = world(agent("a", trust_domain="in"), agent("b", trust_domain="in"), agent("c"))
    assert choose(state) == NeedsMatch(None)
    assert choose(state, trust_domain="in") == NeedsMatch(frozenset("ab"))


def test_each_rejection_has_its_reason_and_the_nearest_come_first():
    state = world(
        agent("right", "support", "billing", trust_domain="internal"),
        agent("off-topic", "support", trust_domain="internal"),
        agent("outside", "support", "billing", trust_domain="partner"),
        agent("homeless", "support", "billing"),
        agent("unskilled", "billing", trust_domain="internal"),
        agent("unwilling", "support", "billing", trust_domain="internal"),
        agent("unread", card=None),
        required_skills=("support",),
        trust_domain="internal",
    )
    choice = choose(state, {"billing": 9000, "support": 4000}, declined=("unwilling",))
    assert (choice.agent, choice.method) == ("right", "structured")
    assert choice.rejected == (
        ("off-topic", "not_relevant"),
        ("unwilling", "declined"),
        ("unread", "no_card"),
        ("homeless", "trust_domain"),
        ("outside", "trust_domain"),
        ("unskilled", "missing_skill"),
    )


@pytest.mark.parametrize("label", ["PCAP-1", "packet capture", "TShark", "Extra"])
def test_a_required_skill_is_an_id_a_name_or_a_tag_in_any_case(label):
    skill = Skill("pcap-1", "Packet Capture", tags=("tshark",))
    state = world(agent("a", skill, skills=("extra",)), agent("b"), required_skills=(label,))
    assert choose(state).agent == "a"


def test_a_task_narrows_its_route_and_never_widens_it():
    state = world(
        agent("a", "x", trust_domain="in"),
        agent("b", "x", "y", trust_domain="in"),
        agent("c", "x", "y", trust_domain="out"),
        required_skills=("x",),
        trust_domain="in",
    )
    assert choose(state, {}, required_skills=("y",)).agent == "b"
    assert choose(state, {}, trust_domain="out").rejected_counts == (("trust_domain", 3),)


def test_a_limit_that_no_configuration_knows_is_met_by_nobody():
    state = world(agent("a", UNKNOWN_NAME, trust_domain=UNKNOWN_NAME))
    assert choose(state, {}, required_skills=(UNKNOWN_NAME,)).agent is None
    assert choose(state, {}, trust_domain=UNKNOWN_NAME).agent is None


def test_a_request_holds_configured_names_alone():
    state = world(agent("a", "Billing", trust_domain="in", reasoning_modes=("ReAct",)))
    task = Task(
        "secret",
        required_skills=["BILLING", "secret"],
        preferred_skills=["secret"],
        trust_domain="secret",
        context={"preferred_reasoning_modes": ["react", "secret"]},
        agent="secret",
    )
    assert request_of(task, "default", state.registry) == Request(
        "default", ("?", "billing"), ("?",), "?", ("?", "react"), "?"
    )
    assert request_of(Task(" ", agent="routebook://a"), "default", state.registry) == Request(
        pin="a", has_text=False
    )


def test_the_gate_keeps_a_cheap_irrelevant_agent_from_winning():
    state = world(
        agent("right", latency_class="high"), agent("cheap", cost_class="low", latency_class="low")
    )
    choice = choose(state, {"right": 9000, "cheap": 3000})
    assert (choice.agent, choice.rejected) == ("right", (("cheap", "not_relevant"),))


def test_relevant_means_at_the_floor_and_within_the_margin():
    state = world(agent("a"), agent("b", cost_class="low"))
    rules = state.registry.settings.rules
    assert choose(state, {"a": rules.floor}).agent == "a"
    assert choose(state, {"a": rules.floor - 1}).method == "no_candidates"
    assert choose(state, {"a": 9000, "b": 9000 - rules.margin}).agent == "b"
    assert choose(state, {"a": 9000, "b": 8999 - rules.margin}).agent == "a"


def test_agents_that_offer_one_skill_share_its_fit():
    state = world(agent("dear", "dns"), agent("cheap", "DNS", "other", cost_class="low"))
    choice = choose(state, {"dns": 8000})
    assert choice.agent == "cheap"
    assert [scored.capability_fit for scored in choice.scores] == [8000, 8000]


def test_required_skills_overrule_a_text_that_fits_none_of_those_who_have_them():
    state = world(agent("a", "x", "p"), agent("b", "x", cost_class="low"), required_skills=("x",))
    choice = choose(state, {"p": 100})
    assert (choice.agent, marks(choice)["a"].capability_fit) == ("b", 10_000)
    assert choose(state, {"p": 9000}).agent == "a"


def test_the_matcher_is_skipped_where_it_cannot_change_the_outcome():
    copies = world(agent("a", "x", title="X"), agent("b", "x", title="X", cost_class="low"))
    assert choose(copies, required_skills=("x",)).agent == "b"
    assert choose(copies, has_text=False).agent == "b"
    assert choose(copies) == NeedsMatch(None)  # it may yet say that none fits


def test_the_five_dimensions_and_their_mean():
    state = world(
        agent("a", "x", cost_class="low", latency_class="high", trust_domain="in"),
        agent("b", "x", cost_class="medium", latency_class="low", trust_domain="in"),
    )
    assert choose(state, {"x": 9000}).scores == (
        Scores("b", 7200, 9000, 7000, 10_000, 5000, 5000),
        Scores("a", 6600, 9000, 10_000, 4000, 5000, 5000),
    )
    assert choose(state, {"x": 9000}, trust_domain="in").scores[0] == (
        Scores("b", 8200, 9000, 7000, 10_000, 10_000, 5000)
    )


def test_weights_change_the_winner():
    agents = (
        agent("cheap", "x", cost_class="low"),
        agent("fast", "x", cost_class="high", latency_class="low"),
    )
    assert choose(world(*agents), {"x": 9000}).agent == "cheap"
    urgent = choose(world(*agents, weights=Weights(latency_fit=30_000, cost_fit=5000)), {"x": 9000})
    # fast: (0.9 + 0.5 * 0.4 + 3 * 1.0 + 0.5 + 0.5) / 6.5
    assert [(m.agent, m.composite) for m in urgent.scores] == [("fast", 7846), ("cheap", 6923)]


def test_preferred_skills_raise_coverage_and_reject_nobody():
    state = world(agent("plain", "x"), agent("skilled", "x", "y"), required_skills=("x",))
    scored = marks(choose(state, {"x": 8000}, preferred_skills=("y",)))
    assert (scored["skilled"].capability_fit, scored["plain"].capability_fit) == (9000, 6500)


def test_reasoning_modes_are_worth_a_fifth_even_at_a_perfect_fit():
    state = world(
        agent("both", "x", reasoning_modes=("Plan", "react")),
        agent("one", "x", reasoning_modes=("react",)),
        agent("none", "x"),
    )

    def capabilities(*modes):
        scored = marks(choose(state, {"x": 10_000}, modes=modes))
        return [scored[name].capability_fit for name in ("both", "one", "none")]

    assert capabilities("plan", "react") == [10_000, 9000, 8000]
    assert capabilities() == [10_000] * 3


@pytest.mark.parametrize(
    ("outcomes", "rate"), [((), 5000), ((True,), 6666), ((False,), 3333), ((True, False), 4974)]
)
def test_history_is_a_smoothed_success_rate(outcomes, rate):
    state = world(agent("a"))
    record(state, "a", *outcomes)
    assert choose(state, {"a": 9000}).scores[0].historical_performance == rate


def test_history_forgets():
    state = world(agent("a"))
    record(state, "a", *[False] * 1000, *[True] * 150)
    assert choose(state, {"a": 9000}).scores[0].historical_performance > 9000


def test_a_choice_does_not_grow_with_the_registry():
    crowd = [agent(f"a{n}", "x" if n % 2 else f"s{n}") for n in range(1000)]
    choice = choose(world(*crowd), {"x": 9000})
    assert (len(choice.scores), len(choice.rejected)) == (10, 20)
    assert choice.rejected_counts == (("not_relevant", 500),)

"""What a match's probabilities do: confidence, `on_unsure`, the sample, and conversations."""

import pytest

from routebook.routing.decide import NeedsVerdict, decide
from routebook.routing.request_cues import makes_request
from routebook.routing.state import Conversation
from routebook.routing.tiebreak import is_sampled
from routebook.schemas.agents import Card, Skill
from routebook.schemas.choices import Advice, Fit, Match, Observations, Request, Verdict
from routebook.schemas.messages import Remote
from routebook.schemas.rules import ONE, Rules, Tiebreaker
from routebook.schemas.turns import PastTurn
from tests.routing.worlds import agent, world

LLM = Tiebreaker()
NO_SAMPLE = Rules(explore_one_in=0, sample_one_in=0)
SURE = {"billing": (8000, 9500), "shipping": (3000, 200)}
UNSURE = {"billing": (5000, 5500), "shipping": (4000, 3000)}
SHIPPING = {"shipping": (9000, 9800)}


def desk(rules=NO_SAMPLE, **route):
    return world(agent("billing"), agent("shipping"), agent("general"), rules=rules, **route)


def routed(state, fits, verdict=None, advice=None, task="t", **request):
    """`fits` has each skill's fit and probability, best first."""
    found = tuple(Fit(skill, skill, fit) for skill, (fit, _) in fits.items())
    match = Match("test", found, tuple(probability for _, probability in fits.values()))
    return decide(state, task, Request(**request), Observations(match, advice, verdict))


def test_confidence_is_the_matchers_probability():
    sure, unsure = routed(desk(), SURE), routed(desk(), UNSURE)
    assert (sure.agent, sure.confidence, sure.unsure) == ("billing", 9500, False)
    assert (unsure.agent, unsure.confidence, unsure.unsure) == ("billing", 5500, True)
    assert not routed(desk(min_confidence=5500), UNSURE).unsure


@pytest.mark.parametrize(
    ("route", "chosen", "method"),
    [
        ({"on_unsure": "best", "tiebreaker": LLM}, "billing", "structured"),
        ({"on_unsure": "fallback", "fallback": "general"}, "general", "fallback"),
        ({"on_unsure": "unroutable", "fallback": "general"}, None, "no_candidates"),
    ],
)
def test_on_unsure_changes_only_unsure_tasks(route, chosen, method):
    choice = routed(desk(**route), UNSURE)
    assert (choice.agent, choice.method, choice.unsure) == (chosen, method, True)
    assert routed(desk(**route), SURE).agent == "billing"
    assert routed(desk(**route), UNSURE, pin="shipping").agent == "shipping"


@pytest.mark.parametrize(
    ("answer", "chosen", "method", "cause"),
    [
        ({"pick": "general"}, "general", "llm_tiebreaker", None),
        ({}, None, "no_candidates", None),
        ({"failure": "rate_limited"}, "billing", "tiebreaker_failed", "rate_limited"),
    ],
)
def test_an_unsure_task_goes_to_the_llm(answer, chosen, method, cause):
    state = desk(tiebreaker=LLM)
    asked = routed(state, UNSURE)
    assert asked == NeedsVerdict(LLM, ("billing", "shipping", "general"), may_refuse=True)
    choice = routed(state, UNSURE, Verdict(asked.among, **answer))
    assert (choice.agent, choice.method, choice.cause) == (chosen, method, cause)


def test_the_llm_is_shown_twenty_cards_at_most():
    state = world(*(agent(f"a{n:02}") for n in range(30)), rules=NO_SAMPLE, tiebreaker=LLM)
    among = routed(state, {"a29": (4000, 3000)}).among
    assert (len(among), among[0]) == (20, "a29")


def test_a_copy_takes_the_task_when_the_llms_pick_is_down():
    copies = (agent(name, "shipping", title="Shipping") for name in ("east", "west"))
    state = world(agent("billing"), *copies, rules=NO_SAMPLE, tiebreaker=LLM)
    state.down["east"] = 1
    assert routed(state, UNSURE, Verdict(("billing", "east"), "east")).agent == "west"


def test_the_llm_cannot_pick_an_agent_that_the_strategy_left_out():
    state, advice = desk(tiebreaker=LLM, strategy="s"), Advice((("billing", 7000),))
    assert routed(state, UNSURE, advice=advice).among == ("billing",)
    forged = Verdict(("billing", "shipping"), "shipping")
    assert routed(state, UNSURE, forged, advice).agent == "billing"


def test_one_sure_task_in_fifty_is_sampled():
    state, ids = desk(Rules(), tiebreaker=LLM), [f"t{n}" for n in range(5000)]
    asked = [task for task in ids if isinstance(routed(state, SURE, task=task), NeedsVerdict)]
    assert asked == [task for task in ids if is_sampled(task, Rules())]
    assert 70 < len(asked) < 130
    for no_pick in (Verdict(("billing",)), Verdict(("billing",), failure="timeout")):
        choice = routed(state, SURE, no_pick, task=asked[0])
        assert (choice.agent, choice.method) == ("billing", "structured")


def turn(fits, makes_request, **conversation):
    state = desk()
    state.conversations["c"] = Conversation(**{"agent": "billing"} | conversation)
    return routed(state, fits, conversation="c", makes_request=makes_request)


def test_an_answer_stays_with_the_agent_that_asked_and_a_request_leaves():
    answer = turn(SHIPPING, makes_request=False, question="q")
    assert (answer.agent, answer.method, answer.unsure) == ("billing", "conversation", True)
    plain = turn({}, makes_request=False, question="q")
    assert (plain.agent, plain.confidence) == ("billing", ONE)
    detour = turn(SHIPPING, makes_request=True, question="q")
    assert (detour.agent, detour.unsure) == ("shipping", False)


def test_an_answer_after_a_detour_returns_to_the_agent_that_asked():
    recent = (PastTurn("default", "general", 1, 1), PastTurn("default", "billing", 2, 2))
    left = {"recent": recent, "earlier": {"general": Remote("q", "context")}}
    assert turn({}, False, **left).agent == "general"
    assert turn(SURE, False, **left).agent == "billing"
    assert turn({}, False, recent=recent, earlier={"general": Remote()}).agent == "billing"


def test_a_doubtful_first_turn_does_not_lock_the_conversation_in():
    stays = turn({}, makes_request=False, confidence=4000)
    assert (stays.agent, stays.confidence, stays.unsure) == ("billing", 4000, True)
    assert not turn(SURE, makes_request=False, confidence=4000).unsure
    hint = {"shipping": (5000, 7000)}
    assert turn(hint, makes_request=False).agent == "billing"
    assert turn(hint, makes_request=False, confidence=4000).agent == "shipping"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The package never arrived", False),
        ("it was the blue one, order 1234", False),
        ("Yes please", False),
        ("Where is my package", True),
        ("Fine. Book me a table", True),
        ("Actually, I need to reset my password", True),
        ("제 소포는 어디에 있나요?", True),
    ],
)
def test_a_request_is_told_from_a_statement(text, expected):
    assert makes_request(text) == expected


@pytest.mark.parametrize("on_unsure", ["fallback", "unroutable"])
def test_on_unsure_leaves_a_task_that_fits_nobody_to_its_own_keys(on_unsure):
    asking = desk(on_unsure=on_unsure, on_no_match="llm", tiebreaker=LLM, fallback="general")
    assert isinstance(routed(asking, {}), NeedsVerdict)
    assert routed(desk(on_unsure=on_unsure, fallback="general"), {}).agent == "general"


def test_an_outage_sends_no_sure_task_to_the_fallback():
    state = desk(on_unsure="fallback", fallback="general")
    state.down["billing"] = 1
    assert routed(state, {"billing": (8000, 9000), "shipping": (7900, 500)}).agent == "shipping"


def test_a_strategy_keeps_the_rejection_of_an_agent_that_cannot_take_the_file():
    text_only = Card("Text", skills=(Skill("billing"),), input_modes=("text/plain",))
    state = world(agent("billing"), agent("plain", card=text_only), strategy="s")
    advice = Advice((("billing", 7000),))
    choice = routed(state, SURE, advice=advice, media_types=("application/pdf",))
    assert (choice.agent, choice.rejected) == ("billing", (("plain", "input_mode"),))


@pytest.mark.parametrize("on_unsure", ["fallback", "unroutable"])
def test_a_strategys_pick_of_the_conversations_agent_settles_an_unsure_turn(on_unsure):
    state = desk(strategy="s", on_unsure=on_unsure, fallback="general")
    state.conversations["c"] = Conversation(agent="billing", question="q")
    advice = Advice((("billing", ONE),), decided=True, pick="billing", confidence=ONE)
    choice = routed(state, SHIPPING, advice=advice, conversation="c", makes_request=False)
    assert (choice.agent, choice.method, choice.confidence) == ("billing", "strategy", ONE)


def test_a_strategys_refusal_keeps_a_task_that_fits_no_agent_from_the_llm():
    state = desk(strategy="s", on_no_match="llm", tiebreaker=LLM)
    assert isinstance(routed(state, {}, advice=Advice()), NeedsVerdict)
    assert routed(state, {}, advice=Advice(decided=True)).agent is None


def test_a_pick_that_was_removed_during_the_call_is_not_the_llms_fault():
    choice = routed(desk(tiebreaker=LLM), UNSURE, Verdict(("billing", "removed"), "removed"))
    assert (choice.agent, choice.cause) == ("billing", "overtaken")

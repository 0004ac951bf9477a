"""Cards as frameworks generate them and as registries publish them."""

from routebook.matching.matcher import Matcher
from tests.matching.registries import DESK, agent, best_of, fits_of, relevant, skill

SHOPS = {
    "bakery": ("Bread and birthday cakes", "order a birthday cake"),
    "dentist": ("Teeth cleaning and whitening", "how much is teeth whitening"),
    "roofer": ("Roof repairs and gutters", "my roof needs repairs"),
}


def test_a_template_skill_does_not_make_different_agents_equals(either_model):
    for skill_id in ("interact", "concierge"):
        template = skill(skill_id, "Talk with this business about its offers")
        agents = [agent(name, about, template) for name, (about, _) in SHOPS.items()]
        matcher = Matcher(agents, either_model)
        for name, (_, text) in SHOPS.items():
            assert (relevant(matcher, text), fits_of(matcher, text)[0].skill) == ([name], "")


def test_one_id_for_different_skills_is_told_apart(either_model):
    agents = [
        agent("air", "", skill("booking", "Books flights between airports")),
        agent("food", "", skill("booking", "Reserves restaurant tables")),
    ]
    best = fits_of(Matcher(agents, either_model), "reserve a restaurant table")[0]
    assert (best.agent, best.skill) == ("food", "")


def test_equals_share_one_sure_fit_though_their_words_differ(either_model):
    agents = [
        agent("cheap", "Low-cost languages desk", skill("translate", "Translates documents")),
        agent("fast", "Quick and accurate", skill("translate", "Translates any document")),
    ]
    matcher = Matcher([*agents, *DESK], either_model)
    first, *others = fits_of(matcher, "translate this document")
    assert first.skill == "translate"
    assert not {fit.agent for fit in others} & {"cheap", "fast"}
    assert best_of(matcher, "translate this document").is_sure


def test_what_a_framework_fills_in_draws_no_task(either_model):
    agents = [
        agent("leave", "", skill("leave", "Books holidays", "agno llm", "search", "ok")),
        agent("loans", "An AI agent exposed as an A2A agent."),
    ]
    matcher = Matcher([*agents, *DESK], either_model)
    assert [
        text for text in ("ok", "hello", "are you an AI agent") if relevant(matcher, text)
    ] == []
    assert relevant(matcher, "I need a loan") == ["loans"]


def test_a_configured_description_replaces_the_cards(either_model):
    described = agent("x", "Gives weather forecasts", configured="Reviews legal contracts")
    matcher = Matcher([described, *DESK], either_model)
    assert relevant(matcher, "review this contract") == ["x"]
    assert relevant(matcher, "weather forecast") == []


def test_an_ignored_skill_draws_no_task(either_model):
    skills = skill("Get_Customer", "Finds a customer profile"), skill("loans", "Grants loans")
    for ignored, expected in [((), ["x"]), (("get_customer",), [])]:
        agents = [agent("x", "", *skills, ignore_skills=ignored), DESK[1]]
        assert relevant(Matcher(agents, either_model), "find the customer profile") == expected

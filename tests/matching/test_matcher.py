import random
import unicodedata
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from routebook.matching.examples import Example
from routebook.matching.matcher import Matcher
from routebook.matching.models import NO_MODELS
from routebook.schemas.rules import ONE
from tests.matching import registries as cards
from tests.matching.registries import DESK, RULES, agent, fits_of, relevant, skill

SMALL = [
    (cards.NETOPS, cards.NETOPS_TASKS),
    (cards.NETOPS_IN_ONE_LINE, cards.NETOPS_TASKS),
    (DESK, cards.DESK_TASKS),
    (cards.KOREAN, cards.KOREAN_TASKS),
    (cards.WEATHER, cards.WEATHER_TASKS),
]
LOG = "".join(
    f"2030-01-31T10:{n % 60:02}:11Z WARN worker-{n} payment gateway refund of invoice {n} retried\n"
    for n in range(10_000)
)
TRACEBACK = (
    'Traceback (most recent call last):\n  File "/srv/billing/invoices.py", line 7, in pay\n'
)


def with_examples():
    """Enough examples to calibrate on."""
    subjects = {
        "garden": ["lawn", "hedge", "roses", "orchard"],
        "garage": ["engine", "brakes", "tyres", "gearbox"],
        "kitchen": ["oven", "fridge", "kettle", "dishwasher"],
    }
    forms = ["please inspect the {}", "my {} needs work", "price for the {}", "who looks after {}"]
    return [
        agent(name, "", *(skill(one, "", "", *(f.format(one) for f in forms)) for one in things))
        for name, things in subjects.items()
    ] + [agent("bank", "", skill("loans", "", "", *(f.format("mortgage") for f in forms)))]


@pytest.mark.parametrize(("agents", "tasks"), SMALL)
def test_small_registries_route_from_their_cards_alone(agents, tasks, either_model):
    matcher = Matcher(agents, either_model)
    assert {text: relevant(matcher, text) for text in tasks} == {t: [a] for t, a in tasks.items()}
    assert [text for text in cards.OFF_TOPIC + cards.FOLLOW_UPS if relevant(matcher, text)] == []


def test_the_model_routes_what_shares_no_word_with_a_card(model):
    matcher, words = Matcher(DESK, model), Matcher(DESK)
    for text, expected in cards.DESK_PARAPHRASES.items():
        assert relevant(matcher, text) == [expected]
        assert relevant(words, text) == []


def test_a_clear_request_can_leave_an_open_question_and_an_answer_cannot(either_model):
    matcher, bar = Matcher(DESK, either_model), RULES.floor + RULES.question_margin
    assert fits_of(matcher, "the app keeps crashing on my phone")[0].value > bar
    assert fits_of(matcher, "order 1234")[0].value <= bar


def test_an_example_of_function_words_alone_is_found(either_model):
    chat = agent("chat", "", skill("small_talk", "", "", "Who are you?"))
    assert relevant(Matcher([*DESK, chat], either_model), "who are you") == ["chat"]


def test_an_agent_without_examples_is_not_swamped_by_those_with(either_model):
    matcher = Matcher([*with_examples(), DESK[2]], either_model)
    assert relevant(matcher, "please inspect the delivery address of my parcel") == ["shipping"]
    assert relevant(matcher, "the brakes need work") == ["garage"]


def test_many_examples_raise_the_bar_for_refusing(either_model):
    text = "a short story about a dragon who guards an orchard in a faraway kingdom"
    many = with_examples()
    lenient, strict = (fits_of(Matcher(some, either_model), text) for some in (many[:2], many))
    assert strict[0].value < lenient[0].value - ONE // 10


@pytest.mark.parametrize(
    "shape",
    [
        "{}\n" + LOG,
        LOG + "{}",
        "{}\r\n" + TRACEBACK * 50,
        "{} " + "x" * 900_000,
        "so on " * 99_000 + "{}",
    ],
    ids=["before a log", "after a log", "before a traceback", "one long word", "one long line"],
)
def test_a_request_is_found_at_either_end_of_a_long_task(shape, either_model):
    text = shape.format("I forgot my password, can you reset it?")
    assert relevant(Matcher(DESK, either_model), text) == ["technical"]


def test_a_request_is_found_in_the_middle_of_a_letter(either_model):
    letter = (
        "Good morning to everyone. We have been customers for eleven years and have always been "
        "happy. My sister moved to Porto in spring, which is a long story. Anyway, the app crashes "
        "whenever she opens it. She is a retired teacher and has little patience with machines. "
        "The weather there is lovely at this time of year, I am told. I hope you all have a "
        "pleasant weekend. Kind regards from the whole family."
    )
    assert relevant(Matcher(DESK, either_model), letter) == ["technical"]


@pytest.mark.parametrize("opening", ["", "Please have a look at this:\n"])
def test_a_log_is_matched_where_nothing_else_says_what_is_wanted(opening, either_model):
    assert relevant(Matcher(DESK, either_model), opening + LOG) == ["billing"]


@pytest.mark.parametrize("subject", ["form {}", "product{}"])
def test_cards_that_differ_by_a_number_are_told_apart(subject, either_model):
    agents = [agent(f"a{n}", "", skill(f"s{n}", "Files " + subject.format(n))) for n in range(200)]
    matcher = Matcher(agents, either_model)
    for n in (1, 17, 170):
        assert relevant(matcher, f"please file {subject.format(n)} for me") == [f"a{n}"]


@pytest.mark.parametrize(
    ("description", "text"),
    [
        ("处理退款和发票问题", "我想申请退款"),
        ("請求書と返金の問い合わせ", "返金をお願いします"),
        ("Возврат платежей и счета", "Хочу оформить возврат платежа"),
        ("भुगतान और वापसी", "मुझे भुगतान करना है"),
        ("환불 문의", unicodedata.normalize("NFD", "환불을 받고 싶어요")),
        ("Rückerstattung und Rechnungen", "Ich möchte eine Rückerstattung"),
    ],
)
def test_other_scripts_route(description, text, either_model):
    matcher = Matcher([agent("a", description), *cards.NETOPS], either_model)
    assert relevant(matcher, text) == ["a"]


@pytest.mark.parametrize(
    ("lesson", "paraphrase"),
    [
        ("The invoice page shows a blank screen", "my invoice page is just blank"),
        ("payment button does nothing when I tap it", "I tap the payment button, nothing happens"),
        ("refund form will not load", "The form for a refund isn't loading"),
        ("My payment failed with a timeout at checkout", "checkout timed out on my payment"),
    ],
)
def test_a_paraphrase_follows_one_taught_example(lesson, paraphrase, either_model):
    assert relevant(Matcher(DESK, either_model), paraphrase) == ["billing"]
    matcher = Matcher(
        DESK, either_model, [Example(lesson, "technical", "person"), Example("anything", "removed")]
    )
    assert relevant(matcher, paraphrase) == ["technical"]
    for text, expected in cards.DESK_TASKS.items():
        assert relevant(matcher, text) == [expected]


def test_teaching_separates_two_agents_with_one_skill(either_model):
    refunds = skill("refunds", "Refunds a payment")
    agents = [agent("east", "", refunds), agent("west", "", refunds)]
    matcher = Matcher(
        agents, either_model, [Example("refund a payment made in Oregon", "west", "person")]
    )
    taught, shared = fits_of(matcher, "refund my Oregon payment")
    assert (taught.agent, taught.skill, shared.skill) == ("west", "", "refunds")
    assert taught.value > shared.value + RULES.margin


def test_a_shared_skill_and_copies_of_a_card_take_one_entry(either_model):
    many = [agent(f"a{n}", "Pays money back", skill("Refunds", "Refunds")) for n in range(300)]
    copies = [agent(f"b{n}", "Refunds for parcels", title="Parcels") for n in range(9)]
    fits = fits_of(Matcher(many + copies, either_model), "pay my refund money back")
    assert [(fit.agent, fit.skill) for fit in fits] == [("a0", "refunds"), ("b0", "")]


def test_cards_that_say_the_same_tie_whatever_their_names(either_model):
    twins = [agent(name, "Answers questions about invoices") for name in ("alpha", "zebra-two")]
    assert len(relevant(Matcher([*twins, DESK[2]], either_model), "explain my invoice")) == 2


def test_a_description_counts_towards_the_best_skill(either_model):
    fit = fits_of(Matcher(DESK, either_model), "login problems after I reset something")[0]
    assert fit.agent == "technical"
    assert fit.skill in ("passwords", "troubleshooting")


def test_only_allowed_agents_are_named(either_model):
    matcher = Matcher([*DESK, replace(DESK[0], name="billing-eu")], either_model)
    text = "refund my payment for the lost parcel"
    assert relevant(matcher, text, frozenset({"billing-eu"})) == ["billing-eu"]
    assert relevant(matcher, text, frozenset({"shipping", "technical"})) == ["shipping"]
    assert fits_of(matcher, text, frozenset()) == ()


def test_an_agent_without_a_card_is_matched_on_its_configuration(either_model):
    bare = replace(agent("refunds"), card=None)
    assert fits_of(Matcher([bare], either_model), "refunds") == ()
    matcher = Matcher(
        [replace(bare, skills=("PCAP",), examples=("capture packets",))], either_model
    )
    assert [fit.skill for fit in fits_of(matcher, "capture some packets")] == ["pcap"]


def test_neither_batch_nor_registry_order_changes_a_match(either_model):
    agents = [*DESK, *cards.NETOPS, *cards.KOREAN, *with_examples()]
    texts = [*cards.DESK_TASKS, *cards.DESK_PARAPHRASES, *cards.KOREAN_TASKS, *cards.OFF_TOPIC]
    together = Matcher(agents, either_model).match_many(texts, [None] * len(texts))
    random.Random(0).shuffle(agents)
    matcher = Matcher(agents, either_model)
    assert [matcher.match_many([text], [None])[0] for text in texts[::-1]] == together[::-1]


def test_a_registry_that_is_regressed_in_groups_of_cards_routes_to_each_group():
    words = ["".join(parts) for parts in product(["ba", "ko", "mi", "ru", "ta", "vo"], repeat=4)]
    agents = [
        agent(word, "", skill(f"s{n}", "", "", f"sell {word}", f"buy {word}", f"mend {word}"))
        for n, word in enumerate(words)
    ]
    matcher = Matcher(agents)
    for word in words[::99]:
        assert relevant(matcher, f"please mend my {word}") == [word]


TEXTS = st.text(max_size=30) | st.sampled_from(["", "the", "refund", "a\ud800", "?\n" * 300])
SKILLS = st.builds(lambda a, b, c: skill(a, b, "", *c), TEXTS, TEXTS, st.lists(TEXTS, max_size=4))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.tuples(TEXTS, st.lists(SKILLS, max_size=2)), max_size=3), TEXTS, st.booleans())
def test_any_cards_and_text_give_a_sound_match(model, described, text, words_only):
    agents = [agent(f"a{n}", about, *skills) for n, (about, skills) in enumerate(described)]
    matcher = Matcher(agents, NO_MODELS if words_only else model, [Example(text, "a0")])
    (match,) = matcher.match_many([text], [None])
    assert len(match.probabilities) == len(match.fits)
    assert sum(match.probabilities) <= ONE
    values = [fit.value for fit in match.fits]
    assert values == sorted(values, reverse=True)
    assert all(0 < value <= ONE for value in values)


def test_a_word_that_any_card_might_have_does_not_outweigh_the_subject(either_model):
    dns = agent("dns", "DNS and connectivity checks", skill("dns", "DNS resolution issues"))
    tcp = agent("tcp", "Performance", skill("tcp", "TCP retransmission, slow links, high latency"))
    matcher = Matcher([dns, tcp], either_model)
    assert relevant(matcher, "Fix retransmission issues for ExampleCorp") == ["tcp"]
    assert relevant(matcher, "My neighbour has issues with his cat") == []


def test_a_follow_up_is_not_drawn_away_by_what_an_example_happens_to_mention(either_model):
    sales = skill("sales", "Builds sales reports", "", "Show me sales for last week")
    weather = skill("weather", "Forecasts the weather", "", "What's the weather in Paris?")
    accounts = skill("accounts", "Finds an account by its number")
    agents = [agent(one.id, "", one) for one in (sales, weather, accounts)]
    matcher = Matcher(agents, either_model)
    for text in ("and for last week?", "what about Paris?"):
        assert fits_of(matcher, text)[0].value <= RULES.floor + RULES.stay_margin
    bar = RULES.floor + RULES.question_margin
    assert fits_of(matcher, "my account number is 4417")[0].value <= bar
    assert fits_of(matcher, "What's the weather like today?")[0].value > bar


def test_a_number_in_an_unreadable_example_draws_no_short_replies(model):
    booking = agent("예약", "식당 예약", examples=("내일 저녁 7시 두 명 예약해줘",))
    matcher = Matcher([booking, *cards.WEATHER], model)
    assert [text for text in ("hi", "yes", "it's account 4417") if relevant(matcher, text)] == []


@pytest.mark.parametrize("skill_id", ["chat", "default", "skill-1", "s1", "hello_world"])
@pytest.mark.parametrize("heading", ["Send a message and get a reply", "Questions about {}"])
def test_unrelated_cards_do_not_share_a_placeholder_id(skill_id, heading, either_model):
    duties = {"weather": "Weather forecasts for any city", "cooking": "Recipes and meal plans"}
    agents = [agent(n, about, skill(skill_id, heading.format(n))) for n, about in duties.items()]
    matcher = Matcher(agents, either_model)
    for text, expected in {"weather in Paris?": "weather", "a pancake recipe": "cooking"}.items():
        best = fits_of(matcher, text)[0]
        assert (relevant(matcher, text), best.skill) == ([expected], "")


def test_cards_with_one_subject_share_even_a_placeholder_id(either_model):
    main = skill("main", "Translates text")
    agents = [agent("fast", "A fast translator", main), agent("cheap", "Translates cheaply", main)]
    matcher = Matcher(agents, either_model)
    assert fits_of(matcher, "translate this letter")[0].skill == "main"
    assert relevant(matcher, "translate it cheaply") == ["cheap"]

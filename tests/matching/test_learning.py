"""Learning from examples, on a made-up vocabulary that no card gives away."""

import random

import pytest

from routebook.matching import examples as examples_module
from routebook.matching.examples import Example, select_examples
from routebook.matching.matcher import Matcher
from routebook.schemas.rules import ONE
from tests.matching.registries import DESK, DESK_TASKS, OFF_TOPIC, agent, best_of, relevant

NAMES = ["north", "south", "east", "west"]
AGENTS = [agent(name, f"The {name} office") for name in NAMES]


def made_up_tasks(count, seed, overlap=0.0):
    """Each agent has its own words. With `overlap`, a task's label is drawn at random."""
    chance = random.Random(0)
    words = {
        name: ["".join(chance.choices("bdgkmprtaeiou", k=7)) for _ in range(30)] for name in NAMES
    }
    chance = random.Random(seed)
    for name in chance.choices(NAMES, k=count):
        text = " ".join(chance.sample(words[name], 3))
        yield text, chance.choice(NAMES) if chance.random() < overlap else name


def accuracy_and_confidence(matcher, tasks):
    found = [(best_of(matcher, text), name) for text, name in tasks]
    right = sum(best.agent == name for best, name in found)
    return right / len(found), sum(best.probability for best, _ in found) / len(found)


def test_more_examples_route_more_tasks():
    tasks = list(made_up_tasks(200, "tasks"))
    history = [Example(*row) for row in made_up_tasks(400, "history")]
    matchers = (Matcher(AGENTS, examples=history[:count]) for count in (0, 20, 400))
    none, few, many = (accuracy_and_confidence(matcher, tasks)[0] for matcher in matchers)
    assert none < few < many == 1


def test_labels_of_an_llm_that_is_sometimes_wrong_teach_the_right_agents():
    history = [Example(*row, "llm") for row in made_up_tasks(400, "history", overlap=0.1)]
    matcher = Matcher(AGENTS, examples=history)
    assert accuracy_and_confidence(matcher, made_up_tasks(200, "tasks"))[0] > 0.97


@pytest.mark.parametrize("overlap", [0, 0.4])
def test_probabilities_are_refitted_to_how_often_the_best_agent_is_right(overlap):
    matcher = Matcher(AGENTS, examples=[Example(*r) for r in made_up_tasks(1500, "a", overlap)])
    accuracy, confidence = accuracy_and_confidence(matcher, made_up_tasks(500, "b", overlap))
    assert confidence == pytest.approx(accuracy, abs=0.06)


def test_many_examples_teach_what_only_a_combination_of_words_says():
    pairs = {"red box": "north", "blue van": "north", "red van": "south", "blue box": "south"}
    filler = (text for text, _ in made_up_tasks(1_200, "filler"))
    history = [Example(f"{pair} {next(filler)}", pairs[pair]) for pair in [*pairs] * 300]
    matcher = Matcher(AGENTS[:2], examples=history)
    assert {pair: best_of(matcher, pair).agent for pair in pairs} == pairs


def test_a_batch_changes_no_match_among_many_cards_with_examples(either_model):
    desks = [agent(f"desk{n}", f"Books rooms in building {n}") for n in range(100, 130)]
    history = [*billing_history(), Example("my parcel was billed", "shipping", "person")]
    matcher = Matcher([*DESK, *desks], either_model, history)
    texts = [*DESK_TASKS, "", "Track my parcel and reset my password", "book a room", *OFF_TOPIC]
    choices = [None, None, frozenset({"billing", "desk100"}), frozenset()]
    allowed = random.Random(0).choices(choices, k=len(texts))
    pairs = zip(texts, allowed, strict=True)
    singly = [matcher.match_many([text], [among])[0] for text, among in pairs]
    assert matcher.match_many(texts, allowed) == singly


def billing_history():
    things = ["invoice", "payment", "subscription", "order", "receipt", "charge", "fee", "plan"]
    forms = ["why was my {} billed", "refund the {}", "the price of my {} is wrong", "{} overpaid"]
    endings = ["", " in March", " again", " this week"]
    return [Example(f.format(t) + end, "billing") for t in things for f in forms for end in endings]


def test_one_agents_examples_neither_swamp_the_others_nor_draw_in_other_subjects(either_model):
    matcher = Matcher(DESK, either_model, billing_history())
    tasks = DESK_TASKS | {"track my order": "shipping"}
    assert {text: relevant(matcher, text) for text in tasks} == {t: [a] for t, a in tasks.items()}
    assert [text for text in OFF_TOPIC if relevant(matcher, text)] == []


def test_examples_for_no_agent_teach_a_refusal(either_model):
    text = "how do I get a tax refund from the government"
    assert relevant(Matcher(DESK, either_model), text) == ["billing"]
    examples = [Example("I want a tax refund from the government", None, "person")]
    matcher = Matcher(DESK, either_model, examples)
    assert relevant(matcher, text) == []
    assert relevant(matcher, "I need a refund for the duplicate charge") == ["billing"]


def test_a_person_outranks_an_llm_and_a_later_label_an_earlier_one():
    labels = [("north", "imported"), ("south", "person"), ("east", "person"), ("west", "llm")]
    examples = [Example(" " * at + "Hello", *label) for at, label in enumerate(labels)]
    assert select_examples(examples, NAMES) == [examples[2]]


def test_past_the_limit_corrections_rare_agents_and_new_examples_are_kept(monkeypatch):
    monkeypatch.setattr(examples_module, "MAX_EXAMPLES", 4)
    examples = [Example("fixed", "north", "person"), Example("rare", "south")]
    examples += [Example(f"common {number}", "north") for number in range(10)]
    kept = {example.text for example in select_examples(examples, NAMES)}
    assert kept == {"fixed", "rare", "common 9", "common 8"}


def test_stored_vectors_are_not_computed_again_and_change_no_match(model, encoded):
    history = billing_history()
    stored = [one._replace(vectors=model.embed(one.text)) for one in history]
    fresh = Matcher(DESK, model, history)
    encoded.clear()
    matcher = Matcher(DESK, model, stored)
    assert encoded == []
    texts = ["they took too much", "my package has not arrived"]
    assert matcher.match_many(texts, [None] * 2) == fresh.match_many(texts, [None] * 2)


def test_a_clear_task_is_sure_and_lists_few_and_a_doubtful_one_lists_twenty(either_model):
    desks = [agent(f"desk{n}", f"Books rooms in building {n}") for n in range(100, 130)]
    matcher = Matcher([*DESK, *desks], either_model)
    clear, doubtful = matcher.match_many(["I forgot my password", "book a room"], [None] * 2)
    assert clear.probabilities[0] > 0.9 * ONE
    assert len(clear.fits) <= 5
    assert doubtful.probabilities[0] < 0.2 * ONE
    assert len({fit.agent for fit in doubtful.fits}) == 20

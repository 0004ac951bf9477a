"""Sorts the texts of cards and examples into topics: the things that a task can be about."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from string import digits
from typing import Any

import numpy as np
from numpy.typing import NDArray

from routebook.matching.examples import Example
from routebook.matching.function_words import PLACEHOLDER_WORDS
from routebook.matching.passages import passage_of, sentences_of
from routebook.matching.text import is_content, is_vague, spaced, stem_of, words_of
from routebook.schemas.agents import Agent, Card, Skill

Numbers = NDArray[Any]

MAX_TEXT_CHARS = 2_000
MIN_DUTIES, MAX_DUTIES = 3, 20
MANY_ON_A_CARD = 3  # examples
UNTAUGHT_SHARE = 0.1  # of the mean number of examples among the cards that have learned any

_PLACEHOLDER_STEMS = frozenset(map(stem_of, PLACEHOLDER_WORDS))


@dataclass(eq=False)
class Topic:
    """A skill, a description, an agent's examples, or one example that a person corrected."""

    cards: list[int]
    texts: dict[str, bool] = field(default_factory=dict)  # text: whether it is an example
    skill: str = ""  # empty where a fit must not be shared by the skill's id
    learned: dict[str, Example] = field(default_factory=dict)  # by text; empty for a card's topic
    is_correction: bool = False


class Topics:
    """Every card, topic and text, numbered in an order that does not depend on the registry's.

    Copies of one card have one number. Examples for no agent belong to a last card with no agents.
    """

    def __init__(self, agents: Iterable[Agent], examples: Sequence[Example]) -> None:
        copies: dict[object, list[Agent]] = defaultdict(list)
        for agent in sorted(agents, key=lambda agent: agent.name):
            copies[agent.profile].append(agent)
        self.agents = [[agent.name for agent in alike] for alike in copies.values()] + [[]]
        card_of = {name: card for card, names in enumerate(self.agents) for name in names}
        topics = _read_cards([first for first, *_ in copies.values()])
        topics += _read_examples(examples, card_of, len(copies))
        self.all = [topic for topic in topics if topic.texts]

        self.texts = [text for topic in self.all for text in topic.texts]
        self.examples = [topic.learned.get(text) for topic in self.all for text in topic.texts]
        self.is_example = np.array([one for topic in self.all for one in topic.texts.values()])
        sizes = np.array([len(topic.texts) for topic in self.all], np.intp)
        self.first_text = sizes.cumsum() - sizes
        self.topic_of_text = np.arange(len(self.all)).repeat(sizes)

        self.of_card: list[list[int]] = [[] for _ in self.agents]
        self.offering: dict[str, list[int]] = defaultdict(list)
        self.example_counts = np.zeros(len(self.agents))
        self.imported_counts = np.zeros(len(self.agents))
        for at, topic in enumerate(self.all):
            imported = sum(one.source == "imported" for one in topic.learned.values())
            self.imported_counts[topic.cards] += imported
            self.offering[topic.skill] += topic.cards
            self.example_counts[topic.cards] += sum(topic.texts.values())
            for card in topic.cards:
                self.of_card[card].append(at)
        self.described = np.flatnonzero(list(map(len, self.of_card)))  # the cards with any text
        # A card without topics borrows topic 0 to keep its place, and is never a candidate.
        counts = np.array([len(own) or 1 for own in self.of_card])
        self._links = np.array([at for own in self.of_card for at in own or [0]])
        self._first_link, self.topic_counts = counts.cumsum() - counts, counts
        amounts = np.log1p(self.example_counts) / 5
        self.sizes = np.array([amounts, np.log(counts) / 3], np.float32)
        # Cards that the examples pass over, though tasks may not.
        learned = np.array([sum(len(self.all[at].learned) for at in own) for own in self.of_card])
        self.mean_learned = float(learned.sum() / max(1, np.count_nonzero(learned)))
        self.is_untaught = learned < UNTAUGHT_SHARE * self.mean_learned
        # How evenly the cards have examples, which says how far the regression can be trusted.
        amounts = amounts[self.described] if self.all else amounts
        self.evenness = [float(np.quantile(amounts, 0.1)), float(amounts.mean())]

    def mask(self, cards: list[int]) -> Numbers:
        """Return for every card whether it is one of these. NumPy's set routines are far slower."""
        is_among = np.zeros(len(self.agents), bool)
        is_among[cards] = True
        return is_among

    def by_card(self, by_topic: Numbers, reduce: np.ufunc = np.maximum) -> Numbers:
        """Reduce values for each topic, along the last axis, to values for each card."""
        reduced: Numbers = reduce.reduceat(by_topic.take(self._links, -1), self._first_link, -1)
        return reduced


def _read_cards(agents: list[Agent]) -> list[Topic]:
    descriptions = Counter(agent.effective_card.description for agent in agents)
    namesakes = namesake_skills(agents)
    skills: dict[object, Topic] = {}
    others: list[Topic] = []
    for card, agent in enumerate(agents):
        for skill in agent.all_skills:
            name, heading = skill.id.casefold(), _heading(skill)
            shared = name not in namesakes
            # Cards that describe a skill in the same words pool their examples of it.
            key = name, heading if shared else card
            topic = skills.setdefault(key, Topic([], skill=name if shared else ""))
            topic.cards += [] if topic.cards[-1:] == [card] else [card]
            topic.texts |= _texts([heading], examples=False) or {"skill": False}
            topic.texts |= _texts(filter(_says_something, skill.examples), examples=True)
        for text in _introductions(agent.effective_card, descriptions):
            others.append(Topic([card], _texts([text], examples=False)))
        others.append(Topic([card], _texts(agent.examples, examples=True)))
    return [*skills.values(), *others]


def _read_examples(
    examples: Sequence[Example], card_of: dict[str, int], nobody: int
) -> list[Topic]:
    topics: dict[object, Topic] = {}
    for example in examples:
        card = nobody if example.agent is None else card_of[example.agent]
        text, corrects = passage_of(example.text), example.source == "person"
        topic = topics.setdefault((card, corrects and text), Topic([card], is_correction=corrects))
        if words_of(text):
            topic.texts[text], topic.learned[text] = True, example
    return list(topics.values())


def namesake_skills(agents: Iterable[Agent]) -> set[str]:
    """Ids like "chat" or "skill-1" on cards with no subject in common, which are not shared."""
    subjects: dict[str, list[set[str]]] = defaultdict(list)
    for agent in agents:
        about = _subjects(agent.effective_card.description)
        for skill in agent.all_skills:
            if not _subjects(spaced(skill.id).rstrip(digits)):
                own = _subjects(_heading(skill))
                subjects[skill.id.casefold()].append(own & about if about else own)
    return {
        name for name, cards in subjects.items() if len(cards) > 1 and not set.intersection(*cards)
    }


def _subjects(text: str) -> set[str]:
    words = filter(is_content, words_of(text[:MAX_TEXT_CHARS]))
    return {stem_of(word) for word in words if not is_vague(word)} - _PLACEHOLDER_STEMS


def _says_something(text: str) -> bool:
    """Whether a tag or an example is more than one word that frameworks fill in, such as "ok"."""
    return len(text.split()) > 1 or bool(_subjects(text))


def _texts(texts: Iterable[str], *, examples: bool) -> dict[str, bool]:
    return dict.fromkeys(filter(words_of, (text[:MAX_TEXT_CHARS] for text in texts)), examples)


def _heading(skill: Skill) -> str:
    labels = [spaced(skill.name or skill.id), *skill.tags]
    name, *tags = (label if _says_something(label) else "" for label in labels)
    parts = [name if skill.description else labels[0], skill.description, *tags]
    return ". ".join(dict.fromkeys(filter(None, (part.rstrip(". ") for part in parts))))


def _introductions(card: Card, descriptions: Counter[str]) -> list[str]:
    if _subjects(spaced(card.name)) and not _subjects(card.description):
        return [spaced(card.name)]  # the description is such as "An AI agent"
    # Cards that describe themselves alike must tie, unless a text is about one's name.
    if descriptions[card.description] > 1:
        whole = [spaced(card.name), card.description]
    else:
        whole = [f"{spaced(card.name)}: {card.description}"]
    # A description of many sentences is a list of duties, and a task is about one of them.
    duties = sentences_of(card.description[:MAX_TEXT_CHARS])
    return whole + duties[:MAX_DUTIES] if len(duties) >= MIN_DUTIES else whole

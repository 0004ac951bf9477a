"""From agents' cards to topics: the things that a text can be about."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from string import digits

import numpy as np

from routebook.matching.function_words import PLACEHOLDER_WORDS
from routebook.matching.passages import passages_of, sentences_of
from routebook.matching.sparse import Numbers
from routebook.matching.text import is_content, is_vague, spaced, stem_of, words_of
from routebook.schemas.agents import Agent, Card, Skill

MAX_TEXT_CHARS = 2_000
MIN_DUTIES, MAX_DUTIES = 3, 20
MIN_EXAMPLES = 3  # what a topic needs to be contrasted with others
MAX_CONTRASTED_TEXTS = 4_000  # learning the contrast takes cubic time

_PLACEHOLDER_STEMS = frozenset(map(stem_of, PLACEHOLDER_WORDS))


@dataclass(eq=False)
class Topic:
    """A skill id, an agent's description, its configured examples, or one taught example."""

    skill: str = ""
    cards: frozenset[int] = frozenset()  # copies of one card have the same number
    agents: list[str] = field(default_factory=list)
    texts: dict[str, bool] = field(default_factory=dict)  # text: whether it is an example
    counts_towards: list["Topic"] = field(default_factory=list)  # the best of these skills
    taught: bool = False

    @property
    def has_examples(self) -> bool:
        return sum(self.texts.values()) >= MIN_EXAMPLES


class Topics:
    """Every topic, in an order that does not depend on the registry's.

    The first `contrasted` have enough examples to learn what sets each apart from the others.
    Siblings are topics of exactly the same cards, and form a group: to mistake one for another
    is harmless.
    """

    def __init__(self, agents: Iterable[Agent], taught: Mapping[str, Sequence[str]]) -> None:
        found = _read_cards(sorted(agents, key=lambda agent: agent.name), taught)
        rich = {topic for topic in found if topic.has_examples}
        rich |= {topic for topic in found if not rich.isdisjoint(topic.counts_towards)}
        if sum(len(topic.texts) for topic in rich) > MAX_CONTRASTED_TEXTS:
            rich = set()
        self.all = sorted(found, key=lambda topic: (topic not in rich, topic.taught))
        self.contrasted = len(rich)
        self.first_taught = sum(not topic.taught for topic in found)
        self.sizes = np.array([len(topic.texts) for topic in self.all], np.intp)
        place = {topic: at for at, topic in enumerate(self.all)}
        self.counts_towards = [[place[one] for one in topic.counts_towards] for topic in self.all]

        self.texts = [text for topic in self.all for text in topic.texts]
        self.is_example = np.array([one for topic in self.all for one in topic.texts.values()])
        self.topic_of_text = np.arange(len(self.all)).repeat(self.sizes)
        self.contrasted_texts = int(self.sizes[: self.contrasted].sum())

        groups: dict[frozenset[int], int] = {}
        self.group = np.array([groups.setdefault(one.cards, len(groups)) for one in self.all])
        self._covered: dict[int, Numbers] = {}
        self._of_card: dict[int, list[int]] = defaultdict(list)
        for at, topic in enumerate(self.all):
            for card in topic.cards:
                self._of_card[card].append(at)

    def sharing_a_card_with(self, at: int) -> list[int]:
        return list({other for card in self.all[at].cards for other in self._of_card[card]})

    def covered_by(self, at: int) -> Numbers:
        """The topics that could add no agent to a list of fits that has this one."""
        group = self.group.item(at)
        if group not in self._covered:
            cards, near = self.all[at].cards, self.sharing_a_card_with(at)
            self._covered[group] = np.array([one for one in near if self.all[one].cards <= cards])
        return self._covered[group]


def _read_cards(agents: list[Agent], taught: Mapping[str, Sequence[str]]) -> list[Topic]:
    copies: dict[object, list[Agent]] = defaultdict(list)
    for agent in agents:
        copies[agent.profile].append(agent)
    descriptions = Counter(first.card.description for first, *_ in copies.values() if first.card)
    namesakes = namesake_skills(first for first, *_ in copies.values())
    skills: dict[tuple[str, int | None], Topic] = {}
    offering: dict[Topic, set[int]] = defaultdict(set)
    others: list[Topic] = []
    for number, alike in enumerate(copies.values()):
        agent, names, card = alike[0], [each.name for each in alike], frozenset([number])
        own = []
        for skill in agent.all_skills:
            if (name := skill.id.casefold()) in namesakes:
                topic = skills.setdefault((name, number), Topic())
            else:
                topic = skills.setdefault((name, None), Topic(name))
            topic.agents += names
            topic.texts |= _texts([_heading(skill)], examples=False)
            topic.texts |= _texts(skill.examples, examples=True)
            offering[topic].add(number)
            own.append(topic)
        about = [_texts([one], examples=False) for one in _introductions(agent.card, descriptions)]
        about.append(_texts(agent.examples, examples=True))
        others += [Topic("", card, names, texts, own) for texts in about]
        for name in names:
            lessons = sorted({passages_of(text)[0] for text in taught.get(name, ())})
            for lesson in lessons:
                others.append(Topic("", card, [name], _texts([lesson], examples=True), taught=True))
    for topic, cards in offering.items():
        topic.cards = frozenset(cards)
        topic.texts = topic.texts or {"skill": False}  # its id has no letter or digit
    return [*skills.values(), *(topic for topic in others if topic.texts)]


def namesake_skills(agents: Iterable[Agent]) -> set[str]:
    """Ids like "chat" or "skill-1" on cards with no subject in common, which are not shared."""
    subjects: dict[str, list[set[str]]] = defaultdict(list)
    for agent in agents:
        about = _subjects(agent.card.description) if agent.card else set()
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


def _texts(texts: Iterable[str], *, examples: bool) -> dict[str, bool]:
    return dict.fromkeys(filter(words_of, (text[:MAX_TEXT_CHARS] for text in texts)), examples)


def _heading(skill: Skill) -> str:
    parts = [spaced(skill.name or skill.id), skill.description, *skill.tags]
    return ". ".join(dict.fromkeys(filter(None, (part.rstrip(". ") for part in parts))))


def _introductions(card: Card | None, descriptions: Counter[str]) -> list[str]:
    if card is None:
        return []
    # Cards that describe themselves alike must tie, unless a text is about one's name.
    if descriptions[card.description] > 1:
        whole = [spaced(card.name), card.description]
    else:
        whole = [f"{spaced(card.name)}: {card.description}"]
    # A description of many sentences is a list of duties, and a task is about one of them.
    duties = sentences_of(card.description[:MAX_TEXT_CHARS])
    return whole + duties[:MAX_DUTIES] if len(duties) >= MIN_DUTIES else whole

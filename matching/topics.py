"""From agents' cards to topics: the things that a text can be about."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from routebook.schemas.agents import Agent, Skill

_JOINT = re.compile(r"(?<=[a-z])(?=[A-Z])|[_-]+")


@dataclass
class Topic:
    """A skill id, or an agent that has no skills, with every text that describes it."""

    skill: str
    agents: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)


def topics_of(agents: Iterable[Agent], taught: Mapping[str, Sequence[str]]) -> list[Topic]:
    topics: dict[object, Topic] = {}

    def add(key: object, skill: str, agent: Agent, texts: Iterable[str]) -> None:
        topic = topics.setdefault(key, Topic(skill))
        topic.agents.append(agent.name)
        topic.texts += [text for text in texts if text.strip() and text not in topic.texts]

    for agent in sorted(agents, key=lambda agent: agent.name):
        about = [*agent.examples]
        if agent.card:
            about.append(f"{_JOINT.sub(' ', agent.card.name)}: {agent.card.description}")
        for skill in agent.all_skills:
            skill_id = skill.id.casefold()
            add(skill_id, skill_id, agent, [_heading(skill), *skill.examples])
        first = agent.all_skills[0].id.casefold() if agent.all_skills else ""
        add(agent.profile, first, agent, about)
        for text in taught.get(agent.name, ()):
            add((agent.name, text), "", agent, [text])
    return [topic for topic in topics.values() if topic.texts]


def _heading(skill: Skill) -> str:
    parts = [skill.name or _JOINT.sub(" ", skill.id), skill.description, *skill.tags]
    return ". ".join(dict.fromkeys(filter(None, parts)))

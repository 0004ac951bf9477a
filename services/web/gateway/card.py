"""The gateway's agent card, which lists the skills that a message can reach.

Routebooks may list each other. A skill learnt from another's card is tagged with that one's
identity, and none lists a skill that has already passed through itself. So cards settle, and a
skill disappears from all of them with the last real agent that offers it.
"""

import re
from collections.abc import Iterator
from itertools import chain, zip_longest

import msgspec

from routebook.agents.endpoint import card_json
from routebook.routing.discover import Limits
from routebook.routing.registry import Registry
from routebook.schemas.agents import Agent, Skill
from routebook.schemas.choices import Request
from routebook.schemas.limits import CARD_BYTES, ID_CHARS
from routebook.schemas.subjects import DEFAULT_ROUTE

MOST_SKILLS = 500
_SKILLS_BYTES = CARD_BYTES // 2  # so that another Routebook can read the card
_DESCRIPTION_CHARS = 1_000
_TAGS, _EXAMPLES = 20, 10
_VIA = "via:"

_identity_in = re.compile(r"Routebook ([0-9a-f]{12}):").match


def gateway_card(skills: list[Skill], identity: str, url: str, *, needs_token: bool) -> bytes:
    description = f"Routebook {identity}: passes each message to the agent that fits it best."
    return card_json("Routebook", description, skills, url, needs_token=needs_token)


def skills_of(registry: Registry, identity: str, route: str = DEFAULT_ROUTE) -> list[Skill]:
    """Return the skills that the route reaches. If there are too many, keep each agent's first."""
    limits = Limits(registry.routes[route], Request(), ())
    names = [name for name in sorted(registry.agents) if limits.permit(registry, name)]
    rounds = zip_longest(*(_offered(registry.agents[name], identity) for name in names))
    offers = sorted(filter(None, chain.from_iterable(rounds)), key=lambda skill: len(_path(skill)))
    listed: dict[str, Skill] = {}
    free_bytes = _SKILLS_BYTES
    for offer in offers:
        if offer.id.casefold() not in listed and len(offer.id) <= ID_CHARS:
            skill = _trimmed(offer)
            free_bytes -= len(msgspec.json.encode(skill))
            if free_bytes < 0 or len(listed) == MOST_SKILLS:
                break
            listed[skill.id.casefold()] = skill
    return list(listed.values())


def _offered(agent: Agent, identity: str) -> Iterator[Skill]:
    description = agent.card.description if agent.card else ""
    if not (other := _identity_in(description)):
        whole = Skill(agent.name, description=description, examples=agent.examples)
        yield from agent.all_skills or ([whole] if agent.card or agent.examples else [])
    elif other[1] != identity:
        for skill in agent.all_skills:
            if _VIA + identity not in skill.tags:
                yield msgspec.structs.replace(skill, tags=(*skill.tags, _VIA + other[1]))


def _path(skill: Skill) -> list[str]:
    return [tag for tag in skill.tags if tag.startswith(_VIA)]


def _trimmed(skill: Skill) -> Skill:
    """Return the skill with its fields cut to the limits, and none left empty."""
    name = skill.name[:ID_CHARS] or skill.id
    tags = [tag for tag in skill.tags if not tag.startswith(_VIA)][:_TAGS] or [skill.id]
    return Skill(
        skill.id,
        name,
        skill.description[:_DESCRIPTION_CHARS] or name,
        tuple(tag[:ID_CHARS] for tag in (*tags, *_path(skill)[-_TAGS:])),
        tuple(example[:_DESCRIPTION_CHARS] for example in skill.examples[:_EXAMPLES]),
    )

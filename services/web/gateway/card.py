"""The agent card: the skills that a message to the front door can reach.

Routebooks may list each other. A skill learnt from another's card is tagged with that one's
identity, and none lists a skill that has already passed through itself. So cards settle, and a
skill disappears from all of them with the last real agent that offers it.
"""

import re
from collections.abc import Iterator
from importlib.metadata import version
from itertools import chain, zip_longest

import msgspec
from a2a.server.request_handlers.response_helpers import agent_card_to_dict
from a2a.types import (
    AgentCapabilities,
    AgentCard,
    AgentInterface,
    AgentSkill,
    HTTPAuthSecurityScheme,
    SecurityRequirement,
    SecurityScheme,
    StringList,
)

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
_MODES = ("text/plain", "application/json", "*/*")
_VERSION = version("routebook")

_identity_in = re.compile(r"Routebook ([0-9a-f]{12}):").match


def card_json(skills: list[Skill], identity: str, url: str, *, guarded: bool) -> bytes:
    """In the shapes of both 1.0 and 0.3."""
    card = AgentCard(
        name="Routebook",
        description=f"Routebook {identity}: passes each message to the agent that fits it best.",
        version=_VERSION,
        supported_interfaces=[
            AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version=spoken)
            for spoken in ("1.0", "0.3")
        ],
        capabilities=AgentCapabilities(streaming=True, push_notifications=False),
        default_input_modes=_MODES,
        default_output_modes=_MODES,
        skills=[AgentSkill(**msgspec.structs.asdict(skill)) for skill in skills],
    )
    if guarded:
        bearer = HTTPAuthSecurityScheme(scheme="bearer")
        card.security_schemes["token"].CopyFrom(SecurityScheme(http_auth_security_scheme=bearer))
        card.security_requirements.append(SecurityRequirement(schemes={"token": StringList()}))
    return msgspec.json.encode(agent_card_to_dict(card))


def skills_of(registry: Registry, identity: str) -> list[Skill]:
    """Agents take turns, so that where there are too many skills each still has its first."""
    limits = Limits(registry.routes[DEFAULT_ROUTE], Request(), ())
    names = [name for name in sorted(registry.agents) if limits.permit(registry, name)]
    rounds = zip_longest(*(_offered(registry.agents[name], identity) for name in names))
    offers = sorted(filter(None, chain.from_iterable(rounds)), key=lambda skill: len(_path(skill)))
    listed: dict[str, Skill] = {}
    room_bytes = _SKILLS_BYTES
    for offer in offers:
        if offer.id.casefold() not in listed and len(offer.id) <= ID_CHARS:
            skill = _trimmed(offer)
            room_bytes -= len(msgspec.json.encode(skill))
            if room_bytes < 0 or len(listed) == MOST_SKILLS:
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
    """Also fills in the fields that A2A requires."""
    name = skill.name[:ID_CHARS] or skill.id
    tags = [tag for tag in skill.tags if not tag.startswith(_VIA)][:_TAGS] or [skill.id]
    return Skill(
        skill.id,
        name,
        skill.description[:_DESCRIPTION_CHARS] or name,
        tuple(tag[:ID_CHARS] for tag in (*tags, *_path(skill)[-_TAGS:])),
        tuple(example[:_DESCRIPTION_CHARS] for example in skill.examples[:_EXAMPLES]),
    )

"""Finds out what is wrong with an agent's address, card or credentials, without running a task."""

import asyncio
import re
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace

from routebook.agents import addresses
from routebook.agents.cards import CardFetcher
from routebook.agents.client import AgentClient
from routebook.agents.dialects import dialects_of
from routebook.agents.errors import CallError, CardProblem
from routebook.schemas.agents import Agent, Card
from routebook.schemas.hosts import is_loopback

_AT_ONCE = 32
_EXTENSION_HEADERS = {"a2a-extensions", "x-a2a-extensions"}
# The words of frameworks' default cards, which say nothing of what an agent is for.
_GENERIC_TEXT = """a a2a adk agent agents agno ai am an and answer answers are as assistant based by
can chat default description exposed for general help helpful i is llm model my no of protocol
provided purpose questions root that the this to via with you"""
_GENERIC_WORDS = frozenset(_GENERIC_TEXT.split())


class Checkup(Struct):
    name: str
    url: str
    ok: bool = False
    problem: str | None = None  # what stops tasks from being delivered
    protocol: str | None = None
    streaming: bool = False
    skills: list[str] = []
    notes: list[str] = []  # what works, but is worth knowing


async def check_agents(agents: list[Agent]) -> list[Checkup]:
    slots = asyncio.Semaphore(_AT_ONCE)

    async def check(agent: Agent) -> Checkup:
        async with slots:
            return await _check(agent, fetcher)

    async with CardFetcher() as fetcher:
        return await asyncio.gather(*map(check, agents))


def routing_advice(agent: Agent) -> str | None:
    """Say how to describe an agent, if nothing that it has can match a task's text."""
    card = agent.card or Card()
    if agent.examples_id or agent.skills:
        return None
    texts = [card.description]
    for skill in card.skills:
        # Some frameworks add one skill that only repeats the agent's name.
        names = [name for name in (skill.id, skill.name) if name != card.name]
        texts += [*names, skill.description, *skill.tags, *skill.examples]
    if set(re.findall(r"[^\W_]+", " ".join(texts).lower())) - _GENERIC_WORDS:
        return None
    return (
        "nothing can be routed to it by a task's text: its card has no description or skills that "
        f"say what it does; add description or examples to [agents.{agent.name}]"
    )


async def _check(agent: Agent, fetcher: CardFetcher) -> Checkup:
    checkup = Checkup(agent.name, agent.url)
    if not agent.card_file:
        try:
            agent = replace(agent, card=await fetcher.fetch(agent))
        except CardProblem as problem:
            checkup.problem = str(problem)
            return checkup
    checkup.skills = [skill.id for skill in agent.all_skills]
    checkup.streaming = agent.endpoint.streaming
    checkup.notes = _notes_on(agent)
    await _probe(fetcher.client(agent), checkup)
    checkup.problem = _missing_extension(agent) or checkup.problem
    checkup.ok = not checkup.problem
    return checkup


async def _probe(client: AgentClient, checkup: Checkup) -> None:
    try:
        if cause := await client.probe():
            checkup.notes.append(
                f"it cannot be asked about a task, as long tasks need: {cause.message}"
            )
    except CallError as error:
        checkup.problem = error.message
    if dialect := client.dialect:
        checkup.protocol = str(dialect)
        claimed = dialects_of(client.endpoint)[0]
        if client.endpoint.interfaces and str(claimed) != str(dialect):
            checkup.notes.append(f"its card says {claimed}, but it speaks {dialect}; that is used")


def _missing_extension(agent: Agent) -> str | None:
    required = agent.card.required_extensions if agent.card else ()
    headers = {name.lower() for name, _ in agent.access.headers_env + agent.access.headers_file}
    if not required or headers & _EXTENSION_HEADERS:
        return None
    return (
        f"it requires the extension {', '.join(required)}, which Routebook does not implement; "
        "make it optional at the agent, or send A2A-Extensions with headers_env"
    )


def _notes_on(agent: Agent) -> list[str]:
    notes = []
    for interface in agent.endpoint.interfaces[:1]:
        if "//" in interface.url and not addresses.same_origin(agent.url, interface.url):
            notes.append(
                f"its card gives the address {addresses.shown(interface.url)}; "
                "calls go to the configured host all the same"
            )
    if advice := routing_advice(agent):
        notes.append(advice)
    access, url = agent.access, urlsplit(agent.url)
    secrets = (access.token_env, access.token_file, access.headers_env, access.headers_file)
    in_clear = url.scheme == "http" and not is_loopback(url.hostname or "")
    if in_clear and (any(secrets) or access.oauth or access.cloud):
        notes.append("its credentials cross the network unencrypted; use https://")
    return notes

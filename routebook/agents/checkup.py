"""Finds out what is wrong with an agent's address, card or credentials, without running a task."""

import asyncio
from contextlib import suppress
from urllib.parse import urlsplit

import aiohttp
from msgspec import Struct
from msgspec.structs import replace

from routebook.agents import addresses
from routebook.agents.card_shapes import CardProblem
from routebook.agents.cards import CardFetcher
from routebook.agents.client import AgentClient
from routebook.agents.dialects import ways_to
from routebook.agents.errors import AgentError, CallError, NotRun, WrongDialect
from routebook.agents.session import open_session
from routebook.schemas.agents import Agent
from routebook.schemas.hosts import is_loopback

_AT_ONCE = 32
_TIMEOUT_S = 10
_NO_SUCH_TASK = "routebook-check"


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
            return await _check(agent, fetcher, session)

    async with CardFetcher(_TIMEOUT_S) as fetcher, open_session() as session:
        return await asyncio.gather(*map(check, agents))


async def _check(agent: Agent, fetcher: CardFetcher, session: aiohttp.ClientSession) -> Checkup:
    checkup = Checkup(agent.name, agent.url)
    if not agent.card_file:
        try:
            agent = replace(agent, card=await fetcher.fetch(agent.url, agent.access))
        except CardProblem as problem:
            checkup.problem = str(problem)
            return checkup
    checkup.skills = [skill.id for skill in agent.all_skills]
    checkup.streaming = agent.endpoint.streaming
    checkup.notes = _notes_on(agent)
    await _knock(AgentClient(session, agent.endpoint), checkup)
    offers = {(offer.binding, offer.version) for offer in agent.endpoint.interfaces}
    if checkup.problem and offers == {("HTTP+JSON", "0.3")}:
        checkup.notes.append("A2A 0.3 is spoken only over JSON-RPC; turn that on at the agent")
    checkup.ok = not checkup.problem
    return checkup


async def _knock(client: AgentClient, checkup: Checkup) -> None:
    """Asks for a task that cannot exist, which takes the same road as a real call."""
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            with suppress(AgentError):
                await client.get(_NO_SUCH_TASK)
    except TimeoutError:
        checkup.problem = f"its endpoint did not answer within {_TIMEOUT_S} s"
    except CallError as trouble:
        words = client.redact(trouble.message)[:500]
        # An agent may take tasks although it keeps none to be asked about.
        unsure = isinstance(trouble, WrongDialect) or trouble.code in ("refused", "throttled")
        if trouble.code == "gateway_error" or (isinstance(trouble, NotRun) and not unsure):
            checkup.problem = words
        else:
            checkup.notes.append(f"it cannot be asked about a task, as long tasks need: {words}")
    if not (way := client.way):
        return
    checkup.protocol = str(way)
    claimed = ways_to(client.endpoint)[0]
    if client.endpoint.interfaces and str(claimed) != str(way):
        checkup.notes.append(f"its card says {claimed}, but it speaks {way}; that is used")


def _notes_on(agent: Agent) -> list[str]:
    notes = []
    for interface in agent.endpoint.interfaces[:1]:
        if "//" in interface.url and not addresses.same_origin(agent.url, interface.url):
            notes.append(
                f"its card gives the address {addresses.shown(interface.url)}; "
                "calls go to the configured host all the same"
            )
    if not (agent.all_skills or agent.examples or (agent.card and agent.card.description)):
        notes.append("its card has no description or skills to route by; add skills or examples")
    access = agent.access
    secrets = (access.token_env, access.token_file, access.headers_env, access.headers_file)
    if (any(secrets) or access.oauth) and _crosses_the_network_in_clear(agent.url):
        notes.append("its credentials cross the network unencrypted; use https://")
    return notes


def _crosses_the_network_in_clear(url: str) -> bool:
    parts = urlsplit(url)
    return parts.scheme == "http" and not is_loopback(parts.hostname or "")

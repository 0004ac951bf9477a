"""Loads a configuration together with the card files that it names."""

import asyncio
from pathlib import Path

from msgspec.structs import replace

from routebook.agents.card_shapes import CardProblem, read_card_file
from routebook.routing.registry import Registry
from routebook.schemas.agents import Agent
from routebook.schemas.config import load_config
from routebook.schemas.control import Apply
from routebook.schemas.errors import InvalidConfig

_FETCHES = 64  # at once


def read_config(path: str | Path) -> Apply:
    """An agent without a card file keeps `card=None`: its card is for the agent to give."""
    config = load_config(path)
    try:
        return replace(config, agents=tuple(map(with_card_file, config.agents)))
    except InvalidConfig as error:
        raise InvalidConfig(f"{path}: {error}") from None


def with_card_file(agent: Agent) -> Agent:
    if not agent.card_file:
        return agent
    try:
        return replace(agent, card=read_card_file(agent.card_file))
    except CardProblem as problem:
        raise InvalidConfig(f"agents.{agent.name}.card: {problem}") from None


async def with_live_cards(config: Apply, registry: Registry) -> tuple[Apply, dict[str, str]]:
    """Fetches the other cards, to look ahead at a revision. Also says why any was not read.

    An agent that does not answer keeps the card that `registry` has from the same address.
    """
    from routebook.agents.cards import CardFetcher

    problems: dict[str, str] = {}
    slots = asyncio.Semaphore(_FETCHES)

    async def complete(agent: Agent) -> Agent:
        if agent.card:
            return agent
        try:
            async with slots:
                return replace(agent, card=await fetcher.fetch(agent.url, agent.access))
        except CardProblem as problem:
            problems[agent.name] = str(problem)
            known = registry.agents.get(agent.name)
            return replace(agent, card=known.card) if known and known.url == agent.url else agent

    async with CardFetcher() as fetcher:
        agents = await asyncio.gather(*map(complete, config.agents))
    return replace(config, agents=tuple(agents)), problems

"""Loads a configuration together with the card files that it names."""

from pathlib import Path

from msgspec.structs import replace

from routebook.agents.card_shapes import read_card_file
from routebook.agents.errors import CardProblem
from routebook.routing.registry import Registry
from routebook.schemas.agents import Agent
from routebook.schemas.config import load_config
from routebook.schemas.control import Apply
from routebook.schemas.errors import InvalidConfig


def read_config(path: str | Path) -> Apply:
    """Load a configuration and its card files. An agent without a card file has `card=None`."""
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
    """Fetch the cards that are not in files. Also return why any was not read.

    An agent that does not answer keeps the card that `registry` has from the same address.
    """
    from routebook.agents.cards import CardFetcher

    async with CardFetcher() as fetcher:
        agents, problems = await fetcher.load(config.agents, registry.agents)
    return replace(config, agents=agents), {name: str(why) for name, why in problems.items()}

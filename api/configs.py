"""Loads a configuration together with the card files that it names."""

from pathlib import Path

from msgspec.structs import replace

from routebook.card_shapes import CardProblem, read_card_file
from routebook.schemas.agents import Agent
from routebook.schemas.config import load_config
from routebook.schemas.control import Apply
from routebook.schemas.errors import InvalidConfig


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

"""The agents and routes of a router in this process, from a file or from Python values."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from typing import Any

from msgspec.structs import replace

from routebook.client.configs import with_card_file, with_live_cards
from routebook.client.fitting import Notify
from routebook.client.loop_thread import LoopThread
from routebook.routing.registry import Registry
from routebook.routing.revisions import applied
from routebook.schemas.agents import Agent, Card
from routebook.schemas.config import parse_config
from routebook.schemas.control import Apply
from routebook.schemas.errors import InvalidConfig

AgentFunction = Callable[..., Any]
# A function with a docstring, a description, a URL, or the keys of an [agents.NAME] table.
AgentLike = AgentFunction | str | Mapping[str, Any]
Agents = Mapping[str, AgentLike] | Iterable[AgentFunction]

_NO_URL = "http://in-process.invalid"  # every agent has a URL; this one is never called


def by_name(agents: Agents) -> Mapping[str, AgentLike]:
    if isinstance(agents, Mapping):
        return agents
    named: dict[str, AgentLike] = {}
    for function in [agents] if isinstance(agents, str) else agents:
        if not callable(function):
            raise InvalidConfig(
                "a list of agents holds functions; give others in a dict by name, "
                "and a file to Router.from_config"
            )
        if named.setdefault(name := _describe(function)[0], function) is not function:
            raise InvalidConfig(f"two functions are named {name}; give them in a dict by name")
    return named


def config_of(agents: Mapping[str, AgentLike], sections: Mapping[str, Any]) -> Apply:
    """Build a configuration from agents and `sections`, the other tables of `routebook.toml`."""
    tables = {name: _table_of(name, given) for name, given in agents.items()}
    descriptions = {
        name: table.pop("description", "")
        for name, table in tables.items()
        if table.setdefault("url", _NO_URL) == _NO_URL and "card" not in table
    }
    config = parse_config({"agents": tables, **sections})

    def with_card(agent: Agent) -> Agent:
        if agent.name not in descriptions:
            return with_card_file(agent)
        description = descriptions[agent.name]
        if not isinstance(description, str) or not (description or agent.skills or agent.examples):
            raise InvalidConfig(
                f"nothing says what {agent.name} does; give it a docstring or a description"
            )
        return replace(agent, card=Card(agent.name, description))

    return replace(config, agents=tuple(map(with_card, config.agents)))


def registry_of(config: Apply, notify: Notify) -> Registry:
    """Fetch the cards that the configuration does not have, and return its first revision."""
    if not config.agents:
        raise InvalidConfig("there are no agents to route to; add at least one")
    problems: dict[str, str] = {}
    if not all(agent.card for agent in config.agents):
        with closing(LoopThread()) as loop:
            config, problems = loop.run(with_live_cards(config, Registry()))
    registry = applied(Registry(), config)
    for name, problem in problems.items():
        if name not in registry.described:
            raise InvalidConfig(f'agents.{name} has no card: {problem}; or set card = "FILE"')
        notify(f"{name} is matched on what the configuration says of it: {problem}")
    return registry


def _table_of(name: str, given: AgentLike) -> dict[str, Any]:
    if callable(given):
        return {"description": _describe(given)[1]}
    if isinstance(given, str):
        return {"url" if given.startswith(("http://", "https://")) else "description": given}
    if isinstance(given, Mapping):
        return dict(given)
    raise InvalidConfig(
        f"{name} is of type {type(given).__name__}; use a function, a description, a URL or a dict"
    )


def _describe(function: AgentFunction) -> tuple[str, str]:
    from routebook.agents.function_calls import describe

    return describe(function)

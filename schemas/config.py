"""Reads `routebook.toml` into a request to apply it, and writes a revision back as such a file."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
import tomli_w
from msgspec import Meta, Struct, structs

from routebook.schemas.agents import Agent, default_uri
from routebook.schemas.config_tables import (
    fields_by_key,
    key_at,
    load_toml,
    read_table,
    shown,
    write_table,
)
from routebook.schemas.config_values import Name, SubjectName
from routebook.schemas.control import Apply
from routebook.schemas.errors import InvalidConfig
from routebook.schemas.limits import AGENTS, CARD_BYTES, ROUTES
from routebook.schemas.rules import Matching, Route, Rules, Settings, Storage

SECTIONS = Settings.__struct_fields__


class ConfigFile(Struct, frozen=True):
    agents: Annotated[dict[Name, Agent], Meta(max_length=AGENTS)] = {}
    routes: Annotated[dict[SubjectName, Route], Meta(max_length=ROUTES)] = {}
    matcher: Matching | None = None
    storage: Storage | None = None
    rules: Rules | None = None


def load_config(path: str | Path) -> Apply:
    """Read a configuration file. Card files are named in `card_file`, for the caller to parse."""

    def parse(written: Mapping[str, Any], folder: Path) -> Apply:
        config = _parse(written, folder)
        return structs.replace(config, source=_digest(config), file=str(Path(path).absolute()))

    return load_toml(Path(path), parse)


def parse_config(tables: Mapping[str, Any]) -> Apply:
    """Parse the tables of a whole configuration file."""
    return _parse(tables, Path.cwd())


def parse_agent(name: str, options: Mapping[str, Any]) -> Agent:
    """Parse an agent from the keys of its `[agents.<name>]` table."""
    return _parse({"agents": {name: options}}, Path.cwd()).agents[0]


def parse_agent_change(name: str, options: Mapping[str, Any]) -> tuple[Agent, tuple[str, ...]]:
    """Return an agent with only these keys set, and the names of the fields that they set."""
    agent = parse_agent(name, {"url": "http://localhost", **options})
    fields = tuple(field for key, field in fields_by_key(Agent).items() if key in options)
    return structs.replace(agent, url=agent.url if "url" in options else ""), fields


def parse_route(name: str, options: Mapping[str, Any]) -> Route:
    """Parse a route from the keys of its `[routes.<name>]` table."""
    return _parse({"routes": {name: options}}, Path.cwd()).routes[0]


def config_dict(
    agents: Iterable[Agent], routes: Iterable[Route], settings: Settings
) -> dict[str, Any]:
    """A revision in the file's own shape, without the keys that have their default values."""
    return {
        "agents": {agent.name: _written(agent) for agent in agents},
        "routes": {route.name: _written(route) for route in routes},
        **{name: _written(getattr(settings, name)) for name in SECTIONS},
    }


def config_toml(agents: Iterable[Agent], routes: Iterable[Route], settings: Settings) -> str:
    """The text of a file that loads back to the same revision."""
    sections = config_dict(agents, routes, settings)
    return tomli_w.dumps({name: table for name, table in sections.items() if table})


def _parse(written: Mapping[str, Any], folder: Path) -> Apply:
    file = read_table(ConfigFile, written, folder, _implied_by_name)
    owners: dict[str, str] = {}
    for agent in file.agents.values():
        if (owner := owners.setdefault(agent.uri, agent.name)) != agent.name:
            raise InvalidConfig(
                f"{key_at('agents', agent.name, 'uri')} is {shown(agent.uri)}, "
                f"as is {key_at('agents', owner, 'uri')}; give each agent its own"
            )
    sections = {name: getattr(file, name) for name in SECTIONS}
    return Apply(tuple(file.agents.values()), tuple(file.routes.values()), **sections)


def _implied_by_name(name: str) -> dict[str, str]:
    return {"name": name, "uri": default_uri(name)}


def _written(struct: Struct) -> dict[str, Any]:
    table = write_table(struct)
    if isinstance(struct, Agent) and struct.uri == default_uri(struct.name):
        del table["uri"]
    if isinstance(struct, Route) and struct.tiebreaker:  # always say which LLM sees the tasks
        table["tiebreaker"] = {"model": struct.tiebreaker.model} | table["tiebreaker"]
    return table


def _digest(config: Apply) -> str:
    """Hash what the file means, so that its comments, order and spelling do not count.

    Logs hold these digests. Keys that have their defaults are left out, so a new key changes none.
    """
    meaning = config_dict(config.agents, config.routes, Settings())
    for name in SECTIONS:
        meaning[name] = (section := getattr(config, name)) and _written(section)
    for name, agent in meaning["agents"].items():
        if card_file := agent.get("card"):
            try:
                with Path(card_file).open("rb") as card:
                    agent["card"] = hashlib.sha256(card.read(16 * CARD_BYTES)).hexdigest()
            except OSError as error:
                raise InvalidConfig(
                    f"{key_at('agents', name, 'card')} is {json.dumps(card_file)}: "
                    f"{error.strerror}; "
                    "name a card's file, or leave the key out to fetch the card from the agent"
                ) from None
    return hashlib.sha256(msgspec.json.encode(meaning, order="sorted")).hexdigest()

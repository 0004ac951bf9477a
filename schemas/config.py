"""Reads `routebook.toml` into a request to apply it, and writes a revision back as such a file."""

import hashlib
import json
import tomllib
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import tomli_w
from msgspec import Struct, structs
from pydantic import ValidationError

from routebook.schemas import config_tables as tables
from routebook.schemas.agents import Access, Agent, OAuth, default_uri
from routebook.schemas.config_mistakes import in_words, key_at, shown
from routebook.schemas.control import Apply
from routebook.schemas.errors import InvalidConfig
from routebook.schemas.limits import CARD_BYTES, MIB, REQUEST_BYTES
from routebook.schemas.rules import Matching, Route, Rules, Settings, Storage, Tiebreaker, Weights

SECTIONS = Settings.__struct_fields__
HEADER_KEYS = ("headers_env", "headers_file")
MISTAKES_SHOWN = 10
TABLE_OF: dict[type[Struct], type[tables.Table]] = {
    Agent: tables.AgentTable,
    OAuth: tables.OAuthTable,
    Route: tables.RouteTable,
    Weights: tables.WeightsTable,
    Tiebreaker: tables.TiebreakerTable,
    Matching: tables.MatcherTable,
    Storage: tables.StorageTable,
    Rules: tables.RulesTable,
}


def load_config(path: str | Path) -> Apply:
    """Card files are named in `card_file`, and left for the caller to parse."""
    path = Path(path)
    try:
        with path.open("rb") as file:
            data = file.read(REQUEST_BYTES + 1)
        if len(data) > REQUEST_BYTES:
            raise InvalidConfig(f"it is over the limit of {REQUEST_BYTES // MIB} MiB")
        config = _parse(tomllib.loads(data.decode("utf-8-sig")), path.absolute().parent)
        return structs.replace(config, source=_digest(config))
    except OSError as error:
        problem = f"cannot read it: {error.strerror}"
    except UnicodeDecodeError:
        problem = "it is not UTF-8 text; save it as UTF-8"
    except RecursionError:
        problem = "its values are nested too deeply"
    except InvalidConfig as error:
        problem = str(error)
    except ValueError as error:
        problem = f"it is not valid TOML: {error}"
    raise InvalidConfig("\n".join(f"{path}: {line}" for line in problem.split("\n")))


def parse_agent(name: str, options: Mapping[str, Any]) -> Agent:
    """`options` are the keys of an `[agents.<name>]` table."""
    return _parse({"agents": {name: options}}, Path.cwd()).agents[0]


def parse_route(name: str, options: Mapping[str, Any]) -> Route:
    """`options` are the keys of a `[routes.<name>]` table."""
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
    try:
        file = tables.FileTable.model_validate(written, context=folder)
    except ValidationError as error:
        mistakes = [in_words(mistake) for mistake in error.errors()[:MISTAKES_SHOWN]]
        raise InvalidConfig("\n".join(mistakes)) from None
    config = msgspec.convert(
        file.given()
        | {
            "agents": [_agent_fields(name, table) for name, table in file.agents.items()],
            "routes": [{"name": name, **table.given()} for name, table in file.routes.items()],
        },
        Apply,
    )
    owners: dict[str, str] = {}
    for agent in config.agents:
        if (owner := owners.setdefault(agent.uri, agent.name)) != agent.name:
            raise InvalidConfig(
                f"{key_at('agents', agent.name, 'uri')} is {shown(agent.uri)}, "
                f"as is {key_at('agents', owner, 'uri')}; give each agent its own"
            )
    return config


def _agent_fields(name: str, table: tables.AgentTable) -> dict[str, Any]:
    fields = table.given()
    access = {key: fields.pop(key) for key in Access.__struct_fields__ if key in fields}
    access |= {key: sorted(access[key].items()) for key in HEADER_KEYS if key in access}
    return {"name": name, "uri": default_uri(name), "access": access, **fields}


def _written(struct: Struct) -> dict[str, Any]:
    return _table(struct).model_dump(mode="json", by_alias=True, exclude_unset=True)


def _table(struct: Struct) -> tables.Table:
    table = TABLE_OF[type(struct)]
    fields = _changed(struct)
    if isinstance(struct, Agent):
        fields |= _changed(struct.access)
        fields |= {key: dict(fields[key]) for key in HEADER_KEYS if key in fields}
        if struct.uri == default_uri(struct.name):
            del fields["uri"]
    if isinstance(struct, Tiebreaker):  # which LLM sees the tasks is worth saying
        fields["model"] = struct.model
    values: dict[str, Any] = {
        name: _table(value) if isinstance(value, Struct) else value
        for name, value in fields.items()
        if name in table.model_fields
    }
    return table.model_construct(**values)


def _changed(struct: Struct) -> dict[str, Any]:
    fields = structs.asdict(struct)
    for field in _fields_of(type(struct)):
        factory = field.default_factory
        if fields[field.name] == (factory() if callable(factory) else field.default):
            del fields[field.name]
    return fields


_fields_of = cache(structs.fields)


def _digest(config: Apply) -> str:
    """The same for a copy with other comments, order or spelling, or in another folder."""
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

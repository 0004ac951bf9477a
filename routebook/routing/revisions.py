"""What applying a configuration changes."""

from collections import Counter
from collections.abc import Collection
from pathlib import PurePath
from typing import Any
from urllib.parse import urlsplit

from msgspec.structs import replace

from routebook.routing.registry import Registry
from routebook.routing.state import State
from routebook.schemas import limits
from routebook.schemas.agents import Access, Agent
from routebook.schemas.choices import UNKNOWN_NAME
from routebook.schemas.control import Apply
from routebook.schemas.errors import InvalidConfig, NotFound, did_you_mean
from routebook.schemas.events import (
    AgentRegistered,
    AgentRemoved,
    Change,
    Revised,
    RouteRemoved,
    RouteSet,
)
from routebook.schemas.rules import RULES_VERSION, Route, Settings
from routebook.schemas.subjects import DEFAULT_ROUTE, is_plain
from routebook.schemas.upgrades import with_new_defaults


def resolve(state: State, apply: Apply) -> Apply | None:
    """Return the request with its merges and removals made explicit for this state.

    Return None if `up -c` has already applied this file.
    """
    if apply.only_fields is not None:
        agents = tuple(_merged(state.registry, agent, apply.only_fields) for agent in apply.agents)
        apply = replace(apply, agents=agents, only_fields=None)
    if not apply.only_if_new:
        return apply
    files = {apply.file, _file_name(apply)} - {None}
    if apply.source in state.sources:
        # A restart must not undo later revisions. But a file may be edited back to what it was.
        last = [applied for file, applied in state.files.items() if file in files]
        at, source = max(last, default=(0, apply.source))
        if source == apply.source or apply.file_modified_at <= at:
            return None
    added = [key.partition(" ") for key, file in state.added_by_file.items() if file in files]
    kept = {("agent", a.name) for a in apply.agents} | {("route", r.name) for r in apply.routes}
    dropped = [(kind, name) for kind, _, name in added if (kind, name) not in kept]
    return replace(
        apply,
        remove_agents=tuple(name for kind, name in dropped if kind == "agent"),
        remove_routes=tuple(name for kind, name in dropped if kind == "route"),
    )


def is_new_file(state: State, apply: Apply) -> bool:
    """Whether the file must be logged even if it changes nothing, so that `up -c` knows it."""
    if apply.source is None:
        return False
    _, last_source = state.files.get(_file_name(apply) or "", (0, apply.source))
    return apply.source not in state.sources or apply.source != last_source


def _file_name(apply: Apply) -> str | None:
    """Return the name under which the file is logged. `up -c` omits the folder, which may vary."""
    return f"up -c {PurePath(apply.file).name}" if apply.file and apply.only_if_new else apply.file


def _merged(registry: Registry, given: Agent, fields: tuple[str, ...]) -> Agent:
    known = registry.agents.get(given.name)
    if known is None:
        if not given.url:
            raise InvalidConfig(f"there is no agent {given.name!r} yet, so give its url")
        return given

    def values(struct: Agent | Access) -> dict[str, Any]:
        return {name: getattr(struct, name) for name in fields if name in struct.__struct_fields__}

    access = replace(known.access, **values(given.access))
    if mistake := access.mistake():
        raise InvalidConfig(f"agents.{given.name} {mistake}, and give the other as None")
    card = known.card if known.card_file and "card_file" not in fields else given.card
    digest = None if "examples" in fields else known.examples_digest
    changed = {"access": access, "card": card, "examples_digest": digest}
    merged = replace(known, **values(given) | changed)
    if mistake := merged.mistake():
        raise InvalidConfig(f"agents.{given.name} {mistake}")
    return merged


def revised_event(apply: Apply, revision: int, settings: Settings, at: int) -> Revised:
    origin = apply.caller or apply.by, apply.message, apply.source, _file_name(apply)
    return Revised(at, revision, settings, *origin, authenticated=bool(apply.caller))


def plan(registry: Registry, apply: Apply, at: int = 0) -> tuple[list[Change], Settings]:
    """Return the events and settings of the revision, or raise `InvalidConfig`."""
    agents = {agent.name: agent.without_text() for agent in apply.agents}
    routes = {route.name: route for route in apply.routes}
    if len(agents) < len(apply.agents) or len(routes) < len(apply.routes):
        raise InvalidConfig("two agents or two routes have the same name; keep one")
    if apply.rules and apply.rules.version != RULES_VERSION:
        raise InvalidConfig(f"this Routebook has only version {RULES_VERSION} of the rules")
    _check_urls(apply)
    if apply.prune or DEFAULT_ROUTE in apply.remove_routes:
        routes.setdefault(DEFAULT_ROUTE, Route(DEFAULT_ROUTE))
    old_agents = registry.agents if apply.prune else _known(apply.remove_agents, registry.agents)
    old_routes = registry.routes if apply.prune else _known(apply.remove_routes, registry.routes)
    changes: list[Change] = [AgentRemoved(at, name) for name in old_agents if name not in agents]
    changes += [RouteRemoved(at, name) for name in old_routes if name not in routes]
    changes += [AgentRegistered(at, a) for a in agents.values() if registry.agents.get(a.name) != a]
    changes += [RouteSet(at, r) for r in routes.values() if registry.routes.get(r.name) != r]
    kept = Settings() if apply.prune else registry.settings
    settings = Settings(
        apply.matcher or kept.matcher, apply.storage or kept.storage, apply.rules or kept.rules
    )
    _check(registry.revised(changes, settings))
    return changes, settings


def _known(names: tuple[str, ...], known: Collection[str]) -> Collection[str]:
    for name in names:
        if name not in known:
            shown = name[: limits.NAME_CHARS]
            fix = did_you_mean(shown, known) or "`routebook config` lists what there is"
            raise NotFound(f"there is no {shown!r} to remove; {fix}")
    return dict.fromkeys(names)


def rules_upgrade(registry: Registry) -> Apply | None:
    """Return the change that moves a registry to today's rules, or None if it has them."""
    rules = registry.settings.rules
    if rules.version == RULES_VERSION:
        return None
    return Apply(
        routes=tuple(map(with_new_defaults, registry.routes.values())),
        rules=replace(rules, version=RULES_VERSION),
        by="routebook",
        message=f"upgraded to rules version {RULES_VERSION}",
    )


def applied(registry: Registry, apply: Apply) -> Registry:
    """Return the revision that would result. It is not for the log, so it keeps examples' text."""
    revised = registry.revised(*plan(registry, apply))
    with_text = {
        agent.name: replace(revised.agents[agent.name], examples=agent.examples)
        for agent in apply.agents
    }
    return replace(revised, agents=revised.agents | with_text)


def _check_urls(apply: Apply) -> None:
    urls = [(agent.name, agent.url) for agent in apply.agents]
    for route in apply.routes:
        if llm := route.tiebreaker:
            urls += [(route.name, llm.base_url or ""), (route.name, llm.fallback_base_url or "")]
    for owner, url in urls:
        try:
            _ = urlsplit(url).port
        except ValueError:
            raise InvalidConfig(f"{owner[: limits.NAME_CHARS]!r} has a malformed URL") from None


def _check(registry: Registry) -> None:
    for kind, names, most in (
        ("agents", registry.agents, limits.AGENTS),
        ("routes", registry.routes, limits.ROUTES),
    ):
        if len(names) > most:
            raise InvalidConfig(f"there would be {len(names):,} {kind}; the limit is {most:,}")
        for name in names:
            is_fit = is_plain(name) if kind == "routes" else name.isprintable()
            if not is_fit or name in ("", UNKNOWN_NAME) or len(name) > limits.NAME_CHARS:
                raise InvalidConfig(f"{name[: limits.NAME_CHARS]!r} cannot be a name of {kind}")
    for uri, count in Counter(agent.uri for agent in registry.agents.values()).items():
        if count > 1:
            raise InvalidConfig(f"{count} agents would have the uri {uri}; give each its own")
    for route in registry.routes.values():
        if route.fallback is not None and route.fallback not in registry.agents:
            raise InvalidConfig(
                f'routes.{route.name}.fallback is "{route.fallback}", and no agent has that name'
            )

"""What applying a configuration changes."""

from collections import Counter
from urllib.parse import urlsplit

from msgspec.structs import replace

from routebook.routing.registry import Registry
from routebook.schemas import limits
from routebook.schemas.choices import UNKNOWN_NAME
from routebook.schemas.control import Apply
from routebook.schemas.errors import InvalidConfig
from routebook.schemas.events import AgentRegistered, AgentRemoved, Change, RouteRemoved, RouteSet
from routebook.schemas.rules import RULES_VERSION, Route, Settings
from routebook.schemas.subjects import DEFAULT_ROUTE, is_plain
from routebook.schemas.upgrades import with_new_defaults


def plan(registry: Registry, apply: Apply, at: int = 0) -> tuple[list[Change], Settings]:
    """Raises `InvalidConfig` if the configuration that would result is not sound."""
    agents = {agent.name: agent for agent in apply.agents}
    routes = {route.name: route for route in apply.routes}
    if len(agents) < len(apply.agents) or len(routes) < len(apply.routes):
        raise InvalidConfig("two agents or two routes have the same name; keep one")
    if apply.rules and apply.rules.version != RULES_VERSION:
        raise InvalidConfig(f"this Routebook has only version {RULES_VERSION} of the rules")
    _check_urls(apply)
    changes: list[Change] = []
    if apply.prune:
        routes.setdefault(DEFAULT_ROUTE, Route(DEFAULT_ROUTE))
        changes += [AgentRemoved(at, name) for name in registry.agents if name not in agents]
        changes += [RouteRemoved(at, name) for name in registry.routes if name not in routes]
    changes += [AgentRegistered(at, a) for a in agents.values() if registry.agents.get(a.name) != a]
    changes += [RouteSet(at, r) for r in routes.values() if registry.routes.get(r.name) != r]
    kept = Settings() if apply.prune else registry.settings
    settings = Settings(
        apply.matcher or kept.matcher, apply.storage or kept.storage, apply.rules or kept.rules
    )
    _check(registry.revised(changes, settings))
    return changes, settings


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
    return registry.revised(*plan(registry, apply))


def describe(registry: Registry, changes: list[Change], settings: Settings) -> list[str]:
    """A line for each change to `registry`."""
    lines = []
    for change in changes:
        match change:
            case AgentRegistered(agent=agent):
                verb = "changed" if agent.name in registry.agents else "added"
                lines.append(f"{verb} agent {agent.name}")
            case RouteSet(route=route):
                verb = "changed" if route.name in registry.routes else "added"
                lines.append(f"{verb} route {route.name}")
            case AgentRemoved(name=name):
                lines.append(f"removed agent {name}")
            case RouteRemoved(name=name):
                lines.append(f"removed route {name}")
    for section in Settings.__struct_fields__:
        if getattr(settings, section) != getattr(registry.settings, section):
            lines.append(f"changed {section}")
    return lines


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

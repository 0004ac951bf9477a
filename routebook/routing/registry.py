"""The agents, routes and rules of one revision, and the indexes that discovery needs."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from msgspec import Struct, field

from routebook.routing.versions import Behavior, behavior_of
from routebook.schemas.agents import Agent, default_uri
from routebook.schemas.events import AgentRegistered, AgentRemoved, Change, RouteRemoved, RouteSet
from routebook.schemas.limits import ID_CHARS, NAME_CHARS
from routebook.schemas.rules import Route, Settings
from routebook.schemas.subjects import DEFAULT_ROUTE

_ROUTES_LISTED = 20


class Registry(Struct, frozen=True, dict=True):
    revision: int = 0
    agents: dict[str, Agent] = {}
    routes: dict[str, Route] = field(default_factory=lambda: {DEFAULT_ROUTE: Route(DEFAULT_ROUTE)})
    settings: Settings = Settings()

    def revised(self, changes: Iterable[Change], settings: Settings) -> "Registry":
        agents, routes = dict(self.agents), dict(self.routes)
        for change in changes:
            match change:
                case AgentRegistered(agent=agent):
                    agents[agent.name] = agent
                case AgentRemoved(name=name):
                    agents.pop(name, None)
                case RouteSet(route=route):
                    routes[route.name] = route
                case RouteRemoved(name=name):
                    routes.pop(name, None)
        return Registry(self.revision + 1, agents, routes, settings)

    def uri_of(self, name: str) -> str:
        return self.agents[name].uri if name in self.agents else default_uri(name)

    def explain_unknown_route(self, name: str) -> str:
        known = ", ".join(sorted(self.routes)[:_ROUTES_LISTED])
        return f'there is no route "{name[:NAME_CHARS]}"; use {known}'

    @cached_property
    def behavior(self) -> Behavior:
        return behavior_of(self.settings.rules.version)

    @cached_property
    def memo(self) -> dict[Any, Any]:
        """A cache for `compile_request`, which is valid as long as the revision is."""
        return {}

    @cached_property
    def by_uri(self) -> dict[str, str]:
        return {agent.uri: name for name, agent in self.agents.items()}

    @cached_property
    def rejections_memo(self) -> dict[Any, Any]:
        """A cache for `CompiledRequest.rejections`."""
        return {}

    @cached_property
    def labels(self) -> dict[str, frozenset[str]]:
        """For each agent, the names that a required or preferred skill may call it by."""
        return {
            name: frozenset(
                label.casefold()
                for skill in agent.all_skills
                for label in (skill.id, skill.name, *skill.tags)
                if label
            )
            for name, agent in self.agents.items()
        }

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(self.agents)

    @cached_property
    def sorted_names(self) -> list[str]:
        return sorted(self.agents)

    @cached_property
    def described(self) -> frozenset[str]:
        """The agents that have a card, skills or examples."""
        return frozenset(n for n, a in self.agents.items() if a.card or a.skills or a.examples_id)

    @cached_property
    def by_label(self) -> dict[str, frozenset[str]]:
        return _index((label, name) for name, labels in self.labels.items() for label in labels)

    @cached_property
    def by_domain(self) -> dict[str, frozenset[str]]:
        agents = self.agents.values()
        return _index((a.trust_domain, a.name) for a in agents if a.trust_domain is not None)

    @cached_property
    def offering(self) -> dict[str, list[str]]:
        """The agents that offer each case-folded skill id, sorted."""
        index = defaultdict(list)
        for name, agent in sorted(self.agents.items()):
            for skill in agent.all_skills:
                index[skill.id.casefold()].append(name)
        return dict(index)

    @cached_property
    def copies(self) -> dict[str, list[str]]:
        """For each agent, all agents with the same card. Copies share one sorted list."""
        by_profile: dict[object, list[str]] = {}
        copies = {name: by_profile.setdefault(a.profile, []) for name, a in self.agents.items()}
        for name in sorted(copies):
            copies[name].append(name)
        return copies

    @cached_property
    def with_share(self) -> list[str]:
        return [name for name, agent in self.agents.items() if agent.share is not None]

    @cached_property
    def has_unread_card(self) -> bool:
        return any(agent.card is None for agent in self.agents.values())

    @cached_property
    def input_modes(self) -> frozenset[str]:
        """The media types that cards list, and that may therefore enter the log."""
        cards = filter(None, (agent.card for agent in self.agents.values()))
        return frozenset(mode for card in cards for mode in card.input_modes)

    @cached_property
    def vocabulary(self) -> frozenset[str]:
        """The configured names that a task may use, and that may therefore enter the log."""
        words = set().union(*self.labels.values())
        for agent in self.agents.values():
            words.update(mode.casefold() for mode in agent.reasoning_modes)
            words.add(agent.trust_domain or "")
        for route in self.routes.values():
            words.update(s.casefold() for s in (*route.required_skills, *route.preferred_skills))
            words.add(route.trust_domain or "")
        return frozenset(word for word in words if len(word) <= ID_CHARS)

    def peers(self, name: str) -> set[str]:
        """The other agents that share a skill or a card with this one."""
        shared = (self.offering[skill.id.casefold()] for skill in self.agents[name].all_skills)
        return set(self.copies[name]).union(*shared) - {name}


def _index(pairs: Iterable[tuple[str, str]]) -> dict[str, frozenset[str]]:
    index = defaultdict(list)
    for key, name in pairs:
        index[key].append(name)
    return {key: frozenset(names) for key, names in index.items()}

"""The first stage: who may take a task, and who is relevant to it."""

from collections import Counter

from routebook.routing.registry import Registry
from routebook.schemas.choices import UNKNOWN_NAME, Match, Reason, Request
from routebook.schemas.rules import Route, Rules

Rejection = tuple[str, Reason]

_NEAREST_FIRST: tuple[Reason, ...] = ("declined", "no_card", "trust_domain", "missing_skill")


class Limits:
    """A route's limits, narrowed by a task's. Nothing that observes or advises can lift them."""

    def __init__(self, route: Route, request: Request, declined: tuple[str, ...]) -> None:
        self.skills = frozenset(map(str.casefold, route.required_skills + request.required_skills))
        self.domains = {route.trust_domain, request.trust_domain} - {None}
        self._declined = declined

    def objection(self, registry: Registry, name: str) -> Reason | None:
        if not self.skills <= registry.labels[name] or UNKNOWN_NAME in self.skills:
            return "missing_skill"
        if self.domains - {registry.agents[name].trust_domain} or UNKNOWN_NAME in self.domains:
            return "trust_domain"
        return "declined" if name in self._declined else None

    def permit(self, registry: Registry, name: str | None) -> bool:
        return name in registry.agents and not self.objection(registry, name or "")


class Pool:
    """The agents that the limits allow, whatever the text; and why the others are out."""

    def __init__(self, registry: Registry, limits: Limits, pin: str | None) -> None:
        considered = sorted(registry.agents) if pin is None else [pin] * (pin in registry.agents)
        self.names: list[str] = []
        rejected: list[Rejection] = []
        for name in considered:
            agent = registry.agents[name]
            blank = pin is None and not (agent.card or agent.skills or agent.examples)
            if reason := ("no_card" if blank else limits.objection(registry, name)):
                rejected.append((name, reason))
            else:
                self.names.append(name)
        self.members = frozenset(self.names)
        self.counts = dict(Counter(reason for _, reason in rejected))
        if unpinned := len(registry.agents) - len(considered):
            self.counts["not_pinned"] = unpinned
        rejected.sort(key=lambda rejection: _NEAREST_FIRST.index(rejection[1]))
        self.rejected = rejected[: registry.settings.rules.rejections_listed]
        self.one_card = len({id(registry.copies[name]) for name in self.names}) <= 1


def share_fits(registry: Registry, match: Match, members: frozenset[str]) -> dict[str, int]:
    """Each agent's fit, best first. The text picks a skill, and all who offer it share the fit."""
    fits: dict[str, int] = {}
    offering, copies = registry.offering, registry.copies
    for fit in match.fits:
        for name in offering.get(fit.skill, ()) if fit.skill else copies.get(fit.agent, ()):
            if name in members and name not in fits:
                fits[name] = fit.value
    return fits


def relevant(fits: dict[str, int], rules: Rules) -> list[str]:
    """Above the floor, and close to the best.

    Without this gate the other four dimensions outweigh relevance, and the cheapest agent wins.
    """
    if not fits:
        return []
    lowest = lowest_relevant(max(fits.values()), rules)
    return [name for name, fit in fits.items() if fit >= lowest]


def lowest_relevant(best_fit: int, rules: Rules) -> int:
    return max(rules.floor, best_fit - rules.margin)

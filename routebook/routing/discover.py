"""Finds the agents that may take a task, those relevant to its text, and why the rest are out."""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping
from itertools import filterfalse, islice
from operator import itemgetter

from routebook.routing.registry import Registry
from routebook.schemas.choices import UNKNOWN_NAME, Match, Reason, Request
from routebook.schemas.rules import Route, Rules

Rejection = tuple[str, Reason]
Rejections = tuple[tuple[Rejection, ...], tuple[tuple[Reason, int], ...]]  # the nearest; counts


class Limits:
    """A route's limits, narrowed by a task's. No matcher, strategy or LLM can lift them."""

    def __init__(self, route: Route, request: Request, declined: tuple[str, ...]) -> None:
        self.skills = frozenset(map(str.casefold, route.required_skills + request.required_skills))
        self.domains = {d for d in (route.trust_domain, request.trust_domain) if d is not None}
        self._declined = declined

    def narrow(self, registry: Registry, names: frozenset[str]) -> tuple[frozenset[str], ...]:
        """Return the agents left after each filter: by skills, by trust domain, by who declined."""
        skilled = _having(self.skills, registry.by_label, names)
        trusted = _having(self.domains, registry.by_domain, skilled)
        return skilled, trusted, trusted.difference(self._declined) if self._declined else trusted

    def permit(self, registry: Registry, name: str | None) -> bool:
        return name in registry.agents and bool(self.narrow(registry, frozenset([name or ""]))[-1])


def _having(
    wanted: Iterable[str], index: Mapping[str, frozenset[str]], names: frozenset[str]
) -> frozenset[str]:
    for one in wanted:
        names = names.intersection(() if one == UNKNOWN_NAME else index.get(one, ()))
    return names


class Pool:
    """The agents that the limits allow, whatever the text; and why the others are out.

    Set operations keep this quick when there are thousands of agents and each task has its limits.
    """

    def __init__(self, registry: Registry, limits: Limits, pin: str | None) -> None:
        considered = registry.names if pin is None else registry.names & {pin}
        with_cards = registry.described if pin is None else considered
        skilled, trusted, self.members = limits.narrow(registry, with_cards)
        self.names = sorted(self.members)
        self.allowed = None if len(self.members) == len(registry.agents) else self.members
        self.counts: dict[Reason, int] = {}
        if unpinned := len(registry.agents) - len(considered):
            self.counts["not_pinned"] = unpinned
        self.rejected: list[Rejection] = []
        listed = self.listed = registry.settings.rules.rejections_listed
        nearest_first: list[tuple[Reason, frozenset[str], frozenset[str]]] = [
            ("declined", trusted, self.members),
            ("no_card", considered, with_cards),
            ("trust_domain", skilled, trusted),
            ("missing_skill", with_cards, skilled),
        ]
        for reason, before, after in nearest_first:
            if count := len(before) - len(after):
                self.counts[reason] = count
                in_order = filter(before.__contains__, registry.sorted_names)
                out = filterfalse(after.__contains__, in_order)
                unfilled = listed - len(self.rejected)
                self.rejected += [(name, reason) for name in islice(out, min(count, unfilled))]
        copies = registry.copies
        self.one_card = all(copies[name] is copies[self.names[0]] for name in self.names)
        offering = (registry.offering.get(skill, ()) for skill in limits.skills)
        self.share_a_required_skill = any(self.members.issubset(names) for names in offering)


def list_rejections(
    pool: Pool,
    entered: Collection[str],
    dropped: list[Rejection],
    fits: Mapping[str, int],
    why: Reason,
) -> Rejections:
    """Return the nearest rejected agents, and how many were rejected for each reason.

    `entered` were candidates, and `dropped` are those of them that lost their place. The rest of
    the pool is out for the reason `why`.
    """
    counts, barred = pool.counts.copy(), pool.rejected
    for _, reason in dropped:
        counts[reason] = counts.get(reason, 0) + 1
    entered_members = len(entered)
    if entered_members <= len(dropped) + 1:
        for name in set(entered) - pool.members:  # a fallback whose card is unread
            barred = [rejection for rejection in barred if rejection[0] != name]
            entered_members -= 1
            counts["no_card"] -= 1
    nearest = barred
    if left_out := len(pool.names) - entered_members:
        counts[why] = left_out
        near = [(name, why) for name in fits if name not in entered]
        first = pool.names[: pool.listed + entered_members]
        far = [(name, why) for name in first if name not in entered and name not in fits]
        nearest = [*near, *barred, *far]
    listed = (dropped + nearest)[: pool.listed]
    return tuple(listed), tuple(sorted(filter(itemgetter(1), counts.items())))


def share_fits(registry: Registry, match: Match, members: frozenset[str]) -> dict[str, int]:
    """Return each agent's fit, best first. All agents that offer a matched skill share its fit."""
    fits: dict[str, int] = {}
    offering, copies = registry.offering, registry.copies
    for fit in match.fits:
        for name in offering.get(fit.skill, ()) if fit.skill else copies.get(fit.agent, ()):
            if name in members and name not in fits:
                fits[name] = fit.value
    return fits


def probability_of(registry: Registry, match: Match, agent: str) -> int:
    """Return the probability that goes with the agent's best fit."""
    for fit, probability in zip(match.fits, match.probabilities, strict=False):
        if fit.agent == agent:
            return probability
        sharing = registry.offering.get(fit.skill) if fit.skill else registry.copies.get(fit.agent)
        if sharing and sharing[(at := bisect_left(sharing, agent)) : at + 1] == [agent]:
            return probability
    return 0


def relevant(fits: dict[str, int], rules: Rules) -> list[str]:
    """Return the agents whose fit reaches the floor and is close to the best fit.

    Without this filter the other four dimensions outweigh relevance, and the cheapest agent wins.
    """
    if not fits:
        return []
    lowest = lowest_relevant(max(fits.values()), rules)
    return [name for name, fit in fits.items() if fit >= lowest]


def lowest_relevant(best_fit: int, rules: Rules) -> int:
    return max(rules.floor, best_fit - rules.margin)

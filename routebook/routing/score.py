"""Scores an agent on five dimensions, and takes their weighted mean."""

from collections.abc import Iterable, Mapping

from routebook.routing.discover import Limits
from routebook.routing.history import History
from routebook.routing.registry import Registry
from routebook.schemas.choices import Request, Scores
from routebook.schemas.rules import ONE, Route

Order = list[tuple[int, str]]  # (minus the composite, agent), sorted


class Scorer:
    """Scores agents for one kind of request."""

    def __init__(self, registry: Registry, route: Route, request: Request, limits: Limits) -> None:
        self._registry, self._limits, self._weights = registry, limits, route.weights
        preferred = map(str.casefold, route.preferred_skills + request.preferred_skills)
        self._skills = limits.skills.union(preferred)
        self._modes = frozenset(request.modes)
        self._modes_share = registry.settings.rules.modes_share if request.modes else 0
        self._total_weight = max(
            1, sum(getattr(route.weights, d) for d in Scores.__struct_fields__[2:])
        )
        self._fixed: dict[str, tuple[int, int, int, int, int, int]] = {}

    def scores(
        self, names: Iterable[str], fits: Mapping[str, int] | None, history: History
    ) -> dict[str, Scores]:
        """Score each agent. `fits` is None where the text plays no part."""
        scores, known, weights, total = {}, self._fixed, self._weights, self._total_weight
        for name in names:
            fixed = known.get(name) or self._score_fixed(name)
            coverage, modes, cost, latency, trust, weighted = fixed
            fit = None if fits is None else fits.get(name, 0)
            capability = coverage if fit is None else (coverage + fit) // 2 if self._skills else fit
            if share := self._modes_share:
                capability = (capability * (ONE - share) + modes * share) // ONE
            rate = history.rate(name)
            weighted += capability * weights.capability_fit + rate * weights.historical_performance
            composite = (weighted + total // 2) // total
            scores[name] = Scores(name, composite, capability, cost, latency, trust, rate)
        return scores

    def _score_fixed(self, name: str) -> tuple[int, int, int, int, int, int]:
        """Compute the scores that depend on neither the text nor the success rate."""
        agent, rules = self._registry.agents[name], self._registry.settings.rules
        grades = {"low": rules.low_fit, "medium": rules.medium_fit, "high": rules.high_fit}
        cost, latency = grades[agent.cost_class], grades[agent.latency_class]
        trust = ONE if agent.trust_domain in self._limits.domains else rules.other_domain_fit
        weights = self._weights
        self._fixed[name] = (
            _share(self._skills, self._registry.labels[name]),
            _share(self._modes, map(str.casefold, agent.reasoning_modes)),
            cost,
            latency,
            trust,
            cost * weights.cost_fit
            + latency * weights.latency_fit
            + trust * weights.trust_compatibility,
        )
        return self._fixed[name]


def _share(wanted: frozenset[str], offered: Iterable[str]) -> int:
    return ONE * len(wanted.intersection(offered)) // len(wanted) if wanted else ONE


def rank(scores: dict[str, Scores]) -> Order:
    return sorted([(-scored.composite, name) for name, scored in scores.items()])

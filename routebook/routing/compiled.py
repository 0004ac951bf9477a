"""The caches of `decide`. Each returns what computing afresh would, so none can change a choice.

With them a decision costs about the same among a thousand agents as among ten (`bench.deciding`).
"""

from bisect import bisect_left, insort
from collections.abc import Collection, Mapping

from routebook.routing.discover import Limits, Pool, Rejections, list_rejections
from routebook.routing.history import History
from routebook.routing.registry import Registry
from routebook.routing.score import Order, Scorer, rank
from routebook.schemas.choices import Reason, Request, Scores

_CACHED_AGENTS = 200_000  # over all cached pools, which bounds their memory
_CACHED_REJECTIONS = 4_096
_NAMES_IN_A_KEY = 32


class CompiledRequest:
    """All that follows from a revision and a request's limits, whatever the task's text is."""

    def __init__(self, registry: Registry, request: Request, declined: tuple[str, ...]) -> None:
        self._registry, self._pin = registry, request.pin
        self.route = registry.routes[request.route]
        self.rules, self.behavior = registry.settings.rules, registry.behavior
        self.limits = Limits(self.route, request, declined)
        self.pool = Pool(registry, self.limits, request.pin)
        self.scorer = Scorer(registry, self.route, request, self.limits)
        self._key = object()  # stands for this request in a cache, without keeping it alive
        self._history: History | None = None
        self._changes_seen = 0
        self._scores: dict[str, Scores] = {}
        self._order: Order = []

    def permits(self, agent: str) -> bool:
        """Whether the limits allow the agent, even if its card has not been read."""
        return self._pin is None and self.limits.permit(self._registry, agent)

    def pool_ranking(self, history: History) -> tuple[Order, dict[str, Scores]]:
        """Rank the whole pool without the text, rescoring only agents whose success rate moved."""
        changed = history.journal.since(self._changes_seen) if history is self._history else None
        self._history, self._changes_seen = history, history.journal.count
        if changed is None:
            self._scores = self.scorer.scores(self.pool.names, None, history)
            self._order = rank(self._scores)
        for name in self._scores.keys() & changed if changed else ():
            del self._order[bisect_left(self._order, (-self._scores[name].composite, name))]
            self._scores |= self.scorer.scores([name], None, history)
            insort(self._order, (-self._scores[name].composite, name))
        return self._order, self._scores

    def rejections(
        self, entered: Collection[str], fits: Mapping[str, int], why: Reason
    ) -> Rejections:
        """Return `list_rejections`, cached, since many tasks leave out the same agents."""
        if len(entered) + len(fits) > _NAMES_IN_A_KEY:
            return list_rejections(self.pool, entered, [], fits, why)
        cache: dict[object, Rejections] = self._registry.rejections_memo
        key = (self._key, why, len(fits), *fits, *entered)
        if (found := cache.get(key)) is None:
            if len(cache) >= _CACHED_REJECTIONS:
                cache.clear()
            found = cache[key] = list_rejections(self.pool, entered, [], fits, why)
        return found


def compile_request(
    registry: Registry, request: Request, declined: tuple[str, ...] = ()
) -> CompiledRequest | None:
    """Return the request's cached pool and scorer, or None if its route has been removed."""
    key = (
        request.route,
        request.required_skills,
        request.preferred_skills,
        request.trust_domain,
        request.modes,
        request.pin,
        declined,
    )
    cache: dict[object, CompiledRequest] = registry.memo
    compiled = cache.get(key)
    if compiled is None and request.route in registry.routes:
        if len(cache) * (len(registry.agents) + 100) > _CACHED_AGENTS:
            del cache[next(iter(cache))]
        compiled = cache[key] = CompiledRequest(registry, request, declined)
    return compiled

"""All that a kind of request fixes in advance of its text, worked out once for each revision."""

from itertools import count

from routebook.routing.discover import Limits, Pool
from routebook.routing.registry import Registry
from routebook.routing.score import Scorer, Standings
from routebook.schemas.choices import Request

_REMEMBERED_AGENTS = 200_000  # over all remembered pools, which bounds their memory
_serials = count()


class CompiledRequest:
    def __init__(self, registry: Registry, request: Request, declined: tuple[str, ...]) -> None:
        self.serial = next(_serials)  # names these terms without keeping them alive
        self.route = registry.routes[request.route]
        self.limits = Limits(self.route, request, declined)
        self.pool = Pool(registry, self.limits, request.pin)
        self.scorer = Scorer(registry, self.route, request, self.limits)
        self.standings = Standings(self.scorer, self.pool.names)


def compile_request(
    registry: Registry, request: Request, declined: tuple[str, ...] = ()
) -> CompiledRequest | None:
    """None if the request's route has been removed."""
    key = (
        request.route,
        request.required_skills,
        request.preferred_skills,
        request.trust_domain,
        request.modes,
        request.pin,
        declined,
    )
    remembered: dict[object, CompiledRequest] = registry.memo
    terms = remembered.get(key)
    if terms is None and request.route in registry.routes:
        if len(remembered) * (len(registry.agents) + 100) > _REMEMBERED_AGENTS:
            del remembered[next(iter(remembered))]
        terms = remembered[key] = CompiledRequest(registry, request, declined)
    return terms

"""Where a task would go now, with no strategy and no LLM asked."""

from msgspec.structs import asdict, replace

from routebook.routing.decide import NeedsMatch, NeedsVerdict, decide
from routebook.routing.decisions import decision_of
from routebook.routing.discover import share_fits
from routebook.routing.registry import Registry
from routebook.routing.state import State
from routebook.schemas.choices import Choice, Match, Observations, Request, Verdict
from routebook.schemas.control import Previewed
from routebook.schemas.errors import NotFound
from routebook.schemas.events import Decided
from routebook.schemas.rules import ONE

NOT_ASKED = "not_asked"


def check_route(registry: Registry, route: str) -> None:
    if route not in registry.routes:
        raise NotFound(registry.explain_unknown_route(route))


def without_strategies(registry: Registry) -> Registry:
    """Return the registry with the built-in stages on every route."""
    if not any(route.strategy for route in registry.routes.values()):
        return registry
    if without_strategies not in registry.memo:
        routes = {name: replace(route, strategy=None) for name, route in registry.routes.items()}
        registry.memo[without_strategies] = replace(registry, routes=routes)
    built_in: Registry = registry.memo[without_strategies]
    return built_in


def unaided(choice: Choice) -> Choice:
    """Give a choice the method that really made it, if the LLM was needed but not asked."""
    if choice.cause != NOT_ASKED:
        return choice
    if choice.agent is None:
        return replace(choice, method="no_candidates", cause=None)
    return replace(choice, method="structured" if choice.confidence else "fallback", cause=None)


def preview(
    state: State, task_id: str, request: Request, now: int, match: Match | None = None
) -> Previewed | NeedsMatch:
    """Return the preview, or a `NeedsMatch`. In that case, call this again with the match."""
    route, registry = state.registry.routes[request.route], without_strategies(state.registry)
    built_in, observed = replace(state, registry=registry), Observations(match)
    outcome = decide(built_in, task_id, request, observed)
    if isinstance(outcome, NeedsMatch):
        return outcome
    if isinstance(outcome, NeedsVerdict):
        observed = replace(observed, verdict=Verdict(outcome.among, failure=NOT_ASKED))
        outcome = decide(built_in, task_id, request, observed)
    assert isinstance(outcome, Choice)
    choice = unaided(outcome)
    event = Decided(now, task_id, 1, 0, registry.revision, route.name, choice, observed)
    listed = frozenset([scores.agent for scores in choice.scores] + [*dict(choice.rejected)])
    fits = share_fits(registry, match or Match("", ()), listed)
    return Previewed(
        decision=decision_of(event, 0, registry),
        text_fits={name: fit / ONE for name, fit in fits.items()},
        rejected=dict(choice.rejected),
        weights={name: weight / ONE for name, weight in asdict(route.weights).items()},
        would_ask_strategy=route.strategy,
        would_ask_llm=list(observed.verdict.among) if observed.verdict else [],
    )

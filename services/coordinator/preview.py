"""The answer to `preview`: where a task would go now. Nothing is logged, and nobody is asked."""

from msgspec.structs import asdict, replace

from routebook.routing.decide import NeedsAdvice, NeedsMatch, NeedsVerdict, decide
from routebook.routing.decisions import decision_of
from routebook.routing.discover import share_fits
from routebook.routing.registry import Registry
from routebook.routing.requests import request_of
from routebook.routing.state import State
from routebook.schemas import limits
from routebook.schemas.choices import Advice, Choice, Match, Observations, Verdict
from routebook.schemas.clock import now_ms
from routebook.schemas.control import Preview, Previewed
from routebook.schemas.errors import InvalidInput, NotFound, Refused
from routebook.schemas.events import Decided
from routebook.schemas.hints import did_you_mean
from routebook.schemas.rules import ONE
from routebook.schemas.tasks import parse_task, text_of
from routebook.services.coordinator.matchers import Matchers
from routebook.store.keys import Keys

_NOT_ASKED = "not_asked"


async def preview(state: State, keys: Keys, matchers: Matchers, asked: Preview) -> Previewed:
    if len(asked.task) > limits.MESSAGE_BYTES:
        raise InvalidInput(f"the task is over the limit of {limits.MESSAGE_BYTES:,} bytes")
    task, registry = parse_task(bytes(asked.task)), state.registry
    _check_route(registry, asked.route)
    task_id = task.id or ""
    conversation = task.conversation and keys.conversation(task.conversation)
    request = request_of(task, asked.route, registry, conversation)

    observed, strategy = Observations(), None
    while not isinstance(outcome := decide(state, task_id, request, observed), Choice):
        match outcome:
            case NeedsMatch(allowed=allowed):
                await matchers.prepare(state)
                [match] = await matchers.match([text_of(task)], [allowed])
                if match is None:
                    raise Refused("the matcher failed on this text")
                if state.registry is not registry:
                    raise Refused("the configuration changed meanwhile; try again")
                observed = replace(observed, match=match)
            case NeedsAdvice():
                strategy = outcome.strategy
                observed = replace(observed, advice=Advice(failure=_NOT_ASKED))
            case NeedsVerdict(among=tied):
                observed = replace(observed, verdict=Verdict(tied, failure=_NOT_ASKED))

    choice = _unaided(outcome) if outcome.cause == _NOT_ASKED else outcome
    event = Decided(now_ms(), task_id, 1, 0, registry.revision, asked.route, choice, observed)
    listed = frozenset([marks.agent for marks in choice.scores] + [*dict(choice.rejected)])
    fits = share_fits(registry, observed.match or Match("", ()), listed)
    weights = asdict(registry.routes[asked.route].weights)
    return Previewed(
        decision=decision_of(event, 0, registry),
        text_fits={name: fit / ONE for name, fit in fits.items()},
        rejected=dict(choice.rejected),
        weights={name: weight / ONE for name, weight in weights.items()},
        would_ask_strategy=strategy,
        would_ask_llm=list(observed.verdict.among) if observed.verdict else [],
    )


def _unaided(choice: Choice) -> Choice:
    """An adviser that was not asked has not failed."""
    if choice.agent is None:
        return replace(choice, method="no_candidates", cause=None)
    return replace(choice, method="structured" if choice.confidence else "fallback", cause=None)


def _check_route(registry: Registry, route: str) -> None:
    if route not in registry.routes:
        name = route[: limits.NAME_CHARS]
        mend = did_you_mean(name, registry.routes) or "`routebook config` lists them"
        raise NotFound(f"there is no route {name!r}; {mend}")

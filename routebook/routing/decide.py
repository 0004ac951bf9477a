"""Chooses the agent for one task. The coordinator, `Router` and replay all call `decide`.

It is pure: no clock, no I/O, no randomness, integers only. Anything that it needs from outside
comes in as an observation, which is logged with the choice.
"""

from msgspec.structs import replace

from routebook.routing import conversations, tiebreak
from routebook.routing.compiled import compile_request
from routebook.routing.discover import relevant
from routebook.routing.needs import Needs, NeedsAdvice, NeedsMatch, NeedsVerdict
from routebook.routing.ranking import CandidateRanking
from routebook.routing.review import held_if_due, reviewers_choice
from routebook.routing.splitting import split_if_due
from routebook.routing.state import State
from routebook.schemas.choices import Advice, Choice, Observations, Request, Verdict
from routebook.schemas.limits import STRATEGY_CANDIDATES
from routebook.schemas.rules import ONE

__all__ = ["Needs", "NeedsAdvice", "NeedsMatch", "NeedsVerdict", "decide"]


def decide(
    state: State,
    task_id: str,
    request: Request,
    observed: Observations,
    declined: tuple[str, ...] = (),
) -> Choice | Needs:
    """Return the choice, or the observation that is still needed."""
    if observed.review:
        return reviewers_choice(state, task_id, request, declined, observed.review)
    registry = state.registry
    compiled = compile_request(registry, request, declined)
    if compiled is None:
        return Choice(None, "no_candidates", 0, (), (), (("route_removed", len(registry.agents)),))

    # The pool holds the agents that required skills, trust domain and a pin allow. No later step
    # can lift these limits.
    pool, ranking = compiled.pool, CandidateRanking(state, compiled, task_id)
    conversation = conversations.of_task(state, request, pool.members)
    if request.pin is not None:
        if not pool.names:
            return ranking.choose(None, "no_candidates", 0)
        ranking.bind(request.pin, "pinned", ONE)
    else:
        # If all agents share one card, a match could only say that none fits. Required skills, a
        # conversation or a task without text overrule that, so the matcher is not asked.
        any_will_do = pool.one_card and bool(
            compiled.limits.skills or conversation or not request.has_text
        )
        if request.has_text and pool.names and not any_will_do:
            if observed.match is None:
                return NeedsMatch(pool.allowed)
            ranking.read_match(observed.match, request)
        turn = conversations.next_turn(conversation, request, ranking)
        if turn.stays_with:
            ranking.bind(turn.stays_with, "conversation", turn.confidence)
        elif names := relevant(ranking.fits or {}, ranking.rules):
            ranking.enter(names)
            ranking.highest_confidence = turn.confidence
        elif compiled.limits.skills or any_will_do:
            ranking.enter_all()

    if request.media_types and ranking.behavior.heeds_input_modes:
        ranking.skip_unsuited(request.media_types)

    skips_strategy = ranking.bound_by and not ranking.behavior.strategy_sees_every_task
    if ranking.route.strategy and pool.names and not skips_strategy:
        outcome = _with_strategy(ranking, observed)
    else:
        outcome = _choose(ranking, observed.verdict)
    if ranking.route.split and not declined and _may_split(ranking, request, observed.advice):
        outcome = split_if_due(outcome, ranking, observed.verdict)
    if isinstance(outcome, Choice) and not outcome.children:  # each child is reviewed by itself
        return held_if_due(outcome, ranking)
    return outcome


def _may_split(ranking: CandidateRanking, request: Request, advice: Advice | None) -> bool:
    """Whether the task may be split. A split must not bypass a strategy's refusal or failure."""
    if request.is_child or ranking.match is None or ranking.is_refused:
        return False
    has_failed = advice and _failure_of(advice, ranking)
    return not has_failed or ranking.route.on_strategy_failure == "builtin"


def _choose(ranking: CandidateRanking, verdict: Verdict | None) -> Choice | NeedsVerdict:
    """Take the best candidate, unless the router is unsure or others are nearly as good."""
    route, best = ranking.route, ranking.best()
    is_unsure = ranking.is_unsure(best)  # before outages count: an outage is no doubt
    if ranking.skip_unavailable():
        best = ranking.best()
    if is_unsure:
        match route.on_unsure or ("llm" if route.tiebreaker else "best"):
            case "llm":
                return tiebreak.ask_openly(ranking, best, verdict)
            case "review" if best:  # the reviewer gets it as a proposal; no LLM is asked
                return ranking.choose(best, ranking.bound_by or "structured")
            case "fallback" if best:
                ranking.reject_all("unsure")
                return ranking.choose_fallback()
            case "unroutable" if best:
                ranking.reject_all("unsure")
                return ranking.choose(None, "no_candidates", 0)
    if best is None:
        if route.on_no_match == "llm" and ranking.pool.names:
            return tiebreak.ask_openly(ranking, None, verdict)
        return ranking.choose_fallback()
    if ranking.bound_by:
        return ranking.choose(best, ranking.bound_by)
    if route.tiebreaker and (outcome := tiebreak.ask_if_due(ranking, best, verdict)):
        return outcome
    choice = ranking.choose_among_equals(best, "structured")
    if choice.shared_by != "share" and (recovering := ranking.explored(best)):
        return ranking.choose(recovering, "explore")
    return choice


def _with_strategy(ranking: CandidateRanking, observed: Observations) -> Choice | Needs:
    """Let the route's strategy narrow or reorder the candidates, pick one, or refuse the task."""
    advice = observed.advice
    # Ask the strategy again if its pick went down in the meantime.
    if advice is None or (advice.pick and not advice.insists and advice.pick in ranking.outages()):
        return _question_for_strategy(ranking)

    if cause := _failure_of(advice, ranking):
        if ranking.route.on_strategy_failure == "wait":
            ranking.reject_all("strategy")
            return ranking.choose(None, "strategy_failed", 0, cause)
        outcome = _choose(ranking, observed.verdict)
        if isinstance(outcome, Choice):
            return replace(outcome, method="strategy_failed", cause=cause)
        return outcome

    ranking.follow(advice)
    settles_doubt = advice.decided and ranking.is_unsure(ranking.best())
    if ranking.bound_by and not settles_doubt:  # the strategy let the pin or the conversation stand
        return _choose(ranking, observed.verdict)
    if advice.decided and advice.pick in ranking.scores and not ranking.is_refused:
        return ranking.choose(advice.pick, "strategy", advice.confidence)
    if ranking.is_refused and ranking.behavior.strategy_sees_every_task:
        return ranking.choose_fallback()
    outcome = _choose(ranking, observed.verdict)
    if isinstance(outcome, Choice) and outcome.method == "structured":
        return replace(outcome, method="strategy")
    return outcome


def _question_for_strategy(ranking: CandidateRanking) -> NeedsAdvice:
    found = ranking.leaders(STRATEGY_CANDIDATES)
    rest = [name for name in ranking.by_fit() if name not in ranking.scores]
    others = [ranking.score(name) for name in rest[: STRATEGY_CANDIDATES - len(found)]]
    return NeedsAdvice(
        ranking.route.strategy or "",
        tuple(found),
        tuple(others),
        frozenset(ranking.outages()),
        {one.agent: ranking.confidence(one.agent) for one in (*found, *others)},
    )


def _failure_of(advice: Advice, ranking: CandidateRanking) -> str | None:
    """Return why the advice cannot be used, or None if it can.

    For a pinned task another agent's name is no failure: `follow` treats it as a refusal.
    """
    if advice.failure or ranking.bound_by == "pinned":
        return advice.failure
    named = {name for name, _ in advice.ranking} | ({advice.pick} - {None})
    return None if named <= ranking.pool.members else "not_permitted"

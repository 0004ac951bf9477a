"""The third stage, and the one function that the coordinator and replay both call.

`decide` is pure: no clock, no I/O, no randomness, integers only.
"""

from hashlib import blake2b

from msgspec import Struct
from msgspec.structs import replace

from routebook.routing.compiled import CompiledRequest, compile_request
from routebook.routing.discover import relevant, share_fits
from routebook.routing.ranking import CandidateRanking
from routebook.routing.state import State
from routebook.schemas.choices import Advice, Choice, Observations, Request, Scores
from routebook.schemas.limits import STRATEGY_CANDIDATES
from routebook.schemas.rules import ONE, Tiebreaker

_OFFERED_WHEN_NONE_FITS = 8


class NeedsMatch(Struct, frozen=True):
    allowed: frozenset[str] | None  # None: every agent


class NeedsVerdict(Struct, frozen=True):
    tiebreaker: Tiebreaker
    among: tuple[str, ...]
    may_refuse: bool = False


class NeedsAdvice(Struct, frozen=True):
    strategy: str
    relevant: tuple[Scores, ...]  # what the built-in stages found, best first
    others: tuple[Scores, ...]  # allowed by skills and trust, but not found relevant
    unavailable: frozenset[str] = frozenset()  # down or paused


Needs = NeedsMatch | NeedsVerdict | NeedsAdvice


def decide(
    state: State,
    task_id: str,
    request: Request,
    observed: Observations,
    declined: tuple[str, ...] = (),
) -> Choice | Needs:
    """Returns the choice, or the observation that it still needs."""
    registry = state.registry
    terms = compile_request(registry, request, declined)
    if terms is None:
        return Choice(None, "no_candidates", 0, (), (), (("route_removed", len(registry.agents)),))
    pool = terms.pool
    contest = CandidateRanking(state, terms, task_id)

    if request.pin is not None:
        if not pool.names:
            return contest.choose(None, "no_candidates", 0)
        contest.enter(pool.names)
        return contest.choose(request.pin, "pinned", ONE)

    conversation = state.conversations.get(request.conversation or "")
    incumbent = conversation.agent if conversation and conversation.agent in pool.members else None
    # Among copies of one card the text can only say "none of these", which some tasks overrule.
    foregone = pool.one_card and bool(terms.limits.skills or incumbent or not request.has_text)
    if request.has_text and pool.names and not foregone:
        if observed.match is None:
            return NeedsMatch(pool.allowed)
        contest.fits = share_fits(registry, observed.match, pool.members)

    if conversation and incumbent and _stays(contest, incumbent, conversation.question is not None):
        contest.enter([incumbent], others="conversation")
        return contest.choose(incumbent, "conversation", ONE)

    if names := relevant(contest.fits or {}, contest.rules):
        contest.enter(names)
    elif terms.limits.skills or foregone:
        contest.enter_all()
    else:
        contest.enter([])

    if terms.route.strategy and pool.names:
        return _advised(contest, terms, observed)
    return _settle(contest, terms, observed)


def _stays(contest: CandidateRanking, incumbent: str, asked_a_question: bool) -> bool:
    fits, rules = contest.fits or {}, contest.rules
    lead = max(fits.values(), default=0) - max(fits.get(incumbent, 0), rules.floor)
    return lead <= (rules.question_margin if asked_a_question else rules.stay_margin)


def _settle(
    contest: CandidateRanking, terms: CompiledRequest, observed: Observations, built_in: bool = True
) -> Choice | NeedsVerdict:
    if not contest.ranking:
        return _when_none_fits(contest, terms, observed)
    contest.pass_over_outages()
    best = contest.best()
    tiebreaker = terms.route.tiebreaker
    # They win only by the LLM's word: on their scores alone, the cheapest near miss would.
    near_misses = contest.near_misses(tiebreaker.threshold) if tiebreaker and built_in else []
    if tiebreaker and len(tied := contest.within(tiebreaker.threshold, near_misses)) > 1:
        verdict = observed.verdict
        if verdict is None:
            return NeedsVerdict(tiebreaker, tied)
        # History may have moved while the LLM thought, so the tie is the one that it was shown.
        if verdict.pick not in verdict.among:
            return contest.choose(best, "tiebreaker_failed", cause=verdict.failure or "outside_tie")
        if not contest.is_running(verdict.pick) and verdict.pick not in near_misses:
            return contest.choose(best, "tiebreaker_failed", cause="overtaken")
        contest.admit(name for name in near_misses if name in verdict.among)
        contest.reject([name for name in verdict.among if name != verdict.pick], "tiebreak")
        return contest.choose(verdict.pick, "llm_tiebreaker")
    if built_in and len(contest.ranking) > 1 and (runner_up := _explored(contest, best)):
        return contest.choose(runner_up, "explore")
    return contest.choose(best, "structured")


def _explored(contest: CandidateRanking, best: str) -> str | None:
    """Now and then, an equal that only its history holds back; else it could never mend that."""
    one_in = contest.rules.explore_one_in
    lot = int.from_bytes(
        blake2b(contest.task_id.encode(), digest_size=8, person=b"explore").digest()
    )
    if not one_in or lot % one_in:
        return None
    winner = contest.marks[best]
    equals = [
        name
        for _, name in contest.ranking
        if (marks := contest.marks[name]).historical_performance < winner.historical_performance
        and (marks.cost_fit, marks.latency_fit) == (winner.cost_fit, winner.latency_fit)
        and marks.capability_fit + contest.rules.margin >= winner.capability_fit
    ]
    return equals[lot // one_in % len(equals)] if equals else None


def _when_none_fits(
    contest: CandidateRanking, terms: CompiledRequest, observed: Observations
) -> Choice | NeedsVerdict:
    route, cause = terms.route, None
    if route.on_no_match == "llm" and terms.pool.names:
        verdict = observed.verdict
        if verdict is None:
            offered = contest.distinct(contest.by_fit(), _OFFERED_WHEN_NONE_FITS)
            return NeedsVerdict(route.tiebreaker or Tiebreaker(), offered, may_refuse=True)
        if verdict.pick in verdict.among and verdict.pick in terms.pool.members:
            contest.enter([verdict.pick])
            return contest.choose(verdict.pick, "llm_tiebreaker")
        cause = verdict.failure or (verdict.pick and "outside_tie")
    fallback = route.fallback
    if fallback and terms.limits.permit(contest.registry, fallback):
        contest.enter([fallback])
        return contest.choose(fallback, "tiebreaker_failed" if cause else "fallback", 0, cause)
    return contest.choose(None, "tiebreaker_failed" if cause else "no_candidates", 0, cause)


def _advised(
    contest: CandidateRanking, terms: CompiledRequest, observed: Observations
) -> Choice | Needs:
    advice = observed.advice
    # A pick that went down while the strategy thought is put to it again.
    if advice is None or (advice.pick and not advice.insists and advice.pick in contest.outages()):
        found = contest.leaders(STRATEGY_CANDIDATES)
        rest = [name for name in contest.by_fit() if name not in contest.marks]
        others = map(contest.score, rest[: STRATEGY_CANDIDATES - len(found)])
        out = frozenset(contest.outages())
        return NeedsAdvice(terms.route.strategy or "", tuple(found), tuple(others), out)

    if cause := _fault(advice, terms):
        built_in = _settle(contest, terms, observed)
        if isinstance(built_in, Choice):
            return replace(built_in, method="strategy_failed", cause=cause)
        return built_in

    if advice.decided and advice.pick is None:
        contest.overrule({})
        return _when_none_fits(contest, terms, observed)
    contest.overrule(dict(advice.ranking), advice.pick)
    if advice.decided:
        return contest.choose(advice.pick, "strategy", advice.confidence)
    settled = _settle(contest, terms, observed, built_in=False)
    if isinstance(settled, Choice) and settled.method == "structured":
        return replace(settled, method="strategy")
    return settled


def _fault(advice: Advice, terms: CompiledRequest) -> str | None:
    named = {name for name, _ in advice.ranking} | ({advice.pick} - {None})
    return advice.failure or (None if named <= terms.pool.members else "not_permitted")

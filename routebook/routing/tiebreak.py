"""When the LLM is asked about a task, and what its answer does to the choice."""

from itertools import chain, takewhile

from routebook.routing.needs import NeedsVerdict
from routebook.routing.ranking import CandidateRanking
from routebook.routing.sharing import pseudo_random
from routebook.schemas.choices import Choice, Verdict
from routebook.schemas.limits import LLM_CANDIDATES
from routebook.schemas.rules import Rules, Tiebreaker


def is_sampled(task_id: str, rules: Rules) -> bool:
    """Whether the task is in the random sample that the LLM sees, however sure the matcher is.

    Without the sample, calibration would see only hard cases, and drift would go unnoticed.
    """
    one_in = rules.sample_one_in
    return bool(one_in) and pseudo_random(task_id, b"sample") % one_in == 0


def ask_if_due(
    ranking: CandidateRanking, best: str, verdict: Verdict | None
) -> Choice | NeedsVerdict | None:
    """Ask about a sure task if it is a near tie or is sampled. Return None if it is neither."""
    route = ranking.route
    tiebreaker = route.tiebreaker or Tiebreaker()
    near_misses = _near_misses(ranking, tiebreaker.threshold)
    tied = _near_tie(ranking, tiebreaker.threshold, near_misses)
    if len(tied) > 1:
        if verdict is None:
            return NeedsVerdict(tiebreaker, tied)
        return _settle_tie(ranking, best, verdict, near_misses)
    learns = route.learn and route.on_unsure in (None, "llm") and ranking.rests_on_matcher
    has_no_pick = verdict and verdict.pick is None  # then the sure choice stands
    if learns and not has_no_pick and is_sampled(ranking.task_id, ranking.rules):
        return ask_openly(ranking, best, verdict)
    return None


def ask_openly(
    ranking: CandidateRanking, best: str | None, verdict: Verdict | None
) -> Choice | NeedsVerdict:
    """Ask the LLM to pick among the nearest agents, or to say that none fits.

    `best` is the local choice, which stands if the LLM fails.
    """
    if verdict is None:
        tiebreaker = ranking.route.tiebreaker or Tiebreaker()
        return NeedsVerdict(tiebreaker, _nearest(ranking), not ranking.requires_skills)
    pick = verdict.pick
    if pick in verdict.among and pick in ranking.pool.members and ranking.llm_may_pick(pick):
        return ranking.choose_among_equals(ranking.narrow_to(pick), "llm_tiebreaker")
    is_overtaken = pick in verdict.among and ranking.behavior.asks_when_unsure
    cause = verdict.failure or (pick and ("overtaken" if is_overtaken else "outside_tie"))
    if best and cause:
        return ranking.choose_among_equals(best, "tiebreaker_failed", cause=cause)
    if best and ranking.bound_by:  # a turn such as "thanks" asks for nothing, and stays
        return ranking.choose(best, ranking.bound_by)
    ranking.reject_all("tiebreak")
    return ranking.choose_fallback(cause)


def _nearest(ranking: CandidateRanking) -> tuple[str, ...]:
    """Return the best fits, without a down or paused agent if an available one fits as well."""
    fits, outages = ranking.fits or {}, ranking.outages()
    covered = {fit for name, fit in fits.items() if name not in outages}
    names = (
        name
        for name in chain(ranking.in_order(), ranking.by_fit())
        if ranking.llm_may_pick(name) and not (name in outages and fits.get(name) in covered)
    )
    return ranking.distinct(names, LLM_CANDIDATES)


def _near_tie(ranking: CandidateRanking, threshold: int, near_misses: list[str]) -> tuple[str, ...]:
    """The agents whose composite is within `threshold` of the best."""
    if ranking.pool.one_card:
        return ()
    lowest = ranking.leaders(1)[0].composite - threshold
    near = takewhile(lambda name: ranking.scores[name].composite >= lowest, ranking.in_order())
    doubtful = (name for name in near_misses if ranking.score(name).composite >= lowest)
    return ranking.distinct(chain(near, doubtful), ranking.rules.tie_size)


def _near_misses(ranking: CandidateRanking, threshold: int) -> list[str]:
    """Return the agents whose fit is too low for a candidate, but within `threshold` of the best.

    They join a tie only where the match has no probabilities to say whether the best is sure.
    """
    if ranking.is_calibrated or ranking.has_followed_strategy:
        return []
    fits, outages = ranking.fits or {}, ranking.outages()
    lowest = max(ranking.rules.floor, max(fits.values(), default=0) - threshold)
    left_out = (name for name in fits if name not in ranking.scores and name not in outages)
    return [name for name in left_out if fits[name] >= lowest]


def _settle_tie(
    ranking: CandidateRanking, best: str, verdict: Verdict, near_misses: list[str]
) -> Choice:
    # Use the tie that the LLM was shown: success rates may have changed since.
    if verdict.pick not in verdict.among:
        return ranking.choose_among_equals(
            best, "tiebreaker_failed", cause=verdict.failure or "outside_tie"
        )
    if not ranking.is_candidate(verdict.pick) and verdict.pick not in near_misses:
        return ranking.choose_among_equals(best, "tiebreaker_failed", cause="overtaken")
    ranking.add(name for name in near_misses if name in verdict.among)
    ranking.reject([name for name in verdict.among if name != verdict.pick], "tiebreak")
    return ranking.choose_among_equals(verdict.pick, "llm_tiebreaker")

"""Whether a task with several requests becomes one child task for each."""

from msgspec.structs import replace

from routebook.routing.needs import Needs, NeedsAdvice, NeedsVerdict
from routebook.routing.ranking import CandidateRanking
from routebook.schemas.choices import Choice, Verdict


def split_if_due(
    whole: Choice | Needs, ranking: CandidateRanking, verdict: Verdict | None
) -> Choice | Needs:
    """Return a split, or else `whole`, which is the outcome for the task in one piece.

    The matcher's parts are used if it is sure of them. Otherwise, if an LLM is asked about the
    task, it is also asked for the requests. If it gives none, the matcher's parts are used.
    """
    if isinstance(whole, NeedsAdvice):
        return whole
    parts = ranking.parts
    confidence = min((part.probability for part in parts), default=0)
    is_sure = bool(parts) and confidence >= ranking.route.min_confidence
    count = len(parts)
    if verdict and verdict.requests:
        count = verdict.requests
    elif isinstance(whole, NeedsVerdict) and not is_sure and ranking.is_unsure(ranking.best()):
        return replace(whole, may_split=True)
    if count > 1:
        also = ranking.asked_for_besides(None)
        return Choice(None, "split", confidence, unsure=not is_sure, also=also, children=count)
    return replace(whole, also=()) if isinstance(whole, Choice) and whole.also else whole

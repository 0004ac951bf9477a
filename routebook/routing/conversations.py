"""Whether a turn stays with the agent of its conversation."""

from itertools import takewhile
from math import isqrt
from typing import NamedTuple

from routebook.routing.discover import relevant
from routebook.routing.ranking import CandidateRanking
from routebook.routing.state import Conversation, OpenTask, State
from routebook.schemas.choices import Request
from routebook.schemas.limits import RECENT_TURNS
from routebook.schemas.messages import Result
from routebook.schemas.rules import ONE
from routebook.schemas.turns import PastTurn

# Logged decisions depend on these: a change needs a new rules version (versions.py).
_DOUBTFUL_LEAD = 1_400  # within about this of the margin, staying and leaving are both plausible
_DETOUR_TURNS = 2
_AFTER_DETOUR = 7_000  # the confidence on returning from a detour to another agent


class TurnRouting(NamedTuple):
    stays_with: str | None  # None: the turn is routed like a new task
    confidence: int  # in staying, or in leaving


_NEW_TASK = TurnRouting(None, ONE)


def of_task(state: State, request: Request, allowed: frozenset[str]) -> Conversation | None:
    """Return the task's conversation, if it has an agent that may take this turn."""
    conversation = state.conversations.get(request.conversation or "")
    return conversation if conversation and conversation.agent in allowed else None


def recent_turns(state: State, request: Request) -> list[PastTurn]:
    """Return the last turns that took the task's route: another route may not allow this LLM."""
    conversation = state.conversations.get(request.conversation or "")
    recent = conversation.recent[-RECENT_TURNS:] if conversation else ()
    return _not_erased(state, [turn for turn in recent if turn.route == request.route])


def turns_to_hand_off(state: State, task: OpenTask) -> tuple[PastTurn, ...]:
    """Return the last turns since the task's agent had one, within its route and trust domain."""
    route = state.registry.routes.get(task.request.route)
    agent = state.registry.agents.get(task.agent or "")
    if not (task.request.conversation and route and route.handoff_turns and agent):
        return ()
    if agent.approval:  # it gets only what the reviewer saw
        return ()
    newest_first = reversed(state.conversations[task.request.conversation].recent)
    missed = takewhile(lambda turn: turn.agent != agent.name, newest_first)
    allowed = [t for t in missed if (t.route, t.trust_domain) == (route.name, agent.trust_domain)]
    return tuple(reversed(_not_erased(state, allowed[: route.handoff_turns])))


def _not_erased(state: State, turns: list[PastTurn]) -> list[PastTurn]:
    """Leave out the turns whose erasure is logged, but whose content may still be there."""
    if not turns:
        return turns
    erased = {sequence for event in state.erasing.values() for sequence in event.sequences}
    return [turn for turn in turns if turn.task_sequence not in erased]


def next_turn(
    conversation: Conversation | None, request: Request, ranking: CandidateRanking
) -> TurnRouting:
    """Say whether a turn stays with an agent of its conversation, and how sure that is."""
    if conversation is None:
        return _NEW_TASK
    rules, agent, confidence = ranking.rules, conversation.agent or "", conversation.confidence
    is_waiting = conversation.question is not None
    margin = rules.question_margin if is_waiting else rules.stay_margin
    if not ranking.is_calibrated:
        return TurnRouting(agent, ONE) if _lead_over(agent, ranking) <= margin else _NEW_TASK
    if ranking.match is None:  # there is no text, or all agents are copies of one card
        return TurnRouting(agent, confidence)
    if request.is_child and agent not in relevant(ranking.fits or {}, rules):
        return _NEW_TASK  # it is a request of its own, and no follow-up

    if not (request.makes_request or is_waiting or request.is_child):
        margin += rules.question_margin
        if asker := _asker_before_detour(conversation, ranking):
            agent, confidence, is_waiting = asker, _AFTER_DETOUR, True
    is_answer = is_waiting and not request.makes_request
    # The less sure the conversation was of its agent, the less lead it takes to leave.
    lead, margin = _lead_over(agent, ranking), margin * confidence // ONE
    if is_answer:
        margin = max(lead, margin + rules.stay_margin)
    leaving = _chance_of_leaving(lead, margin)
    if lead > margin:
        return TurnRouting(None, leaving)
    doubt = (ONE - confidence) * (ONE - ranking.probability(agent)) // ONE
    return TurnRouting(agent, (ONE - doubt) * (ONE - leaving) // ONE)


def _lead_over(agent: str, ranking: CandidateRanking) -> int:
    """How much better the best agent fits, counted from the floor if `agent` is below it."""
    fits = ranking.fits or {}
    return max(fits.values(), default=0) - max(fits.get(agent, 0), ranking.rules.floor)


def _chance_of_leaving(lead: int, margin: int) -> int:
    """An S-shaped curve that is one half where the lead equals the margin."""
    if lead <= 0:
        return 0
    past = lead - margin
    return ONE // 2 + ONE * past // (2 * isqrt(past * past + _DOUBTFUL_LEAD**2))


def _asker_before_detour(conversation: Conversation, ranking: CandidateRanking) -> str | None:
    """Return an agent whose question the user left open a turn or two ago, and may now answer."""
    fits = ranking.fits or {}
    for turn in reversed(conversation.recent[-1 - _DETOUR_TURNS : -1]):
        is_open = turn.agent in ranking.pool.members and conversation.remote_of(turn.agent).task_id
        least = max(fits.get(turn.agent, 0), ranking.rules.floor)
        if is_open and fits.get(conversation.agent or "", 0) <= least:
            return turn.agent
    return None


def is_open_question(conversation: Conversation, result: Result) -> bool:
    """Whether the next turn at the Result's agent would answer the question in that Result."""
    waiting = conversation.remote_of(result.agent).task_id
    is_answered = any(  # an agent may ask again on the same A2A task
        turn.agent == result.agent and turn.task_sequence > result.task_sequence
        for turn in conversation.recent
    )
    return bool(waiting and result.remote and result.remote.task_id == waiting and not is_answered)

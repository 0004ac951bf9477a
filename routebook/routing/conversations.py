"""Whether a turn stays with the agent of its conversation."""

from typing import NamedTuple

from routebook.routing.ranking import CandidateRanking
from routebook.routing.state import Conversation, PastTurn, State
from routebook.schemas.choices import Request
from routebook.schemas.rules import ONE


class Stay(NamedTuple):
    agent: str
    confidence: int


def of_task(state: State, request: Request, allowed: frozenset[str]) -> Conversation | None:
    """Return the task's conversation, if it has an agent that may take this turn."""
    conversation = state.conversations.get(request.conversation or "")
    return conversation if conversation and conversation.agent in allowed else None


def recent_turns(state: State, request: Request) -> list[PastTurn]:
    """Return the last turns that took the task's route: another route may not allow this LLM."""
    conversation = state.conversations.get(request.conversation or "")
    recent = conversation.recent if conversation else ()
    return [turn for turn in recent if turn.route == request.route]


def staying(conversation: Conversation, ranking: CandidateRanking) -> Stay | None:
    """Return the agent that keeps the turn, or None if the turn is routed like a new task."""
    fits, rules, agent = ranking.fits or {}, ranking.rules, conversation.agent or ""
    lead = max(fits.values(), default=0) - max(fits.get(agent, 0), rules.floor)
    margin = rules.stay_margin if conversation.question is None else rules.question_margin
    return Stay(agent, ONE) if lead <= margin else None

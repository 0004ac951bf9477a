"""Copies what a decision reads from the state into a receipt, and back into an empty state."""

from collections.abc import Iterable

from msgspec.structs import astuple, replace

from routebook.replay.receipts.format import Inputs, RecordedConversation
from routebook.routing.fold import fold
from routebook.routing.history import History, SuccessRate
from routebook.routing.registry import Registry
from routebook.routing.state import Conversation, State
from routebook.schemas import events
from routebook.schemas.messages import Remote
from routebook.schemas.turns import PastTurn

TAKEN_AS_RECORDED = (
    "each agent's success rate",
    "which agents were down or paused",
    "each agent's load",
)
_WITHHELD = "withheld"  # stands for an agent's id of another turn


def record_inputs(state: State, task_id: str) -> Inputs:
    """Return the inputs of the task's next decision. The caller fills in the leaf numbers."""
    conversation = state.conversations.get(state.tasks[task_id].request.conversation or "")
    return Inputs(
        before=0,
        revision=(),
        success_rates={name: astuple(each) for name, each in state.history.records.items()},
        down=tuple(state.down),
        paused=tuple(state.paused),
        load=dict(state.load),
        conversation=_record_conversation(conversation) if conversation else None,
    )


def _record_conversation(conversation: Conversation) -> RecordedConversation | None:
    if conversation.agent is None:
        return None
    waiting = tuple(name for name, remote in conversation.earlier.items() if remote.task_id)
    return RecordedConversation(
        conversation.agent,
        conversation.confidence,
        awaits_answer=conversation.question is not None,
        waiting_agents=waiting,
        recent_agents=tuple(turn.agent for turn in conversation.recent) if waiting else (),
    )


def restore_inputs(state: State, task_id: str, inputs: Inputs) -> None:
    state.history = History(
        {name: SuccessRate(*each) for name, each in inputs.success_rates.items()}
    )
    state.down, state.paused = dict.fromkeys(inputs.down, 0), dict.fromkeys(inputs.paused, 0)
    state.load = dict(inputs.load)
    task, recorded = state.tasks.get(task_id), inputs.conversation
    if task and task.request.conversation and recorded:
        state.conversations[task.request.conversation] = Conversation(
            turns=[task_id],
            agent=recorded.agent,
            confidence=recorded.confidence,
            question=_WITHHELD if recorded.awaits_answer else None,
            earlier=dict.fromkeys(recorded.waiting_agents, Remote(_WITHHELD, "")),
            recent=tuple(PastTurn("", agent, 0, 0) for agent in recorded.recent_agents),
        )


def registry_of(opened_in_format: int, revision: Iterable[events.Event]) -> Registry:
    """Return the registry that the changes in force and their Revised give."""
    fold(state := State(), events.LogOpened(0, opened_in_format, "", "", ""))
    for event in revision:
        fold(state, event)
        if isinstance(event, events.Revised):
            state.registry = replace(state.registry, revision=event.revision)
    return state.registry

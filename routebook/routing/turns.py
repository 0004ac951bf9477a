"""The part of the fold that keeps conversations: their turns, agents and open questions."""

from routebook.routing.children import ASKING
from routebook.routing.state import Conversation, OpenTask, Split, State
from routebook.schemas import events
from routebook.schemas.clock import DAY_MS
from routebook.schemas.limits import EARLIER_AGENTS, RECENT_TURNS
from routebook.schemas.messages import Remote
from routebook.schemas.turns import PastTurn


def begin(state: State, name: str, event: events.Received) -> None:
    """Queue a turn. A child goes just ahead of its parent, which ends last."""
    _forget_idle_conversations(state, event.at)
    turns = state.conversations.setdefault(name, Conversation()).turns
    if event.parent and event.parent in turns:
        turns.insert(turns.index(event.parent), event.task)
    else:
        turns.append(event.task)


def end(state: State, conversation: Conversation, task: OpenTask, event: events.Finished) -> None:
    """Take a finished turn out of the queue. If an agent had it, the conversation moves there."""
    conversation.turns.remove(event.task)
    conversation.active_at = event.at
    if task.split:
        _return_to_question(conversation, task.split)
    elif task.was_answered(event.status) or event.remote:
        _turn_answered(conversation, task, event)
        _remember_turn(state, conversation, task, event.sequence)


def cancel_question(state: State, event: events.QuestionCanceled) -> None:
    conversation = state.conversations[event.conversation]
    if event.agent == conversation.agent:
        conversation.question, conversation.awaits_sign_in = None, False
    else:
        conversation.earlier[event.agent] = Remote("", conversation.earlier[event.agent].context_id)


def _forget_idle_conversations(state: State, now: int) -> None:
    """Drop idle conversations once a day, or when there are a quarter more than the limit."""
    rules, known = state.registry.settings.rules, state.conversations
    crowded = len(known) - len(state.tasks) > rules.conversations_kept * 5 // 4
    if crowded or now - state.conversations_swept_at > DAY_MS:
        state.conversations_swept_at = now
        oldest = now - rules.conversation_idle_ms
        idle = [key for key, one in known.items() if not one.turns and one.active_at >= oldest]
        idle.sort(key=lambda key: (known[key].question is not None, known[key].active_at))
        kept = set(idle[-rules.conversations_kept :])
        state.conversations = {key: one for key, one in known.items() if one.turns or key in kept}


def _remember_turn(
    state: State, conversation: Conversation, task: OpenTask, result_sequence: int
) -> None:
    request, route = task.request, state.registry.routes.get(task.request.route)
    turn = PastTurn(
        request.route, task.agent or "", task.sequence, result_sequence, task.trust_domain
    )
    kept = max(RECENT_TURNS, len(conversation.recent), route.handoff_turns if route else 0)
    conversation.recent = (*conversation.recent, turn)[-kept:]


def _turn_answered(conversation: Conversation, task: OpenTask, event: events.Finished) -> None:
    agent, earlier = task.agent or "", conversation.earlier
    if conversation.agent != task.agent:
        if conversation.agent:
            earlier[conversation.agent] = conversation.remote_of(conversation.agent)
        conversation.agent = task.agent
        conversation.context_id = earlier.pop(agent, Remote()).context_id
        if len(earlier) > EARLIER_AGENTS:
            del earlier[next(iter(earlier))]
    conversation.confidence = task.confidence
    conversation.question, conversation.awaits_sign_in = None, event.status == "auth_required"
    if event.remote:
        conversation.context_id = event.remote.context_id or conversation.context_id
        if event.status in ASKING:
            conversation.question = event.remote.task_id


def _return_to_question(conversation: Conversation, split: Split) -> None:
    """Leave the conversation with the first child that asked, since the next turn answers it."""
    asker = next((child for child in split.children if child.status in ASKING), None)
    if asker and conversation.agent and asker.agent in conversation.earlier:
        remote = conversation.earlier.pop(asker.agent)
        conversation.earlier[conversation.agent] = conversation.remote_of(conversation.agent)
        conversation.agent, conversation.context_id = asker.agent, remote.context_id
        conversation.question = remote.task_id or None
        conversation.awaits_sign_in = asker.status == "auth_required"

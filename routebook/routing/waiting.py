"""Says what an open task waits for. `send`, the clients and the console all show this."""

from msgspec.structs import replace

from routebook.routing.decide import NeedsAdvice, NeedsVerdict
from routebook.routing.decisions import hold_in_words
from routebook.routing.lifecycle import Lifecycle
from routebook.routing.state import OpenTask, Split, State
from routebook.schemas.control import Waiting
from routebook.schemas.subjects import split_id


def waiting_for(state: State, lifecycle: Lifecycle, task_id: str) -> Waiting:
    """Return what a task waits for now. The task must be known."""
    task = state.tasks.get(task_id)
    if task is None or task.closed:
        return Waiting("nothing", "it has ended")
    if hold := task.hold:
        why = hold_in_words(hold.reason, hold.agent)
        return Waiting("reviewer", f"it is held for a reviewer, because {why}", hold.agent)
    if task.split:
        return _for_children(state, lifecycle, task.split)
    if task.agent:
        return _after_its_decision(state, lifecycle, task, task.agent)
    conversation = state.conversations.get(task.request.conversation or "")
    if conversation and (turn := conversation.turns[0]) != task_id:
        reason = f"the earlier turn {split_id(turn)[1]} of its conversation is still open"
        if state.tasks[turn].hold:
            reason += ", and is held for a reviewer"
        return Waiting("earlier_turn", reason, turn=turn)
    if task_id in lifecycle.awaiting_cards:
        return Waiting("card", "no agent fits it so far, and an agent has not shown its card yet")
    match lifecycle.needs_of(task_id):
        case NeedsAdvice(strategy=strategy):
            return Waiting("strategy", f"the strategy {strategy} has not answered yet")
        case NeedsVerdict():
            return Waiting("llm", "the LLM has not answered yet")
        case _:
            return Waiting("matcher", "the matcher has not read it yet")


def _for_children(state: State, lifecycle: Lifecycle, split: Split) -> Waiting:
    """Return what a split task waits for: what a held child does, or else its first open child."""
    tasks = state.tasks
    names = [one.task for one in split.children if one.task in tasks and not tasks[one.task].closed]
    if not names:
        return Waiting("children", f"it is split into {len(split.children)} tasks, not all ended")
    name = next((name for name in names if tasks[name].hold), names[0])
    waiting = waiting_for(state, lifecycle, name)
    return replace(waiting, reason=f"its child {split_id(name)[1]} is open: {waiting.reason}")


def _after_its_decision(state: State, lifecycle: Lifecycle, task: OpenTask, name: str) -> Waiting:
    if task.holder:
        return Waiting("answer", f"{name} is working on it", name)
    queued = f"with {len(lifecycle.queues[name]):,} queued"
    if name in state.paused:
        return Waiting("agent_paused", f"{name} is paused {queued}", name)
    if name in state.down and not task.accepted:
        return Waiting("agent_down", f"{name} is down {queued}", name)
    if not lifecycle.leases:
        return Waiting("dispatcher", "no dispatcher runs; start one with `routebook up`", name)
    needs_slot = not task.may_have_run and name in state.registry.agents
    if needs_slot and not lifecycle.has_free_slot(name):
        return Waiting("agent_busy", f"{name} is busy {queued}", name)
    if lifecycle.last_ticket is not None and state.tickets >= lifecycle.last_ticket:
        return Waiting("storage", "storage has no free space for its answer", name)
    return Waiting("dispatcher", "no dispatcher has a free slot", name)

"""The part of the fold that says which choices of reviewers and of the LLM become examples."""

from routebook.routing.examples import TaskLabel
from routebook.routing.state import OpenTask, State
from routebook.routing.tiebreak import is_sampled
from routebook.schemas.events import Decided
from routebook.schemas.limits import LLM_EXAMPLES, TAUGHT_EXAMPLES


def from_reviewer(state: State, event: Decided, task: OpenTask) -> None:
    """Make the reviewer's choice an example, if the reviewer chose between agents.

    Approving an agent that the router was sure of does not count as choosing.
    """
    agent, hold, route = event.choice.agent, task.hold, state.registry.routes.get(event.route)
    state.examples.overrule_llm(event.task, agent, by_person=True)
    if not (agent and hold and route and route.learn and task.request.has_text):
        return
    is_routing = hold.reason != "approval" or agent != hold.agent
    if is_routing and not (task.request.pin or _goes_on_with(state, task, agent)):
        label = TaskLabel(agent, task.sequence, "reviewer")
        state.examples.add_by_reviewer(event.task, label, TAUGHT_EXAMPLES)


def from_llm(state: State, event: Decided, task: OpenTask) -> None:
    """Make the LLM's pick an example, if the pick says what the text alone asks for.

    It does not if it settled a near tie, if the task narrowed the candidates, if the text has
    several requests, or if the turn went on with its conversation's agent.
    """
    choice, route = event.choice, state.registry.routes.get(event.route)
    stays = _goes_on_with(state, task, choice.agent)
    is_open = not (stays or choice.also or task.declined or task.request.required_skills)
    was_in_doubt = choice.unsure or is_sampled(event.task, state.registry.settings.rules)
    if route and route.learn and choice.agent and event.observed.match and is_open and was_in_doubt:
        label = TaskLabel(choice.agent, task.sequence, "llm" if choice.unsure else "sample")
        state.examples.add_by_llm(event.task, label, LLM_EXAMPLES)


def _goes_on_with(state: State, task: OpenTask, agent: str | None) -> bool:
    """Whether the task is a turn that stays with the agent of its conversation."""
    conversation = state.conversations.get(task.request.conversation or "")
    return conversation is not None and conversation.agent == agent

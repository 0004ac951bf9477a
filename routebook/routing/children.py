"""What a split task knows of its children, and the status that their Results give it."""

from routebook.routing.state import ChildState, OpenTask, Split, State
from routebook.schemas.errors import DamagedLog
from routebook.schemas.events import Decided, Received
from routebook.schemas.limits import CHILDREN
from routebook.schemas.messages import Status

JOINED = "joined"  # the code with which a parent is closed once all its children have ended
ASKING = ("input_required", "auth_required")


def split_of(event: Decided) -> Split:
    if event.choice.children > CHILDREN:
        raise DamagedLog(f"Decided splits {event.task!r} into more than {CHILDREN} tasks")
    children = [ChildState() for _ in range(event.choice.children)]
    match, verdict = event.observed.match, event.observed.verdict
    if verdict and verdict.requests:
        return Split(children, (), verdict.rewritten)
    return Split(children, tuple((part.start, part.end) for part in match.parts) if match else ())


def children_of(state: State, parent_id: str | None) -> list[ChildState]:
    """Return a task's children; none unless the task is open and split."""
    parent = state.tasks.get(parent_id or "")
    return parent.split.children if parent and parent.split else []


def note_arrival(state: State, event: Received) -> None:
    for child in children_of(state, event.parent)[event.part - 1 : event.part]:
        child.task = event.task


def note_finish(state: State, task_id: str, task: OpenTask, status: Status) -> None:
    for child in children_of(state, task.parent):
        if child.task == task_id:
            child.status, child.agent = status, task.agent


def joined_status(split: Split) -> Status | None:
    """Return the parent's status, or None while a child has not ended."""
    statuses = [child.status for child in split.children if child.status]
    if len(statuses) < len(split.children):
        return None
    unfinished = [status for status in statuses if status != "completed"]
    if not unfinished:
        return "completed"
    failures = [status for status in unfinished if status not in ASKING]
    if not failures:
        return unfinished[0]
    if len(failures) < len(statuses):
        return "partial"
    if len(set(failures)) == 1:
        return failures[0]
    return "unknown" if "unknown" in failures else "failed"


def follows_a_siblings_question(state: State, task: OpenTask) -> bool:
    """Whether the agent's open question came from a sibling. If so, this task is no answer."""
    siblings = children_of(state, task.parent)
    return any(one.agent == task.agent and one.status in ASKING for one in siblings)

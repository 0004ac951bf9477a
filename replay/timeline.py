"""A task's events, in words."""

from routebook.replay.wording import NO_AGENT
from routebook.routing.children import JOINED, children_of
from routebook.routing.decisions import hold_in_words
from routebook.routing.state import State
from routebook.schemas import events
from routebook.schemas.choices import Observations, Review

TaskEvent = (
    events.Received
    | events.RequestUpdated
    | events.Duplicated
    | events.Decided
    | events.Withdrawn
    | events.Dispatched
    | events.Accepted
    | events.Returned
    | events.Declined
    | events.CancelRequested
    | events.QuestionCanceled
    | events.Closed
    | events.Finished
    | events.Adopted
    | events.Corrected
    | events.Erased
    | events.Wiped
    | events.Requested
)

_WITHDRAWN = {
    "unavailable": "was unavailable",
    "removed": "was removed",
    "not_permitted": "was no longer permitted to take it",
    "needs_approval": "had begun to need approval",
    "busy": "was busy while an equal agent was idle",
}
_RETURNED = {
    "unreachable": "the agent could not be reached",
    "cut_off": "the call was cut off, and may have arrived",
    "stopping": "the dispatcher was stopping, or the attempt was recalled",
    "never_sent": "the dispatcher that lost it says that it was never sent",
}


def in_words(state: State, event: TaskEvent) -> str:
    """Describe an event in one line. `state` is the fold of every event before it."""
    task = state.tasks.get(event.task)
    agent = (task and task.agent) or NO_AGENT
    match event:
        case events.Received(parent=str(parent)):
            return f"Split from task {parent}, as its request {event.part}"
        case events.Received(request=request):
            received = f"Received from {event.producer}" if event.producer else "Received"
            return received + (f" on route {request.route}" if request else ", but not a task")
        case events.RequestUpdated():
            return "Read again, because a name in it had become known"
        case events.Duplicated():
            sent = f"Sent again by {event.producer}" if event.producer else "Sent again"
            return f"{sent} under the same id, and not run again"
        case events.Requested():
            return f"The {event.verb} request came from {event.caller}"
        case events.Decided(choice=choice) if choice.held:
            why, proposed = hold_in_words(choice.held, choice.agent), choice.agent or NO_AGENT
            return f"Held for a reviewer, because {why}; {proposed} is proposed ({choice.method})"
        case events.Decided(observed=Observations(review=Review() as review)):
            return _review_in_words(review, task.hold.agent if task and task.hold else None)
        case events.Decided(choice=choice) if choice.children:
            return f"Split into {choice.children} tasks"
        case events.Decided(choice=choice):
            return f"Attempt {event.attempt} decided: {choice.agent or NO_AGENT} ({choice.method})"
        case events.Withdrawn():
            return f"Withdrawn unsent from {agent}, which {_WITHDRAWN[event.reason]}"
        case events.Dispatched():
            purpose = "follow up at" if task and task.may_have_run else "deliver to"
            return f"Handed to dispatcher {event.dispatcher}, to {purpose} {agent}"
        case events.Accepted():
            return f"Accepted by {agent}"
        case events.Returned():
            return f"Handed back: {_RETURNED[event.reason]}"
        case events.Declined():
            return f"Declined by {agent}"
        case events.CancelRequested():
            return "Asked to cancel"
        case events.QuestionCanceled():
            return f"Its question was canceled, so the next turn at {event.agent} starts a new task"
        case events.Closed() if event.code == JOINED:
            known = [one for one in children_of(state, event.task) if one.task]
            ended = "".join(f"; {c.task} {c.status} at {c.agent or NO_AGENT}" for c in known)
            return f"Joined as {event.status}{ended}"
        case events.Closed():
            return f"Ended by the coordinator as {event.status} ({event.code})"
        case events.Finished():
            return f"Finished: {event.status}"
        case events.Adopted():
            return "A Result was found under this id, which no task had used"
        case events.Corrected():
            taught = ", and its text was kept as an example" if event.taught else ""
            by = f" from {event.by}" if event.by else ""
            return f"Feedback{by}: it belonged with {event.right}{taught}"
        case events.Erased():
            return "Erasure " + ("requested" if event.reason == "request" else "due by age")
        case events.Wiped():
            return "Content overwritten"


def _review_in_words(review: Review, proposed: str | None) -> str:
    name = review.by or "a reviewer"
    if review.by and not review.authenticated:
        name += " (self-declared)"
    if review.agent is None:
        return f"Denied by {name}"
    return f"{'Approved for' if review.agent == proposed else 'Sent to'} {review.agent} by {name}"

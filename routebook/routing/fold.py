"""What each event does to the state. The coordinator, its standbys and replay all run this."""

from collections.abc import Callable
from typing import Any

from routebook.routing import children, learning, turns
from routebook.routing.examples import TaskLabel
from routebook.routing.registry import Registry
from routebook.routing.state import Hold, OpenTask, State
from routebook.routing.versions import behavior_of
from routebook.schemas import events
from routebook.schemas.choices import Choice, Request
from routebook.schemas.errors import DamagedLog
from routebook.schemas.messages import Status
from routebook.schemas.rules import ONE, Route, Rules, Settings
from routebook.schemas.subjects import DEFAULT_ROUTE
from routebook.schemas.upgrades import check_format, route_of_format_1

_ROTATIONS_KEPT = 100
_CORRECTIONS_KEPT = 10_000
_ALTERNATIVES = 3  # offered to a reviewer
_PLAIN_REQUEST = Request()
_SUCCEEDED = {"completed": True, "input_required": True, "failed": False}
_CONFIRMED = {"llm_tiebreaker", "strategy", "review"}  # methods that outrank the matcher
_BOUND = {"pinned", "conversation", "fallback", "review"}  # no equal agent may take these over


def fold(state: State, event: events.Event) -> None:
    apply = _FOLDS[type(event)]
    try:
        apply(state, event)
    except KeyError as error:
        raise DamagedLog(
            f"{type(event).__name__} names {error.args[0]!r}, which is not open at that point"
        ) from None


def _log_opened(state: State, event: events.LogOpened) -> None:
    _format_set(state, event)
    if event.format == 1:
        routes = {name: route_of_format_1(one) for name, one in state.registry.routes.items()}
        state.registry = Registry(routes=routes, settings=Settings(rules=Rules(version=1)))
    state.namespace = event.namespace
    state.public_key, state.secret_check = event.public_key, event.secret_check


def _format_set(state: State, event: events.LogOpened | events.FormatUpgraded) -> None:
    check_format(event.format)
    state.format = event.format


def _leader_changed(state: State, event: events.LeaderChanged) -> None:
    state.leader = event.leader
    for task in state.tasks.values():  # a new leader makes their assignments again
        _note_possible_resend(state, task)
    state.staged = []


def _key_rotated(state: State, event: events.KeyRotated) -> None:
    state.public_key = event.public_key
    if event.request:
        state.rotation_requests = [*state.rotation_requests, event.request][-_ROTATIONS_KEPT:]


def _repaired(state: State, event: events.Repaired) -> None:
    state.staged = []
    state.in_doubt_through = max(state.in_doubt_through, event.in_doubt_through)
    _skip_decision_numbers(state, event.decisions)


def _content_lost(state: State, event: events.ContentLost) -> None:
    if event.kind == "task":
        state.task_messages_removed += sum(last - first + 1 for first, last in event.ranges)


def _archive_opened(state: State, event: events.ArchiveOpened) -> None:
    state.archive.location = event.location
    if event.with_content:
        state.archive.content_before = max(state.archive.content_before, event.before)


def _archived(state: State, event: events.Archived) -> None:
    archive, erased = state.archive, state.erased_on_request
    state.task_messages_removed += event.tasks_read - archive.tasks_read
    archive.position, archive.baseline = event.last, event.baseline
    archive.tasks_read, archive.finished = event.tasks_read, event.finished
    # The task index knows of the others.
    state.erased_on_request = {task_id: at for task_id, at in erased.items() if at > event.last_at}


def _archive_cleared(state: State, event: events.ArchiveCleared) -> None:
    state.archive.cleared = event.position


def _decision_moved(state: State, event: events.DecisionMoved) -> None:
    if event.was:
        state.moved_decisions[event.number] = event.was
    _skip_decision_numbers(state, event.number)


def _skip_decision_numbers(state: State, through: int) -> None:
    skipped = max(0, through - state.decisions)
    state.decisions += skipped
    state.decision_numbers_skipped += skipped


def _staged(state: State, event: events.Change) -> None:
    state.staged.append(event)


def _revised(state: State, event: events.Revised) -> None:
    behavior_of(event.settings.rules.version)  # refuses an unknown version
    _track_files(state, event)
    before, state.registry = state.registry, state.registry.revised(state.staged, event.settings)
    state.staged = []
    if event.source and event.source not in state.sources:
        state.sources.append(event.source)
    for name in before.agents.keys() - state.registry.agents.keys():
        state.history.forget(name)
        for by_agent in (state.down, state.faults, state.paused, state.failing_since):
            by_agent.pop(name, None)


def _track_files(state: State, event: events.Revised) -> None:
    """Remember which file added each agent and route, so that `up -c` can remove them again."""
    registry, added_by = state.registry, state.added_by_file
    if event.file and event.source:
        state.files[event.file] = event.at, event.source
    for change in state.staged:
        match change:
            case events.AgentRegistered(agent=agent):
                key, is_new = f"agent {agent.name}", agent.name not in registry.agents
            case events.RouteSet(route=route):
                key = f"route {route.name}"
                is_new = route.name not in registry.routes or route.name == DEFAULT_ROUTE
            case _:
                kind = "agent" if isinstance(change, events.AgentRemoved) else "route"
                added_by.pop(f"{kind} {change.name}", None)
                continue
        if event.file and (is_new or key in added_by):
            added_by[key] = event.file


def _received(state: State, event: events.Received) -> None:
    _task_read(state, event)
    _mark_used(state, event.task)
    if event.producer:
        state.producers[event.producer] = None
    request = event.request or _PLAIN_REQUEST
    task = state.tasks[event.task] = OpenTask(event.sequence, event.at, event.digest, request)
    if event.parent:
        task.parent = event.parent
        children.note_arrival(state, event)
    if event.request is None:
        task.closed = "invalid", "invalid_task"
    elif request.conversation:
        turns.begin(state, request.conversation, event)
    if event.sequence <= state.in_doubt_through:
        task.closed = "unknown", "log_lost"


def _request_updated(state: State, event: events.RequestUpdated) -> None:
    state.tasks[event.task].request = event.request


def _task_read(state: State, event: events.Received | events.Duplicated) -> None:
    state.tasks_read, state.last_task_at = event.sequence, event.at


def _mark_used(state: State, task_id: str) -> None:
    state.used[task_id] = None
    state.used_ids += 1


def _decided(state: State, event: events.Decided) -> None:
    task, choice = state.tasks[event.task], event.choice
    state.decisions = event.number
    task.attempt, task.revision = event.attempt, event.revision
    if review := event.observed.review:
        state.reviews[review.by] = state.reviews.get(review.by, 0) + 1
        if review.request:
            task.reviews += (review.request,)
        learning.from_reviewer(state, event, task)
    _set_agent(state, task, None if choice.held else choice.agent)
    task.started_at, task.hold, task.is_approved = 0, None, choice.method == "review"
    if choice.held:
        task.hold = Hold(choice.held, choice.agent, _alternatives(choice), event.number, event.at)
        task.confidence = choice.confidence
    elif choice.children:
        task.split = children.split_of(event)
    elif choice.agent is None:
        task.closed = _status_without_agent(choice, state.registry.routes.get(event.route))
    else:
        task.confidence = ONE if choice.method in _CONFIRMED else choice.confidence
        advice = event.observed.advice
        insisted = choice.method == "strategy" and advice and advice.insists
        task.equals = None if insisted or choice.method in _BOUND else _equals(choice)
    if event.observed.verdict and choice.method == "llm_tiebreaker":
        learning.from_llm(state, event, task)


def _alternatives(choice: Choice) -> tuple[str, ...]:
    nearest = [scores.agent for scores in choice.scores]
    nearest += [name for name, why in choice.rejected if why in ("not_relevant", "conversation")]
    return tuple(name for name in nearest if name != choice.agent)[:_ALTERNATIVES]


def _status_without_agent(choice: Choice, route: Route | None) -> tuple[Status, str]:
    if choice.method == "review":
        return "denied", "denied"
    if choice.method == "strategy_failed" and route and route.on_strategy_failure != "builtin":
        return "undeliverable", "strategy_failed"
    return "unroutable", "unsure" if "unsure" in dict(choice.rejected_counts) else "no_candidates"


def _set_agent(state: State, task: OpenTask, agent: str | None) -> None:
    _release_load(state, task)
    task.agent = agent
    if agent:
        state.load[agent] = state.load.get(agent, 0) + 1


def _release_load(state: State, task: OpenTask) -> None:
    if task.agent and (load := state.load.pop(task.agent, 0)) > 1:
        state.load[task.agent] = load - 1


def _equals(choice: Choice) -> tuple[str, ...]:
    """Return the agents that may take the task if the chosen one goes down."""
    equals = [scores.agent for scores in choice.scores if scores.agent != choice.agent]
    if choice.unsure and choice.method == "llm_tiebreaker":  # it ruled the others out
        equals = [name for name in equals if (name, "tiebreak") not in choice.rejected]
    for reason, _ in choice.rejected_counts:
        if reason in ("down", "paused"):
            equals += [name for name, why in choice.rejected if why == reason]
    return tuple(equals)


def _withdrawn(state: State, event: events.Withdrawn) -> None:
    _set_agent(state, state.tasks[event.task], None)


def _dispatched(state: State, event: events.Dispatched) -> None:
    task = state.tasks[event.task]
    task.holder, task.ticket = event.dispatcher, event.ticket
    state.tickets = event.ticket
    if not task.may_have_run:
        task.started_at = event.at
        if task.request.conversation and (agent := state.registry.agents.get(task.agent or "")):
            task.trust_domain = agent.trust_domain
    _note_possible_resend(state, task)


def _note_possible_resend(state: State, task: OpenTask) -> None:
    """Forget the first holder if the agent is idempotent, since a later holder may resend."""
    agent = task.first_holder and state.registry.agents.get(task.agent or "")
    if agent and agent.idempotent:
        task.first_holder = None


def _accepted(state: State, event: events.Accepted) -> None:
    state.tasks[event.task].accepted = event.remote


def _returned(state: State, event: events.Returned) -> None:
    task = state.tasks[event.task]
    task.holder = None
    task.in_doubt = event.reason == "cut_off" or (task.in_doubt and event.reason != "never_sent")
    if not task.in_doubt:
        task.first_holder = None


def _declined(state: State, event: events.Declined) -> None:
    task = state.tasks[event.task]
    state.examples.overrule_llm(event.task, None, by_person=False)
    task.declined += (task.agent or "",)
    _set_agent(state, task, None)
    task.holder = task.accepted = None
    task.in_doubt, task.first_holder = False, None


def _cancel_requested(state: State, event: events.CancelRequested) -> None:
    state.tasks[event.task].cancel_requested = True


def _closed(state: State, event: events.Closed) -> None:
    task = state.tasks[event.task]
    task.closed, task.hold = (event.status, event.code), None


def _finished(state: State, event: events.Finished) -> None:
    task, status = state.tasks.pop(event.task), event.status
    state.results_read = event.sequence
    _release_load(state, task)
    state.finished[status] = state.finished.get(status, 0) + 1
    if task.parent:
        children.note_finish(state, event.task, task, status)
    if task.was_answered(status) and task.agent in state.registry.agents:
        state.failing_since.pop(task.agent, None)
        if status in _SUCCEEDED:
            kept = state.registry.settings.rules.history_kept
            state.history.add(task.agent, _SUCCEEDED[status], kept)
    if task.request.conversation:
        turns.end(state, state.conversations[task.request.conversation], task, event)


def _adopted(state: State, event: events.Adopted) -> None:
    state.results_read = event.sequence
    _mark_used(state, event.task)


def _corrected(state: State, event: events.Corrected) -> None:
    earlier = state.corrected.pop(event.task, None)
    state.corrected[event.task] = event.right, event.taught
    if len(state.corrected) > _CORRECTIONS_KEPT:
        del state.corrected[next(iter(state.corrected))]
    counts_once = behavior_of(state.registry.settings.rules.version).feedback_counts_once
    is_counted = counts_once and earlier is not None and earlier[0] != event.wrong
    if event.wrong in state.registry.agents and not is_counted:
        state.history.add(event.wrong, False, state.registry.settings.rules.history_kept)
    if event.taught:
        state.examples.add_by_person(event.task, TaskLabel(event.right, event.sequence, "feedback"))
    else:
        state.examples.overrule_llm(event.task, event.right, by_person=True)
        state.examples.overrule_person(event.task, event.right)


def _examples_imported(state: State, event: events.ExamplesImported) -> None:
    state.examples.add_import(event)


def _examples_forgotten(state: State, event: events.ExamplesForgotten) -> None:
    state.examples.forget(event)


def _erased(state: State, event: events.Erased) -> None:
    was_example = state.examples.remove(event.task, by_person=event.reason == "request")
    state.examples.expired += was_example and event.reason == "retention"
    state.erasing[event.task] = event
    state.task_messages_removed += len(event.sequences)
    if event.reason == "request":
        state.erased_on_request[event.task] = event.at


def _duplicates_erased(state: State, event: events.DuplicatesErased) -> None:
    state.task_messages_removed += len(event.sequences)


def _wiped(state: State, event: events.Wiped) -> None:
    state.erasing.pop(event.task, None)


def _went_down(state: State, event: events.AgentWentDown) -> None:
    state.down[event.agent] = event.at
    if event.cause:
        state.faults[event.agent] = event.cause
    state.failing_since.setdefault(event.agent, event.at)


def _came_up(state: State, event: events.AgentCameUp) -> None:
    state.down.pop(event.agent, None)
    state.faults.pop(event.agent, None)


def _paused(state: State, event: events.AgentPaused) -> None:
    state.paused[event.agent] = event.at


def _resumed(state: State, event: events.AgentResumed) -> None:
    state.paused.pop(event.agent, None)


def _dispatcher_joined(state: State, event: events.DispatcherJoined) -> None:
    state.dispatchers[event.dispatcher] = event.capacity


def _dispatcher_left(state: State, event: events.DispatcherLeft) -> None:
    del state.dispatchers[event.dispatcher]
    for task in state.tasks.values():
        if task.holder == event.dispatcher:
            if not task.may_have_run:
                task.first_holder = event.dispatcher, task.ticket
            task.holder, task.in_doubt = None, True


def _nothing(state: State, event: events.Event) -> None:
    pass


_FOLDS: dict[type, Callable[[State, Any], None]] = {
    events.LogOpened: _log_opened,
    events.FormatUpgraded: _format_set,
    events.LeaderChanged: _leader_changed,
    events.Signed: _nothing,
    events.KeyRotated: _key_rotated,
    events.SnapshotTaken: _nothing,
    events.Repaired: _repaired,
    events.ContentLost: _content_lost,
    events.ArchiveOpened: _archive_opened,
    events.Archived: _archived,
    events.ArchiveCleared: _archive_cleared,
    events.ArchiveExpired: _nothing,
    events.DecisionMoved: _decision_moved,
    events.AgentRegistered: _staged,
    events.AgentRemoved: _staged,
    events.RouteSet: _staged,
    events.RouteRemoved: _staged,
    events.Revised: _revised,
    events.Requested: _nothing,
    events.Received: _received,
    events.RequestUpdated: _request_updated,
    events.Duplicated: _task_read,
    events.Decided: _decided,
    events.Withdrawn: _withdrawn,
    events.Dispatched: _dispatched,
    events.Accepted: _accepted,
    events.Returned: _returned,
    events.Declined: _declined,
    events.CancelRequested: _cancel_requested,
    events.QuestionCanceled: turns.cancel_question,
    events.Closed: _closed,
    events.Finished: _finished,
    events.Adopted: _adopted,
    events.Corrected: _corrected,
    events.ExamplesImported: _examples_imported,
    events.ExamplesForgotten: _examples_forgotten,
    events.Erased: _erased,
    events.DuplicatesErased: _duplicates_erased,
    events.Wiped: _wiped,
    events.AgentWentDown: _went_down,
    events.AgentCameUp: _came_up,
    events.AgentPaused: _paused,
    events.AgentResumed: _resumed,
    events.DispatcherJoined: _dispatcher_joined,
    events.DispatcherLeft: _dispatcher_left,
}

"""`explain`: why a task went where it did, and what became of it."""

import asyncio
from contextlib import closing, suppress
from datetime import datetime
from typing import TypeVar, get_args

from msgspec import Struct, field

from routebook.broker.bus import Bus
from routebook.broker.requests import call
from routebook.replay.attempts import ExplainedAttempt, describe
from routebook.replay.closest_example import AgentExamples
from routebook.replay.content_check import ContentCheck
from routebook.replay.divergence import ALTERED_EVENT_ERRORS, differences
from routebook.replay.full_ids import find_full_id
from routebook.replay.log_scan import LogProblem, LogScan, Progress, Watcher
from routebook.replay.reason import remedy_for
from routebook.replay.runner_up import runner_up
from routebook.replay.sources import AuditFile, LiveLog, Source, archive_in, no_such_task
from routebook.replay.timeline import TaskEvent, in_words
from routebook.replay.wording import moment
from routebook.routing.decisions import decision_of, note_of
from routebook.routing.requests import unknown_names
from routebook.routing.state import OpenTask
from routebook.schemas import events, messages
from routebook.schemas.control import AskWaiting, Command, Waiting
from routebook.schemas.errors import NotFound, RoutebookError
from routebook.schemas.subjects import retry_prefix
from routebook.schemas.task_lists import AskRelated, Related
from routebook.schemas.tasks import InvalidTask, parse_task, text_of
from routebook.store.audit_file import Content
from routebook.store.late_answers import find_late_answer, late_answers_among
from routebook.store.related import related_to
from routebook.store.results import decode_result
from routebook.store.task_index import TaskIndex, fits_in_index

# How far past a task's end the live log is searched for feedback, duplicates and erasure.
_EVENTS_AFTER_END = 10_000
_ASK_TIMEOUT_S = 1

T = TypeVar("T")


class Step(Struct, frozen=True):
    time: datetime
    position: int
    event: str
    what: str


class Explanation(Struct, kw_only=True):
    task_id: str
    producer: str | None = None  # the authenticated user who sent it
    ok: bool = True  # each decision follows from the rules, and the log showed no problem
    summary: str = ""
    status: str = "open"
    selected_agent: str | None = None  # these two are of the last attempt
    method: str | None = None
    text: str | None = None  # this and the next two are empty without the content
    unknown_names: list[str] = []  # in the task, which the configuration did not know
    error: messages.Problem | None = None  # the Result's
    late_answer: messages.Result | None = None  # from the agent, after the Result; not in a file
    waiting: Waiting | None = None  # what an open task waits for; live only
    related: Related = field(default_factory=Related)
    remedy: str | None = None  # what to do if the choice is wrong
    erased: bool = False
    archived: bool = False  # it ended in the part of the log that is archived
    attempts: list[ExplainedAttempt] = []
    timeline: list[Step] = []
    problems: list[LogProblem] = []
    caveats: list[str] = []


class Outline(Struct, frozen=True):
    """What a follower of the log knows of a task. With it, reading stops at the task's end."""

    open_task: OpenTask | None  # as it stands now; None once it has finished
    later_events: list[tuple[int, events.Event]]  # after it finished, each with its position


async def explain(
    source: Source, task_id: str, progress: Progress | None = None, outline: Outline | None = None
) -> Explanation:
    try:
        return await _explain(source, task_id, progress, outline)
    except NotFound:
        return await _explain(source, await find_full_id(source, task_id), progress)


async def _explain(
    source: Source, task_id: str, progress: Progress | None, outline: Outline | None = None
) -> Explanation:
    scan = await LogScan.begin(source, task_id)
    explainer = _Explainer(scan, task_id, outline)
    found = await explainer.read(progress)
    if scan.began_after and not (found.timeline and found.timeline[0].event == "Received"):
        # The Result gave a wrong sequence for the task, so read the log from its beginning.
        found = await _Explainer(await LogScan.begin(source), task_id).read(progress)
    if not found.timeline and not found.problems:
        raise no_such_task(task_id)
    if found.error:
        found.late_answer = await _late_answer(source, task_id)
    if isinstance(source, LiveLog) and found.status == "open":
        found.waiting = await _ask(source.bus, "waiting", AskWaiting(task_id), Waiting)
    if isinstance(source, LiveLog) and not outline:  # who has an outline has a task index too
        found.related = await _ask(source.bus, "related", AskRelated(task_id), Related) or Related()
    elif isinstance(source, AuditFile) and explainer.has_relatives and not found.problems:
        found.related = await _related_in(source, task_id, explainer.conversation)
    return found


async def _ask(bus: Bus, verb: str, request: Command, reply: type[T]) -> T | None:
    """Ask the coordinator. Return None if none answers."""
    with suppress(RoutebookError):
        return await call(bus, bus.names.control(verb), request, reply, _ASK_TIMEOUT_S)
    return None


async def _related_in(file: AuditFile, task_id: str, conversation: str | None) -> Related:
    """Read the file again, and index only the task's turns and retries."""
    stem, wanted = retry_prefix(task_id).removesuffix("-retry-"), set[str]()
    with closing(TaskIndex(with_tree=False)) as index:

        def on_event(event: events.Received | events.Decided | events.Finished) -> None:
            if isinstance(event, events.Received):
                is_turn = (
                    conversation and event.request and event.request.conversation == conversation
                )
                if is_turn or event.task.startswith(stem):
                    wanted.add(event.task)
            if event.task in wanted and fits_in_index(event):
                index.add([event])

        kinds = events.Received, events.Decided, events.Finished
        await (await LogScan.begin(file)).run(dict.fromkeys(kinds, on_event))
        return related_to(index, task_id)


async def _late_answer(source: Source, task_id: str) -> messages.Result | None:
    if isinstance(source, LiveLog) and (live := await find_late_answer(source.bus, task_id)):
        return live
    if not (log := archive_in(source)):
        return None
    answers = late_answers_among(log.archive.items_of({task_id}))
    return await asyncio.to_thread(lambda: next(answers, None))


async def explain_each(
    source: Source, task_ids: list[str], progress: Progress | None = None
) -> list[Explanation]:
    """Explain several tasks. A file is read only once for all of them."""
    if isinstance(source, LiveLog) or not task_ids:
        return [await explain(source, task_id) for task_id in task_ids]
    scan = await LogScan.begin(source)
    explainers = {task_id: _Explainer(scan, task_id) for task_id in task_ids}

    def on_event(event: TaskEvent) -> None:
        if explainer := explainers.get(event.task):
            explainer.on_event(event)

    def on_dispatcher_left(event: events.DispatcherLeft) -> None:
        for explainer in explainers.values():
            explainer.on_dispatcher_left(event)

    watchers: dict[type, Watcher] = dict.fromkeys(get_args(TaskEvent), on_event)
    await scan.run(watchers | {events.DispatcherLeft: on_dispatcher_left}, progress=progress)
    explanations = [explainer.conclude() for explainer in explainers.values()]
    # An id that was not found may lack its producer, which `explain` looks for.
    return [
        each if each.timeline or each.problems else await explain(source, each.task_id)
        for each in explanations
    ]


class _Explainer:
    """Builds one task's explanation from its events, as a scan reads them."""

    def __init__(self, scan: LogScan, task_id: str, outline: Outline | None = None) -> None:
        self._scan, self._state, self._task_id = scan, scan.state, task_id
        self._explanation, self._outline = Explanation(task_id=task_id), outline
        # The last attempt that had a match.
        self._matched: tuple[ExplainedAttempt, AgentExamples] | None = None
        self._content = ContentCheck(scan, self._on_content)
        self._noted: dict[int, list[ExplainedAttempt]] = {}
        self._ended_at_event: int | None = None
        self._registry = scan.state.registry  # as of the task's arrival
        self._retry_prefix = retry_prefix(task_id)
        self.conversation: str | None = None  # the digest of its name
        self.has_relatives = False  # it has a conversation, or is or has a retry

    async def read(self, progress: Progress | None) -> Explanation:
        watchers: dict[type, Watcher] = dict.fromkeys(get_args(TaskEvent), self.on_event)
        watchers[events.DispatcherLeft] = self.on_dispatcher_left
        await self._content.run(
            watchers, progress, self._has_read_enough, lambda: self._explanation.status == "open"
        )
        explanation = self._explanation
        for position, event in self._outline.later_events if self._outline else ():
            if position > self._scan.position and isinstance(event, TaskEvent):
                self._add_step(event, in_words(self._state, event), position)
                explanation.erased |= isinstance(event, events.Erased)
        if (text := self.conclude().text) and self._matched:
            attempt, examples = self._matched
            attempt.example = await examples.closest(self._scan.source, text)
        return explanation

    def conclude(self) -> Explanation:
        scan, explanation = self._scan, self._explanation
        explanation.erased |= self._content.counts.erased > 0
        if explanation.erased:
            explanation.text, explanation.unknown_names, explanation.error = None, [], None
            for attempt in explanation.attempts:
                attempt.words = None
        explanation.problems, explanation.summary = scan.problems, _summary(explanation)
        explanation.ok = not explanation.problems and not any(
            each.differences for each in explanation.attempts
        )
        takes_feedback = not (explanation.erased or explanation.archived)
        if explanation.attempts and takes_feedback and explanation.method != "split":
            is_held = explanation.status == "open" and bool(explanation.attempts[-1].decision.held)
            explanation.remedy = remedy_for(self._task_id, explanation.status, is_held=is_held)
        if not (scan.at_end or self._outline):
            explanation.caveats.append(
                f"The log was read up to position {scan.position}; later feedback and duplicates "
                "show with --from an exported file."
            )
        if scan.source.has_content:
            explanation.caveats += self._content.caveats()
        return explanation

    def _has_read_enough(self) -> bool:
        ended, scan = self._ended_at_event, self._scan
        if self._outline and self._explanation.timeline:
            return scan.state.tasks.get(self._task_id) == self._outline.open_task
        live = isinstance(scan.source, LiveLog)
        return live and ended is not None and scan.events > ended + _EVENTS_AFTER_END

    def on_event(self, event: TaskEvent) -> None:
        self.has_relatives |= event.task.startswith(self._retry_prefix)
        if event.task != self._task_id:
            return
        explanation, has_content = self._explanation, self._scan.source.has_content
        self._add_step(event, in_words(self._state, event))
        match event:
            case events.Received():
                explanation.producer, self._registry = event.producer, self._state.registry
                self.conversation = event.request.conversation if event.request else None
                self.has_relatives |= bool(self.conversation)
                if has_content:
                    self._content.expect(event)
            case events.Decided():
                explanation.selected_agent = event.choice.agent
                explanation.method = event.choice.method
                self._add_attempt(event)
                if has_content:
                    self._content.expect(event)
            case events.Finished():
                explanation.status, self._ended_at_event = event.status, self._scan.events
                if log := archive_in(self._scan.source):
                    explanation.archived = self._scan.position <= log.archive.segments[-1].last
                if has_content and event.status != "completed":
                    self._content.expect(event)
            case events.Adopted():
                explanation.status = "adopted"
            case events.Erased():
                explanation.erased = True
                self._content.on_erased(event)

    def on_dispatcher_left(self, event: events.DispatcherLeft) -> None:
        task = self._state.tasks.get(self._task_id)
        if task and task.holder == event.dispatcher:
            self._add_step(event, f"Dispatcher {event.dispatcher} was lost, and may have sent it")

    def _add_step(self, event: events.Event, what: str, position: int = 0) -> None:
        step = Step(moment(event.at), position or self._scan.position, type(event).__name__, what)
        self._explanation.timeline.append(step)

    def _add_attempt(self, event: events.Decided) -> None:
        state = self._state
        try:
            decision = decision_of(event, self._scan.position, state.registry)
        except ALTERED_EVENT_ERRORS:
            self._scan.report(f"the decision of task {event.task!r} makes no sense")
            return
        attempt = ExplainedAttempt(decision=decision, differences=differences(state, event))
        self._explanation.attempts.append(attempt)
        if note := note_of(event.observed):
            self._noted.setdefault(note.sequence, []).append(attempt)
        with suppress(*ALTERED_EVENT_ERRORS):  # `differences` has reported the alteration
            describe(attempt, state, event)
            if event.choice.agent and event.observed.match:
                self._matched = attempt, AgentExamples(state, event.choice.agent)
            if not attempt.differences:
                attempt.runner_up = runner_up(state, event)

    def _on_content(self, content: Content) -> None:
        if content.content == "note":
            for attempt in self._noted.get(content.sequence, ()):
                attempt.words = content.text
        elif content.content == "result":
            with suppress(ValueError, RecursionError):
                self._explanation.error = decode_result(content.data).error
        else:
            with suppress(InvalidTask):
                task = parse_task(content.data)
                self._explanation.text = text_of(task)
                self._explanation.unknown_names = unknown_names(task, self._registry)


def _summary(explanation: Explanation) -> str:
    outcome = "is still open" if explanation.status == "open" else f"ended as {explanation.status}"
    if explanation.status == "adopted":
        return f"No task has the id {explanation.task_id}, but a Result does."
    if not explanation.timeline:
        return f"Task {explanation.task_id} is not in what can be read of the log."
    if not explanation.attempts:
        return f"Task {explanation.task_id} has no decision, and {outcome}."
    agent = explanation.selected_agent or "no agent"
    task, last = f"Task {explanation.task_id}", explanation.attempts[-1].decision
    if last.held and explanation.status == "open":
        return f"{task} is held for a reviewer."
    if last.held:
        return f"{task} was held for a reviewer, and {outcome}."
    if last.method == "split":
        return f"{task} was split into a task for each of its requests, and {outcome}."
    if last.method == "review":
        by = f"by {last.reviewer or 'a reviewer'}"
        if last.selected_agent is None:
            return f"{task} was denied {by}."
        return f"{task} was sent to {agent} {by}, and {outcome}."
    return f"{task} went to {agent}, and {outcome}."

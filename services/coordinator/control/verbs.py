"""The control verbs. Each answers only once what it did is in the log."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from routebook.broker.app import Handler, Subscriber, current_request
from routebook.broker.requests import request_id_of
from routebook.routing.children import ASKING
from routebook.routing.conversations import is_open_question
from routebook.routing.inputs import Cancellation
from routebook.routing.waiting import waiting_for
from routebook.schemas import control, limits
from routebook.schemas.clock import now_ms
from routebook.schemas.errors import InvalidInput, NotFound, Refused, RoutebookError
from routebook.schemas.events import (
    AgentPaused,
    AgentResumed,
    Corrected,
    QuestionCanceled,
    Requested,
)
from routebook.schemas.messages import Result
from routebook.schemas.subjects import Sender, full_id, split_id
from routebook.schemas.task_lists import AskRelated, ListTasks
from routebook.schemas.tasks import resolve_id
from routebook.services.coordinator.control.applying import Applier
from routebook.services.coordinator.control.archiver import ErasureIncomplete
from routebook.services.coordinator.control.learning import Learning
from routebook.services.coordinator.control.lookups import (
    CATCH_UP_S,
    await_known,
    await_tasks_read,
    known_agent,
)
from routebook.services.coordinator.control.preview import preview
from routebook.services.coordinator.control.receipts import ReceiptIssuer
from routebook.services.coordinator.control.reviews import Reviews
from routebook.services.coordinator.control.status import agent_status, system_status
from routebook.services.coordinator.control.task_lists import list_related, list_tasks
from routebook.services.coordinator.control.users import Users
from routebook.services.coordinator.effects.erasure import Eraser
from routebook.services.coordinator.effects.signer import Signer
from routebook.services.coordinator.inputs.admission import AdmissionControl
from routebook.services.coordinator.inputs.card_watcher import CardWatcher
from routebook.services.coordinator.inputs.matchers import Matchers
from routebook.services.coordinator.leader import Leader
from routebook.store.keys import Keys
from routebook.store.pace import wait_until
from routebook.store.results import read_result

# The callers of these are not logged.
_ONLY_READ = (
    "status",
    "archived",
    "preview",
    "keys",
    "receipt",
    "examples",
    "review",
    "waiting",
    "user",
    "tasks",
    "related",
)
_LOG_THEIR_CALLER = ("apply", "approve", "deny")  # in an event of their own
_NOT_SETTLED = (*_ONLY_READ, "learn", "approve", "deny")  # they do not wait for the next matcher


class Control:
    def __init__(
        self,
        leader: Leader,
        keys: Keys,
        cards: CardWatcher,
        signer: Signer,
        matchers: Matchers,
        eraser: Eraser,
        admission: AdmissionControl,
    ) -> None:
        self._leader, self._bus, self._state = leader, leader.bus, leader.state
        self._keys, self._cards, self._signer = keys, cards, signer
        self._matchers, self._eraser, self._admission = matchers, eraser, admission
        self.learning, self._users = Learning(leader, matchers), Users(leader, keys, eraser)
        self.apply = Applier(leader, cards, matchers, admission, self.learning).apply
        reviews = Reviews(leader, matchers)
        self._verbs: dict[str, tuple[type, Handler]] = {
            "apply": (control.Apply, self.apply),
            "cancel": (control.Cancel, self._cancel),
            "waiting": (control.AskWaiting, self._waiting),
            "review": (control.ListHeld, reviews.listing),
            "approve": (control.Approve, reviews.decide),
            "deny": (control.Deny, reviews.decide),
            "feedback": (control.Feedback, self._feedback),
            "erase": (control.Erase, self._erase),
            "tasks": (ListTasks, partial(list_tasks, leader, keys, self._users)),
            "related": (AskRelated, partial(list_related, leader)),
            "user": (control.AskUser, self._users.page),
            "learn": (control.Learn, self.learning.learn),
            "forget": (control.Forget, self.learning.forget),
            "examples": (control.Command, self.learning.listing),
            "pause": (control.Switch, self._pause),
            "resume": (control.Switch, self._resume),
            "status": (control.Command, self._status),
            "preview": (control.Preview, partial(preview, self._state, keys, matchers)),
            "checkpoint": (control.TakeCheckpoint, self._checkpoint),
            "keys": (control.AskKeys, self._content_keys),
            "archive-open": (control.OpenArchive, eraser.archiver.open),
            "archive-add": (control.AddSegment, self._add_segment),
            "archive-clear": (control.Command, eraser.archiver.clear),
            "archived": (control.AskArchived, self._archived),
            "receipt": (control.AskReceipt, ReceiptIssuer(leader, keys, signer).issue),
        }

    def subscribers(self) -> Iterator[Subscriber]:
        """Yield a subscriber for each verb, with and without a caller's name in the subject."""
        subject = self._bus.names.control
        for verb, (request_type, handler) in self._verbs.items():
            for caller in ("", ".*.*"):
                yield Subscriber(
                    subject(verb) + caller, request_type, partial(self._answer, verb, handler)
                )
        yield Subscriber(subject(">"), msgspec.Raw, self._no_such_verb, accepts=self._is_unknown)

    async def _answer(self, verb: str, handler: Handler, request: Any) -> object:
        """Run a verb's handler for its caller, log the call, and wait until that is committed."""
        _, caller = self._bus.names.split_sender(current_request.get().subject)
        if isinstance(request, control.Apply):
            request = replace(request, caller=caller and caller.name)
        if caller and isinstance(request, control.Feedback):
            request = replace(request, by=caller.name)
        if isinstance(request, control.AskArchived):
            request = replace(
                request, producer=caller.name if caller and caller.is_producer else None
            )
        if getattr(request, "task_id", None):
            request = replace(request, task_id=self._full_id(request.task_id, caller))
        before = self.learning.version
        try:
            reply: Any = await handler(request)
        except RoutebookError as error:
            if isinstance(error, ErasureIncomplete) and error.is_partial:
                self._log_call(verb, caller, error.task_ids or [""])
            await self._leader.committed()  # a refusal depends on the state too
            raise
        if self.learning.version != before and verb not in _NOT_SETTLED:
            await self.learning.settled()
        task_ids = getattr(reply, "task_ids", None) or [getattr(request, "task_id", None) or ""]
        self._log_call(verb, caller, task_ids, getattr(request, "agent", None) or "")
        await self._leader.committed()
        if caller and caller.is_producer and hasattr(reply, "task_id"):
            return replace(reply, task_id=split_id(reply.task_id)[1])
        return reply

    def _log_call(
        self, verb: str, caller: Sender | None, task_ids: Iterable[str], agent: str = ""
    ) -> None:
        """Log who called the verb, once for each task that it changed."""
        if caller and verb not in (*_ONLY_READ, *_LOG_THEIR_CALLER):
            for task_id in task_ids:
                self._leader.submit(Requested(now_ms(), verb, caller.name, task_id, agent))

    def _full_id(self, task_id: str, caller: Sender | None) -> str:
        """Return the task's full id.

        A producer means its own task. Others may leave out a producer that is unambiguous.
        """
        if caller and caller.is_producer:
            return caller.full_id(task_id)
        return resolve_id(task_id, self._state.producers, self._leader.used_ids.__contains__)

    def _is_unknown(self, subject: str) -> bool:
        verb, *caller = subject.split(".")[2:]
        return verb not in self._verbs or len(caller) not in (0, 2)

    async def _no_such_verb(self, _: object) -> None:
        verb = current_request.get().subject.split(".", 2)[2]
        raise NotFound(f"there is no verb {verb!r}; use one of {', '.join(self._verbs)}")

    async def _waiting(self, request: control.AskWaiting) -> control.Waiting:
        await await_known(self._leader, request.task_id)
        return waiting_for(self._state, self._leader.machine.lifecycle, request.task_id)

    async def _cancel(self, cancel: control.Cancel) -> control.Canceled:
        await await_known(self._leader, cancel.task_id)
        if result := await self._result_of(cancel.task_id):
            await self._cancel_questions(result)
        task = self._state.tasks.get(cancel.task_id)
        if task is None or (task.closed and not task.cancel_requested):
            return control.Canceled(cancel.task_id, "already_finished")
        self._leader.submit(Cancellation(cancel.task_id))
        is_over = task.closed is not None and task.closed[0] == "canceled"
        return control.Canceled(cancel.task_id, "canceled" if is_over else "requested")

    async def _result_of(self, task_id: str) -> Result | None:
        return await read_result(self._bus, task_id, self._state.results_read, whole=False)

    async def _cancel_questions(self, result: Result) -> None:
        """Drop the open question of a task that has ended, or those of its children."""
        for child in result.children:
            child_id = full_id(result.producer, child.task_id)
            if child.status in ASKING and (own := await self._result_of(child_id)):
                await self._cancel_questions(own)
        if result.status not in ASKING or not result.conversation or not result.agent:
            return
        # A caller can see a Result before it is logged.
        if not await wait_until(lambda: result.full_id not in self._state.tasks, CATCH_UP_S):
            raise Refused("the task's Result has not been read yet; try again")
        digest = self._keys.conversation(full_id(result.producer, result.conversation))
        conversation = self._state.conversations.get(digest)
        if conversation and is_open_question(conversation, result):
            self._leader.submit(QuestionCanceled(now_ms(), result.full_id, digest, result.agent))

    async def _feedback(self, feedback: control.Feedback) -> control.Noted:
        task_id, right = feedback.task_id, known_agent(self._state, feedback.agent)
        await await_known(self._leader, task_id)
        if self._leader.index.is_archived(task_id):
            raise Refused(f"the task {task_id!r} is archived, so it takes no feedback")
        result = await self._result_of(task_id)
        if result is None:
            raise Refused(f"the task {task_id!r} is still open; wait for it, or cancel it first")
        if result.status in ("erased", "invalid") or task_id in self._state.erasing:
            raise Refused(f"the task {task_id!r} is invalid or erased, so it takes no feedback")
        taught = self._state.examples.by_people
        if feedback.teach and len(taught) >= limits.TAUGHT_EXAMPLES and task_id not in taught:
            raise Refused(
                f"{len(taught):,} examples are taught, which is the limit; "
                "import this text with `routebook learn`, or drop some with its --forget"
            )
        wrong = result.agent if result.agent != right else None
        event = Corrected(
            now_ms(), task_id, result.task_sequence, right, wrong, feedback.teach, feedback.by
        )
        if not self._state.is_corrected_by(event):
            self._leader.submit(event)
        return control.Noted(task_id, right, wrong, feedback.teach)

    async def _erase(self, erase: control.Erase) -> control.Erasure:
        if [erase.task_id, erase.conversation, erase.user_id].count(None) != 2:
            raise InvalidInput("name one thing to erase: a task_id, a conversation or a user_id")
        await await_tasks_read(self._leader)  # so that no duplicate or turn is missed
        if erase.user_id is not None:
            return await self._users.erase(erase.user_id)
        if erase.task_id is None:
            return control.Erasure(await self._eraser.erase_conversation(erase.conversation or ""))
        await await_known(self._leader, erase.task_id)
        return control.Erasure(await self._eraser.erase_task(erase.task_id))

    async def _pause(self, switch: control.Switch) -> control.AgentStatus:
        self._leader.submit(AgentPaused(now_ms(), known_agent(self._state, switch.agent)))
        return agent_status(self._leader, self._cards, switch.agent)

    async def _resume(self, switch: control.Switch) -> control.AgentStatus:
        self._leader.submit(AgentResumed(now_ms(), known_agent(self._state, switch.agent)))
        return agent_status(self._leader, self._cards, switch.agent)

    async def _status(self, _: control.Command) -> control.SystemStatus:
        await self._admission.check()
        accepting = bool(self._admission.accepting)
        return await system_status(self._leader, self._cards, self._matchers.name, accepting)

    async def _checkpoint(self, request: control.TakeCheckpoint) -> control.Checkpoint:
        if request.rotate_key:
            self._signer.rotate_key(request_id_of(current_request.get()))
        return await self._signer.checkpoint()

    async def _content_keys(self, request: control.AskKeys) -> control.ContentKeys:
        is_used, is_erased = self._leader.used_ids.__contains__, self._eraser.was_erased_on_request
        known = (name for name in request.task_ids if is_used(name) and not is_erased(name))
        return control.ContentKeys({name: self._keys.task_key(name).hex() for name in known})

    async def _add_segment(self, request: control.AddSegment) -> control.AddedSegment:
        await self.learning.store_texts()
        return await self._eraser.archiver.add(request)

    async def _archived(self, request: control.AskArchived) -> control.ArchivedTasks:
        is_archived, producer = self._leader.index.is_archived, request.producer
        return control.ArchivedTasks(
            [t for t in request.task_ids if is_archived(full_id(producer, t))]
        )

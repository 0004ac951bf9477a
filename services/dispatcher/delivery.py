"""Runs one attempt: does the work of each phase, and feeds the outcome to the state machine.

The rules are in `routing/attempt.py`. This module only holds the I/O and the timers.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from routebook.agents.answers import AgentAnswer
from routebook.agents.client import AgentClient
from routebook.agents.dialects import OutgoingMessage
from routebook.agents.errors import CallError, PermanentError
from routebook.agents.progress_guard import ProgressGuard
from routebook.agents.shapes import Json
from routebook.broker.bulk import GroupCommit
from routebook.broker.bus import Bus, retry_forever
from routebook.broker.streams import read_task
from routebook.routing.attempt import FINAL, REPORTS, Attempt, Phase, Signal, StopReason
from routebook.schemas.clock import now_ms, to_datetime
from routebook.schemas.dispatch import Assignment
from routebook.schemas.headers import VIA, carried
from routebook.schemas.messages import Result, Task
from routebook.schemas.subjects import own_id
from routebook.schemas.tasks import parse_task
from routebook.services.dispatcher import results
from routebook.services.dispatcher.agent_call import AgentCall
from routebook.services.dispatcher.handoff import handoff_part
from routebook.services.dispatcher.holders import ask_first_holder, settle
from routebook.services.dispatcher.lease_session import LeaseSession
from routebook.services.dispatcher.progress import relay
from routebook.services.tracing import Span, start_attempt_span
from routebook.store.late_answers import store_late_answer
from routebook.store.past_turns import read_turns
from routebook.store.results import (
    find_result,
    stamp,
    store_refusal,
    store_result,
)

logger = logging.getLogger("routebook")

_QUICK_S = 0.03  # a task that ends this soon is not worth an Accepted in the log
_CANCEL_GRACE_S = 1.0  # how long a cancel's Result waits for the agent's task id
_LINGER_S = 30.0  # how long after the Result to go on waiting for that id, to cancel the task

# The HTTP call that UNSENT starts stays open through these phases.
_CALL_IS_OPEN = frozenset({Phase.SENT, Phase.STREAMING, Phase.STOPPING, Phase.LINGERING})
_AWAITS_TASK_ID = _CALL_IS_OPEN - {Phase.STREAMING}


class Delivery:
    def __init__(
        self,
        assignment: Assignment,
        client: AgentClient,
        session: LeaseSession,
        bus: Bus,
        result_group: GroupCommit,
    ) -> None:
        self._result_group = result_group
        self._assignment, self._client, self._session, self._bus = assignment, client, session, bus
        self.attempt = Attempt(assignment, client.endpoint.idempotent)
        self._call = AgentCall(assignment, client, session, self._may_send, self._on_event)
        self._loop = asyncio.get_running_loop()
        self._started_at = self._loop.time() - assignment.elapsed_ms / 1000
        self._task: Task | None = None
        self._parts: list[Json] = []  # the task's own
        self._guard: ProgressGuard | None = None
        self._span: Span | None = None
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._work: asyncio.Timeout | None = None  # around the current work, to interrupt it
        self._reported_task_id = assignment.accepted.task_id if assignment.accepted else ""
        self._record_check: asyncio.Task[bool] | None = None
        self._early_result: asyncio.Task[None] | None = None

    async def run(self) -> None:
        try:
            while self.attempt.phase not in FINAL:
                await self._do_work()
            await self._finish()
        except Exception as error:
            # Only the type is logged, because the message might quote the task.
            task_id, kind = self._assignment.task_id, type(error).__name__
            logger.error("delivering task %r failed with %s", task_id, kind)
            self._call.answer = AgentAnswer("")
            self._call.error = CallError(
                "internal_error", f"the dispatcher met an error: {error!r}"
            )
            self.attempt.step(Signal.CRASH)
            await self._finish()
        finally:
            self._stop_timers()
            if self._record_check:
                self._record_check.cancel()
            if self._span:
                self._span.end()
            del self._call  # breaks a reference cycle that would keep a large answer alive

    def stop(self, reason: StopReason) -> None:
        before = self.attempt.phase
        self._react(before, self.attempt.stop(reason))

    def recall(self) -> None:
        self._signal(Signal.RECALL)

    def drain(self) -> None:
        """Give the attempt back, if another dispatcher can go on with it."""
        if self.attempt.phase is Phase.STREAMING:
            self._record_check = self._record_check or asyncio.create_task(self._call.is_recorded())
            if not (self._record_check.done() and self._record_check.result()):
                return
        if self.attempt.phase in (Phase.STREAMING, Phase.POLLING):
            self._report_task_id()
        self._signal(Signal.DRAIN)

    async def _do_work(self) -> None:
        """Do the current phase's work. A signal from elsewhere may interrupt it."""
        attempt, signal = self.attempt, None
        work = self._work = asyncio.timeout(None)
        try:
            async with work:
                signal = await _WORK[attempt.phase](self)
        except CallError as error:
            signal = self._call.signal_for(error)
        except TimeoutError:
            if not work.expired():
                raise
        finally:
            interrupted, self._work = self._work is None, None
        if signal and not interrupted:
            attempt.step(signal)
            # The agent's timeout runs only while the agent may have the task.
            if not attempt.may_have_run:
                self._stop_timer("timeout")
            elif attempt.phase is Phase.POLLING and "timeout" not in self._timers:
                elapsed_s = self._loop.time() - self._started_at
                self._stop_after(self._client.endpoint.timeout_ms / 1000 - elapsed_s, "timeout")

    def _signal(self, signal: Signal) -> None:
        before = self.attempt.phase
        self._react(before, self.attempt.step(signal))

    def _react(self, before: Phase, after: Phase) -> None:
        """Act on a change of phase that happened while some work was running."""
        if after is before:
            return
        if after is Phase.STOPPING:
            grace_s = _CANCEL_GRACE_S if self.attempt.stop_reason == "cancel" else 0
            self._timers["id"] = self._loop.call_later(grace_s, self._signal, Signal.TIME_UP)
        elif after is Phase.LINGERING:
            self._timers["id"] = self._loop.call_later(_LINGER_S, self._signal, Signal.TIME_UP)
            result = self._result(Phase.STOP_UNCONFIRMED, AgentAnswer(""))
            self._early_result = asyncio.create_task(self._store(result))
        elif after not in _CALL_IS_OPEN and self._work:
            self._work.reschedule(self._loop.time())
            self._work = None

    async def _load(self) -> Signal:
        assignment = self._assignment
        if assignment.in_doubt:
            task_id = assignment.task_id
            result = await retry_forever(lambda: find_result(self._bus, task_id, whole=False))
            if result:
                return Signal.RESULT_EXISTS
        self._call.message = await self._read_message()
        if assignment.deadline is not None:
            self._stop_after((assignment.deadline - now_ms()) / 1000, "deadline")
        if not self._client.endpoint.url and not self.attempt.stop_reason:
            raise PermanentError(
                "agent_removed", "the agent has been removed from the configuration"
            )
        return Signal.LOADED

    async def _read_message(self) -> OutgoingMessage:
        assignment = self._assignment
        data, headers = bytes(assignment.body), assignment.trace
        if data == b"null":
            stored = await retry_forever(lambda: read_task(self._bus, assignment.sequence))
            if not stored:
                raise LookupError("the task's message is no longer in its stream")
            data, headers = stored.data, stored.headers or {}
        self._task = task = parse_task(data)
        self._parts = [{"text": task.text}] if task.text else []
        self._parts += task.parts or ()
        trace = carried(headers)
        if assignment.via:
            trace[VIA] = f"{trace[VIA]},{assignment.via}" if VIA in trace else assignment.via
        self._span = start_attempt_span(assignment, trace)
        return OutgoingMessage(
            assignment.message_id,
            assignment.context_id,
            self._parts,
            task.metadata,
            assignment.continues,
            trace,
        )

    async def _send(self) -> Signal:
        # Earlier turns are read before every try, since one may have been erased meanwhile.
        if handoff := self._assignment.handoff:
            turns = await retry_forever(lambda: read_turns(self._bus, handoff))
            # They go last, since some agents read only the first part.
            self._call.message.parts = [*self._parts, handoff_part(turns)] if turns else self._parts
        return await self._call.send()

    async def _prepare_resend(self) -> Signal:
        task_id, attempt = self._assignment.task_id, self._assignment.attempt
        if self.attempt.inherited and not await settle(self._bus, task_id, attempt, "resent"):
            return Signal.NOT_SENT_BEFORE
        return await self._call.pause_before_resend()

    def _may_send(self) -> bool:
        """Return whether the message may be sent.

        This is called just before its first byte leaves.
        """
        if not (self.attempt.may_send and self._session.may_send()):
            return False
        self.attempt.continues_task = bool(self._call.message.task_id)
        self.attempt.task_id_reported = False
        self.attempt.step(Signal.LEFT)
        if "timeout" not in self._timers:
            self._stop_after(self._client.endpoint.timeout_ms / 1000, "timeout")
        return True

    async def _on_event(self) -> None:
        """Handle a reply, stream event or poll that added to the answer."""
        answer = self._call.answer
        if answer.task_id and not answer.final:
            if self.attempt.phase in _AWAITS_TASK_ID:
                self._signal(Signal.TASK_ID)
            if answer.task_id != self._reported_task_id and "report" not in self._timers:
                self._timers["report"] = self._loop.call_later(_QUICK_S, self._report_task_id)
        if answer.updates:
            updates, answer.updates = answer.updates, []
            if self._client.redactor.redacts_answers:
                self._guard = self._guard or ProgressGuard(self._client.redactor)
                updates = self._guard.filter(updates)
            await relay(self._bus, self._assignment, updates)

    def _report_task_id(self) -> None:
        """Tell the coordinator the agent's task id, so that another dispatcher could follow it."""
        self._stop_timer("report")
        answer = self._call.answer
        remote = results.remote_of(self._assignment, answer)
        # Do not report a stale task: a successor would take the old question for the new answer.
        if remote.task_id and remote.fits_in_log and not answer.stale:
            self.attempt.task_id_reported = True
            if remote.task_id != self._reported_task_id:
                self._reported_task_id = remote.task_id
                self._session.report(self._assignment, "accepted", remote)

    def _stop_after(self, seconds: float, reason: StopReason) -> None:
        if seconds <= 0:
            self.stop(reason)
        else:
            self._timers[reason] = self._loop.call_later(seconds, self.stop, reason)

    def _stop_timer(self, name: str) -> None:
        if timer := self._timers.pop(name, None):
            timer.cancel()

    def _stop_timers(self) -> None:
        while self._timers:
            self._timers.popitem()[1].cancel()

    async def _finish(self) -> None:
        """Do what the final phase asks: write the Result, or give the attempt back."""
        self._stop_timers()
        phase, call = self.attempt.phase, self._call
        if self._early_result:
            await self._early_result
        if phase is Phase.UNDELIVERABLE and not await settle(
            self._bus, self._assignment.task_id, self._assignment.attempt, "undeliverable"
        ):
            return  # a successor has the attempt
        if phase is Phase.DECLINED:
            await store_refusal(self._bus, self._result(phase, call.answer))
        if phase in REPORTS:
            self._session.give_back(self._assignment, REPORTS[phase], self.attempt.was_unsent)
        elif phase is not Phase.DONE:
            await self._store(self._result(phase, call.answer), phase is Phase.ANSWERED)
        if phase is Phase.FAILED and call.error.code.startswith("answer_too"):
            await call.cancel()

    async def _store(self, result: Result, is_answer: bool = False) -> None:
        if not await store_result(self._bus, result, self._result_group) and is_answer:
            await store_late_answer(self._bus, result)

    def _result(self, phase: Phase, answer: AgentAnswer) -> Result:
        assignment, reason = self._assignment, self.attempt.stop_reason
        if phase is Phase.ANSWERED or phase is Phase.DECLINED:
            result = results.from_answer(assignment, answer)
        elif reason and phase in (Phase.STOPPED, Phase.STOP_UNCONFIRMED):
            timeout_ms, confirmed = self._client.endpoint.timeout_ms, phase is Phase.STOPPED
            result = results.from_stop(assignment, answer, reason, timeout_ms, confirmed=confirmed)
        else:
            result = results.from_error(assignment, answer, phase, self._call.error)
        stamp(result, self._task, assignment.route, assignment.sequence, assignment.received_at)
        result.parent = own_id(assignment.parent)
        result.started_at = to_datetime(assignment.started_at)
        if self._span:
            self._span.note(status=result.status, error=result.error.code if result.error else None)
        if (redactor := self._client.redactor).redacts_answers:  # a secret may span two chunks
            result.text = redactor.redact_answer(result.text)
            for holder in filter(None, (*result.artifacts, result.message)):
                redactor.redact_across(holder["parts"])
        if result.error or result.status == "auth_required":
            results.conceal(result, self._client.redact)
        return result


# The work of each phase in which no HTTP call is open.
_WORK: dict[Phase, Callable[[Delivery], Awaitable[Signal]]] = {
    Phase.LOADING: lambda self: self._load(),
    Phase.UNSENT: lambda self: self._send(),
    Phase.THROTTLED: lambda self: self._call.wait_out_throttle(),
    Phase.POLLING: lambda self: self._call.poll(),
    Phase.SEARCHING: lambda self: self._call.search(),
    Phase.ASKING: lambda self: ask_first_holder(self._bus, self._assignment),
    Phase.PAUSING: lambda self: self._prepare_resend(),
    Phase.CANCELING: lambda self: self._call.cancel(),
}

"""One Order, from its arrival to its Result or its return to the coordinator."""

import asyncio
import logging
from typing import Literal

from routebook.agents.answers import Answer
from routebook.agents.client import AgentClient
from routebook.agents.dialects import Outgoing
from routebook.agents.errors import CallError, Failure, Unreached
from routebook.broker.bus import Bus, retry_forever
from routebook.broker.streams import read_task
from routebook.schemas.clock import now_ms, to_datetime
from routebook.schemas.dispatch import Assignment, Report
from routebook.schemas.headers import VIA, carried
from routebook.schemas.messages import Result, Task
from routebook.schemas.tasks import parse_task
from routebook.services.dispatcher import results
from routebook.services.dispatcher.agent_call import AgentCall
from routebook.services.dispatcher.lease_session import LeaseSession, Released
from routebook.services.dispatcher.progress import relay
from routebook.services.dispatcher.results import StopReason
from routebook.services.tracing import Span, start_attempt_span
from routebook.store.results import find_result, stamp, store_refusal, store_result

logger = logging.getLogger("routebook")

_QUICK_S = 0.03  # a task that ends this soon is not worth an Accepted in the log
_CANCEL_GRACE_S = 1.0  # how long a cancel's Result waits for the agent to name the task
_CHASE_S = 30.0  # how long, after the Result, to go on waiting for that name to cancel it


class Delivery:
    def __init__(
        self, order: Assignment, client: AgentClient, lease_session: LeaseSession, bus: Bus
    ) -> None:
        self._order = order
        self._client = client
        self._lease_session = lease_session
        self._bus = bus
        self._loop = asyncio.get_running_loop()
        self._task: Task | None = None
        self._agent_call: AgentCall | None = None
        self._scope: asyncio.Timeout | None = None  # around the errand, to cut it short
        self._why: StopReason | Literal["handover"] | None = None
        self._recalled = False
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._logged_task_id = order.accepted.task_id if order.accepted else ""
        self._early_end: asyncio.Task[None] | None = None
        self._span: Span | None = None

    async def run(self) -> None:
        order = self._order
        try:
            await self._deliver()
        except Exception as error:
            # Its words might quote the task, which must not reach a service's log.
            logger.error("delivering task %r failed with %s", order.task_id, type(error).__name__)
            trouble = CallError("internal_error", f"the dispatcher met an error: {error!r}")
            ran = self._agent_call.may_have_run if self._agent_call else _was_sent_before(order)
            await self._end(results.troubled(order, Answer(""), trouble, may_have_run=ran))
        finally:
            self._stop_timers()
            if self._span:
                self._span.end()
            self._agent_call = (
                None  # it refers back here, which would keep a large answer in memory
            )

    def halt(self, why: StopReason) -> None:
        if self._why:
            return
        self._why = why
        if not (self._scope and self._agent_call):
            return
        self._agent_call.halted = True
        if self._agent_call.awaits_name:
            # Hanging up now would lose the name by which the agent can be told to stop.
            self._scope.reschedule(self._loop.time() + _CHASE_S)
            grace_s = _CANCEL_GRACE_S if why == "cancel" else 0
            self._timers["early"] = self._loop.call_later(grace_s, self._end_early, why)
        else:
            self._cut_short()

    def hand_over(self) -> None:
        """Gives the attempt back, if another dispatcher can pick it up by the agent's task id."""
        if self._early_end:  # the Result is written, and only a courtesy to the agent is left
            self._cut_short()
        elif not self._why and self._scope and self._note_acceptance():
            self._why = "handover"
            self._cut_short()

    def recall(self) -> None:
        """Gives the attempt back now, or when its call proves not to have run."""
        self._recalled = True
        ran = self._agent_call.may_have_run if self._agent_call else _was_sent_before(self._order)
        if not self._why and not ran:
            self._why = "handover"
            if self._agent_call:
                self._agent_call.halted = True
            self._cut_short()

    async def _deliver(self) -> None:
        order = self._order
        if order.in_doubt:
            stored = await retry_forever(lambda: find_result(self._bus, order.task_id, whole=False))
            if stored:
                return
        self._agent_call = agent_call = AgentCall(
            order,
            await self._message(),
            self._client,
            self._lease_session,
            on_send=self._on_send,
            on_event=self._on_event,
        )
        if order.deadline is not None:
            self._halt_at(order.deadline, "deadline")
        if order.accepted:
            self._resume_timeout()
        outcome: CallError | Released | None = None
        try:
            if not self._why:
                async with asyncio.timeout(None) as self._scope:
                    await agent_call.carry_out()
        except (CallError, Released) as error:
            outcome = error
        except TimeoutError:
            if not self._why:
                raise
        finally:
            self._scope = None
            self._stop_timers()
        await self._conclude(agent_call, outcome)

    async def _conclude(self, agent_call: AgentCall, outcome: CallError | Released | None) -> None:
        order, answer = self._order, agent_call.answer
        why = None if self._why == "handover" or isinstance(outcome, Failure) else self._why
        stopped = (
            not why or answer.final or not agent_call.may_have_run or await agent_call.call_off()
        )
        if self._early_end:
            await self._early_end
        elif why and (not answer.final or answer.state in ("canceled", "rejected")):
            await self._end(self._halted(answer, why, stopped=stopped))
        elif answer.final:
            await self._end(results.answered(order, answer))
        elif isinstance(outcome, Unreached):
            self._report("cut_off" if agent_call.may_have_run else "unreachable")
        elif isinstance(outcome, CallError):
            ran = agent_call.may_have_run
            await self._end(results.troubled(order, answer, outcome, may_have_run=ran))
            if outcome.code.startswith("answer_too") and answer.task_id:
                await agent_call.call_off()
        elif self._why == "handover" or not agent_call.may_have_run or _was_sent_before(order):
            self._report("stopping")
        # Else it stays held, and so is in doubt once this dispatcher has gone.

    async def _message(self) -> Outgoing:
        order = self._order
        data, headers = bytes(order.body), order.trace
        if data == b"null":
            stored = await retry_forever(lambda: read_task(self._bus, order.sequence))
            if not stored:
                raise LookupError("the task's message is no longer in its stream")
            data, headers = stored.data, stored.headers or {}
        self._task = task = parse_task(data)
        parts = [{"text": task.text}] if task.text else []
        trace = carried(headers)
        if order.via:
            trace[VIA] = f"{trace[VIA]},{order.via}" if VIA in trace else order.via
        self._span = start_attempt_span(order, trace)
        return Outgoing(
            order.message_id,
            order.context_id,
            parts + task.parts if task.parts else parts,
            task.metadata,
            order.continues,
            trace,
        )

    def _on_send(self, left: bool) -> None:
        """The agent's timeout runs while the agent may have the task, not while it throttles."""
        assert self._agent_call
        if left:
            if "timeout" not in self._timers:
                timeout_s = self._client.endpoint.timeout_ms / 1000
                self._timers["timeout"] = self._loop.call_later(timeout_s, self.halt, "timeout")
        elif self._why:
            self._cut_short()
        elif not self._agent_call.in_doubt:
            if timer := self._timers.pop("timeout", None):
                timer.cancel()
            if self._recalled:
                self.recall()

    async def _on_event(self) -> None:
        assert self._agent_call
        answer = self._agent_call.answer
        if not answer.final and answer.task_id:
            if "timeout" not in self._timers:  # an earlier holder's call has been found
                self._resume_timeout()
            if self._why:
                self._cut_short()
            elif answer.task_id != self._logged_task_id and "accept" not in self._timers:
                self._timers["accept"] = self._loop.call_later(_QUICK_S, self._note_acceptance)
        if answer.news:
            news, answer.news = answer.news, []
            await relay(self._bus, self._order, news)

    def _note_acceptance(self) -> bool:
        """Reports the agent's task id, once. False if there is none that a successor could use."""
        assert self._agent_call
        if timer := self._timers.pop("accept", None):
            timer.cancel()
        answer = self._agent_call.answer
        remote = results.remote_of(self._order, answer)
        # A successor would take the question of the turn before for this turn's answer.
        if not remote.task_id or not remote.fits_in_log or answer.stale:
            return False
        if remote.task_id != self._logged_task_id:
            self._logged_task_id = remote.task_id
            self._lease_session.report(
                Report(self._order.ticket, self._order.task_id, "accepted", remote)
            )
        return True

    def _resume_timeout(self) -> None:
        self._halt_at(self._order.started_at + self._client.endpoint.timeout_ms, "timeout")

    def _halt_at(self, time_ms: int, why: StopReason) -> None:
        if (left_ms := time_ms - now_ms()) <= 0:
            self.halt(why)
        else:
            self._timers[why] = self._loop.call_later(left_ms / 1000, self.halt, why)

    def _cut_short(self) -> None:
        if self._scope and not self._scope.expired():
            self._scope.reschedule(self._loop.time())

    def _stop_timers(self) -> None:
        while self._timers:
            self._timers.popitem()[1].cancel()

    def _end_early(self, why: StopReason) -> None:
        result = self._halted(Answer(""), why, stopped=False)
        self._early_end = asyncio.create_task(self._end(result))

    def _halted(self, answer: Answer, why: StopReason, *, stopped: bool) -> Result:
        timeout_ms = self._client.endpoint.timeout_ms
        return results.halted(self._order, answer, why, timeout_ms, stopped=stopped)

    async def _end(self, result: Result) -> None:
        order = self._order
        stamp(result, self._task, order.route, order.sequence, order.received_at)
        result.started_at = to_datetime(order.started_at)
        if self._span:
            self._span.note(status=result.status, error=result.error.code if result.error else None)
        if result.error or result.status == "auth_required":
            results.conceal(result, self._client.redact)
        if result.status == "rejected":
            await store_refusal(self._bus, result)
            self._report("declined")
        else:
            await store_result(self._bus, result)

    def _report(self, kind: Literal["declined", "unreachable", "cut_off", "stopping"]) -> None:
        self._lease_session.report(Report(self._order.ticket, self._order.task_id, kind))


def _was_sent_before(order: Assignment) -> bool:
    return order.in_doubt or order.accepted is not None

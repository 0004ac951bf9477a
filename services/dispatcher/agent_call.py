"""The A2A calls of one attempt. Each method does the I/O of one phase and returns its signal."""

import asyncio
import random
import time
from contextlib import suppress

from routebook.agents import errors
from routebook.agents.answers import RUNNING, TERMINAL, AgentAnswer, state_in
from routebook.agents.client import AgentClient, OnEvent
from routebook.agents.dialects import OutgoingMessage
from routebook.agents.errors import (
    AgentError,
    AmbiguousError,
    CallError,
    Failure,
    NotRun,
    NotSent,
    Throttled,
    Unreached,
    WrongDialect,
)
from routebook.agents.transport import MaySend
from routebook.routing.attempt import Signal
from routebook.routing.breaker import fault_in
from routebook.schemas.dispatch import Assignment
from routebook.services.dispatcher.following import find_task, follow
from routebook.services.dispatcher.lease_session import LeaseSession

_MAX_THROTTLE_S = 60
_RESEND_PAUSES_S = (0.1, 1, 4)
_SEARCH_PAUSES_S = (0, 0.25, 0.75, 2, 4)  # a task is listed only after the agent's first event
_CANCEL_S = 3
_REPORT_THROTTLE_S = 1.0  # a shorter wait is not worth moving the task to an equal agent
_TASK_IS_OVER = (errors.TASK_NOT_FOUND, errors.UNSUPPORTED, errors.INVALID_PARAMS)
_ANSWERS = {"rejected": Signal.ANSWER_REJECTED, "canceled": Signal.ANSWER_CANCELED}
_DISPATCHER_LOST = AmbiguousError("dispatcher_lost", "a dispatcher stopped during the call")
_ANSWER_LOST = AmbiguousError(
    "answer_lost", "it completed the task, but its stream broke and it kept no copy of the answer"
)


class AgentCall:
    """Calls the agent. `answer` holds what it has said so far, and `error` the latest failure."""

    def __init__(
        self,
        assignment: Assignment,
        client: AgentClient,
        session: LeaseSession,
        may_send: MaySend,
        on_event: OnEvent,
    ) -> None:
        self._assignment, self._client, self._session = assignment, client, session
        self._may_send, self._on_event = may_send, on_event
        max_wait_ms = assignment.give_up_at - assignment.started_at
        self._give_up_at = time.monotonic() + (max_wait_ms - assignment.elapsed_ms) / 1000
        self._throttles = 0
        self._throttled_s = 0.0
        self._resends = 0
        self.message = OutgoingMessage(assignment.message_id, assignment.context_id, [])
        self.error: CallError = _DISPATCHER_LOST
        self.answer = AgentAnswer(assignment.message_id)
        if assignment.accepted:
            self.answer.task_id = assignment.accepted.task_id
            self.answer.context_id = assignment.accepted.context_id
        if client.streams and (assignment.accepted or assignment.in_doubt):
            self.answer.stream_broke()  # it went to an earlier holder

    async def send(self) -> Signal:
        """Send the message once, and read the reply to its end."""
        message = self.message
        if not self._client.endpoint.idempotent:
            await self._client.wait_to_send(self._session.sleep, self._report_outage)
        if message.task_id and await self._check_earlier_turn(message.task_id):
            return Signal.TASK_ID
        if not self._session.may_send() and not await self._session.wait_for_lease():
            return Signal.LEASE_LOST
        try:
            await self._client.send(message, self.answer, self._on_event, self._may_send)
        except AgentError as error:
            if self._drop_ended_task(error):
                return Signal.TRY_AGAIN
            if self.answer.task_id:  # the task itself says more than an error in its stream
                with suppress(CallError):
                    self.answer.take(await self._client.get(self.answer.task_id))
            return self._answer_or(self.signal_for(error))
        except CallError as error:
            if isinstance(error, NotSent) or self._drop_ended_task(error):
                return Signal.TRY_AGAIN
            signal = self.signal_for(error)
            return signal if isinstance(error, Failure) else self._answer_or(signal)
        return self._answer_or(Signal.REPLY_ENDED)

    async def wait_out_throttle(self) -> Signal:
        assert isinstance(self.error, Throttled)
        pause_s = throttle_pause_s(self._throttles, self.error.retry_after_s)
        self._throttles += 1
        self._throttled_s += pause_s
        if self._throttled_s >= _REPORT_THROTTLE_S and self.error.code == "throttled":
            self._session.report(self._assignment, "failing", fault="throttled")
        left_s = self._give_up_at - time.monotonic()
        if not await self._session.sleep(min(pause_s, left_s)):
            return Signal.LEASE_LOST
        return Signal.PAUSE_OVER if pause_s <= left_s else Signal.REFUSAL

    async def pause_before_resend(self) -> Signal:
        self.answer = AgentAnswer(self._assignment.message_id)
        self._resends += 1
        has_lease = await self._session.sleep(_RESEND_PAUSES_S[self._resends - 1])
        return Signal.PAUSE_OVER if has_lease else Signal.LEASE_LOST

    async def poll(self) -> Signal:
        if not self.answer.final:
            await follow(self._client, self.answer, self._on_event, self._session)
        return self._answer_or(Signal.LOST)

    async def search(self) -> Signal:
        """Look for the task that a lost call may have started."""
        if self.answer.task_id:
            return Signal.TASK_ID
        pauses_s = _SEARCH_PAUSES_S[: 1 if self._client.endpoint.idempotent else None]
        ends_at = time.monotonic() + sum(pauses_s) + _CANCEL_S
        for pause_s in pauses_s:
            await asyncio.sleep(pause_s)
            try:
                async with asyncio.timeout(ends_at - time.monotonic()):
                    found = await find_task(self._client, self.message, self.answer)
            except (WrongDialect, errors.NoEndpoint, AgentError, TimeoutError):
                break
            except (NotRun, AmbiguousError):
                continue
            if found:
                await self._on_event()
                return Signal.TASK_ID
        return Signal.LOST

    async def cancel(self) -> Signal:
        """Ask the agent to stop. The task may turn out to have ended already."""
        answer, client = self.answer, self._client
        if not answer.final:
            with suppress(CallError, TimeoutError):
                async with asyncio.timeout(_CANCEL_S):
                    if not answer.task_id and not self.message.task_id:
                        await find_task(client, self.message, answer)
                    elif answer.task_id and not answer.state:  # it may have ended long ago
                        answer.take(await client.get(answer.task_id))
        if not answer.final and (task_id := answer.task_id or self.message.task_id):
            with suppress(Failure, WrongDialect, TimeoutError):
                async with asyncio.timeout(_CANCEL_S):
                    await self._cancel_and_wait(task_id)
        return self._answer_or(Signal.NOT_CONFIRMED)

    async def is_recorded(self) -> bool:
        """Whether the agent keeps what it streams, so that another dispatcher could ask for it."""
        has_streamed, record = bool(self.answer.text), AgentAnswer(self.answer.message_id)
        try:
            async with asyncio.timeout(_CANCEL_S):
                record.take(await self._client.get(self.answer.task_id))
        except (CallError, TimeoutError) as error:
            return isinstance(error, Throttled | TimeoutError)  # it is only busy
        return bool(record.text) or not has_streamed

    def signal_for(self, error: CallError) -> Signal:
        """Record the error, and return what it says about whether the agent acted."""
        self.error = error.with_traceback(None)  # its frames could keep a large answer alive
        if isinstance(error, Throttled):
            return Signal.THROTTLE
        if isinstance(error, Unreached):
            return Signal.NO_CONNECTION
        if isinstance(error, NotRun):
            return Signal.REFUSAL
        return Signal.AGENT_ERROR if isinstance(error, Failure) else Signal.LOST

    def _report_outage(self, code: str) -> None:
        """Tell the leader, which would otherwise learn of it only as tasks end unknown."""
        if fault := fault_in("unknown", code, agent_replied=False):
            self._session.report(self._assignment, "failing", fault=fault)

    def _answer_or(self, otherwise: Signal) -> Signal:
        if self.answer.is_lost:
            self.error = _ANSWER_LOST
            return otherwise
        return _ANSWERS.get(self.answer.state, Signal.ANSWER) if self.answer.final else otherwise

    async def _cancel_and_wait(self, task_id: str) -> None:
        answer, client = self.answer, self._client
        while True:
            try:
                answer.take(await client.cancel(task_id))
            except (AgentError, WrongDialect):  # too late, or the agent cannot cancel
                answer.take(await client.get(task_id))
                return
            except (NotRun, AmbiguousError):
                await asyncio.sleep(0.5)
            else:
                break
        while not answer.final:  # some agents take a while to stop
            await asyncio.sleep(0.2)
            with suppress(NotRun, AmbiguousError):
                answer.take(await client.get(task_id))

    def _drop_ended_task(self, error: CallError) -> bool:
        """If the agent refused to continue the earlier task, make the message start a new one."""
        if not self.message.task_id or self.answer.task_id or self.answer.state:
            return False
        is_over = isinstance(error, AgentError) and error.number in _TASK_IS_OVER
        if not (is_over or type(error) is WrongDialect):
            return False
        self.message.task_id, self.answer = None, AgentAnswer(self.message.message_id)
        return True

    async def _check_earlier_turn(self, task_id: str) -> bool:
        """Read the task whose question this message answers. Return True if it needs no message.

        An agent that waited for authorization may go on by itself once the user has signed in.
        """
        try:
            task = await self._client.get(task_id)
        except CallError:
            return False  # sending will fail in the same way, and report it
        state = state_in(task)
        if self._assignment.after_sign_in and (state == "completed" or state in RUNNING):
            return self.answer.take(task)
        if state in TERMINAL:
            self.message.task_id = None
        elif state not in RUNNING:
            self.answer.continue_from(task)
        return False


def throttle_pause_s(earlier_throttles: int, retry_after_s: float | None) -> float:
    """Return the pause after a call has been throttled `earlier_throttles` times before."""
    backoff_s = 2 << min(earlier_throttles, 10)
    if retry_after_s is None:
        pause_s = float(backoff_s)
    else:  # back off even from an agent that keeps saying "retry at once"
        pause_s = max(retry_after_s, min(backoff_s / 40, 2))
    return min(pause_s, _MAX_THROTTLE_S) * random.uniform(1, 1.1)

"""One attempt's dealings with its agent: send, follow, recover, call off.

The rule throughout: a message that may have arrived is sent again only to an idempotent agent.
"""

import asyncio
import itertools
import random
import time
from collections.abc import Callable
from contextlib import suppress

from routebook.agents import errors
from routebook.agents.answers import RUNNING, TERMINAL, Answer, state_in
from routebook.agents.client import AgentClient, Heard
from routebook.agents.dialects import Outgoing
from routebook.agents.errors import (
    AgentError,
    AmbiguousError,
    CallError,
    Failure,
    NotRun,
    NotSent,
    PermanentError,
    Throttled,
    WrongDialect,
)
from routebook.schemas.clock import now_ms
from routebook.schemas.dispatch import Assignment
from routebook.services.dispatcher.following import find_task, follow
from routebook.services.dispatcher.lease_session import LeaseSession

_MAX_THROTTLE_S = 60
_RESEND_PAUSES_S = (0.1, 1, 4)
_SEARCH_PAUSES_S = (0, 0.25, 0.75, 2, 4)  # a task is listed only after the agent's first event
_CALL_OFF_S = 3
_TASK_IS_OVER = (errors.TASK_NOT_FOUND, errors.UNSUPPORTED, errors.INVALID_PARAMS)


class AgentCall:
    def __init__(
        self,
        order: Assignment,
        message: Outgoing,
        client: AgentClient,
        lease_session: LeaseSession,
        *,
        on_send: Callable[[bool], None],
        on_event: Heard,
    ) -> None:
        """`on_send` hears True when the message leaves, and False if it then proves not to run."""
        self._order = order
        self._message = message
        self._client = client
        self._lease_session = lease_session
        self._on_send = on_send
        self._on_event = on_event
        self._in_flight = False
        self.answer = Answer(order.message_id)
        self.halted = False  # set by the caller: send nothing more
        self.in_doubt = order.in_doubt or order.accepted is not None  # of a call before this one
        if order.accepted:
            self.answer.task_id = order.accepted.task_id
            self.answer.context_id = order.accepted.context_id

    @property
    def may_have_run(self) -> bool:
        return self._in_flight or self.in_doubt

    @property
    def awaits_name(self) -> bool:
        """The message is with the agent, which has yet to say what it calls the task."""
        return self._in_flight and not self.answer.task_id and not self._message.task_id

    async def carry_out(self) -> None:
        """Returns with a final answer, or raises Trouble or Released."""
        if not self._client.endpoint.url:
            raise PermanentError(
                "agent_removed", "the agent has been removed from the configuration"
            )
        inherited = self.in_doubt
        for pause_s in (*_RESEND_PAUSES_S, None):
            try:
                if not inherited:
                    await self._send_or_recover()
                elif not self.answer.task_id and not await self._search():
                    raise AmbiguousError("dispatcher_lost", "a dispatcher stopped during the call")
                if not self.answer.final:
                    await follow(self._client, self.answer, self._on_event, self._lease_session)
                return
            except AmbiguousError:
                self.in_doubt, self._in_flight, inherited = True, False, False
                if pause_s is None or not self._client.endpoint.idempotent:
                    raise
            self.answer = Answer(self._order.message_id)
            await self._lease_session.rest(pause_s)

    async def call_off(self) -> bool:
        """Asks the agent to stop. True if the task is known to have stopped, or to have ended."""
        answer, client = self.answer, self._client
        with suppress(CallError, TimeoutError):
            async with asyncio.timeout(_CALL_OFF_S):
                if not answer.task_id and not self._message.task_id:
                    await find_task(client, self._message, answer)
                elif answer.task_id and not answer.state:  # it may have ended long ago
                    answer.take(await client.get(answer.task_id))
        if answer.final or not (task_id := answer.task_id or self._message.task_id):
            return answer.final
        with suppress(Failure, WrongDialect, TimeoutError):
            async with asyncio.timeout(_CALL_OFF_S):
                await self._cancel(task_id)
        return answer.final

    async def _cancel(self, task_id: str) -> None:
        answer, client = self.answer, self._client
        while True:
            try:
                answer.take(await client.cancel(task_id))
            except (AgentError, WrongDialect):  # too late, or not something that this agent does
                answer.take(await client.get(task_id))
                return
            except (NotRun, AmbiguousError):
                await asyncio.sleep(0.5)
            else:
                break
        while not answer.final:  # some agents stop in their own time
            await asyncio.sleep(0.2)
            with suppress(NotRun, AmbiguousError):
                answer.take(await client.get(task_id))

    async def _send_or_recover(self) -> None:
        try:
            await self._send_patiently()
        except AmbiguousError:
            if not (self.answer.task_id or self.answer.final or await self._search()):
                raise
        except AgentError:
            # The task's own record says more than an error in its stream, if the two agree.
            if self.answer.task_id:
                with suppress(CallError):
                    self.answer.take(await self._client.get(self.answer.task_id))
            if not self.answer.final:
                raise

    async def _send_patiently(self) -> None:
        for throttled in itertools.count():
            try:
                await self._send()
                return
            except Throttled as trouble:
                pause_s = throttle_pause_s(throttled, trouble.retry_after_s)
                left_s = (self._order.give_up_at - now_ms()) / 1000
                await self._lease_session.rest(min(pause_s, left_s))
                if pause_s > left_s:
                    raise

    async def _send(self) -> None:
        message = self._message
        if message.task_id:
            await self._look_back(message.task_id)
        while True:
            if not self._lease_session.may_send():
                await self._lease_session.wait_for_lease()
            try:
                return await self._client.send(message, self.answer, self._on_event, self._gate)
            except (NotRun, AgentError) as trouble:
                again = self._mend(trouble)
                if again or isinstance(trouble, NotRun):
                    self._in_flight = False
                    self._on_send(False)
                if not again:
                    raise

    def _gate(self) -> bool:
        if self.halted or not self._lease_session.may_send():
            return False
        self._in_flight = True
        self._on_send(True)
        return True

    def _mend(self, trouble: CallError) -> bool:
        """Drops what the agent has refused in the message. True if it is worth sending now."""
        message, number = self._message, getattr(trouble, "number", None)
        if self.answer.task_id or self.answer.state:
            return False
        if message.task_id and (number in _TASK_IS_OVER or type(trouble) is WrongDialect):
            message.task_id, self.answer = None, Answer(message.message_id)
            return True
        words = trouble.message.lower().replace("_", "").replace(" ", "")
        if message.context_id and number == errors.INVALID_PARAMS and "contextid" in words:
            message.context_id = ""  # this agent names its contexts itself
            return True
        return type(trouble) is NotSent

    async def _look_back(self, task_id: str) -> None:
        """Sees how the task stands whose question this message answers."""
        try:
            task = await self._client.get(task_id)
        except CallError:
            return  # the send will meet whatever is wrong
        if state_in(task) in TERMINAL:
            self._message.task_id = None
        elif state_in(task) not in RUNNING:
            self.answer.continue_from(task)

    async def _search(self) -> bool:
        """Looks for the task that a lost call may have started."""
        self.in_doubt = True
        pauses_s = _SEARCH_PAUSES_S[: 1 if self._client.endpoint.idempotent else None]
        ends_at = time.monotonic() + sum(pauses_s) + _CALL_OFF_S
        for pause_s in pauses_s:
            await asyncio.sleep(pause_s)
            try:
                async with asyncio.timeout(ends_at - time.monotonic()):
                    found = await find_task(self._client, self._message, self.answer)
            except (WrongDialect, errors.NoEndpoint, AgentError, TimeoutError):
                break
            except (NotRun, AmbiguousError):
                continue
            if found:
                await self._on_event()
                return True
        return False


def throttle_pause_s(throttled: int, retry_after_s: float | None) -> float:
    backoff_s = 2 << min(throttled, 10)
    if retry_after_s is None:
        pause_s = float(backoff_s)
    else:  # an agent that keeps saying "at once" is still not hammered
        pause_s = max(retry_after_s, min(backoff_s / 40, 2))
    return min(pause_s, _MAX_THROTTLE_S) * random.uniform(1, 1.1)

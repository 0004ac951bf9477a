"""Follows a task at its agent by polling, and finds one whose id was lost."""

import asyncio
import time

from routebook.agents import errors
from routebook.agents.answers import (
    RUNNING,
    AgentAnswer,
    holds_message,
    state_in,
    still_asks_the_old_question,
)
from routebook.agents.client import AgentClient, OnEvent
from routebook.agents.dialects import OutgoingMessage
from routebook.agents.errors import AgentError, AmbiguousError, NotRun, Throttled, WrongDialect
from routebook.agents.shapes import string
from routebook.services.dispatcher.lease_session import LeaseSession

_SLOW_S = 1.0
_MAX_PAUSE_S = 5.0
_SLOW_POLLS_PER_S = 1_000  # shared by all long tasks, so that ten thousand of them stay cheap
_LOST_S = 2.0  # a store may lag behind its agent for this long
_SAME_QUESTION_S = 3.0


async def follow(
    client: AgentClient, answer: AgentAnswer, on_event: OnEvent, session: LeaseSession
) -> None:
    """Poll until the answer is final, through any outage. A lost task raises `AmbiguousError`."""
    started_at = time.monotonic()
    lost_since: float | None = None
    slow = False
    try:
        while True:
            lost, pause_s = await _poll(client, answer)
            now = time.monotonic()
            if answer.stale and answer.replied and now > started_at + _SAME_QUESTION_S:
                answer.stale = False  # the agent has really asked the same thing again
            await on_event()
            if answer.final:
                return
            lost_since = (lost_since or now) if lost else None
            if lost_since and now > lost_since + _LOST_S:
                raise AmbiguousError("task_lost", f"the agent took the task, and {lost}")
            if not slow and now > started_at + _SLOW_S:
                slow = True
                session.slow_polls += 1
            # Polling delays an answer by a small share of the time that the agent took.
            pause_s = max(
                pause_s, min((now - started_at) / (8 if slow else 3) + 0.005, _MAX_PAUSE_S)
            )
            await asyncio.sleep(max(pause_s, slow * session.slow_polls / _SLOW_POLLS_PER_S))
    finally:
        session.slow_polls -= slow


async def _poll(client: AgentClient, answer: AgentAnswer) -> tuple[str, float]:
    """Poll once. Return why the task seems lost, if it does, and the shortest pause to make."""
    try:
        answer.take(await client.get(answer.task_id))
    except (AgentError, NotRun, AmbiguousError) as error:
        answer.poll_error = error.message
        return _after_failed_poll(error)
    answer.poll_error = ""
    known = answer.final or answer.stale or answer.state in RUNNING
    return "" if known else f"gives its state as {answer.state[:40]!r}", 0


def _after_failed_poll(error: errors.CallError) -> tuple[str, float]:
    if isinstance(error, WrongDialect):
        return "cannot be asked about it", 0.5
    if isinstance(error, AgentError):
        if error.number == errors.TASK_NOT_FOUND:
            return "no longer knows it; it may have restarted", 0.5
        return "cannot be asked about it" if error.number == errors.UNSUPPORTED else "", 0.5
    if isinstance(error, Throttled):
        return "", min(max(error.retry_after_s or 0, 1), 60)
    return "", 0.25


async def find_task(client: AgentClient, message: OutgoingMessage, answer: AgentAnswer) -> bool:
    """Look once for the task that took `message`. Not finding it proves nothing."""
    if message.task_id:
        task = await client.get(message.task_id)
        if holds_message(task, message.message_id):
            if still_asks_the_old_question(task, message.message_id):
                answer.continue_from(task)
            return answer.take(task)
        if state_in(task) in RUNNING:  # turns run in order, so it runs for this message
            return answer.take(task)
    if not message.context_id:
        return False
    for task in await client.tasks_in(message.context_id):
        if holds_message(task, message.message_id) and string(task.get("id")):
            answer.task_id = string(task["id"])  # a listing leaves the artifacts out
            answer.context_id = string(task.get("contextId"))
            return True
    return False

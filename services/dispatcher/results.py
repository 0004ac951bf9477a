"""Builds the Result that says how an attempt ended."""

from collections.abc import Callable
from typing import Any, cast

from routebook.agents.answers import AgentAnswer
from routebook.agents.errors import CallError, Throttled
from routebook.routing.attempt import Phase, StopReason
from routebook.schemas.dispatch import Assignment
from routebook.schemas.messages import Problem, Remote, Result, Status

_ERROR_CHARS = 4_000
_ERROR_CODES = {"failed": "agent_failed", "rejected": "declined"}


def from_answer(assignment: Assignment, answer: AgentAnswer) -> Result:
    result = _result(assignment, cast(Status, answer.state), answer)
    if code := _ERROR_CODES.get(answer.state):
        message = answer.message_text or f"the agent {answer.state} the task, and gave no reason"
        result.error = Problem(code, message)
    return result


def from_error(
    assignment: Assignment, answer: AgentAnswer, phase: Phase, error: CallError
) -> Result:
    """Build the Result of a failure. `phase` (FAILED, UNDELIVERABLE or UNKNOWN) is its status."""
    message = error.message
    if isinstance(error, Throttled):
        message = f"the agent did not take the task within max_wait: {message}"
    if phase is Phase.UNKNOWN:
        message = f"the agent may have acted, so check before retrying: {message}"
    return _result(
        assignment, cast(Status, phase.name.lower()), answer, Problem(error.code, message)
    )


def from_stop(
    assignment: Assignment,
    answer: AgentAnswer,
    reason: StopReason,
    timeout_ms: int,
    *,
    confirmed: bool,
) -> Result:
    """Build the Result of an attempt that was canceled, or ran out of time.

    `confirmed` means that the agent never had the task, or has said that it stopped.
    """
    caveat = "" if confirmed else "; the agent has not confirmed that it stopped"
    if answer.poll_error and not confirmed:
        caveat += f"; the latest poll failed: {answer.poll_error}"
    if reason == "timeout":
        message = f"the agent did not finish within its timeout of {timeout_ms / 1000:g} s{caveat}"
        return _result(assignment, "failed", answer, Problem("timeout", message))
    if reason == "deadline":
        problem = Problem("deadline", f"the deadline passed{caveat}")
        return _result(assignment, "expired", answer, problem)
    unconfirmed = Problem("cancel_unconfirmed", f"the task was canceled{caveat}")
    return _result(assignment, "canceled", answer, None if confirmed else unconfirmed)


def conceal(result: Result, redact: Callable[[str], str]) -> None:
    """Remove our secrets, in place, from everything that an agent said about a failure."""

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: clean(item) for key, item in value.items()}
        if isinstance(value, list):
            return [clean(item) for item in value]
        return redact(value) if isinstance(value, str) else value

    result.text = redact(result.text)
    result.message, result.artifacts = clean(result.message), clean(result.artifacts)
    if result.error:
        result.error = Problem(result.error.code, redact(result.error.message)[:_ERROR_CHARS])


def remote_of(assignment: Assignment, answer: AgentAnswer) -> Remote:
    return Remote(answer.task_id, answer.context_id or assignment.context_id)


def _result(
    assignment: Assignment, status: Status, answer: AgentAnswer, error: Problem | None = None
) -> Result:
    """Build a Result with whatever the agent had produced, even if it did not finish."""
    has_replied = answer.task_id or answer.state
    return Result(
        task_id=assignment.task_id,
        status=status,
        agent=assignment.agent,
        attempts=assignment.attempt,
        text=answer.text,
        artifacts=answer.artifacts,
        message=answer.message,
        error=error,
        remote=remote_of(assignment, answer) if has_replied else None,
    )

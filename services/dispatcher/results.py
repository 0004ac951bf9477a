"""Says how an attempt ended, as a Result."""

from collections.abc import Callable
from typing import Any, Literal, cast

from routebook.agents.answers import Answer
from routebook.agents.errors import AmbiguousError, CallError, Failure, Throttled
from routebook.schemas.dispatch import Assignment
from routebook.schemas.messages import Problem, Remote, Result, Status

StopReason = Literal["cancel", "deadline", "timeout"]

_ERROR_CHARS = 4_000
_UNHAPPY = {"failed": "agent_failed", "rejected": "declined"}


def answered(order: Assignment, answer: Answer) -> Result:
    result = _result(order, cast(Status, answer.state), answer)
    if code := _UNHAPPY.get(answer.state):
        words = answer.remark or f"the agent {answer.state} the task, and gave no reason"
        result.error = Problem(code, words)
    return result


def troubled(
    order: Assignment, answer: Answer, trouble: CallError, *, may_have_run: bool
) -> Result:
    status: Status
    words = trouble.message
    if isinstance(trouble, Throttled):
        words = f"the agent did not take the task within max_wait: {words}"
    if isinstance(trouble, Failure):
        status = "failed"
    elif may_have_run or isinstance(trouble, AmbiguousError):
        status, words = "unknown", f"the agent may have acted, so check before retrying: {words}"
    else:
        status = "undeliverable"
    return _result(order, status, answer, Problem(trouble.code, words))


def halted(
    order: Assignment, answer: Answer, why: StopReason, timeout_ms: int, *, stopped: bool
) -> Result:
    """`stopped`: the agent never had the task, or has confirmed that it dropped it."""
    doubt = "" if stopped else "; the agent has not confirmed that it stopped"
    if why == "timeout":
        words = f"the agent did not finish within its timeout of {timeout_ms / 1000:g} s{doubt}"
        return _result(order, "failed", answer, Problem("timeout", words))
    if why == "deadline":
        return _result(order, "expired", answer, Problem("deadline", f"the deadline passed{doubt}"))
    unconfirmed = Problem("cancel_unconfirmed", f"the task was canceled{doubt}")
    return _result(order, "canceled", answer, None if stopped else unconfirmed)


def conceal(result: Result, redact: Callable[[str], str]) -> None:
    """Takes our secrets out of all that an agent said of a failure, in place."""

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


def remote_of(order: Assignment, answer: Answer) -> Remote:
    return Remote(answer.task_id, answer.context_id or order.context_id)


def _result(
    order: Assignment, status: Status, answer: Answer, error: Problem | None = None
) -> Result:
    """With whatever the agent had produced, even where the ending is not its own."""
    heard_from = answer.task_id or answer.state
    return Result(
        task_id=order.task_id,
        status=status,
        agent=order.agent,
        attempts=order.attempt,
        text=answer.text,
        artifacts=answer.artifacts,
        message=answer.message,
        error=error,
        remote=remote_of(order, answer) if heard_from else None,
    )

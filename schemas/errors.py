"""The one exception tree. A message says what happened, where, and what to do."""

from collections.abc import Iterable
from difflib import get_close_matches


class RoutebookError(Exception):
    """The root of every error that Routebook raises."""

    task_id: str | None = None  # the task that it is about, if any


class InvalidInput(RoutebookError, ValueError):
    """A task, file or argument is wrong."""


class InvalidConfig(InvalidInput):
    """A configuration is wrong."""


class NotFound(InvalidInput):
    """No task, agent or route has that name."""


class IdConflict(InvalidInput):
    """The id has been used for a task with other content."""


class Unreachable(RoutebookError, ConnectionError):
    """NATS, or a coordinator behind it, does not answer."""


class TimedOut(RoutebookError, TimeoutError):
    """The Result did not come in time. The task goes on."""


class Refused(RoutebookError):
    """The request is valid, but cannot be met now, as when space or a permission is lacking."""


class DamagedLog(RoutebookError):
    """The log, a stream or an audit file is not what the hash chain says it should be."""


def did_you_mean(name: str, known: Iterable[str]) -> str | None:
    """Return a hint that names the nearest known name, or None if none is close."""
    nearest = get_close_matches(name, known, n=1)
    return f"did you mean {nearest[0]}?" if nearest else None

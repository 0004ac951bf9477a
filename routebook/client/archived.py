"""Asks the coordinator whether a task that has no Result in NATS has been archived."""

from routebook.broker.bus import Bus
from routebook.broker.requests import call
from routebook.schemas.control import ArchivedTasks, AskArchived
from routebook.schemas.errors import NotFound, RoutebookError

_TIMEOUT_S = 2


async def archived_among(bus: Bus, task_ids: list[str]) -> list[str] | None:
    """Return the archived ids, or None if no coordinator answers or this user may not ask."""
    if not task_ids:
        return []
    subject, request = bus.names.control("archived"), AskArchived(task_ids)
    try:
        return (await call(bus, subject, request, ArchivedTasks, _TIMEOUT_S)).task_ids
    except RoutebookError:
        return None


async def raise_if_archived(bus: Bus, task_id: str) -> None:
    if await archived_among(bus, [task_id]):
        raise is_archived_error(task_id)


def is_archived_error(task_id: str) -> NotFound:
    error = NotFound(
        f"the task {task_id!r} has ended and is archived: its Result has left NATS, and its id "
        "never runs again. `routebook explain` tells how it ended"
    )
    error.task_id = task_id
    return error

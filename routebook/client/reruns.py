"""Makes a new task from one that has ended.

The new id follows from the old one. So asking twice publishes one id twice, which runs once.
"""

import hashlib
from contextlib import suppress

from msgspec.structs import replace

from routebook.broker.bus import Bus
from routebook.broker.requests import command
from routebook.client.archived import raise_if_archived
from routebook.client.outgoing import Outgoing, prepare
from routebook.schemas.clock import now_ms, to_ms
from routebook.schemas.control import AskWaiting, Waiting
from routebook.schemas.errors import InvalidInput, NotFound, Refused
from routebook.schemas.messages import Result
from routebook.schemas.subjects import retry_prefix
from routebook.schemas.tasks import parse_task, task_sha256
from routebook.store.results import find_result


def next_id(task_id: str, pin: str | None = None) -> str:
    """Return the id of the task's retry, or of its rerun at the agent `pin`.

    Erasure finds a task's copies by these ids, so they can never change.
    """
    digest = hashlib.sha256(f"{pin or ''}\n{task_id}".encode()).hexdigest()
    return retry_prefix(task_id) + digest[:10]


async def ended(bus: Bus, task_id: str) -> Result:
    if result := await find_result(bus, task_id, whole=False):
        return result
    await raise_if_archived(bus, task_id)
    from routebook.replay.full_ids import find_full_id
    from routebook.replay.sources import LiveLog

    with suppress(NotFound, Refused):
        if result := await find_result(bus, await find_full_id(LiveLog(bus), task_id), whole=False):
            return result
    raise NotFound(
        f"the task {task_id!r} has no Result; check the id, and if it is still open, "
        "wait for it or cancel it first"
    )


async def copy_of(bus: Bus, result: Result, new_id: str, pin: str | None = None) -> Outgoing:
    if result.status == "invalid":
        raise InvalidInput(f"{result.full_id!r} was not a valid task; fix it and send it again")
    unfinished = [one.task_id for one in result.children if one.status != "completed"]
    is_partly_done = result.status == "partial" or 0 < len(unfinished) < len(result.children)
    if is_partly_done and pin is None:
        raise Refused(
            f"a part of {result.full_id!r} is done, and would run again; "
            f"retry only what did not complete: {', '.join(unfinished)}"
        )
    stored = result.task_sequence and await bus.get(bus.names.task_stream, result.task_sequence)
    if not stored:
        raise NotFound(f"the content of the task {result.full_id!r} has been erased")
    task, route = parse_task(stored.data), bus.names.route_of(stored.subject)
    if result.task_sha256 not in (None, task_sha256(task, route)):
        raise NotFound(f"the task stream no longer holds the task {result.full_id!r}")
    if result.parent and not task.id:  # only a placeholder was stored for this child
        raise NotFound(f"storage was full, so {result.full_id!r} has no content; retry its parent")
    passed = task.deadline and to_ms(task.deadline) <= now_ms()
    task = replace(task, agent=pin or task.agent, deadline=None if passed else task.deadline)
    return prepare(task, route, {"id": new_id})


async def is_known(bus: Bus, task_id: str) -> bool:
    """Whether a task with this id has ended, or is open at the coordinator."""
    if not await find_result(bus, task_id, whole=False):
        try:
            await command(bus, "waiting", AskWaiting(task_id), Waiting)
        except NotFound:
            return False
    return True

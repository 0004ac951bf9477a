"""Finds the full id, such as `@support::ticket-7`, of a task named without its producer."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from routebook.replay.archived_log import ArchivedLog
from routebook.replay.log_scan import LogScan
from routebook.replay.sources import LiveLog, Source, no_such_task
from routebook.replay.wording import moment, utc
from routebook.schemas.errors import NotFound
from routebook.schemas.events import Received
from routebook.schemas.subjects import full_id
from routebook.schemas.tasks import resolve_id
from routebook.store.results import find_result
from routebook.store.states import load_state

T = TypeVar("T")


async def with_full_id(
    source: Source, task_id: str | None, run: Callable[[str | None], Awaitable[T]]
) -> T:
    """Call `run` with the id as typed and, if no task has that id, again with its full id."""
    try:
        return await run(task_id)
    except NotFound:
        if task_id is None:
            raise
        return await run(await find_full_id(source, task_id))


async def find_full_id(source: Source, task_id: str) -> str:
    """Return the full id for one that the log lacks. Raises unless just one producer used it."""
    used: set[str] = set()
    if isinstance(source, LiveLog):
        state = await load_state(source.bus)
        for each in (full_id(producer, task_id) for producer in state.producers):
            if (
                each in state.tasks
                or await find_result(source.bus, each, whole=False)
                or (source.archive and await source.archive.segment_of(each))
            ):
                used.add(each)
    else:

        def received(event: Received) -> None:
            if event.producer and event.task == full_id(event.producer, task_id):
                used.add(event.task)

        scan = await LogScan.begin(source)
        await scan.run({Received: received})
        state = scan.state
    if not used and isinstance(source, ArchivedLog):
        end = utc(moment(source.archive.segments[-1].last_at))
        raise NotFound(
            f"the archive has no task with the id {task_id!r}; it ends at {end}, so check the id, "
            "or look for a later task in the live log"
        )
    if not used:
        raise source.not_found(task_id) if isinstance(source, LiveLog) else no_such_task(task_id)
    return resolve_id(task_id, state.producers, used.__contains__)

"""Lists tasks, newest first: from a coordinator's task index, or from one built from the log."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, closing, suppress
from datetime import date
from functools import partial

from routebook.broker.bus import NoRespondersError
from routebook.broker.requests import call, command
from routebook.replay.sources import LiveLog, Source
from routebook.schemas.clock import to_datetime
from routebook.schemas.errors import DamagedLog, InvalidInput, did_you_mean
from routebook.schemas.task_lists import PAGE_TASKS, ListedTask, ListTasks, TaskPage
from routebook.schemas.tasks import InvalidTask, parse_task, text_of
from routebook.store.task_index import TaskIndex
from routebook.store.task_search import FIELDS, Query, list_page

Filter = str | list[str] | bool | date | None

_FILTERS = (*("search" if field == "q" else field for field in FIELDS), "user_id")
_TEXTS_AT_ONCE = 64
_TIMEOUT_S = 60


async def list_tasks(
    source: Source, filters: Mapping[str, Filter], limit: int | None, with_content: bool
) -> AsyncGenerator[list[ListedTask], None]:
    """Yield the tasks that pass the filters, in pages that are not empty."""
    if limit is not None and limit < 1:
        raise InvalidInput(f"the limit is {limit}; use 1 or more, or leave it out")
    if with_content and not source.has_content:
        raise InvalidInput(
            "the file holds no text; make one with `routebook export --with-content`"
        )
    typed = _as_typed(filters)
    words = typed.pop("search", "")
    having_words = await _search(source, words) if words else None
    left = limit
    async with aclosing(_pages(source, typed, None if words else limit)) as pages:
        async for page in pages:
            kept = [t for t in page if having_words is None or t.task_sequence in having_words]
            if kept := kept[:left]:
                if with_content:
                    await _add_texts(source, kept)
                yield kept
            if left is not None and not (left := left - len(kept)):
                return


def _as_typed(filters: Mapping[str, Filter]) -> dict[str, str]:
    """Check the filters, and fix their times, so that every page has the same ones."""
    if unknown := filters.keys() - _FILTERS:
        advice = did_you_mean(min(unknown), _FILTERS) or f"use {', '.join(_FILTERS)}"
        raise InvalidInput(f"there is no filter {min(unknown)!r}; {advice}")
    typed = {
        name: ",".join(value) if isinstance(value, list) else str(value)
        for name, value in filters.items()
        if value is not None
    }
    query = Query.parse(typed, zone=None)
    for name, time_ms in (("since", query.since_ms), ("until", query.until_ms)):
        if time_ms is not None:
            typed[name] = to_datetime(time_ms).isoformat()
    if typed.get("user_id") == "":
        raise InvalidInput("the user_id is empty; leave it out to list everyone's tasks")
    return typed


async def _pages(
    source: Source, typed: dict[str, str], limit: int | None
) -> AsyncGenerator[list[ListedTask], None]:
    size = min(limit or PAGE_TASKS, PAGE_TASKS)
    if isinstance(source, LiveLog):
        bus, page = source.bus, None
        with suppress(NoRespondersError):  # no coordinator runs
            request = ListTasks(typed, None, size)
            page = await call(bus, bus.names.control("tasks"), request, TaskPage, _TIMEOUT_S)
        while page:
            yield page.tasks
            if page.next is None:
                return
            page = await command(bus, "tasks", ListTasks(typed, page.next, size), TaskPage)
    if keyed := typed.keys() & {"conversation", "user_id"}:
        raise InvalidInput(
            f"the log holds a {min(keyed)} only as a keyed digest, so that filter needs a running "
            "coordinator, and cannot read a file"
        )
    try:
        with closing(TaskIndex(with_tree=False)) as index:
            await _fill(index, source)
            read = partial(list_page, index, Query.parse(typed))
            yield (page := await read(None, size)).tasks
            while page.next is not None:
                yield (page := await read(page.next, size)).tasks
    except OverflowError:
        raise DamagedLog("the log has a number that no Routebook writes; it was altered") from None


async def _fill(index: TaskIndex, source: Source) -> None:
    _, chain = await source.start(None, None)
    async with aclosing(source.pages(chain)) as pages:
        async for page in pages:
            for stored in page:
                index.add(chain.read(stored.data).events)
    for _, problem in source.damage:
        raise DamagedLog(f"{problem}; see `routebook verify`")


async def _search(source: Source, words: str) -> set[int]:
    """Return the sequences of the tasks that have all the words. It reads every task."""
    from routebook.replay.text_index import TextIndex
    from routebook.store.pace import Pace

    if not isinstance(source, LiveLog):
        raise InvalidInput("a search by words needs the live system, and cannot read a file")
    with closing(TextIndex(source.bus)) as texts:
        await texts.catch_up(Pace().yield_if_due)
        among = texts.resolve(Query(words=words)).among
    return set() if among is None else set(among.tolist())


async def _add_texts(source: Source, tasks: list[ListedTask]) -> None:
    async def add(task: ListedTask) -> None:
        with suppress(InvalidTask):
            if not task.erased and (data := await source.message("task", task.task_sequence)):
                task.text = text_of(parse_task(data))

    for start in range(0, len(tasks), _TEXTS_AT_ONCE):
        await asyncio.gather(*map(add, tasks[start : start + _TEXTS_AT_ONCE]))

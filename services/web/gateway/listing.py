"""Finds the tasks of one ListTasks page in the task index."""

import asyncio
import re
from contextlib import suppress
from typing import NamedTuple

from a2a import types as a2a

from routebook.agents.answers import INTERRUPTED
from routebook.agents.endpoint import read_page
from routebook.schemas.errors import Unreachable
from routebook.schemas.subjects import full_id
from routebook.services.web.callers import Caller
from routebook.services.web.gateway.ids import ID_CHARS, ID_PREFIX, TaskIds, is_a2a_id
from routebook.services.web.gateway.turns import TurnErased, abandoned_at, read_turns
from routebook.services.web.gateway.views import a2a_state
from routebook.store.pace import wait_until
from routebook.store.task_index import OPEN, TaskRow

LISTED_TURNS = 10_000  # the latest turns, so that a page's cost does not grow with history

# Each of these conditions has an index. A row's owner is what precedes "a2a-" in its id.
OF_OWNER = """instr(task_id, 'a2a-') AND substr(task_id, 1, instr(task_id, 'a2a-') - 1) = ?
    ORDER BY sequence DESC LIMIT ?"""
OF_CONTEXT = """instr(task_id, 'a2a-') AND task_id > ?1 AND task_id < ?1 || 'g'
    ORDER BY +sequence DESC LIMIT ?2"""

_is_turn_suffix = re.compile(r"(-[0-9]+)?").fullmatch  # an operator's retry is not a turn
_LOGGED_S = 1.0
_SEQUENCES = 10**15  # a page token is a time and a sequence, as one number


class Page(NamedTuple):
    task_ids: list[str]
    size: int
    total: int
    next_token: str


async def find_page(caller: Caller, ids: TaskIds, params: a2a.ListTasksRequest) -> Page:
    size, before = read_page(params)
    await _wait_until_indexed(caller)
    since_ms = params.status_timestamp_after.ToMilliseconds()
    wanted = a2a.TaskState.Name(params.status).removeprefix("TASK_STATE_").lower()
    open_tasks, owner = caller.projection.state.tasks, full_id(caller.producer, "")
    found: list[tuple[int, str]] = []
    for task_id, rows in (await _turn_rows(caller, ids, params.context_id)).items():
        row = rows[0]
        started_at = opened.started_at if (opened := open_tasks.get(row.task_id)) else 0
        state, updated_at = a2a_state(row.status), row.finished_at or started_at or row.at
        if row.status == OPEN:
            state = "working" if started_at else "submitted"
        elif wanted != "unspecified" and len(rows) > 1 and rows[-1].method == "split":
            with suppress(TurnErased):  # the last turn's status is that of only one child
                if (turns := await read_turns(caller, task_id)) and turns[-1].result:
                    state = a2a_state(turns[-1].status)
        elif state in INTERRUPTED and wanted in (state, "canceled"):
            state = "canceled" if await abandoned_at(caller, row.task_id[len(owner) :]) else state
        if wanted in ("unspecified", state) and updated_at >= since_ms:
            found.append((updated_at * _SEQUENCES + row.sequence, task_id))
    rest = sorted((each for each in found if before is None or each[0] < before), reverse=True)
    next_token = str(rest[size - 1][0]) if len(rest) > size else ""
    return Page([task_id for _, task_id in rest[:size]], size, len(found), next_token)


async def _turn_rows(caller: Caller, ids: TaskIds, context_id: str) -> dict[str, list[TaskRow]]:
    """Return the rows of each of the caller's A2A tasks, last turn first, by task id."""
    owner = full_id(caller.producer, "")
    if context_id:
        condition, key = OF_CONTEXT, owner + await ids.prefix_of(context_id)
    else:
        condition, key = OF_OWNER, owner.partition(ID_PREFIX)[0]
    found: dict[str, list[TaskRow]] = {}
    for row in caller.projection.index.select(condition, key, LISTED_TURNS):
        own_id = row.task_id.removeprefix(owner)
        task_id, suffix = own_id[:ID_CHARS], own_id[ID_CHARS:]
        if row.task_id.startswith(owner) and is_a2a_id(task_id) and _is_turn_suffix(suffix):
            found.setdefault(task_id, []).append(row)
    return {task_id: rows for task_id, rows in found.items() if not rows[0].erased}


async def _wait_until_indexed(caller: Caller) -> None:
    """Give a task or Result that was stored just now a moment to reach the log and the index."""
    bus, projection = caller.bus, caller.projection
    state = await projection.current()
    tasks, results = await asyncio.gather(
        *map(bus.last_sequence, (bus.names.task_stream, bus.names.result_stream))
    )

    def is_indexed() -> bool:
        has_read = state.tasks_read >= tasks and state.results_read >= results
        return has_read and projection.loaded == 1

    await wait_until(is_indexed, _LOGGED_S)
    if projection.loaded < 1:
        raise Unreachable("the task index is still being built; try again in a moment")

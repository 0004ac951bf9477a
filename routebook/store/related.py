"""Finds the tasks that belong with one task in the task index. Each list is oldest first."""

from routebook.schemas.clock import to_datetime
from routebook.schemas.subjects import retry_prefix
from routebook.schemas.task_lists import Related, RelatedTask
from routebook.store.task_index import TaskIndex, TaskRow

_MOST_ROWS = 20


def turns_around(index: TaskIndex, row: TaskRow) -> list[TaskRow]:
    """Return the task and the nearest turns of its conversation, if it has one."""
    if not row.conversation:
        return []
    turns = "conversation = ? AND sequence {} ? ORDER BY sequence {} LIMIT ?"
    values = row.conversation, row.sequence, _MOST_ROWS // 2
    earlier = index.select(turns.format("<=", "DESC"), *values)
    return [*reversed(earlier), *index.select(turns.format(">", ""), *values)]


def possible_retries(index: TaskIndex, task_id: str) -> list[TaskRow]:
    """Return some of the tasks whose ids begin like those of this task's retries and reruns."""
    prefix = retry_prefix(task_id)
    in_range = "instr(task_id, '-retry-') AND task_id > ? AND task_id < ? LIMIT ?"
    return index.select(in_range, prefix, prefix + "g", _MOST_ROWS)  # hex digits follow the prefix


def original_and_retries(index: TaskIndex, row: TaskRow) -> list[TaskRow]:
    prefix = retry_prefix(row.task_id)
    original = index.find(prefix.removesuffix("-retry-"))
    found = [row, original, *possible_retries(index, row.task_id)]
    # A sender's own id, such as "ticket-retry-1", only looks like a retry's.
    rows = {each.sequence: each for each in found if each and retry_prefix(each.task_id) == prefix}
    return [rows[sequence] for sequence in sorted(rows)]


def parent_and_children(index: TaskIndex, row: TaskRow) -> list[TaskRow]:
    parent = index.find(row.parent) if row.parent else row
    return [parent, *index.select("parent = ? ORDER BY sequence", parent.task_id)] if parent else []


def related_to(index: TaskIndex, task_id: str) -> Related:
    if not (row := index.find(task_id)):
        return Related()
    return Related(_listed(turns_around(index, row)), _listed(original_and_retries(index, row)))


def _listed(rows: list[TaskRow]) -> list[RelatedTask]:
    listed = [RelatedTask(r.task_id, to_datetime(r.at), r.status, r.agent or None) for r in rows]
    return listed if len(listed) > 1 else []

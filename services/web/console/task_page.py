"""The page of one task."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from copy import copy
from typing import Any

import msgspec
from msgspec import Struct
from starlette.requests import Request

from routebook.broker.bus import Bus, Denied, Stored
from routebook.replay.explain import Outline, explain
from routebook.replay.recompute import replay
from routebook.replay.sources import LiveLog, no_such_task
from routebook.schemas.free_json import encode_exactly
from routebook.schemas.messages import Task
from routebook.schemas.tasks import check_id, is_attachment, resolve_id
from routebook.services.web.console.page import Backend, Values
from routebook.services.web.console.review_queue import review_item
from routebook.services.web.console.viewer import Viewer
from routebook.store.batches import Chain
from routebook.store.pace import Pace
from routebook.store.related import original_and_retries, parent_and_children, turns_around
from routebook.store.results import find_result
from routebook.store.task_index import TaskIndex, TaskRow

_PAGE_BYTES = 64 * 1024


class Attachment(Struct, frozen=True):
    name: str
    note: str = ""  # its media type and size
    content: str = ""  # a URL, or JSON


class _PacedLog(LiveLog):
    """The live log around one task, in pages so small that reading it delays nothing else."""

    def __init__(self, bus: Bus, row: TaskRow | None, rest: float) -> None:
        sequences = {row.task_id: row.sequence} if row else {}
        super().__init__(bus, sequences=sequences, page_bytes=_PAGE_BYTES)
        self._rest = rest

    async def pages(self, after: Chain) -> AsyncGenerator[list[Stored], None]:
        pace = Pace()
        async with aclosing(super().pages(after)) as pages:
            async for page in pages:
                yield page
                await pace.yield_if_due(self._rest)


async def task(backend: Backend, request: Request, values: Values) -> None:
    viewer: Viewer = values["viewer"]
    values["task_id"] = request.query_params.get("id", "")
    task_id, row = await _locate(backend, check_id(values["task_id"]), viewer)
    outline = None
    if row and backend.projection.loaded == 1:
        outline = Outline(copy(backend.state.tasks.get(task_id)), backend.index.later_events(row))
    log = _PacedLog(backend.bus, row, rest=1 if backend.projection.is_busy else 0)
    explanation = await explain(log, task_id, outline=outline)
    is_whole = "whole" in request.query_params
    content, result = None, None
    if row and not (explanation.erased or row.erased):
        content = (await backend.content.tasks([row.sequence]))[row.sequence]
    if not explanation.erased:
        with suppress(ValueError):  # anyone who may write Results can write a broken one
            result = await find_result(backend.bus, task_id, whole=is_whole)
    values.update(
        task_id=task_id,
        explanation=explanation,
        row=row,
        content=content,
        attachments=attachments_of(content) if content else [],
        result=result,
        is_whole=is_whole,
        related=_related(backend.index, row, viewer) if row else {},
        item=row and content and review_item(backend.state, row),
        agents=backend.state.registry.sorted_names,
        example_rows={
            example.task_id: backend.index.find(example.task_id)
            for attempt in explanation.attempts
            if (example := attempt.example) and example.task_id
        },
    )
    if "replay" in request.query_params and viewer.reads_everything:
        values["replayed"] = await replay(log, task_id)


async def _locate(backend: Backend, task_id: str, viewer: Viewer) -> tuple[str, TaskRow | None]:
    """Return the task's full id, and its row unless the index cannot tell yet."""
    backend.check_connected()
    state, index = await backend.projection.current(), backend.index
    task_id = resolve_id(task_id, state.producers, index.__contains__)
    row = index.find(task_id)
    if not (viewer.reads_everything or (row and viewer.may_read(row))):
        raise Denied("a reviewer may open only the tasks that were held or unsure")
    if task_id not in index and backend.projection.loaded == 1:
        raise no_such_task(task_id)
    return task_id, row


def _related(index: TaskIndex, row: TaskRow, viewer: Viewer) -> dict[str, list[TaskRow]]:
    """Return, under each heading, the tasks that belong with this one, oldest first."""
    related = {
        "Turns of its conversation": turns_around(index, row),
        "The original and its reruns": original_and_retries(index, row),
        "The whole task and its parts": parent_and_children(index, row),
    }
    readable = {heading: list(filter(viewer.may_read, rows)) for heading, rows in related.items()}
    return {heading: rows for heading, rows in readable.items() if len(rows) > 1}


def attachments_of(task: Task) -> list[Attachment]:
    """Return all that the task holds besides its text."""
    attachments = [_attachment(part) for part in task.parts or () if is_attachment(part)]
    for name, value in (("Context", task.context), ("Metadata", task.metadata)):
        if value is not None:
            attachments.append(Attachment(name, content=_as_json(value)))
    return attachments


def _attachment(part: dict[str, Any]) -> Attachment:
    notes = [part.get("mediaType", "")]
    if "raw" in part:
        notes.append(f"{len(part['raw'].rstrip('=')) * 3 // 4:,} bytes")
    content = _as_json(part["data"]) if "data" in part else part.get("url", part.get("text", ""))
    name = part.get("filename") or ("Data" if "data" in part else "File")
    return Attachment(name, ", ".join(filter(None, notes)), content)


def _as_json(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.format(encode_exactly(value)).decode()

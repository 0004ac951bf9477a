"""Publishes an agent's status changes and chunks live. Only the Result is stored."""

from collections.abc import Iterator
from contextlib import suppress

import msgspec

from routebook.agents.answers import ProgressUpdate
from routebook.agents.shapes import texts
from routebook.broker.bus import Bus
from routebook.schemas import limits
from routebook.schemas.dispatch import Assignment
from routebook.schemas.errors import RoutebookError
from routebook.schemas.messages import Progress
from routebook.schemas.subjects import key_of, split_id

_PIECE_CHARS = limits.MESSAGE_BYTES // 8  # JSON spells a character in up to six bytes

_encode = msgspec.json.Encoder().encode


async def relay(bus: Bus, assignment: Assignment, updates: list[ProgressUpdate]) -> None:
    names, (producer, own_id) = bus.names, split_id(assignment.task_id)
    subjects = [names.progress(key_of(assignment.task_id))]
    if producer:
        subjects.append(names.for_producer(producer, names.progress(key_of(own_id))))
    with suppress(RoutebookError):
        for item in updates:
            for message in _messages(assignment, item):
                for subject in subjects:
                    await bus.tell(subject, message)


def _messages(assignment: Assignment, update: ProgressUpdate) -> Iterator[bytes]:
    text = ("\n" if update.artifact_id is None else "").join(texts(update.parts))
    progress = Progress(
        assignment.task_id,
        assignment.agent,
        "status" if update.artifact_id is None else "chunk",
        update.state,
        text,
        update.parts,
        update.artifact_id or "",
        update.append,
        update.artifact_name[: limits.ID_CHARS],
    )
    if len(text) <= _PIECE_CHARS and len(whole := _encode(progress)) <= limits.MESSAGE_BYTES:
        yield whole
        return
    progress.parts, progress.artifact_id = [], progress.artifact_id[: limits.ID_CHARS]
    for start in range(0, min(len(text), limits.MESSAGE_BYTES), _PIECE_CHARS):
        progress.text = text[start : start + _PIECE_CHARS]
        yield _encode(progress)
        progress.append = True

"""Checks a task that a Python caller gives, and makes it ready to route or publish."""

import secrets
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, TypedDict

import msgspec

from routebook.schemas.errors import InvalidInput
from routebook.schemas.free_json import encode_exactly
from routebook.schemas.limits import MESSAGE_BYTES, NESTING
from routebook.schemas.messages import Task
from routebook.schemas.subjects import DEFAULT_ROUTE, is_subject_name
from routebook.schemas.tasks import InvalidTask, parse_task

TaskLike = str | Task | Mapping[str, Any] | None


class TaskFields(TypedDict, total=False):
    text: str | None
    id: str | None
    parts: list[dict[str, Any]] | None
    required_skills: list[str] | None
    preferred_skills: list[str] | None
    trust_domain: str | None
    context: Any
    conversation: str | None
    agent: str | None
    deadline: datetime | timedelta | str | None
    metadata: Any
    user_id: str | None


class Outgoing(msgspec.Struct, frozen=True):
    """A valid task with an id, ready to publish."""

    task_id: str
    route: str
    task: Task
    data: bytes
    id_is_new: bool  # nobody can have used it before


def check_route_name(route: str) -> str:
    if not is_subject_name(route):
        raise InvalidInput(f"{route!r} is not a route's name; those have letters, digits, - and _")
    return route


def prepare(task: TaskLike, route: str | None, overrides: Mapping[str, Any]) -> Outgoing:
    route = check_route_name(route) if route else DEFAULT_ROUTE
    fields = {**_fields_of(task), **overrides}
    if id_is_new := fields.get("id") in (None, ""):
        fields["id"] = secrets.token_hex(12)
    if isinstance(fields.get("deadline"), timedelta):
        fields["deadline"] = datetime.now(UTC) + fields["deadline"]
    try:
        data = encode_exactly(fields)
    except RecursionError:
        raise InvalidTask(f"the task is nested more than {NESTING} levels deep") from None
    except (TypeError, ValueError, OverflowError, msgspec.EncodeError) as error:
        raise InvalidTask(f"the task cannot be written as JSON: {error}") from None
    if len(data) > MESSAGE_BYTES:
        raise InvalidTask(
            f"the task is {len(data):,} bytes, over the limit of {MESSAGE_BYTES:,}; "
            'give a large file by its address, as the part {"url": "..."}'
        )
    checked = parse_task(data)
    assert checked.id
    return Outgoing(checked.id, route, checked, data, id_is_new)


def _fields_of(task: object) -> Mapping[str, Any]:
    if isinstance(task, str):
        return {"text": task}
    if isinstance(task, Task):
        return {name: v for name, v in msgspec.structs.asdict(task).items() if v is not None}
    if task is None or isinstance(task, Mapping):
        return task or {}
    raise InvalidTask(f"the task is of type {type(task).__name__}; use a str, a Task or a dict")

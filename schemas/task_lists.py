"""The control verbs `tasks` and `related`, and the rows that `routebook tasks` prints."""

from datetime import datetime
from typing import Annotated

from msgspec import Meta, Struct, field

from routebook.schemas.control import Command
from routebook.schemas.messages import AboutTask

PAGE_TASKS = 2_000


class ListTasks(Command, frozen=True):
    """Asks for a page of the tasks that pass the filters, newest first."""

    filters: dict[str, str] = field(default_factory=dict)  # the console's, and `user_id`
    before: int | None = None  # the `next` of the page before
    limit: Annotated[int, Meta(ge=1, le=PAGE_TASKS)] = PAGE_TASKS


class ListedTask(Struct, AboutTask, kw_only=True, gc=False):
    """A task as the log knows it. The agent, method and confidence are of its last attempt."""

    task_id: str
    producer: str | None = None
    parent: str | None
    received_at: datetime
    route: str | None  # None: the task is invalid
    status: str  # as it ended, also after an erasure; or "open"
    agent: str | None
    method: str | None
    confidence: float | None
    unsure: bool
    attempts: int
    duration_ms: int | None
    tokens_in: int
    tokens_out: int
    erased: bool
    task_sequence: int
    text: str | None = None  # only if content was asked for


class TaskPage(Struct, frozen=True):
    tasks: list[ListedTask]  # may be short, or empty, before the last page
    next: int | None  # None on the last page


class AskRelated(Command, frozen=True):
    task_id: str


class RelatedTask(Struct, frozen=True):
    task_id: str  # the full id
    received_at: datetime
    status: str
    agent: str | None


class Related(Struct, frozen=True):
    """The tasks that belong with one task. A list has that task too, oldest first, or is empty."""

    turns: list[RelatedTask] = []  # the nearest of its conversation
    retries: list[RelatedTask] = []  # the original, with its retries and reruns

"""Checks a task, and gets it into the task stream."""

import asyncio
import secrets
import sys
import time
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from datetime import UTC, datetime, timedelta
from typing import Any, TypedDict
from weakref import WeakValueDictionary

import msgspec

from routebook.broker.bus import Bus, NoRespondersError, NoStream
from routebook.schemas.errors import InvalidInput, Refused, RoutebookError, Unreachable
from routebook.schemas.free_json import encode_exactly
from routebook.schemas.headers import carried
from routebook.schemas.limits import MESSAGE_BYTES, NESTING
from routebook.schemas.messages import Task
from routebook.schemas.subjects import DEFAULT_ROUTE, is_subject_name
from routebook.schemas.tasks import InvalidTask, parse_task

TaskLike = str | Task | Mapping[str, Any] | None
Trace = Mapping[str, str] | None

# Beyond this many unacknowledged publishes, the last would time out while waiting for the disk.
_WINDOW = 512
_RETRY_S = 15.0
_AT_ONCE = nullcontext()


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


class Outgoing(msgspec.Struct, frozen=True):
    """A valid task with an id, ready to publish."""

    task_id: str
    route: str
    task: Task
    data: bytes
    id_is_new: bool  # nobody can have used it before


def check_route(route: str) -> str:
    if not is_subject_name(route):
        raise InvalidInput(f"{route!r} is not a route's name; those have letters, digits, - and _")
    return route


def prepare(task: TaskLike, route: str | None, overrides: Mapping[str, Any]) -> Outgoing:
    route = check_route(route) if route else DEFAULT_ROUTE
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


def _trace_headers(trace: Trace) -> dict[str, str] | None:
    if trace is None:
        # Only a program that has imported OpenTelemetry can be inside a span.
        if "opentelemetry.trace" not in sys.modules:
            return None
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        TraceContextTextMapPropagator().inject(trace := {})
    return carried(trace)


class Publisher:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._window = asyncio.Semaphore(_WINDOW)
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._failure: tuple[float, Unreachable] | None = None

    async def publish(self, task: Outgoing, trace: Trace) -> None:
        """Returns once the task is stored. Repeats are safe, since an id runs once."""
        await self.publish_with(task, _trace_headers(trace) or None)

    async def publish_with(self, task: Outgoing, headers: dict[str, str] | None) -> None:
        subject, asked_at = self._bus.names.tasks(task.route), time.monotonic()
        try:
            async with self._turn(task.task.conversation), self._window:
                # Those who queued behind a publish that gave up need not wait as long again.
                if self._failure and self._failure[0] > asked_at:
                    raise Unreachable(str(self._failure[1]))
                await self._persist(subject, task.data, headers)
        except RoutebookError as error:
            error.task_id = task.task_id
            raise

    def _turn(self, conversation: str | None) -> AbstractAsyncContextManager[None]:
        """A turn waits for the one before, or it could overtake one that has to be repeated."""
        return self._turns.setdefault(conversation, asyncio.Lock()) if conversation else _AT_ONCE

    async def _persist(self, subject: str, data: bytes, headers: dict[str, str] | None) -> None:
        give_up, pause_s = time.monotonic() + _RETRY_S, 0.05
        while True:
            try:
                await self._bus.publish(subject, data, headers)
                return
            except Unreachable as error:
                if isinstance(error, NoRespondersError):
                    await self._fail_if_never_run()
                if (now := time.monotonic()) > give_up:
                    self._failure = now, error
                    raise Unreachable(
                        f"NATS did not confirm the task ({error}); it may be stored, "
                        "so send it again only under the same id"
                    ) from None
            await asyncio.sleep(pause_s)
            pause_s = min(1.0, 2 * pause_s)

    async def _fail_if_never_run(self) -> None:
        """A stream is also silent while its server starts, or its cluster elects a leader."""
        try:
            with suppress(Refused):
                await self._bus.get(self._bus.names.result_stream, 1)
        except NoStream:
            raise never_run(self._bus) from None
        except Unreachable:
            pass


def never_run(bus: Bus) -> NoStream:
    return NoStream(
        f"no Routebook has run in the namespace {bus.names.namespace}; "
        "check the namespace, or start one with `routebook up`"
    )

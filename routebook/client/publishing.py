"""Gets a task into the task stream."""

import asyncio
import sys
import time
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from weakref import WeakValueDictionary

from routebook.broker.bulk import GroupCommit
from routebook.broker.bus import Bus, NoRespondersError, NoStream, retry
from routebook.client.outgoing import Outgoing
from routebook.schemas.errors import Refused, RoutebookError, Unreachable
from routebook.schemas.headers import carried

Trace = Mapping[str, str] | None

# Beyond this many unacknowledged publishes, the last would time out while waiting for the disk.
_WINDOW = 512
_RETRY_S = 15.0
_NO_LOCK = nullcontext()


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
        self._bus, self._group = bus, GroupCommit(bus)
        self._window = asyncio.Semaphore(_WINDOW)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._failure: tuple[float, RoutebookError] | None = None

    async def publish(self, task: Outgoing, trace: Trace) -> None:
        """Publish a task, and return once it is stored.

        Repeating is safe, since an id runs once.
        """
        await self.publish_with(task, _trace_headers(trace) or None)

    async def publish_with(self, task: Outgoing, headers: dict[str, str] | None) -> None:
        subject, asked_at = self._bus.names.tasks(task.route), time.monotonic()
        try:
            async with self._lock_of(task.task.conversation), self._window:
                # A publish that queued behind one that gave up fails at once.
                if self._failure and self._failure[0] > asked_at:
                    raise Unreachable(str(self._failure[1]))
                await self._store(subject, task.data, headers)
        except RoutebookError as error:
            error.task_id = task.task_id
            raise

    def _lock_of(self, conversation: str | None) -> AbstractAsyncContextManager[None]:
        """Return a conversation's lock, so that no turn overtakes one that is being retried."""
        return self._locks.setdefault(conversation, asyncio.Lock()) if conversation else _NO_LOCK

    async def _store(self, subject: str, data: bytes, headers: dict[str, str] | None) -> None:
        give_up_at = time.monotonic() + _RETRY_S

        async def on_failure(error: RoutebookError, _: float) -> None:
            if isinstance(error, NoRespondersError):
                await self._fail_if_never_run()
            if (now := time.monotonic()) > give_up_at:
                self._failure = now, error
                raise Unreachable(
                    f"NATS did not confirm the task ({error}); it may be stored, "
                    "so send it again only under the same id"
                ) from None

        await retry(lambda: self._group.publish(subject, data, headers), on_failure)

    async def _fail_if_never_run(self) -> None:
        """Raise if the namespace has no streams.

        A silent stream may only be starting or electing.
        """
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

"""Gets a task into the task stream."""

import asyncio
import sys
import time
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from weakref import WeakValueDictionary

from routebook.broker.bus import Bus, NoRespondersError, NoStream, backoff
from routebook.client.outgoing import Outgoing
from routebook.schemas.errors import Refused, RoutebookError, Unreachable
from routebook.schemas.headers import carried

Trace = Mapping[str, str] | None

# Beyond this many unacknowledged publishes, the last would time out while waiting for the disk.
_WINDOW = 512
_RETRY_S = 15.0
_AT_ONCE = nullcontext()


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
        give_up = time.monotonic() + _RETRY_S
        for pause_s in backoff():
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

"""A2A's operations for a served function. Tasks are kept in memory, within a limit.

a2a-sdk's own handler keeps every task for ever, and copies the whole answer for each chunk.
"""

import asyncio
import itertools
import logging
import traceback
import uuid
from collections import deque
from collections.abc import AsyncGenerator

from a2a import types as a2a
from a2a.server.context import ServerCallContext
from a2a.server.events import Event
from a2a.utils import errors
from a2a.utils.task import apply_history_length, validate_history_length
from google.protobuf.json_format import ParseDict

from routebook.agents.endpoint import A2aRequest, BaseHandler, read_page
from routebook.agents.function_calls import Function
from routebook.agents.shapes import Json
from routebook.schemas.errors import InvalidInput, RoutebookError
from routebook.schemas.free_json import encode_exactly
from routebook.schemas.limits import MIB, RESULT_BYTES

MOST_RUNNING = 1_000
KEPT_TASKS = 10_000  # the number of ended tasks that can still be fetched
_KEPT_BYTES = 256 * MIB

logger = logging.getLogger("routebook")


class _Run:
    """One call of the function, which is one A2A task."""

    def __init__(self, number: int, message: Json) -> None:
        self.number, self.id = number, uuid.uuid4().hex
        self.context_id: str = message.setdefault("contextId", uuid.uuid4().hex)
        self.message = message | {"taskId": self.id}
        self.message_bytes, self.answer_bytes = len(encode_exactly(message)), 0
        self.parts: list[Json] = []
        self.status = a2a.TaskStatus(state=a2a.TaskState.TASK_STATE_WORKING)
        self.status.timestamp.GetCurrentTime()
        self.job: asyncio.Task[None] | None = None
        self.changed, self.ended = asyncio.Event(), asyncio.Event()

    def add(self, parts: list[Json]) -> None:
        self.answer_bytes += len(encode_exactly(parts))
        if self.answer_bytes > RESULT_BYTES:
            raise InvalidInput(f"the answer is over the limit of {RESULT_BYTES // MIB} MiB")
        if not self.ended.is_set():
            self.parts += parts
            self.changed.set()
            self.changed.clear()

    def end(self, state: str, reason: str = "") -> None:
        if self.ended.is_set():
            return
        self.status = a2a.TaskStatus(state=f"TASK_STATE_{state.upper()}")
        self.status.timestamp.GetCurrentTime()
        if reason:
            message = self.status.message
            message.message_id, message.role = f"{self.id}-reason", a2a.Role.ROLE_AGENT
            message.parts.add(text=reason)
        self.ended.set()
        self.changed.set()

    def task(self, request: A2aRequest, *, with_answer: bool = True) -> a2a.Task:
        return a2a.Task(
            id=self.id,
            context_id=self.context_id,
            status=self.status,
            artifacts=[self._artifact(request, 0)] if self.parts and with_answer else [],
            history=[ParseDict(request.passthrough.hide(self.message), a2a.Message())],
        )

    async def events(self, request: A2aRequest) -> AsyncGenerator[Event, None]:
        """Yield the task, its chunks and its last status. A slow reader gets larger chunks."""
        sent = len(self.parts)
        yield self.task(request)
        while sent < len(self.parts) or not self.ended.is_set():
            if sent == len(self.parts):
                await self.changed.wait()
                continue
            start, sent = sent, len(self.parts)
            yield a2a.TaskArtifactUpdateEvent(
                task_id=self.id,
                context_id=self.context_id,
                artifact=self._artifact(request, start),
                append=start > 0,
                last_chunk=self.ended.is_set(),
            )
        yield a2a.TaskStatusUpdateEvent(
            task_id=self.id, context_id=self.context_id, status=self.status
        )

    def _artifact(self, request: A2aRequest, start: int) -> a2a.Artifact:
        parts = [
            a2a.Part(text=part["text"])
            if "text" in part
            else ParseDict(request.passthrough.hide(part), a2a.Part())
            for part in self.parts[start:]
        ]
        return a2a.Artifact(artifact_id="answer", parts=parts)


class FunctionHandler(BaseHandler):
    def __init__(self, function: Function, name: str, *, debug: bool) -> None:
        self._function, self._name, self._debug = function, name, debug
        self._numbers = itertools.count(1)
        self._runs: dict[str, _Run] = {}
        self._jobs: set[asyncio.Task[None]] = set()
        self._ended: deque[_Run] = deque()
        self._ended_bytes = 0

    async def aclose(self) -> None:
        """Fail the tasks that are still running, so that their callers are told."""
        for run in list(self._runs.values()):
            if run.job and not run.ended.is_set():
                run.end("failed", f"{self._name} was stopped while it worked on the task")
                run.job.cancel()
        if self._jobs:
            await asyncio.wait(self._jobs, timeout=1)

    async def on_message_send(
        self, params: a2a.SendMessageRequest, context: ServerCallContext
    ) -> a2a.Task:
        run = self._start(params, request := A2aRequest.of(context))
        if not params.configuration.return_immediately:
            await run.ended.wait()
        return apply_history_length(run.task(request), params.configuration)

    async def on_message_send_stream(
        self, params: a2a.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event, None]:
        request = A2aRequest.of(context)
        async for event in self._start(params, request).events(request):
            yield event

    async def on_subscribe_to_task(
        self, params: a2a.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event, None]:
        if (run := self._find(params.id)).ended.is_set():
            raise errors.UnsupportedOperationError("the task has ended; get it instead")
        async for event in run.events(A2aRequest.of(context)):
            yield event

    async def on_get_task(self, params: a2a.GetTaskRequest, context: ServerCallContext) -> a2a.Task:
        validate_history_length(params)
        return apply_history_length(self._find(params.id).task(A2aRequest.of(context)), params)

    async def on_cancel_task(
        self, params: a2a.CancelTaskRequest, context: ServerCallContext
    ) -> a2a.Task:
        if (run := self._find(params.id)).ended.is_set() or not run.job:
            raise errors.TaskNotCancelableError("the task has ended")
        run.end("canceled")
        run.job.cancel()
        return run.task(A2aRequest.of(context))

    async def on_list_tasks(
        self, params: a2a.ListTasksRequest, context: ServerCallContext
    ) -> a2a.ListTasksResponse:
        size, before = read_page(params)
        since_ns = params.status_timestamp_after.ToNanoseconds()
        found = [
            run
            for run in reversed(self._runs.values())
            if params.context_id in ("", run.context_id)
            and params.status in (a2a.TaskState.TASK_STATE_UNSPECIFIED, run.status.state)
            and run.status.timestamp.ToNanoseconds() >= since_ns
        ]
        rest = [run for run in found if before is None or run.number < before]
        request, with_answer = A2aRequest.of(context), params.include_artifacts
        tasks = (run.task(request, with_answer=with_answer) for run in rest[:size])
        return a2a.ListTasksResponse(
            tasks=[apply_history_length(task, params) for task in tasks],
            next_page_token=str(rest[size - 1].number) if len(rest) > size else "",
            page_size=size,
            total_size=len(found),
        )

    def _find(self, task_id: str) -> _Run:
        if task_id not in self._runs:
            raise errors.TaskNotFoundError
        return self._runs[task_id]

    def _start(self, params: a2a.SendMessageRequest, request: A2aRequest) -> _Run:
        message, _ = request.read_message(params)
        if not message["parts"]:
            raise errors.InvalidParamsError("the message has no parts")
        if task_id := message.get("taskId"):
            self._find(task_id)
            raise errors.UnsupportedOperationError("a task takes one message; leave taskId out")
        run = _Run(next(self._numbers), message)
        self._runs[run.id] = run
        if len(self._jobs) >= MOST_RUNNING:
            run.end("rejected", f"{self._name} is already working on {MOST_RUNNING:,} tasks")
            self._retire(run)
        else:
            run.job = asyncio.create_task(self._call(run))
            run.job.add_done_callback(lambda _: self._retire(run))
            self._jobs.add(run.job)
        return run

    async def _call(self, run: _Run) -> None:
        try:
            await self._function.call(run.message, run.add)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # also sys.exit(), and a cancellation
            if not run.ended.is_set():
                run.end("failed", self._report(error))
        else:
            run.end("completed")

    def _report(self, error: BaseException) -> str:
        """Log the error, and return a reason for the caller that omits the error's own message.

        That message may hold a secret.
        """
        if isinstance(error.__cause__, StopIteration):  # asyncio wraps it in a RuntimeError
            error = error.__cause__
        raised = f"{self._name} raised {type(error).__name__}"
        if self._debug:
            logger.error("%s", raised, exc_info=error)
        elif not isinstance(error, RoutebookError):
            frames = traceback.extract_tb(error.__traceback__)
            places = [f"{at.filename}:{at.lineno}" for at in frames if not _is_ours(at.filename)]
            advice = "to log its message and traceback, give serve debug=True"
            logger.error("%s at %s; %s", raised, ", ".join(places) or "its answer", advice)
        return str(error) if isinstance(error, RoutebookError) else f"{raised}; see its log"

    def _retire(self, run: _Run) -> None:
        """Keep an ended task for GetTask, and forget the oldest ones past the limits."""
        self._jobs.discard(run.job)
        run.job = None
        self._ended.append(run)
        self._ended_bytes += run.message_bytes + run.answer_bytes
        while len(self._ended) > KEPT_TASKS or self._ended_bytes > _KEPT_BYTES:
            oldest = self._runs.pop(self._ended.popleft().id)
            self._ended_bytes -= oldest.message_bytes + oldest.answer_bytes


def _is_ours(filename: str) -> bool:
    return filename in (__file__, Function.call.__code__.co_filename)

"""The gateway's A2A operations, as a2a-sdk calls them."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from a2a import types as a2a
from a2a.server.context import ServerCallContext
from a2a.server.events import Event
from a2a.utils import errors
from a2a.utils.task import apply_history_length, validate_history_length
from starlette.requests import ClientDisconnect

from routebook.agents.endpoint import A2aRequest, BaseHandler
from routebook.broker.bus import Denied
from routebook.schemas.errors import InvalidInput, RoutebookError
from routebook.schemas.headers import VIA, carried, identity_of
from routebook.services.tracing import start_request_span
from routebook.services.web.callers import Caller, Callers, while_connected
from routebook.services.web.gateway.ids import TaskIds
from routebook.services.web.gateway.listing import find_page
from routebook.services.web.gateway.relay import Relay
from routebook.services.web.gateway.submission import Submission, read_submission
from routebook.services.web.gateway.turns import (
    GatewayTurn,
    TurnErased,
    abandon,
    read_turns,
    turn_id,
    wait_for_result,
)
from routebook.services.web.gateway.views import View

MOST_HOPS = 8
_CANCEL_S = 4.0  # under the 5 s after which a2a-sdk's client gives up
_ANSWER_POLL_S = 0.5


@dataclass
class _Operation:
    """One A2A request and its caller."""

    request: A2aRequest
    caller: Caller
    headers: dict[str, str]  # the headers that are passed on to the agent
    task_id: str = ""  # once it is known

    async def find(self, task_id: str) -> tuple[View, list[GatewayTurn]]:
        if not (turns := await read_turns(self.caller, task_id)):
            raise errors.TaskNotFoundError
        self.task_id = task_id
        return View(task_id, turns[-1].task.conversation or "", self.request.passthrough), turns

    async def read(self, params: a2a.SendMessageRequest, ids: TaskIds) -> tuple[View, Submission]:
        message, metadata = self.request.read_message(params)
        route = self.request.path_params.get("route")
        sent = await read_submission(self.caller, ids, message, metadata.get("routebook"), route)
        self.task_id = sent.task_id
        return View(sent.task_id, sent.context_id, self.request.passthrough), sent

    def loop_reason(self) -> str | None:
        """Return why the message must not be passed on, if it may be going round in a loop."""
        hops = self.headers.get(VIA, "").replace(",", " ").split()
        if identity_of(self.caller.projection.state.public_key) in hops:
            return "the task has come back to a Routebook that sent it on"
        if len(hops) >= MOST_HOPS:
            return f"the task has passed through {MOST_HOPS} Routebooks"
        return None


class GatewayHandler(BaseHandler):
    def __init__(self, callers: Callers, ids: TaskIds) -> None:
        self._callers, self._ids = callers, ids

    async def on_message_send(
        self, params: a2a.SendMessageRequest, context: ServerCallContext
    ) -> a2a.Task:
        async with self._operation(context) as operation:
            view, sent = await operation.read(params, self._ids)
            if reason := operation.loop_reason():
                return view.refusal(reason)
            await sent.publish(operation.caller, operation.headers)
            if not params.configuration.return_immediately:
                with suppress(ClientDisconnect):
                    waiting = wait_for_result(operation.caller, sent.turns[-1])
                    await while_connected(operation.request, waiting)
            return apply_history_length(view.task(sent.turns), params.configuration)

    async def on_message_send_stream(
        self, params: a2a.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event, None]:
        async with self._operation(context) as operation:
            view, sent = await operation.read(params, self._ids)
            if reason := operation.loop_reason():
                yield view.refusal(reason)
                return
            relay, new = Relay(operation.caller, view), sent.outgoing
            async with relay.listening(new.task_id if new else sent.turns[-1].id):
                await sent.publish(operation.caller, operation.headers)
                if new:
                    sent.turns[-1].result = None  # however quick it was, stream it as updates
                yield apply_history_length(view.task(sent.turns), params.configuration)
                if not sent.turns[-1].result:
                    async for event in relay.updates(sent.turns):
                        yield event

    async def on_subscribe_to_task(
        self, params: a2a.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event, None]:
        async with self._operation(context) as operation:
            view, turns = await operation.find(params.id)
            if (last := turns[-1]).result and not last.asks:
                raise errors.UnsupportedOperationError("the task has ended; get it instead")
            relay = Relay(operation.caller, view)
            async with relay.listening(turn_id(params.id, last.number + last.asks)):
                yield view.task(turns)
                if last.asks:
                    turns = await _wait_for_answer(operation, last)
                    if turns[-1].abandoned_at:
                        yield view.final_status(turns[-1])
                        return
                    turns[-1].result = None  # however quick it was, stream it as updates
                async for event in relay.updates(turns):
                    yield event

    async def on_get_task(self, params: a2a.GetTaskRequest, context: ServerCallContext) -> a2a.Task:
        validate_history_length(params)
        async with self._operation(context) as operation:
            view, turns = await operation.find(params.id)
            return apply_history_length(view.task(turns), params)

    async def on_cancel_task(
        self, params: a2a.CancelTaskRequest, context: ServerCallContext
    ) -> a2a.Task:
        async with self._operation(context) as operation:
            view, turns = await operation.find(params.id)
            turn = turns[-1]
            if was_open := not turn.result:
                if turn.queued:
                    await abandon(operation.caller, turn)
                else:
                    await operation.caller.client.cancel(turn.id)
                with suppress(TimeoutError):  # then the caller sees that it is still working
                    await asyncio.wait_for(wait_for_result(operation.caller, turn), _CANCEL_S)
            children = turn.result.children if turn.result else ()
            if turn.questions:
                await abandon(operation.caller, turn)
                view, turns = await operation.find(params.id)
            elif was_open and any(child.status == "canceled" for child in children):
                await operation.caller.client.cancel(
                    turn.id
                )  # drops the other children's questions
            elif turn.result and turn.status != "canceled":
                raise errors.TaskNotCancelableError(f"the task has ended as {turn.status}")
            return view.task(turns)

    async def on_list_tasks(
        self, params: a2a.ListTasksRequest, context: ServerCallContext
    ) -> a2a.ListTasksResponse:
        async with self._operation(context) as operation:
            page = await find_page(operation.caller, self._ids, params)
            tasks = []
            for task_id in page.task_ids:  # one at a time, since each answer may be large
                with suppress(TurnErased, errors.TaskNotFoundError):
                    view, turns = await operation.find(task_id)
                    task = view.task(turns, with_artifacts=params.include_artifacts)
                    tasks.append(apply_history_length(task, params))
            operation.task_id = ""
        tasks.sort(key=lambda task: task.status.timestamp.ToMilliseconds(), reverse=True)
        return a2a.ListTasksResponse(
            tasks=tasks, next_page_token=page.next_token, page_size=page.size, total_size=page.total
        )

    @asynccontextmanager
    async def _operation(self, context: ServerCallContext) -> AsyncIterator[_Operation]:
        """Trace one operation, and turn Routebook's errors into A2A's."""
        request, operation = A2aRequest.of(context), None
        headers = carried(request.headers)
        span = start_request_span(request.scope, headers)
        try:
            yield (operation := _Operation(request, await self._callers.of(request), headers))
        except TurnErased:
            raise errors.TaskNotFoundError("the task has been erased") from None
        except Denied as error:
            request.is_forbidden = True
            raise errors.InvalidRequestError(str(error)) from None
        except InvalidInput as error:
            raise errors.InvalidParamsError(str(error)) from None
        except RoutebookError as error:
            raise errors.InternalError(str(error)) from None
        finally:
            if span:
                span.note(task_id=operation.task_id if operation else None)
                span.end()


async def _wait_for_answer(operation: _Operation, question: GatewayTurn) -> list[GatewayTurn]:
    """Return the task's turns once its question is answered or abandoned, at any gateway."""
    while True:
        _, turns = await operation.find(operation.task_id)
        if turns[-1].number > question.number or turns[-1].abandoned_at:
            return turns
        await asyncio.sleep(_ANSWER_POLL_S)

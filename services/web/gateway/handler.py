"""A2A's operations, as a2a-sdk calls them."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NoReturn

from a2a import types as a2a
from a2a.server.context import ServerCallContext
from a2a.server.events import Event
from a2a.server.request_handlers import RequestHandler
from a2a.utils import errors
from a2a.utils.task import apply_history_length, validate_history_length
from google.protobuf.json_format import MessageToDict

from routebook.agents.shapes import Json, modernise
from routebook.broker.bus import Bus
from routebook.client.asynchronous import Client
from routebook.client.publishing import Outgoing
from routebook.schemas.errors import InvalidInput, RoutebookError
from routebook.schemas.headers import VIA, identity_of
from routebook.services.web.gateway.admission import Admission
from routebook.services.web.gateway.json_passthrough import JsonPassthrough
from routebook.services.web.gateway.relay import Relay, finish
from routebook.services.web.gateway.turns import Erased, Turn, Turns
from routebook.services.web.gateway.views import View
from routebook.services.web.state_projection import StateProjection

MOST_HOPS = 8
_CANCEL_S = 4.0  # under the 5 s after which a2a-sdk's client gives up


@dataclass
class Call:
    """What the handler needs of an HTTP request."""

    cloakroom: JsonPassthrough
    headers: dict[str, str]  # those that go on to the agent
    hung_up: Callable[[], Awaitable[object]]
    task_id: str = ""  # set by the handler, once it is known


@dataclass
class _Sending:
    view: View
    turns: list[Turn]
    message: Json
    outgoing: Outgoing | None  # None: the message is a repeat


class Handler(RequestHandler):
    def __init__(self, bus: Bus, client: Client, mirror: StateProjection) -> None:
        self._bus, self._client, self._mirror = bus, client, mirror
        self._turns = Turns(bus, mirror)
        self._admission = Admission(bus, self._turns)

    async def on_message_send(
        self, params: a2a.SendMessageRequest, context: ServerCallContext
    ) -> a2a.Task:
        call: Call = context.state["call"]
        with _as_a2a_errors():
            sending = await self._consider(params, call)
            if isinstance(sending, a2a.Task):
                return sending
            await self._publish(sending, call)
            if not params.configuration.return_immediately:
                await _first_of(finish(self._client, sending.turns[-1]), call.hung_up())
            return apply_history_length(sending.view.task(sending.turns), params.configuration)

    async def on_message_send_stream(
        self, params: a2a.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event, None]:
        call: Call = context.state["call"]
        with _as_a2a_errors():
            sending = await self._consider(params, call)
            if isinstance(sending, a2a.Task):
                yield sending
                return
            relay, new = Relay(self._bus, self._client), sending.outgoing
            async with relay.listening(new.task_id if new else sending.turns[-1].id):
                await self._publish(sending, call)
                if new:
                    sending.turns[-1].result = None  # however quick it was, stream it as news
                async for event in relay.events(sending.view, sending.turns):
                    yield event

    async def on_subscribe_to_task(
        self, params: a2a.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event, None]:
        with _as_a2a_errors():
            view, turns = await self._find(params.id, context)
            if turns[-1].result and not turns[-1].asks:
                raise errors.UnsupportedOperationError("the task has ended; get it instead")
            relay = Relay(self._bus, self._client)
            async with relay.listening(turns[-1].id):
                async for event in relay.events(view, turns):
                    yield event

    async def on_get_task(self, params: a2a.GetTaskRequest, context: ServerCallContext) -> a2a.Task:
        validate_history_length(params)
        with _as_a2a_errors():
            view, turns = await self._find(params.id, context)
            return apply_history_length(view.task(turns), params)

    async def on_cancel_task(
        self, params: a2a.CancelTaskRequest, context: ServerCallContext
    ) -> a2a.Task:
        with _as_a2a_errors():
            view, turns = await self._find(params.id, context)
            if not (turn := turns[-1]).result:
                await self._client.cancel(turn.id)
                with suppress(TimeoutError):  # then the caller sees that it is still working
                    await asyncio.wait_for(finish(self._client, turn), _CANCEL_S)
            if turn.asks:
                await self._turns.abandon(turn)
                view, turns = await self._find(params.id, context)
            elif turn.result and turn.result.status != "canceled" and not turn.abandoned_at:
                raise errors.TaskNotCancelableError(f"the task has ended as {turn.result.status}")
            return view.task(turns)

    async def on_list_tasks(self, params: object, context: ServerCallContext) -> NoReturn:
        raise errors.UnsupportedOperationError("tasks cannot be listed; get one by its id")

    async def on_get_extended_agent_card(
        self, params: object, context: ServerCallContext
    ) -> NoReturn:
        raise errors.UnsupportedOperationError("there is no extended card")

    async def _refuse_push(self, params: object, context: ServerCallContext) -> NoReturn:
        raise errors.PushNotificationNotSupportedError

    on_create_task_push_notification_config = _refuse_push
    on_get_task_push_notification_config = _refuse_push
    on_list_task_push_notification_configs = _refuse_push
    on_delete_task_push_notification_config = _refuse_push

    async def _find(self, task_id: str, context: ServerCallContext) -> tuple[View, list[Turn]]:
        call: Call = context.state["call"]
        if not (turns := await self._turns.of(task_id)):
            raise errors.TaskNotFoundError
        call.task_id = task_id
        return View(task_id, turns[-1].task.conversation or "", call.cloakroom), turns

    async def _consider(self, params: a2a.SendMessageRequest, call: Call) -> _Sending | a2a.Task:
        """Checks the message. One that has come round in a circle gets a rejected task."""
        validate_history_length(params.configuration)
        if params.configuration.HasField("task_push_notification_config"):
            raise errors.PushNotificationNotSupportedError
        request = call.cloakroom.claim(MessageToDict(params))
        message = modernise(call.cloakroom.claim(request.get("message", {})))
        call.task_id, turns = await self._admission.earlier_turns(message)
        options = request.get("metadata", {}).get("routebook")
        outgoing = self._admission.draft(call.task_id, turns, message, options)
        context_id = (outgoing.task if outgoing else turns[-1].task).conversation or ""
        view = View(call.task_id, context_id, call.cloakroom)
        hops = call.headers.get(VIA, "").replace(",", " ").split()
        if identity_of(self._mirror.state.public_key) in hops:
            return view.refusal("the task has come back to a Routebook that sent it on")
        if len(hops) >= MOST_HOPS:
            return view.refusal(f"the task has passed through {MOST_HOPS} Routebooks")
        return _Sending(view, turns, message, outgoing)

    async def _publish(self, sending: _Sending, call: Call) -> None:
        if outgoing := sending.outgoing:
            turns, message_id = sending.turns, sending.message["messageId"]
            turns.append(
                await self._admission.publish(
                    call.task_id, turns, outgoing, message_id, call.headers
                )
            )


async def _first_of(*waits: Awaitable[object]) -> None:
    futures = [asyncio.ensure_future(wait) for wait in waits]
    try:
        done, _ = await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for future in futures:
            future.cancel()
    for future in done:
        future.result()


@contextmanager
def _as_a2a_errors() -> Iterator[None]:
    try:
        yield
    except Erased:
        raise errors.TaskNotFoundError("the task has been erased") from None
    except InvalidInput as error:
        raise errors.InvalidParamsError(str(error)) from None
    except RoutebookError as error:
        raise errors.InternalError(str(error)) from None

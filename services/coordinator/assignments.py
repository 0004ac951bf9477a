"""Gets each committed Dispatched to its dispatcher, in order, and answers heartbeats."""

import asyncio
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

import msgspec
from nats.aio.msg import Msg

from routebook.broker.bus import NoRespondersError, Stored, retry_forever
from routebook.broker.requests import respond
from routebook.routing.inputs import NoResponders
from routebook.routing.state import OpenTask
from routebook.schemas.agents import Endpoint
from routebook.schemas.clock import now_ms
from routebook.schemas.dispatch import Assignment, Assignments, Heartbeat, Lease
from routebook.schemas.errors import Unreachable
from routebook.schemas.headers import carried, identity_of
from routebook.schemas.limits import KIB, MESSAGE_BYTES
from routebook.schemas.rules import Route
from routebook.services.app import answer_in
from routebook.services.coordinator.contents import Contents
from routebook.services.coordinator.log_writer import Effect, LogWriter

_INLINE_BYTES = 8 * KIB
_ORDERS_PER_MESSAGE = 48
_RESEND_MS = 500
_NO_BODY = msgspec.Raw(b"null")

_encode = msgspec.json.Encoder().encode
_decode_heartbeat = msgspec.json.Decoder(Heartbeat).decode


@dataclass
class _Channel:
    unacknowledged: deque[tuple[Assignment, Endpoint]] = field(default_factory=deque)
    sent: int = 0  # how many of those have been sent
    after: int = 0  # the last ticket sent
    sent_at: int = 0  # when the oldest was, or a later time at which there was progress
    sent_once: int = 0  # tickets above this have been sent at most once, and by this leader
    bounces: int = 0  # while one is on its way into the log, nothing is sent
    cancel: dict[int, str] = field(default_factory=dict)  # ticket: task
    recall: dict[int, str] = field(default_factory=dict)
    has_news: bool = False  # in either of those


class AssignmentSender:
    def __init__(self, log: LogWriter, contents: Contents, group: asyncio.TaskGroup) -> None:
        self._log, self._contents, self._group = log, contents, group
        self._state = log.state
        self._channels: defaultdict[str, _Channel] = defaultdict(_Channel)
        self._due = asyncio.Event()
        self._bounced: asyncio.Queue[tuple[str, list[tuple[int, str]]]] = asyncio.Queue()

    def resume(self) -> None:
        """Owes every held attempt its order again; a dispatcher skips those that it has seen."""
        held = [(task.ticket, name) for name, task in self._state.tasks.items() if task.holder]
        for _, task_id in sorted(held):
            self.order(task_id)(0)
        for channel in self._channels.values():
            channel.sent_once = self._state.tickets
        self.recall()(0)

    def order(self, task_id: str) -> Effect:
        """The order is made now, under the revision that allowed it, and sent after the commit."""
        task = self._state.tasks[task_id]
        agent = self._state.registry.agents.get(task.agent or "")
        # Held under an agent that has since been removed: only its holder knew the address.
        endpoint = agent.endpoint if agent else Endpoint("")
        order, holder = self._order_for(task_id, task), task.holder or ""
        cancel = self.cancel(task_id) if task.cancel_requested else None

        def send(position: int) -> None:
            self._channels[holder].unacknowledged.append((order, endpoint))
            if cancel:
                cancel(position)
            self._due.set()

        return send

    def cancel(self, task_id: str) -> Effect | None:
        task = self._state.tasks[task_id]
        holder, ticket = task.holder, task.ticket
        if holder is None:
            return None

        def send(_: int) -> None:
            self._channels[holder].cancel[ticket] = task_id
            self._channels[holder].has_news = True
            self._due.set()

        return send

    def recall(self) -> Effect:
        """A call that is waiting out a throttle must not outlast a pause or a change of trust."""
        tasks, barred = self._state.tasks, self._log.machine.lifecycle.held_and_barred()
        held = [(tasks[task_id].holder or "", tasks[task_id].ticket, task_id) for task_id in barred]

        def send(_: int) -> None:
            for holder, ticket, task_id in held:
                self._channels[holder].recall[ticket] = task_id
                self._channels[holder].has_news = True
            self._due.set()

        return send

    def forget(self, dispatcher: str) -> None:
        self._channels.pop(dispatcher, None)

    async def run(self) -> None:
        while True:
            await self._due.wait()
            self._due.clear()
            for dispatcher, channel in list(self._channels.items()):
                while not channel.bounces and (
                    channel.sent < len(channel.unacknowledged) or channel.has_news
                ):
                    with suppress(Unreachable):  # the next heartbeat shows what was lost
                        await self._send(dispatcher, channel)

    async def _send(self, dispatcher: str, channel: _Channel) -> None:
        bus, (message, data) = self._log.bus, self._next_message(channel)
        sent = [(order.ticket, order.task_id) for order in message.orders]

        def on_reply(reply: asyncio.Future[Msg]) -> None:
            if isinstance(reply.exception(), NoRespondersError):
                self._bounced.put_nowait((dispatcher, sent))

        # Only NATS ever replies, to say that the dispatcher is not there.
        reply = await bus.send(bus.names.orders(dispatcher), data, timeout_s=1)
        reply.add_done_callback(on_reply)

    async def take_back_bounces(self) -> None:
        """Without this, what is sent to a dispatcher just killed would end in doubt."""
        while True:
            self._group.create_task(self._take_back(*await self._bounced.get()))

    async def _take_back(self, dispatcher: str, sent: list[tuple[int, str]]) -> None:
        if channel := self._channels.get(dispatcher):
            unseen = [order for order in sent if order[0] > channel.sent_once]
            channel.bounces += 1
            self._log.submit(NoResponders(dispatcher, unseen))
            await self._log.committed()
            tickets, waiting = {ticket for ticket, _ in unseen}, channel.unacknowledged
            channel.unacknowledged = deque(e for e in waiting if e[0].ticket not in tickets)
            channel.sent -= len(waiting) - len(channel.unacknowledged)
            channel.bounces -= 1
            self._due.set()

    async def on_heartbeat(self, message: Msg) -> None:
        try:
            heartbeat = _decode_heartbeat(message.data)
        except (ValueError, RecursionError):
            return
        self._log.submit(heartbeat)
        answer_in(self._group, self._answer(heartbeat, message.reply))

    async def _answer(self, heartbeat: Heartbeat, reply: str) -> None:
        # A plain renewal waits for no append, so that a slow disk lapses no lease.
        if heartbeat.reports or heartbeat.phase != "working":
            await self._log.committed()
        state, lease = self._state, Lease(granted=False)
        if heartbeat.dispatcher in state.dispatchers and heartbeat.seen <= state.tickets:
            channel = self._channels[heartbeat.dispatcher]
            self._acknowledge(channel, heartbeat.seen)
            lease = Lease(True, self._still_held(channel.cancel), self._still_held(channel.recall))
        elif heartbeat.phase != "gone" or heartbeat.seen > state.tickets:
            # It may be working for our successor, whose reports an answer of ours would swallow.
            await retry_forever(self._log.confirm_leading)
        await respond(self._log.bus, reply, lease)

    def _acknowledge(self, channel: _Channel, seen: int) -> None:
        waiting, now = channel.unacknowledged, now_ms()
        while waiting and waiting[0][0].ticket <= seen:
            waiting.popleft()
            channel.sent, channel.sent_at = max(0, channel.sent - 1), now
        if not channel.sent and not channel.bounces:
            channel.after = seen
        elif not channel.bounces and now - channel.sent_at > _RESEND_MS:
            channel.sent_once = max(channel.sent_once, channel.after)
            channel.sent, channel.after = 0, seen
            self._due.set()

    def _still_held(self, tickets: dict[int, str]) -> list[int]:
        """Drops the others."""
        for ticket, task_id in list(tickets.items()):
            task = self._state.tasks.get(task_id)
            if not (task and task.holder and task.ticket == ticket):
                del tickets[ticket]
        return list(tickets)

    def _next_message(self, channel: _Channel) -> tuple[Assignments, bytes]:
        waiting = channel.unacknowledged
        # Counted from the right, since the unsent are few and the unacknowledged may be many.
        unsent = list(islice(reversed(waiting), len(waiting) - channel.sent))
        entries = unsent[: -_ORDERS_PER_MESSAGE - 1 : -1]
        held = self._still_held(channel.cancel), self._still_held(channel.recall)
        while True:
            endpoints = {order.agent: endpoint for order, endpoint in entries}
            message = Assignments(channel.after, [order for order, _ in entries], endpoints, *held)
            if len(data := _encode(message)) <= MESSAGE_BYTES or len(entries) <= 1:
                break
            del entries[len(entries) // 2 :]
        if not channel.sent:
            channel.sent_at = now_ms()
        channel.sent += len(entries)
        channel.after = entries[-1][0].ticket if entries else channel.after
        channel.has_news = False
        return message, data

    def _order_for(self, task_id: str, task: OpenTask) -> Assignment:
        request, state = task.request, self._state
        route = state.registry.routes.get(request.route) or Route(request.route)
        message_id = _as_uuid(f"{task.digest[:28]}{task.attempt:04x}")
        context_id, continues = message_id, None
        if request.conversation:
            conversation = state.conversations[request.conversation]
            context_id = _as_uuid(request.conversation)
            if conversation.agent == task.agent:
                context_id, continues = conversation.context_id or context_id, conversation.question
        body, trace = _inline(self._contents.drop(task.sequence))
        return Assignment(
            task.ticket,
            task_id,
            task.attempt,
            request.route,
            task.agent or "",
            task.sequence,
            task.received_at,
            task.started_at,
            task.started_at + route.max_wait_ms,
            message_id,
            context_id,
            request.deadline,
            continues,
            task.accepted,
            task.in_doubt,
            body,
            trace,
            identity_of(state.public_key),
        )


def _inline(message: Stored | None) -> tuple[msgspec.Raw, dict[str, str]]:
    # A leading brace rules out a byte-order mark, which is not JSON.
    if message is None or len(message.data) > _INLINE_BYTES or not message.data.startswith(b"{"):
        return _NO_BODY, {}
    return msgspec.Raw(message.data), carried(message.headers)


def _as_uuid(digits: str) -> str:
    """Some agents insist on this form for their ids."""
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:32]}"

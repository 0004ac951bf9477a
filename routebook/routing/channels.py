"""The leader's side of the dispatch protocol, with no I/O.

It decides what to send to each dispatcher, and how to answer its heartbeats. The coordinator and
the simulation both run it.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice

import msgspec

from routebook.routing.children import follows_a_siblings_question
from routebook.routing.conversations import turns_to_hand_off
from routebook.routing.inputs import NoResponders
from routebook.routing.machine import Machine
from routebook.schemas import events
from routebook.schemas.agents import Endpoint
from routebook.schemas.dispatch import Assignment, Assignments, Heartbeat, Lease
from routebook.schemas.headers import identity_of
from routebook.schemas.limits import MESSAGE_BYTES
from routebook.schemas.rules import Route

AfterCommit = Callable[[], None]
# From a task's sequence to its body and carried headers, or to `NO_BODY`.
Inliner = Callable[[int], tuple[msgspec.Raw, dict[str, str]]]

NO_BODY: tuple[msgspec.Raw, dict[str, str]] = msgspec.Raw(b"null"), {}

_ASSIGNMENTS_PER_MESSAGE = 48
_RESEND_MS = 500

_encode = msgspec.json.Encoder().encode


@dataclass
class _Channel:
    """What one dispatcher has not acknowledged yet."""

    unacknowledged: deque[tuple[Assignment, Endpoint]] = field(default_factory=deque)
    sent: int = 0  # how many of those have been sent
    after: int = 0  # the last ticket sent
    sent_at: int = 0  # when the oldest was sent, or a later time at which there was progress
    sent_once: int = 0  # tickets above this have been sent at most once, and by this leader
    returning: int = 0  # NoResponders on their way into the log; nothing is sent meanwhile
    cancel: dict[int, str] = field(default_factory=dict)  # ticket: task
    recall: dict[int, str] = field(default_factory=dict)
    has_stops_to_send: bool = False  # `cancel` or `recall` has grown


class Channels:
    """Queues each dispatcher's assignments, cancels and recalls, until it acknowledges them."""

    def __init__(self, machine: Machine, inline: Inliner = lambda _: NO_BODY) -> None:
        self._state, self._lifecycle, self._inline = machine.state, machine.lifecycle, inline
        self._channels: defaultdict[str, _Channel] = defaultdict(_Channel)

    def resume(self) -> None:
        """After a takeover, resend every assignment in flight. A dispatcher skips what it has."""
        held = [(task.ticket, name) for name, task in self._state.tasks.items() if task.holder]
        for _, task_id in sorted(held):
            self._assign(task_id)()
        for channel in self._channels.values():
            channel.sent_once = self._state.tickets
        self._recall()()

    def effect_of(self, event: events.Event) -> AfterCommit | None:
        """Return what to call once this event, which was just folded, is committed."""
        match event:
            case events.Dispatched():
                return self._assign(event.task)
            case events.CancelRequested():
                return self._cancel(event.task)
            case events.Revised() | events.AgentPaused() | events.AgentWentDown(cause=str()):
                return self._recall()
            case events.DispatcherLeft(dispatcher=dispatcher):
                return lambda: self._forget(dispatcher)
            case _:
                return None

    def messages(self) -> Iterator[tuple[str, Assignments, bytes]]:
        """Yield each message that is due, with its dispatcher. It then counts as sent."""
        for dispatcher, channel in list(self._channels.items()):
            while not channel.returning and (
                channel.sent < len(channel.unacknowledged) or channel.has_stops_to_send
            ):
                yield dispatcher, *self._next_message(channel)

    def undelivered(
        self, dispatcher: str, message: Assignments
    ) -> tuple[NoResponders, AfterCommit] | None:
        """Return the input that takes back the attempts of a message that no dispatcher received.

        Without this, whatever is sent to a dispatcher that was just killed would be in doubt.
        """
        if not (channel := self._channels.get(dispatcher)):
            return None
        unseen = {a.ticket: a.task_id for a in message.assignments if a.ticket > channel.sent_once}
        channel.returning += 1

        def drop() -> None:
            waiting = channel.unacknowledged
            channel.unacknowledged = deque(e for e in waiting if e[0].ticket not in unseen)
            channel.sent -= len(waiting) - len(channel.unacknowledged)
            channel.returning -= 1

        return NoResponders(dispatcher, list(unseen.items())), drop

    @staticmethod
    def answer_awaits_commit(heartbeat: Heartbeat) -> bool:
        """Whether the reply must wait for a commit.

        A plain renewal does not, so that a slow disk cannot make a lease lapse.
        """
        return bool(heartbeat.reports) or heartbeat.phase != "working"

    def answer(self, heartbeat: Heartbeat) -> tuple[Lease, bool]:
        """Return the lease, and whether the leader must first confirm that it still leads.

        An unknown dispatcher may work for our successor, and our answer would drop its reports.
        """
        state = self._state
        if heartbeat.dispatcher in state.dispatchers and heartbeat.seen <= state.tickets:
            channel = self._channels[heartbeat.dispatcher]
            self._acknowledge(channel, heartbeat.seen)
            cancel, recall = self._still_held(channel.cancel), self._still_held(channel.recall)
            return Lease(True, cancel, recall), False
        return Lease(granted=False), heartbeat.phase != "gone" or heartbeat.seen > state.tickets

    def _assign(self, task_id: str) -> AfterCommit:
        """Build the task's assignment under the current revision, and return what queues it."""
        task = self._state.tasks[task_id]
        agent = self._state.registry.agents.get(task.agent or "")
        # If the agent has since been removed, only the attempt's holder knew its address.
        endpoint = agent.endpoint if agent else Endpoint("")
        assignment, holder = self._assignment_for(task_id), task.holder or ""
        cancel = self._cancel(task_id) if task.cancel_requested else None

        def queue() -> None:
            self._channels[holder].unacknowledged.append((assignment, endpoint))
            if cancel:
                cancel()

        return queue

    def _cancel(self, task_id: str) -> AfterCommit | None:
        task = self._state.tasks[task_id]
        holder, ticket = task.holder, task.ticket
        if holder is None:
            return None

        def queue() -> None:
            self._channels[holder].cancel[ticket] = task_id
            self._channels[holder].has_stops_to_send = True

        return queue

    def _recall(self) -> AfterCommit:
        """Recall the unsent attempts that a pause, an outage or a change of trust now forbids."""
        tasks, recalled = self._state.tasks, self._lifecycle.attempts_to_recall()
        held = [(tasks[name].holder or "", tasks[name].ticket, name) for name in recalled]

        def queue() -> None:
            for holder, ticket, task_id in held:
                self._channels[holder].recall[ticket] = task_id
                self._channels[holder].has_stops_to_send = True

        return queue

    def _forget(self, dispatcher: str) -> None:
        self._channels.pop(dispatcher, None)

    def _acknowledge(self, channel: _Channel, seen: int) -> None:
        waiting, now = channel.unacknowledged, self._lifecycle.monotonic
        while waiting and waiting[0][0].ticket <= seen:
            waiting.popleft()
            channel.sent, channel.sent_at = max(0, channel.sent - 1), now
        if not channel.sent and not channel.returning:
            channel.after = seen
        elif not channel.returning and now - channel.sent_at > _RESEND_MS:
            channel.sent_once = max(channel.sent_once, channel.after)
            channel.sent, channel.after = 0, seen

    def _still_held(self, tickets: dict[int, str]) -> list[int]:
        """Drop the tickets that are no longer held, and return the rest."""
        for ticket, task_id in list(tickets.items()):
            task = self._state.tasks.get(task_id)
            if not (task and task.holder and task.ticket == ticket):
                del tickets[ticket]
        return list(tickets)

    def _next_message(self, channel: _Channel) -> tuple[Assignments, bytes]:
        waiting = channel.unacknowledged
        # Counted from the right, since the unsent are few and the unacknowledged may be many.
        unsent = list(islice(reversed(waiting), len(waiting) - channel.sent))
        entries = unsent[: -_ASSIGNMENTS_PER_MESSAGE - 1 : -1]
        held = self._still_held(channel.cancel), self._still_held(channel.recall)
        while True:
            endpoints = {assignment.agent: endpoint for assignment, endpoint in entries}
            message = Assignments(channel.after, [entry[0] for entry in entries], endpoints, *held)
            if len(data := _encode(message)) <= MESSAGE_BYTES or len(entries) <= 1:
                break
            del entries[len(entries) // 2 :]
        if not channel.sent:
            channel.sent_at = self._lifecycle.monotonic
        channel.sent += len(entries)
        channel.after = entries[-1][0].ticket if entries else channel.after
        channel.has_stops_to_send = False
        return message, data

    def _assignment_for(self, task_id: str) -> Assignment:
        state = self._state
        task = state.tasks[task_id]
        request = task.request
        route = state.registry.routes.get(request.route) or Route(request.route)
        message_id = _as_uuid(f"{task.digest[:28]}{task.attempt % 2**16:04x}")
        context_id, continues, after_sign_in = message_id, None, False
        if request.conversation:
            conversation = state.conversations[request.conversation]
            remote = conversation.remote_of(task.agent)
            context_id = remote.context_id or _as_uuid(request.conversation)
            continues = None if follows_a_siblings_question(state, task) else remote.task_id or None
            after_sign_in = conversation.awaits_sign_in and conversation.agent == task.agent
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
            *self._inline(task.sequence),
            identity_of(state.public_key),
            self._lifecycle.running_ms(task_id),
            task.first_holder,
            after_sign_in,
            parent=task.parent,
            handoff=turns_to_hand_off(state, task) if request.conversation else (),
        )


def _as_uuid(digits: str) -> str:
    """Format 32 hex digits as a UUID, which some agents require for ids."""
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:32]}"

"""Sends assignments to dispatchers and answers their heartbeats. `Channels` decides what to say."""

import asyncio
from contextlib import suppress
from functools import partial

import msgspec
from nats.aio.msg import Msg

from routebook.broker.bus import NoRespondersError, retry_forever
from routebook.broker.requests import respond
from routebook.routing.channels import NO_BODY, Channels
from routebook.schemas.dispatch import Assignments, Heartbeat
from routebook.schemas.errors import Unreachable
from routebook.schemas.events import Event
from routebook.schemas.headers import carried
from routebook.schemas.limits import KIB
from routebook.services.coordinator.contents import Contents
from routebook.services.coordinator.leader import Leader
from routebook.services.coordinator.log_writer import Effect

_INLINE_BYTES = 8 * KIB

_decode_heartbeat = msgspec.json.Decoder(Heartbeat).decode


class AssignmentSender:
    def __init__(self, leader: Leader, contents: Contents, group: asyncio.TaskGroup) -> None:
        self._leader, self._contents, self._group = leader, contents, group
        self._channels = Channels(leader.machine, self._inline)
        self._due = asyncio.Event()
        self._undelivered: asyncio.Queue[tuple[str, Assignments]] = asyncio.Queue()

    def resume(self) -> None:
        self._channels.resume()
        self._due.set()

    def effect_of(self, event: Event) -> Effect | None:
        if not (queue := self._channels.effect_of(event)):
            return None

        def send(_: int) -> None:
            queue()
            self._due.set()

        return send

    async def run(self) -> None:
        bus = self._leader.bus
        self._group.create_task(self._watch_undelivered())
        while True:
            await self._due.wait()
            self._due.clear()
            for dispatcher, message, data in self._channels.messages():
                with suppress(Unreachable):  # the next heartbeat shows what was lost
                    reply = await bus.send(bus.names.assignments(dispatcher), data)
                    reply.add_done_callback(partial(self._on_reply, dispatcher, message))

    async def on_heartbeat(self, message: Msg) -> None:
        try:
            heartbeat = _decode_heartbeat(message.data)
        except (ValueError, RecursionError):
            return
        self._leader.submit(heartbeat)
        answering = self._answer(heartbeat, message.reply)
        try:
            self._group.create_task(answering)
        except RuntimeError:  # the term is ending, and the dispatcher will ask again
            answering.close()

    async def _answer(self, heartbeat: Heartbeat, reply: str) -> None:
        if self._channels.answer_awaits_commit(heartbeat):
            await self._leader.committed()
        lease, must_confirm = self._channels.answer(heartbeat)
        self._due.set()
        if must_confirm:
            await retry_forever(self._leader.log.confirm_leading)
        await respond(self._leader.bus, reply, lease)

    def _on_reply(self, dispatcher: str, message: Assignments, reply: asyncio.Future[Msg]) -> None:
        """Note assignments that reached no dispatcher. A dispatcher itself never replies."""
        if isinstance(reply.exception(), NoRespondersError):
            self._undelivered.put_nowait((dispatcher, message))

    async def _watch_undelivered(self) -> None:
        while True:
            self._group.create_task(self._take_back(*await self._undelivered.get()))

    async def _take_back(self, dispatcher: str, message: Assignments) -> None:
        if found := self._channels.undelivered(dispatcher, message):
            no_responders, after_commit = found
            self._leader.submit(no_responders)
            await self._leader.committed()
            after_commit()
            self._due.set()

    def _inline(self, sequence: int) -> tuple[msgspec.Raw, dict[str, str]]:
        message = self._contents.drop(sequence)
        # A leading brace rules out a byte-order mark, which is not JSON.
        if message and len(message.data) <= _INLINE_BYTES and message.data.startswith(b"{"):
            return msgspec.Raw(message.data), carried(message.headers)
        return NO_BODY

"""Streams a turn: the agent's progress as it comes, then whatever of the Result that lacked."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, suppress

import msgspec
from a2a.server.events import Event
from nats.aio.msg import Msg

from routebook.agents.shapes import Json
from routebook.broker.bus import Bus
from routebook.client.asynchronous import Client
from routebook.schemas.free_json import float_or_decimal
from routebook.schemas.limits import MIB
from routebook.schemas.messages import Progress
from routebook.services.web.gateway.turns import Erased, Turn
from routebook.services.web.gateway.views import View, artifacts_of

_BEHIND_BYTES = 8 * MIB

_decode_progress = msgspec.json.Decoder(Progress, float_hook=float_or_decimal).decode


async def finish(client: Client, turn: Turn) -> None:
    """Waits for the turn's Result, and puts it in the turn."""
    turn.result = turn.result or await client.result(turn.id)
    if turn.result.status == "erased":
        raise Erased


class Relay:
    def __init__(self, bus: Bus, client: Client) -> None:
        self._bus, self._client = bus, client
        self._heard: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._behind_bytes = 0
        self._overrun = False
        self._sent: dict[str, Json] = {}  # the artifacts, as the caller now has them

    def listening(self, turn_id: str) -> AbstractAsyncContextManager[None]:
        return self._bus.listening(self._bus.names.progress(turn_id), self._hear)

    async def events(self, view: View, turns: list[Turn]) -> AsyncIterator[Event]:
        yield view.task(turns)
        if (turn := turns[-1]).result:
            return
        self._sent = {
            name: artifact | {"parts": list(artifact.get("parts", ()))}
            for name, artifact in artifacts_of(turns).items()
        }
        ending = asyncio.create_task(finish(self._client, turn))
        ending.add_done_callback(lambda _: self._heard.put_nowait(None))
        try:
            while (data := await self._heard.get()) is not None:
                self._behind_bytes -= len(data)
                with suppress(msgspec.DecodeError):
                    if event := self._event(view, _decode_progress(data)):
                        yield event
            await ending
        finally:
            ending.cancel()
        for event in self._rest(view, turns):
            yield event
        yield view.ending(turn)

    async def _hear(self, message: Msg) -> None:
        """A caller that falls far behind hears no more, and gets the answer whole at the end."""
        self._overrun |= self._behind_bytes > _BEHIND_BYTES
        if not self._overrun:
            self._behind_bytes += len(message.data)
            self._heard.put_nowait(message.data)

    def _event(self, view: View, progress: Progress) -> Event | None:
        parts = progress.parts or ([{"text": progress.text}] if progress.text else [])
        if progress.kind == "status":
            return view.working(parts, secrets.token_hex(12))
        if not (name := progress.artifact_id) or not parts:
            return None
        head = {"artifactId": name} | ({"name": n} if (n := progress.artifact_name) else {})
        if append := progress.append and name in self._sent:
            self._sent[name] |= head
            self._sent[name]["parts"] += parts
        else:
            self._sent[name] = head | {"parts": list(parts)}
        return view.chunk(head | {"parts": parts}, append=append, last=False)

    def _rest(self, view: View, turns: list[Turn]) -> Iterator[Event]:
        """Progress is not acknowledged, so some may have been lost. The Result is the truth."""
        for name, artifact in artifacts_of(turns).items():
            sent, parts = self._sent.get(name), artifact.get("parts", [])
            count = len(sent["parts"]) if sent else 0
            if sent != artifact | {"parts": parts[:count]}:
                yield view.chunk(artifact, append=False, last=True)
            elif parts[count:]:
                yield view.chunk(artifact | {"parts": parts[count:]}, append=True, last=True)

"""Streams a turn: the agent's progress as it comes, then any part of the Result that was missed."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, suppress

import msgspec
from a2a.server.events import Event
from nats.aio.msg import Msg

from routebook.agents.shapes import Json
from routebook.schemas.free_json import float_or_decimal
from routebook.schemas.limits import MIB
from routebook.schemas.messages import Progress
from routebook.services.web.callers import Caller
from routebook.services.web.gateway.turns import GatewayTurn, wait_for_result
from routebook.services.web.gateway.views import View, artifacts_of

_BEHIND_BYTES = 8 * MIB

_decode_progress = msgspec.json.Decoder(Progress, float_hook=float_or_decimal).decode


class Relay:
    def __init__(self, caller: Caller, view: View) -> None:
        self._caller, self._view = caller, view
        self._received: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._behind_bytes = 0
        self._overrun = False
        self._sent: dict[str, Json] = {}  # the artifacts, as the caller now has them

    def listening(self, turn_id: str) -> AbstractAsyncContextManager[object]:
        bus = self._caller.own_bus
        return bus.listening(bus.names.progress(turn_id), self._receive)

    async def updates(self, turns: list[GatewayTurn]) -> AsyncIterator[Event]:
        """Yield the last turn's progress, and then its final status."""
        turn = turns[-1]
        self._sent = {
            name: artifact | {"parts": list(artifact.get("parts", ()))}
            for name, artifact in artifacts_of(turns).items()
        }
        finished = asyncio.create_task(wait_for_result(self._caller, turn))
        finished.add_done_callback(lambda _: self._received.put_nowait(None))
        try:
            while (data := await self._received.get()) is not None:
                self._behind_bytes -= len(data)
                with suppress(msgspec.DecodeError):
                    if event := self._event(_decode_progress(data), turn.artifact_prefix):
                        yield event
            await finished
        finally:
            finished.cancel()
        for event in self._missed_chunks(turns):
            yield event
        yield self._view.final_status(turn)

    async def _receive(self, message: Msg) -> None:
        """Queue the progress. A caller that falls far behind gets the rest at the end instead."""
        self._overrun |= self._behind_bytes > _BEHIND_BYTES
        if not self._overrun:
            self._behind_bytes += len(message.data)
            self._received.put_nowait(message.data)

    def _event(self, progress: Progress, artifact_prefix: str) -> Event | None:
        parts = progress.parts or ([{"text": progress.text}] if progress.text else [])
        if progress.kind == "status":
            return self._view.working(parts, secrets.token_hex(12))
        if not progress.artifact_id or not parts:
            return None
        name = artifact_prefix + progress.artifact_id
        head = {"artifactId": name} | ({"name": n} if (n := progress.artifact_name) else {})
        if append := progress.append and name in self._sent:
            self._sent[name] |= head
            self._sent[name]["parts"] += parts
        else:
            self._sent[name] = head | {"parts": list(parts)}
        return self._view.chunk(head | {"parts": parts}, append=append, last=False)

    def _missed_chunks(self, turns: list[GatewayTurn]) -> Iterator[Event]:
        """Yield what the Result has and the caller lacks, since progress can be lost."""
        for name, artifact in artifacts_of(turns).items():
            sent, parts = self._sent.get(name), artifact.get("parts", [])
            count = len(sent["parts"]) if sent else 0
            if sent != artifact | {"parts": parts[:count]}:
                yield self._view.chunk(artifact, append=False, last=True)
            elif parts[count:]:
                yield self._view.chunk(artifact | {"parts": parts[count:]}, append=True, last=True)

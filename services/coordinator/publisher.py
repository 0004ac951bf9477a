"""Publishes Decisions: number n at sequence n of their stream, so each is stored exactly once."""

import asyncio
from collections import deque
from contextlib import aclosing
from itertools import islice

import msgspec

from routebook.broker.bus import Conflict, retry_forever
from routebook.broker.runs import ONE_FLUSH_FROM, store_run
from routebook.routing.decisions import decision_of, note_of
from routebook.routing.fold import fold
from routebook.routing.registry import Registry
from routebook.schemas.errors import DamagedLog, Unreachable
from routebook.schemas.events import Decided
from routebook.services.coordinator.log_writer import Effect, LogWriter
from routebook.store.reader import read_log
from routebook.store.states import nearest_state

_WINDOW = 256
_GATHER_S = 0.04
_OWED_IN_MEMORY = 20_000  # past this they are read from the log again

_encode = msgspec.json.Encoder().encode

_Owed = tuple[Decided, int, Registry]  # with its position, and the revision in force


class DecisionPublisher:
    def __init__(self, log: LogWriter) -> None:
        self._log, self._bus = log, log.bus
        self._owed: deque[_Owed] = deque(maxlen=_OWED_IN_MEMORY)
        self._logged = log.state.decisions
        self._published: int | None = None  # None: ask the stream
        self._takes_batches = False
        self._due = asyncio.Event()
        self._progress = asyncio.Condition()
        self._due.set()

    def publish(self, event: Decided) -> Effect:
        registry = self._log.state.registry

        def owe(position: int) -> None:
            self._owed.append((event, position, registry))
            self._logged = event.number
            self._due.set()

        return owe

    def recheck(self) -> None:
        """Call when the server may have lost some."""
        self._published = None
        self._due.set()

    async def published(self, number: int) -> None:
        async with self._progress:
            await self._progress.wait_for(lambda: (self._published or 0) >= number)

    async def room(self) -> None:
        await self.published(self._logged - _OWED_IN_MEMORY // 2)

    async def run(self) -> None:
        while True:
            await self._due.wait()
            self._due.clear()
            await retry_forever(self._catch_up)

    async def _catch_up(self) -> None:
        try:
            if self._published is None:
                stream = await self._bus.info(self._bus.names.decision_stream)
                self._published = stream["state"]["last_seq"]
                self._takes_batches = stream["config"].get("allow_atomic", False)
            while (done := self._published) is not None:
                async with self._progress:
                    self._progress.notify_all()
                while self._owed and self._owed[0][0].number <= done:
                    self._owed.popleft()
                if done >= self._logged:
                    return
                if self._owed and self._owed[0][0].number == done + 1:
                    await self._send(list(islice(self._owed, _WINDOW)))
                else:
                    await self._send_from_log(done + 1)
        except BaseException:
            self._published = None
            raise

    async def _send(self, owed: list[_Owed]) -> None:
        names, run = self._bus.names, []
        for event, position, registry in owed:
            decision = decision_of(event, position, registry, await self._words(event))
            run.append((names.decisions(event.route), _encode(decision)))
        atomic = self._takes_batches and len(run) >= ONE_FLUSH_FROM
        try:
            await store_run(self._bus, run, owed[0][0].number - 1, atomic=atomic)
        except Conflict:
            raise Unreachable("the decision stream is not where it was thought to be") from None
        if self._published is not None:
            self._published = owed[-1][0].number
        # So many at once mean a rush, in which the next are worth gathering for one flush too.
        if atomic and self._logged - owed[-1][0].number < _WINDOW:
            await asyncio.sleep(_GATHER_S)

    async def _words(self, event: Decided) -> str:
        note = note_of(event.observed)
        stored = await self._bus.get(self._bus.names.note_stream, note.sequence) if note else None
        return stored.data.decode(errors="replace") if stored else ""

    async def _send_from_log(self, first: int) -> None:
        """Publish from Decision `first` on: after a takeover, or if the stream lost its tail."""
        state, chain = await nearest_state(self._bus, lambda snapshot: snapshot.decisions < first)
        last = self._logged
        owed: list[_Owed] = []
        async with aclosing(read_log(self._bus, chain)) as batches:
            async for batch, _ in batches:
                for event in batch.events:
                    fold(state, event)
                    if isinstance(event, Decided) and event.number >= first:
                        owed.append((event, batch.position, state.registry))
                        if len(owed) == _WINDOW or event.number == last:
                            await self._send(owed)
                            owed = []
                        if event.number == last:
                            return
                state.used.clear()
        raise DamagedLog(f"Decision {last} has to be published, and the log does not hold it")

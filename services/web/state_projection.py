"""The coordinator's state as this process knows it, by following the log."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import aclosing

from starlette.routing import BaseRoute

from routebook.broker.bus import Bus, retry_forever
from routebook.routing.fold import fold
from routebook.routing.state import State
from routebook.schemas.clock import now_ms
from routebook.schemas.errors import Unreachable
from routebook.schemas.events import Event
from routebook.store.batches import Chain
from routebook.store.reader import read_log
from routebook.store.states import nearest_state

_CATCH_UP_S = 5.0


class StateProjection:
    routes: Sequence[BaseRoute] = ()

    def __init__(self, bus: Bus) -> None:
        self.state = State()
        # Hears each event logged since this process started, before the event is folded.
        self.on_event: Callable[[State, Event], None] = lambda *_: None
        self._bus, self._chain = bus, Chain()
        self._sequence = 0  # of the last message read, foreign ones included
        self._started_at = now_ms()
        self._advanced = asyncio.Condition()

    async def run(self) -> None:
        self.state, self._chain = await retry_forever(
            lambda: nearest_state(self._bus, lambda snapshot: snapshot.time_ms < self._started_at)
        )
        state, chain = self.state, self._chain
        await self._announce(chain.sequence)
        batches = read_log(self._bus, chain, follow=True, on_foreign=self._announce)
        async with aclosing(batches):
            async for batch, message in batches:
                is_news = message.time_ms >= self._started_at
                for event in batch.events:
                    if is_news:
                        self.on_event(state, event)
                    fold(state, event)
                state.used.clear()  # only a coordinator needs every id that was ever used
                await self._announce(chain.sequence)

    async def current(self) -> State:
        """The state, once it holds all that the log held at this call."""
        end = await self._bus.last_sequence(self._bus.names.log_stream)
        try:
            async with asyncio.timeout(_CATCH_UP_S), self._advanced:
                await self._advanced.wait_for(lambda: self._sequence >= end)
        except TimeoutError:
            raise Unreachable("the log is still being read; try again in a moment") from None
        if not self.state.public_key:
            raise Unreachable("no coordinator has led yet; start one with `routebook up`")
        return self.state

    async def _announce(self, sequence: int) -> None:
        self._sequence = sequence
        async with self._advanced:
            self._advanced.notify_all()

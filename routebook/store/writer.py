"""Appends to the log. The expected last sequence is the only lock in the system."""

from dataclasses import replace

from routebook.broker.bulk import FENCE
from routebook.broker.bus import Bus, Conflict, Stored, retry_forever
from routebook.schemas.errors import RoutebookError, Unreachable
from routebook.store.archive.baseline import ArchivedMeanwhile
from routebook.store.batches import BrokenChain, Chain, encode_batch
from routebook.store.reader import ForeignFilter, warn_of_foreign

_APPEND_TIMEOUT_S = 2.0


class Deposed(RoutebookError):
    """Another coordinator has written to the log."""


class Appender:
    """Appends one leader's batches after `chain`, and after any foreign messages that follow it."""

    def __init__(self, bus: Bus, chain: Chain, writer: str) -> None:
        self._bus, self._chain, self._writer = bus, chain, writer
        self._last_foreign = 0  # a sequence

    @property
    def _end(self) -> int:
        """The sequence at which the log stream is known to end."""
        return max(self._chain.sequence, self._last_foreign)

    async def append(self, events: list[bytes]) -> None:
        """Return once the batch is committed. Raises `Deposed` if it never can be."""
        bus, chain = self._bus, self._chain
        data = encode_batch(chain.position + 1, chain.head, self._writer, events)

        # An append that timed out may have been stored, so each try sends the same bytes.
        async def attempt() -> int:
            while True:
                end = self._end
                try:
                    fence = {FENCE: str(end)}
                    return await bus.publish(bus.names.log, data, fence, _APPEND_TIMEOUT_S)
                except Conflict:
                    stored = await self._next_batch()
                if stored and stored.data == data:
                    return stored.sequence
                if stored:
                    raise Deposed
                if end == self._end:  # a server that lags; the watchdog notices a shorter log
                    raise Unreachable("the log's last batch cannot be read yet")

        chain.advance(data, await retry_forever(attempt))

    async def check_last_writer(self, end: int) -> None:
        """Raise `Deposed` if another coordinator wrote a message up to the sequence `end`.

        No append of this leader may have been in flight since `end` was read.
        """
        if end > self._end and (stored := await self._next_batch()) and stored.sequence <= end:
            raise Deposed

    async def _next_batch(self) -> Stored | None:
        """Return the stored batch that continues the chain, if there is one."""
        bus, foreign = self._bus, ForeignFilter(self._bus, replace(self._chain))
        try:
            while message := await bus.get(bus.names.log_stream, foreign.sequence + 1, ">"):
                if foreign.is_next(message):
                    return message
                await foreign.skip(message)
                if message.sequence > self._last_foreign:
                    self._last_foreign = message.sequence
                    warn_of_foreign(bus, message)
        except (BrokenChain, ArchivedMeanwhile):
            raise Deposed from None  # reading the log again reports the damage
        return None


async def append(bus: Bus, chain: Chain, writer: str, events: list[bytes]) -> None:
    """Append a single batch. See `Appender.append`."""
    await Appender(bus, chain, writer).append(events)

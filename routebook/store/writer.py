"""Appends to the log. The expected last sequence is the only lock in the system."""

from routebook.broker.bus import Bus, Conflict, retry_forever
from routebook.schemas.errors import RoutebookError, Unreachable
from routebook.store.batches import Chain, encode_batch

_APPEND_TIMEOUT_S = 2.0


class Deposed(RoutebookError):
    """Another coordinator has written to the log."""


async def append(bus: Bus, chain: Chain, writer: str, events: list[bytes]) -> None:
    """Returns once the batch is committed, and raises `Deposed` if it never can be."""
    position = chain.position + 1
    data = encode_batch(position, chain.head, writer, events)
    fence = {"Nats-Expected-Last-Sequence": str(chain.position)}

    # An append that timed out often lands, so each try sends the same bytes.
    async def attempt() -> None:
        try:
            await bus.publish(bus.names.log, data, fence, _APPEND_TIMEOUT_S)
        except Conflict:
            stored = await bus.get(bus.names.log_stream, position)
            if stored is None:  # a server that lags; the watchdog notices a log that has shrunk
                raise Unreachable("the log's last batch cannot be read yet") from None
            if stored.data != data:
                raise Deposed from None

    await retry_forever(attempt)
    chain.advance(data)

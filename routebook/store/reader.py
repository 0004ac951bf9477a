"""The one reader of the live log. It checks the chain, and skips and reports foreign messages.

Any client that may publish to the log's subject can leave a message there. `ForeignFilter` tells
such a message from damage, which is never skipped. docs/log-format.md states its rules.
"""

import logging
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import replace

import msgspec

from routebook.broker import consumer
from routebook.broker.bulk import FENCE
from routebook.broker.bus import Bus, Stored
from routebook.schemas.events import Batch
from routebook.store.archive.baseline import ArchivedMeanwhile, read_mark
from routebook.store.batches import BrokenChain, Chain, batch_start, hash_of

_REMEMBERED = 64  # how many consecutive foreign messages are kept

logger = logging.getLogger("routebook")


class _EventHead(msgspec.Struct):
    type: str = ""
    position: int = 0


class _ChainLink(msgspec.Struct):
    """The fields that place a batch of any format in its chain."""

    position: int
    previous: str
    writer: str = ""
    events: msgspec.Raw = msgspec.Raw(b"[]")

    def signs(self, position: int) -> bool:
        """Whether the batch holds a signature of `position`, or of a later one."""
        try:
            events = msgspec.json.decode(self.events, type=list[_EventHead])
        except (ValueError, RecursionError):
            return False
        return any(each.type == "Signed" and each.position >= position for each in events)


def _link_of(data: bytes) -> _ChainLink | None:
    try:
        return msgspec.json.decode(data, type=_ChainLink)
    except (ValueError, RecursionError):
        return None


class ForeignFilter:
    """Tells batches from foreign messages and from damage. The caller advances `chain`."""

    def __init__(self, bus: Bus, chain: Chain) -> None:
        self._bus, self._chain = bus, chain
        self.skipped: deque[Stored] = deque(maxlen=_REMEMBERED)  # since the last batch
        # Skipped batches that claim a later position: the `previous` of each, by its hash.
        self._ahead: dict[str, str] = {}
        self._behind = ""  # the hash of the last skipped batch that cannot be one of this log

    @property
    def sequence(self) -> int:
        """The sequence of the last message that was judged."""
        return max(self._chain.sequence, self.skipped[-1].sequence if self.skipped else 0)

    def is_next(self, message: Stored) -> bool:
        """Whether the message is the next batch. Raises `BrokenChain` if it came out of order."""
        position, head = self._chain.position + 1, self._chain.head
        if not message.data.startswith(batch_start(position, head)):
            link = _link_of(message.data)
            if not link or (link.position, link.previous) != (position, head):
                return False
        if self._ahead and hash_of(message.data) in self._ahead.values():
            raise BrokenChain(position)
        self.skipped.clear()
        self._ahead.clear()
        return True

    async def skip(self, message: Stored) -> None:
        """Pass over a message that is not the next batch. Raises `BrokenChain` if it is damage."""
        follows_gap = message.sequence > self.sequence + 1
        if follows_gap and (await read_mark(self._bus)).sequence > self._chain.sequence:
            raise ArchivedMeanwhile
        if link := _link_of(message.data):
            if link.position <= self._chain.position or link.previous == self._behind != "":
                self._behind = hash_of(message.data)
            elif await self._belongs_to_log(link):
                raise BrokenChain(self._chain.position + 1)
            else:
                self._ahead[hash_of(message.data)] = link.previous
        is_append = FENCE in (message.headers or ()) and message.data.startswith(b'{"position":')
        if is_append or follows_gap:
            raise BrokenChain(self._chain.position + 1)
        self.skipped.append(message)

    async def _belongs_to_log(self, link: _ChainLink) -> bool:
        """Whether a batch that does not continue the chain shows that the log once went on."""
        if link.previous in self._ahead:
            return True
        if not (self._chain.position and link.signs(self._chain.position)):
            return False
        last = await self._bus.get(self._bus.names.log_stream, self._chain.sequence)
        last_link = _link_of(last.data) if last else None
        return last_link is not None and last_link.writer == link.writer


def warn_of_foreign(bus: Bus, message: Stored) -> None:
    logger.warning(
        "skipped message %d of %s: it is not a batch of the log; another client publishes to %s",
        message.sequence,
        bus.names.log_stream,
        bus.names.log,
    )


async def read_log(
    bus: Bus,
    chain: Chain,
    *,
    follow: bool = False,
    on_foreign: Callable[[int], Awaitable[None]] | None = None,
) -> AsyncGenerator[tuple[Batch, Stored], None]:
    """Yield each batch after `chain`, with its message. `chain` stands at the batch last yielded.

    It stops where the log ended at the call; with `follow`, it goes on for ever. Close it with
    `contextlib.aclosing`. Raises `DamagedLog`, also for a batch that a newer Routebook wrote.
    `on_foreign` gets the sequence of each skipped message.
    """
    foreign, read = ForeignFilter(bus, chain), consumer.follow if follow else consumer.scan
    async with aclosing(read(bus, bus.names.log_stream, chain.sequence)) as pages:
        async for page in pages:
            for message in page:
                if foreign.is_next(message):
                    yield chain.read(message.data, message.sequence), message
                else:
                    await foreign.skip(message)
                    if len(foreign.skipped) < _REMEMBERED:  # a flood is not reported in full
                        warn_of_foreign(bus, message)
                    if on_foreign:
                        await on_foreign(message.sequence)


async def read_past_damage(
    bus: Bus, start: Chain, on_foreign: Callable[[int], None]
) -> AsyncGenerator[list[Stored], None]:
    """Yield the undecoded batches after `start`, and from the first damage on, every message.

    This is for an audit, which names the damage itself. `on_foreign` gets each skipped sequence.
    """
    chain, is_broken = replace(start), False
    foreign = ForeignFilter(bus, chain)
    unconfirmed: list[int] = []  # skipped, unless a later message shows them to be damage
    async with aclosing(consumer.scan(bus, bus.names.log_stream, chain.sequence)) as pages:
        async for page in pages:
            batches: list[Stored] = []
            for message in page:
                try:
                    if is_broken:
                        batches.append(message)
                    elif foreign.is_next(message):
                        chain.advance(message.data, message.sequence)
                        batches.append(message)
                        while unconfirmed:
                            on_foreign(unconfirmed.pop())
                    else:
                        await foreign.skip(message)
                        unconfirmed.append(message.sequence)
                except BrokenChain:
                    is_broken, unconfirmed = True, []
                    batches += (*foreign.skipped, message)
            yield batches
    for sequence in unconfirmed:
        on_foreign(sequence)

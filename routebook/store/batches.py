"""The hash chain: a batch's bytes, its hash, and the check that it follows the one before."""

import hashlib
from dataclasses import dataclass, field

from routebook.schemas import upgrades
from routebook.schemas.errors import DamagedLog
from routebook.schemas.events import LOG_FORMAT, Batch


class BrokenChain(DamagedLog):
    """A batch was altered, moved or lost."""

    def __init__(self, position: int) -> None:
        super().__init__(
            f"position {position} of the log does not follow from the one before; "
            "run `routebook verify`"
        )


def hash_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def batch_start(position: int, previous: str) -> bytes:
    """Return the first bytes of a batch, which link it to the one before."""
    return f'{{"position":{position},"previous":"{previous}",'.encode()


def encode_batch(position: int, previous: str, writer: str, events: list[bytes]) -> bytes:
    fields = f'"writer":"{writer}","format":{LOG_FORMAT},"events":['.encode()
    return b"".join((batch_start(position, previous), fields, b",".join(events), b"]}"))


def decode_batch(position: int, data: bytes) -> Batch:
    """Return the batch with its events in today's shape. `position` is for the error message."""
    try:
        return upgrades.decode_batch(data)
    except ValueError as error:
        raise DamagedLog(
            f"position {position} of the log cannot be read ({error}); "
            "if a newer Routebook wrote it, upgrade Routebook, and otherwise run `routebook verify`"
        ) from None


@dataclass
class Chain:
    """How far the log has been read or written."""

    position: int = 0  # of the last batch
    head: str = ""  # the hash of that batch
    sequence: int = 0  # its place in the log stream; foreign messages put this ahead of `position`
    data: bytes = field(default=b"", compare=False, repr=False)  # its bytes, after `advance`

    def advance(self, data: bytes, sequence: int | None = None) -> None:
        self.position += 1
        self.head, self.data = hash_of(data), data
        self.sequence = sequence or self.sequence + 1

    def read(self, data: bytes, sequence: int | None = None) -> Batch:
        """Decode the next batch, check that it continues the chain, and advance past it."""
        batch = decode_batch(self.position + 1, data)
        if batch.position != self.position + 1 or batch.previous != self.head:
            raise BrokenChain(self.position + 1)
        self.advance(data, sequence)
        return batch

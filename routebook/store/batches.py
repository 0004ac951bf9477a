"""The hash chain: a batch's bytes, its hash, and the check that it follows the one before."""

import hashlib

from routebook.schemas import upgrades
from routebook.schemas.errors import DamagedLog
from routebook.schemas.events import LOG_FORMAT, Batch


def hash_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def encode_batch(position: int, previous: str, writer: str, events: list[bytes]) -> bytes:
    head = f'{{"position":{position},"previous":"{previous}","writer":"{writer}",'
    head += f'"format":{LOG_FORMAT},"events":['
    return b"".join((head.encode(), b",".join(events), b"]}"))


def decode_batch(position: int, data: bytes) -> Batch:
    try:
        return upgrades.decode_batch(data)
    except ValueError as error:
        raise DamagedLog(
            f"position {position} of the log cannot be read ({error}); "
            "if a newer Routebook wrote it, upgrade Routebook, and otherwise run `routebook verify`"
        ) from None


class Chain:
    """How far the log has been read or written, and the hash of its last batch."""

    def __init__(self, position: int = 0, head: str = "") -> None:
        self.position, self.head = position, head

    def advance(self, data: bytes) -> None:
        self.position += 1
        self.head = hash_of(data)

    def read(self, data: bytes) -> Batch:
        """Decodes the next batch, checks that it belongs here, and advances."""
        batch = decode_batch(self.position + 1, data)
        if batch.position != self.position + 1 or batch.previous != self.head:
            raise DamagedLog(
                f"position {self.position + 1} of the log does not follow from the one before; "
                "run `routebook verify`"
            )
        self.advance(data)
        return batch

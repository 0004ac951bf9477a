"""Objects in the NATS object store's format, which any NATS client reads.

nats-py's implementation is not used: its reads take quadratic time, and it names chunks at random,
so an erasure could not find the chunks of an interrupted upload. Here a chunk's subject holds its
object's name.
"""

import base64
import hashlib
import secrets
from contextlib import aclosing, suppress

import msgspec

from routebook.broker.bus import Bus
from routebook.broker.consumer import scan
from routebook.broker.streams import object_stream
from routebook.schemas.errors import DamagedLog
from routebook.schemas.limits import KIB

_CHUNK_BYTES = 512 * KIB


class ObjectInfo(msgspec.Struct):
    name: str
    bucket: str
    nuid: str
    size: int
    chunks: int
    digest: str
    mtime: str = "0001-01-01T00:00:00Z"  # clients take the message's own time
    options: dict[str, int] = msgspec.field(
        default_factory=lambda: {"max_chunk_size": _CHUNK_BYTES}
    )


def chunk_subject(bucket: str, name: str) -> str:
    return f"$O.{bucket}.C.{name}"


def info_subject(bucket: str, name: str) -> str:
    return f"$O.{bucket}.M.{base64.urlsafe_b64encode(name.encode()).decode()}"


def _digest(data: bytes) -> str:
    return "SHA-256=" + base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode()


async def put_object(bus: Bus, bucket: str, prefix: str, data: bytes) -> str:
    """Store `data` under a new name that starts with `prefix` and a dot, and return the name."""
    name = f"{prefix}.{secrets.token_hex(6)}"
    starts = range(0, len(data), _CHUNK_BYTES)
    for start in starts:
        await bus.publish(chunk_subject(bucket, name), data[start : start + _CHUNK_BYTES])
    info = ObjectInfo(name, bucket, name, len(data), len(starts), _digest(data))
    await bus.publish(info_subject(bucket, name), msgspec.json.encode(info))
    return name


async def get_object(bus: Bus, bucket: str, name: str) -> bytes | None:
    """Return an object's data, or None if there is no such object.

    An object is written once, so any later message on its subjects is ignored.
    """
    stream = object_stream(bucket)
    if not (stored := await bus.get(stream, 1, next_on=info_subject(bucket, name))):
        return None
    try:
        info, sequence = msgspec.json.decode(stored.data, type=ObjectInfo), 0
    except (ValueError, RecursionError):
        return None
    chunks: list[bytes] = []
    while len(chunks) < info.chunks and (
        chunk := await bus.get(stream, sequence + 1, chunk_subject(bucket, name))
    ):
        chunks.append(chunk.data)
        sequence = chunk.sequence
    if _digest(data := b"".join(chunks)) != info.digest:
        raise DamagedLog(f"the object {name} in {bucket} does not match its digest")
    return data


async def latest_object_bytes(bus: Bus, bucket: str) -> int:
    """Return the size of the object that was stored last, or 0."""
    with suppress(ValueError, RecursionError):
        if stored := await bus.get(object_stream(bucket), f"$O.{bucket}.M.>"):
            return msgspec.json.decode(stored.data, type=ObjectInfo).size
    return 0


async def list_objects(bus: Bus, bucket: str) -> list[str]:
    async with aclosing(scan(bus, object_stream(bucket), subject=f"$O.{bucket}.M.>")) as pages:
        encoded = [info.subject.rpartition(".")[2] async for page in pages for info in page]
    names = []
    for name in encoded:
        with suppress(ValueError):
            names.append(base64.urlsafe_b64decode(name).decode())
    return names

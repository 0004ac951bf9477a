"""A request or reply that is larger than one NATS message travels as several parts.

Each part has the header `Routebook-Part: <number>/<count>`.
"""

from nats.aio.msg import Msg

from routebook.schemas.errors import InvalidInput
from routebook.schemas.limits import MESSAGE_BYTES, REQUEST_BYTES

PART = "Routebook-Part"
_UNFINISHED_BODIES = 8

Part = tuple[bytes, dict[str, str]]  # its data and its headers


def split(body: bytes) -> list[Part]:
    if len(body) <= MESSAGE_BYTES:
        return [(body, {})]
    if len(body) > REQUEST_BYTES:
        raise InvalidInput(f"{len(body):,} bytes is over the limit of {REQUEST_BYTES:,}")
    starts = range(0, len(body), MESSAGE_BYTES)
    return [
        (body[start : start + MESSAGE_BYTES], {PART: f"{number}/{len(starts)}"})
        for number, start in enumerate(starts, 1)
    ]


class Assembler:
    """Puts bodies together again. Each is known by a key, such as its reply subject."""

    def __init__(self) -> None:
        self._bodies: dict[str, list[bytes]] = {}

    def add(self, key: str, message: Msg) -> bytes | None:
        """Return the whole body if this is its last part. A body with a gap never completes."""
        if not message.headers or PART not in message.headers:
            return message.data
        number, _, count = message.headers[PART].partition("/")
        parts = [*self._bodies.pop(key, []), message.data]
        if number != str(len(parts)) or sum(map(len, parts)) > REQUEST_BYTES:
            return None
        if number == count:
            return b"".join(parts)
        self._bodies[key] = parts
        if len(self._bodies) > _UNFINISHED_BODIES:
            del self._bodies[next(iter(self._bodies))]
        return None

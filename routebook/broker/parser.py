"""Cuts the bytes from a NATS server into messages, whatever their publishers put in them.

The server stores and passes on any subject and any header block. nats-py's own parser stops reading
for good at one that is not UTF-8, is too short or holds a form feed, and so would each new leader.
"""

import logging
from collections.abc import Callable

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription
from nats.errors import ProtocolError
from nats.protocol.parser import Parser

Receiver = Callable[[Msg], None]

logger = logging.getLogger("routebook")


class TolerantParser(Parser):
    def __init__(self, connection: Client) -> None:
        self._connection = connection
        self._commands = Parser(connection)  # for the lines that only the server writes
        self._receivers: dict[int, Receiver] = {}  # by subscription id
        super().__init__(connection)

    def install(self) -> None:
        """Replace the connection's parser. nats-py has no public API for this."""
        self.buf, self._connection._ps = self._connection._ps.buf, self

    def add_receiver(self, subscription: Subscription, receive: Receiver) -> None:
        """Pass a subscription's messages straight to `receive`, which is cheaper than its queue."""
        self._receivers[subscription._id] = receive

    def remove_receiver(self, subscription: Subscription) -> None:
        del self._receivers[subscription._id]

    async def parse(self, data: bytes = b"") -> None:
        self.buf += data
        while (line_end := (buffer := self.buf).find(b"\r\n")) >= 0:
            line, start = bytes(buffer[:line_end]), line_end + 2
            if not line.startswith((b"MSG ", b"HMSG ")):
                del buffer[:start]
                await self._commands.parse(line + b"\r\n")
                continue
            if not line.isascii():
                line = line.decode(errors="replace").encode()
            try:
                verb, subject, sid, *reply, size = filter(None, line.split(b" "))
                number, end = int(sid), start + int(size)
                body = start + int(reply.pop()) if verb == b"HMSG" else start
            except (ValueError, IndexError):
                raise ProtocolError from None
            if len(buffer) < end + 2:
                return
            headers = _readable(bytes(buffer[start:body])) if body > start else b""
            payload = bytes(buffer[body:end])
            del buffer[: end + 2]
            reply_to = b"".join(reply)
            if receive := self._receivers.get(number):
                try:
                    names = subject.decode(), reply_to.decode()
                    receive(Msg(self._connection, *names, payload, parse_headers(headers)))
                except Exception as error:  # it would end the connection's reading for good
                    logger.debug("a message was dropped after %s", type(error).__name__)
            else:
                await self._connection._process_msg(number, subject, reply_to, payload, headers)


def parse_headers(block: bytes) -> dict[str, str] | None:
    """Return a header block's fields. A status line becomes `Status` and `Description`."""
    if not block:
        return None
    first, *lines = block.decode(errors="replace").split("\r\n")
    headers = {}
    if status := first.removeprefix("NATS/1.0").strip():
        headers["Status"], _, headers["Description"] = status.partition(" ")
    for line in lines:
        name, colon, value = line.partition(":")
        if colon:
            headers[name.strip()] = value.strip()
    return headers or None


def _readable(headers: bytes) -> bytes:
    is_status = headers.startswith(b"NATS/1.0 ") and headers.isascii()
    return headers if is_status or headers.startswith(b"NATS/1.0\r\n") else b""

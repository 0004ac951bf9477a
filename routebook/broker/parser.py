"""Cuts the bytes from a NATS server into messages, whatever their publishers put in them.

The server stores and passes on any subject and any header block. nats-py's own parser stops reading
for good at one that is not UTF-8, is too short or holds a form feed, and so would each new leader.
"""

from nats.aio.client import Client
from nats.errors import ProtocolError
from nats.protocol.parser import Parser


class TolerantParser(Parser):
    def __init__(self, connection: Client) -> None:
        self._connection = connection
        self._commands = Parser(connection)  # for the lines that only the server writes
        super().__init__(connection)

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
            await self._connection._process_msg(number, subject, b"".join(reply), payload, headers)


def _readable(headers: bytes) -> bytes:
    is_status = headers.startswith(b"NATS/1.0 ") and headers.isascii()
    return headers if is_status or headers.startswith(b"NATS/1.0\r\n") else b""


def make_tolerant(connection: Client) -> None:
    """Install `TolerantParser`, before the first subscription. nats-py has no public API for it."""
    parser = TolerantParser(connection)
    parser.buf = connection._ps.buf
    connection._ps = parser

"""Reads a reply as JSON or as server-sent events, exactly and within limits."""

import asyncio
import json
import re
from collections.abc import AsyncGenerator
from tempfile import SpooledTemporaryFile
from typing import Any

import msgspec
from aiohttp import ClientResponse

from routebook.agents.errors import AmbiguousError, Failure
from routebook.agents.memory import BUDGET
from routebook.schemas import limits
from routebook.schemas.free_json import is_nested_beyond

NESTING = 2 * limits.NESTING  # enough for any task's data, echoed inside an answer's envelope
_IN_MEMORY_BYTES = 256 * limits.KIB

# A decimal stays the text that the agent wrote, and is encoded again as just that.
_decode = msgspec.json.Decoder(float_hook=msgspec.Raw).decode
_ESCAPES = re.compile(
    rb"\\\\|\\ud[89ab]..\\ud[c-f]..|(?P<high>\\ud[89ab]..)(?P<last>\")?|(?P<low>\\ud[c-f]..)", re.I
)
_DATA_FIELD = re.compile(rb"(?:\xef\xbb\xbf)?data(?:: ?|\r|$)")


def too_large() -> Failure:
    return Failure(
        "answer_too_large",
        f"the answer is over the limit of {limits.RESULT_BYTES // limits.MIB} MiB; "
        "have the agent return large files by URL",
    )


def _too_deep() -> Failure:
    return Failure("answer_too_deep", f"the answer is nested more than {NESTING} levels deep")


class Decoder:
    """Decodes the documents of one reply."""

    _half_character = b""

    def decode(self, data: bytes) -> Any:
        try:
            try:
                document = _decode(data)
            except (msgspec.DecodeError, UnicodeError):
                document = self._decode_loosely(data)
        except RecursionError:
            raise _too_deep() from None
        may_be_deep = len(data) > 2 * NESTING and data.count(b"{") + data.count(b"[") > NESTING
        if may_be_deep and is_nested_beyond(document, NESTING):
            raise _too_deep()
        return document

    def _decode_loosely(self, data: bytes) -> Any:
        """Accept Python's NaN, and a JavaScript chunk that ends in the middle of an emoji."""
        try:
            text = _ESCAPES.sub(self._rejoin, data).decode("utf-8-sig")
            return json.loads(text, parse_float=msgspec.Raw, parse_constant=str)
        except ValueError as error:
            raise AmbiguousError(
                "bad_answer", f"the agent's answer is not JSON ({error})"
            ) from None

    def _rejoin(self, escape: re.Match[bytes]) -> bytes:
        """Move half a character from the end of one chunk to its other half in the next."""
        if escape["last"]:
            self._half_character = escape["high"]
            return b'"'
        if escape["low"] and self._half_character:
            whole, self._half_character = self._half_character + escape["low"], b""
            return whole
        return rb"\ufffd" if escape["high"] or escape["low"] else escape[0]


class _Spool:
    """Collects one document. A long one waits in a temporary file until it may be decoded."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self._file: SpooledTemporaryFile[bytes] | None = None
        self.size = 0

    def add(self, piece: bytes) -> None:
        self.size += len(piece)
        if self.size > limits.RESULT_BYTES:
            raise too_large()
        if self._file:
            self._file.write(piece)
        elif len(self._pieces) < 4:
            self._pieces.append(piece)
        else:
            self._file = SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
            self._file.write(b"".join([*self._pieces, piece]))

    def take(self) -> bytes:
        if self._file:
            self._file.seek(0)
        data = self._file.read() if self._file else b"".join(self._pieces)
        self.clear()
        return data

    def clear(self) -> None:
        if self._file:
            self._file.close()
        self._pieces, self._file, self.size = [], None, 0


async def read_up_to(response: ClientResponse, limit_bytes: int) -> bytes:
    try:
        return await response.content.readexactly(limit_bytes)
    except asyncio.IncompleteReadError as short:
        return short.partial


async def read_body(response: ClientResponse) -> bytes:
    content = response.content
    if content.is_eof() and content.total_bytes <= _IN_MEMORY_BYTES:
        return content.read_nowait()
    if (response.content_length or 0) > limits.RESULT_BYTES:
        raise too_large()
    spool = _Spool()
    try:
        while piece := await content.readany():
            spool.add(piece)
        await BUDGET.reserve(spool.size)
        return spool.take()
    finally:
        spool.clear()


async def read_events(response: ClientResponse) -> AsyncGenerator[bytes]:
    """Yield the data of each server-sent event."""
    line, event = _Spool(), _Spool()
    after_return = False
    try:
        while piece := await response.content.readany():
            if after_return:
                piece = piece.removeprefix(b"\n")
            after_return = piece.endswith(b"\r")
            for text in piece.splitlines(keepends=True):
                if not text.endswith((b"\n", b"\r")):
                    line.add(text)
                    continue
                if line.size:
                    line.add(text)
                    await BUDGET.reserve(line.size)
                    text = line.take()
                if text[0] not in b"\r\n":
                    _add_data(text, event)
                else:
                    await BUDGET.reserve(event.size)
                    if data := event.take().strip():
                        yield data
        # Some servers end the last event with the connection instead of a blank line.
        await BUDGET.reserve(line.size + event.size)
        _add_data(line.take(), event)
        if data := event.take().strip():
            yield data
    finally:
        line.clear()
        event.clear()


def _add_data(line: bytes, event: _Spool) -> None:
    """Add a line's value to the event, if it is a data line."""
    if field := _DATA_FIELD.match(line):
        if event.size:
            event.add(b"\n")
        event.add(line[field.end() :].rstrip(b"\r\n"))

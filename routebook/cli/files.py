"""Reads JSON Lines files as people save them."""

import codecs
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import TypeVar

import msgspec

from routebook.schemas.errors import InvalidInput

Row = TypeVar("Row")

LINE_BYTES = 16 * 1024 * 1024


def read_lines(path: str | Path, parse: Callable[[bytes], Row]) -> Iterator[Row]:
    """Parses each line that is not blank; `-` is standard input.

    A ValueError or msgspec error from `parse` becomes an InvalidInput that names the line.
    """
    piped = str(path) == "-"
    name = "standard input" if piped else path
    with nullcontext(sys.stdin.buffer) if piped else Path(path).open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(LINE_BYTES + 1), b""), 1):
            try:
                if len(line) > LINE_BYTES:
                    raise ValueError("it is longer than 16 MiB; put one JSON object on each line")
                if line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                    raise ValueError("the file is UTF-16; save it as UTF-8")
                content = line.removeprefix(codecs.BOM_UTF8).strip()
                if content == b"{" or content.startswith(b"["):
                    raise ValueError("put one whole JSON object on each line, in no list")
                if b"}\r{" in content:
                    raise ValueError("its lines end in CR alone; save it with LF or CRLF")
                if content:
                    yield parse(content)
            except (ValueError, msgspec.DecodeError, RecursionError) as error:
                raise InvalidInput(f"{name}, line {number}: {error}") from None


def refuse_hyphen(output: Path) -> None:
    """Whoever types it expects standard output, and would get a file called "-"."""
    if str(output) == "-":
        raise InvalidInput("this command cannot write to standard output; name a file")

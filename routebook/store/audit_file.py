"""Writes and reads the audit file: a header, the log's batches byte for byte, and an end line.

In a file with content, each group of batches comes after the messages whose digests it holds.
"""

import codecs
import hashlib
import os
import re
from collections.abc import Iterator
from itertools import islice, takewhile
from typing import BinaryIO, Literal

import msgspec
from msgspec import Struct

from routebook.schemas.errors import InvalidInput
from routebook.schemas.examples import ExampleSet
from routebook.schemas.free_json import encode_exactly
from routebook.schemas.limits import KIB, MIB, RESULT_BYTES
from routebook.schemas.messages import Result
from routebook.store.batches import hash_of

FILE_FORMAT = 1
PAGE_BYTES = MIB

Kind = Literal["task", "result", "note"]
Place = tuple[str, int]  # a kind, and a sequence in its stream

LINE_BYTES = 3 * RESULT_BYTES  # quoting can double a Result
_HEADER_START = b'{"routebook_audit":'
_content_start = re.compile(rb'\{"content": ?"(task|result|note)", ?"sequence": ?(\d{1,19}),').match
_examples_start = re.compile(rb'\{"examples": ?"([0-9a-f]{64})",').match
_encode = msgspec.json.encode


class Header(Struct, frozen=True, forbid_unknown_fields=True):
    routebook_audit: int
    namespace: str
    with_content: bool


class End(Struct, frozen=True, forbid_unknown_fields=True):
    end: int  # how many batches
    head: str  # the hash of the last
    sha256: str  # of every byte before this line


class Content(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """A stored message, and the key under which the log holds its digest."""

    content: Kind
    sequence: int
    task: str
    key: str  # hex; empty if no coordinator gave it
    text: str = ""
    base64: bytes = b""  # in place of `text`, for a message that is not UTF-8
    body: str | None = None  # the object that a large Result names

    @property
    def data(self) -> bytes:
        return self.base64 + self.text.encode()


class ExamplesLine(Struct, frozen=True, forbid_unknown_fields=True):
    """An import, or an agent's configured examples. These lines come before all batches."""

    examples: str  # the SHA-256 of `text`, by which the log names them
    text: str


class LateAnswerLine(Struct, frozen=True, forbid_unknown_fields=True):
    """An answer that came after its task had ended. The log holds no digest of it."""

    late_answer: str  # the task's id
    text: str


class AuditWriter:
    def __init__(self, file: BinaryIO, namespace: str, with_content: bool) -> None:
        self._file, self._sum = file, hashlib.sha256()
        self._batches, self._last = 0, b""
        self._write(_encode(Header(FILE_FORMAT, namespace, with_content)))

    def add_examples(self, examples: ExampleSet) -> None:
        self._write(_encode(ExamplesLine(examples.digest(), examples.encode().decode())))

    def add_late_answer(self, answer: Result) -> None:
        self._write(_encode(LateAnswerLine(answer.full_id, encode_exactly(answer).decode())))

    def add_content(self, content: Content) -> None:
        self._write(_encode(content))

    def add_batches(self, batches: list[bytes]) -> None:
        self._write(b"\n".join(batches))
        self._batches, self._last = self._batches + len(batches), batches[-1]

    def finish(self) -> End:
        end = End(self._batches, hash_of(self._last), self._sum.hexdigest())
        self._write(_encode(end))
        return end

    def _write(self, line: bytes) -> None:
        for data in (line, b"\n"):
            self._sum.update(data)
            self._file.write(data)


class AuditReader:
    """Reads whatever can be read, and keeps a list of what is wrong with the file."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self._name = file, name
        if not file.seekable():
            raise InvalidInput(f"{name} is a pipe, and is read more than once; save it as a file")
        self.damage: list[tuple[int | None, str]] = []  # each with its position, if it has one
        self.resaved: set[str] = set()  # changes that a text editor made; reading ignores them
        self.sums_every_byte = False  # check the end line's SHA-256, which takes longer
        self.unclaimed = 0  # content lines that no event refers to
        self.late_answers = 0  # their lines, which come before all batches
        self.header = self._read_header()
        self.length = self._read_length()
        self._group: dict[Place, tuple[int, int]] = {}  # the latest content lines: offset and size
        self._claimed: set[Place] = set()
        self._index: dict[Place, tuple[int, int]] | None = None

    def pages(self) -> Iterator[list[bytes]]:
        """Yield the batches in pages. `content` serves the page that was yielded last."""
        self.damage, self.unclaimed, self.late_answers, self._group = [], 0, 0, {}
        page: list[bytes] = []
        total, size_bytes = hashlib.sha256(), 0
        count, last, in_group = 0, b"", False
        unnamed: set[bytes] = set()  # digests of examples that no batch has had yet
        lines = self._lines()
        for number, (offset, line) in enumerate(lines):
            if line.startswith(b'{"end"'):
                self._check_end(line, End(count, hash_of(last), total.hexdigest()))
                if next(lines, None):
                    self.damage.append((None, "the file goes on after its end line"))
                break
            if self.sums_every_byte:
                total.update(line)
                total.update(b"\n")
            if number == 0 and not line.startswith(b'{"position"'):
                continue
            if not count and (digest := _examples_start(line)):
                unnamed.add(digest[1])
                if _read_examples(line) is None:
                    self.damage.append((None, "a set of examples does not match its digest"))
                continue
            if not count and line.startswith(b'{"late_answer"'):
                self.late_answers += 1
                continue
            found = _content_start(line)
            if page and (found or size_bytes > PAGE_BYTES):
                yield page
                page, size_bytes = [], 0
            if found:
                if not in_group:
                    self._end_group()
                place = found[1].decode(), int(found[2])
                self.unclaimed += place in self._group
                self._group[place] = offset, len(line)
            else:
                page.append(line)
                if unnamed and (b'"examples_digest":"' in line or b'"ExamplesImported"' in line):
                    unnamed = {digest for digest in unnamed if digest not in line}
                size_bytes, count, last = size_bytes + len(line), count + 1, line
            in_group = bool(found)
        else:
            self.damage.append((count + 1, "the file is cut off: it has no end line"))
        if page:
            yield page
        self._end_group()
        self.unclaimed += len(unnamed)
        if not self.header:
            self.damage.append((None, "the file's header is damaged, or from a newer Routebook"))

    def content(self, place: Place) -> Content | None:
        """Return a message from the content lines just before the current page."""
        self._claimed.add(place)
        return self._read_content(self._group.get(place))

    def content_anywhere(self, place: Place) -> Content | None:
        if place in self._group:
            return self._read_content(self._group[place])
        if self._index is None:
            resume = self._file.tell()
            self._index = {
                (found[1].decode(), int(found[2])): (offset, len(line))
                for offset, line in self._lines()
                if (found := _content_start(line))
            }
            self._file.seek(resume)
        return self._read_content(self._index.get(place))

    def example_sets(self) -> Iterator[ExampleSet]:
        """Yield the sets of examples that match their digests."""
        resume = self._file.tell()
        lines = [*takewhile(_examples_start, (line for _, line in islice(self._lines(), 1, None)))]
        self._file.seek(resume)
        yield from filter(None, map(_read_examples, lines))

    def _read_content(self, span: tuple[int, int] | None) -> Content | None:
        try:
            return span and _decode_content(os.pread(self._file.fileno(), span[1], span[0]))
        except (ValueError, RecursionError):
            return None

    def _end_group(self) -> None:
        self.unclaimed += len(self._group.keys() - self._claimed)
        self._group, self._claimed = {}, set()

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        self._file.seek(0)
        if self._file.read(3) == codecs.BOM_UTF8:
            self.resaved.add("a byte-order mark")
        else:
            self._file.seek(0)
        offset = self._file.tell()
        while raw := self._file.readline(LINE_BYTES):
            line = raw.removesuffix(b"\n")
            if line.endswith(b"\r"):
                self.resaved.add("CRLF line ends")
                line = line[:-1]
            elif len(line) == len(raw) and line.startswith(b'{"end"'):
                self.resaved.add("no line break at its end")
            if line and not line.isspace():
                yield offset, line
            else:
                self.resaved.add("blank lines")
            offset += len(raw)

    def _read_header(self) -> Header | None:
        start = self._file.read(4 * KIB).removeprefix(codecs.BOM_UTF8).lstrip()
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise InvalidInput(f"{self._name} was saved as UTF-16; use the file as it was exported")
        try:
            header = msgspec.json.decode(start.partition(b"\n")[0], type=Header)
        except (ValueError, RecursionError):
            has_our_lines = b'{"position":' in start or b'\n{"content":' in start
            if has_our_lines or _HEADER_START.startswith(start[: len(_HEADER_START)]):
                return None
            raise InvalidInput(
                f"{self._name} is not an audit file; make one with `routebook export FILE`"
            ) from None
        return header if header.routebook_audit == FILE_FORMAT else None

    def _read_length(self) -> int | None:
        self._file.seek(max(0, self._file.seek(0, os.SEEK_END) - KIB))
        found = re.search(rb'\n\{"end":(\d{1,15}),', self._file.read())
        return int(found[1]) if found else None

    def _check_end(self, line: bytes, expected: End) -> None:
        try:
            end = msgspec.json.decode(line, type=End)
        except (ValueError, RecursionError):
            return self.damage.append((None, "the file's end line is damaged"))
        sum_matches = self.sums_every_byte and end.sha256 == expected.sha256
        if end.head != expected.head and not sum_matches:
            if end.end > expected.end:
                problem = f"the file has {expected.end:,} batches, and its end counts {end.end:,}"
                return self.damage.append((expected.end + 1, problem))
            return self.damage.append((expected.end, "the last batch is not the one exported"))
        if self.sums_every_byte and not sum_matches:
            return self.damage.append((None, "the file does not match the SHA-256 in its end line"))
        if line != _encode(End(expected.end, expected.head, end.sha256)):
            self.damage.append((None, "the file's end line does not match its batches"))
        return None


def _read_examples(line: bytes) -> ExampleSet | None:
    try:
        found = msgspec.json.decode(line, type=ExamplesLine)
        if hashlib.sha256(found.text.encode()).hexdigest() == found.examples:
            return msgspec.json.decode(found.text, type=ExampleSet)
    except (ValueError, RecursionError):
        pass
    return None


_decode_content = msgspec.json.Decoder(Content).decode

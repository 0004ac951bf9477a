"""Finds tasks by their words or their conversation's name, which the task index does not hold.

This index is content, so it must not outlive an erasure, even one made while its process is not
running. It therefore lives in a file without a name, and holds hashes salted with a secret that
only this process has. Each start builds it again from the task stream. (SQLite's full-text index
keeps deleted words on disk before version 3.42.)
"""

import os
import re
import secrets
import tempfile
import unicodedata
from array import array
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import aclosing, suppress
from functools import lru_cache, reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from routebook.broker.bus import Bus, Stored
from routebook.broker.consumer import scan
from routebook.matching.text import stem_of, words_of
from routebook.schemas.errors import InvalidInput
from routebook.schemas.subjects import full_id
from routebook.schemas.tasks import InvalidTask, parse_task, text_of
from routebook.store.task_search import Column, Query

SEARCHED_CHARS = 20_000  # of a task's text
MOST_WORDS = 32  # of a search

# An entry is 64 bits: a term's hash, and then the task's offset in its segment.
_OFFSET_BITS = 16
_OFFSETS = (1 << _OFFSET_BITS) - 1
_HASHES = (1 << 64) - 1 - _OFFSETS
_SEGMENT_ENTRIES = 1 << 17
# A doubled letter goes too, so that "shipped" is "ship".
_SUFFIX = re.compile(r"(?<=...)(?:(?<=([a-z]))\1)?(?:ing|ed|ie[sd]|[ey]|(?<!s)s){0,3}$")
_ACCENT = re.compile("[\u0300-\u036f]")


class _SortedSegment(NamedTuple):
    """Sorted entries in the file."""

    first: int  # the sequence of the task at offset 0
    last: int
    start: int  # counted in entries, as is `size`
    size: int


class TextIndex:
    def __init__(self, bus: Bus, folder: Path | None = None) -> None:
        """The file is made in `folder` if that can be written, and else with temporary files."""
        try:
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        except OSError:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._bus, self._salt = bus, secrets.token_hex(16)
        self._hash_of_word = lru_cache(50_000)(lambda word: self._hash(_without_suffix(word)))
        self.read_through = 0  # the sequence of the last message that was read
        self._segments: list[_SortedSegment] = []
        self._recent, self._recent_first = array("Q"), 0  # entries that are not in the file yet
        self._erased: set[int] = set()  # sequences that are still to be removed, or to be skipped

    def close(self) -> None:
        self._file.close()

    async def catch_up(self, pause: Callable[[], Awaitable[None]]) -> None:
        """Read the task stream to its end. `pause` is awaited after each message.

        Raises `OSError` if the disk is full.
        """
        bus = self._bus
        if (end := await bus.last_sequence(bus.names.task_stream)) > self.read_through:
            async with aclosing(scan(bus, bus.names.task_stream, self.read_through)) as pages:
                async for page in pages:
                    for message in page:
                        self._add(message)
                        await pause()
            self.read_through = max(self.read_through, end)  # the last ones may have been erased

    def erase(self, sequences: Iterable[int]) -> None:
        """Take these tasks out of every later answer. `overwrite_erased` then removes them."""
        self._erased.update(sequences)

    def clear(self) -> None:
        """Forget every task. `catch_up` then reads those that are still in NATS."""
        for segment in self._segments:
            self._write(np.zeros(segment.size, np.uint64), segment.start)
        self._segments, self._recent = [], array("Q")
        self.read_through = self._recent_first = 0
        self._hash_of_word.cache_clear()

    def overwrite_erased(self) -> None:
        due = np.array(sorted(each for each in self._erased if each <= self.read_through))
        if not len(due):
            return
        for segment in self._segments:
            if due.searchsorted(segment.first) < due.searchsorted(segment.last, "right"):
                entries = np.frombuffer(
                    os.pread(self._file.fileno(), 8 * segment.size, 8 * segment.start), np.uint64
                )
                kept = _without(entries, due - segment.first)
                self._write(np.pad(kept, (segment.size - len(kept), 0)), segment.start)
        kept = _without(np.array(self._recent, np.uint64), due - self._recent_first)
        self._recent = array("Q", kept.tobytes())
        self._erased.difference_update(due.tolist())
        self._hash_of_word.cache_clear()

    def resolve(self, query: Query) -> Query:
        """Return the query with the tasks that have all of its words, and its conversation."""
        words = words_of(query.words)
        if query.words and not 0 < len(words) <= MOST_WORDS:
            raise InvalidInput(f"a search takes from 1 to {MOST_WORDS} words of letters or digits")
        hashes = [self._hash(_without_suffix(word)) for word in words]
        if query.conversation:
            hashes.append(self._hash(f" {query.conversation}"))
        if not hashes:
            return query
        self.overwrite_erased()
        found = [
            first + reduce(_common, (_offsets_of(entries, each) for each in hashes))
            for first, entries in self._sorted_entries()
        ]
        return replace(query, among=np.concatenate(found))

    def _sorted_entries(self) -> Iterator[tuple[int, Column]]:
        if self._segments:
            stored = np.asarray(np.memmap(self._file, np.uint64, "r", shape=self._stored))
            for first, _, start, size in self._segments:
                yield first, stored[start : start + size]
        yield self._recent_first, np.sort(np.array(self._recent, np.uint64))

    @property
    def _stored(self) -> int:
        return self._segments[-1].start + self._segments[-1].size if self._segments else 0

    def _hash(self, term: str) -> int:
        return hash(self._salt + term) & _HASHES

    def _add(self, message: Stored) -> None:
        sequence = message.sequence
        if sequence - self._recent_first > _OFFSETS or len(self._recent) >= _SEGMENT_ENTRIES:
            self._store_recent()
            self._recent_first = sequence
        if sequence not in self._erased:
            with suppress(InvalidTask):
                task, offset = parse_task(message.data), sequence - self._recent_first
                hashes = set(map(self._hash_of_word, words_of(text_of(task)[:SEARCHED_CHARS])))
                if task.conversation:
                    _, sender = self._bus.names.split_sender(message.subject)
                    names = task.conversation, full_id(sender and sender.name, task.conversation)
                    hashes.update(self._hash(f" {name}") for name in names)  # no word has a space
                self._recent.extend([each | offset for each in hashes])
        self.read_through = sequence

    def _store_recent(self) -> None:
        if size := len(self._recent):
            start = self._stored
            self._write(np.sort(np.array(self._recent, np.uint64)), start)
            self._segments.append(
                _SortedSegment(self._recent_first, self.read_through, start, size)
            )
            self._recent = array("Q")

    def _write(self, entries: Column, start: int) -> None:
        if os.pwrite(self._file.fileno(), entries.tobytes(), 8 * start) < entries.nbytes:
            raise OSError("the disk is full")


def _without_suffix(word: str) -> str:
    """Strip a word's suffix and accents, so that "refunds" finds "refunded", and "cafe" "café"."""
    if "\uac00" <= word[0] <= "\ud7a3":  # Korean joins particles to its words
        return stem_of(word)
    return _SUFFIX.sub("", _ACCENT.sub("", unicodedata.normalize("NFD", word)))


def _offsets(entries: Column) -> Column:
    return (entries & np.uint64(_OFFSETS)).astype(np.int64)


def _offsets_of(entries: Column, term: int) -> Column:
    first, last = np.uint64(term), np.uint64(term | _OFFSETS)
    return _offsets(entries[entries.searchsorted(first) : entries.searchsorted(last, "right")])


def _common(some: Column, others: Column) -> Column:
    return some[np.isin(some, others, kind="table")]


def _without(entries: Column, offsets: Column) -> Column:
    return entries[~np.isin(_offsets(entries), offsets)]

"""The part of the task index that proofs are made from: the Merkle tree, and a few whole leaves.

Like the rest of the index, it follows from the log's batches alone, read in order from the first.
"""

from collections.abc import Callable
from hashlib import sha256
from typing import Any, get_args

import msgspec

from routebook.schemas import events
from routebook.store.index_file import Statements
from routebook.store.merkle import BatchLeaves, Frontier, Leaf, Span, halves, parent

SCHEMA = """
CREATE TABLE frontier (size, peaks, secret_check, checksum);
-- The leaves' hashes, a block to a row. `position` is that of the block's last event.
CREATE TABLE leaf_blocks (number INTEGER PRIMARY KEY, position INTEGER, hashes BLOB);
CREATE INDEX leaf_blocks_by_position ON leaf_blocks (position);
-- Complete subtrees of one block or more.
CREATE TABLE nodes (height INTEGER, number INTEGER, hash BLOB, PRIMARY KEY (height, number))
    WITHOUT ROWID;
-- Leaves that may lie far from a task's arrival. The id is empty for keys and configuration.
CREATE TABLE kept_leaves (task_id TEXT, number INTEGER, leaf BLOB, PRIMARY KEY (task_id, number))
    WITHOUT ROWID;
"""

_BLOCK_HEIGHT = 8
_BLOCK_LEAVES = 1 << _BLOCK_HEIGHT
_HASH_BYTES = 32
_BLOCK_BYTES = _BLOCK_LEAVES * _HASH_BYTES

_SHARED = {
    *get_args(events.Change),
    events.Revised,
    events.LogOpened,
    events.KeyRotated,
    events.LeaderChanged,  # this and Repaired drop an unfinished revision
    events.Repaired,
}
# These are frequent, and occur only while a task is open, so they are read from the log.
_ROUTINE = {events.Received, events.Decided, events.Dispatched, events.Accepted, events.Finished}
_OF_A_TASK = {kind for kind in get_args(events.Event) if "task" in kind.__struct_fields__}
_KEPT = _SHARED | _OF_A_TASK - _ROUTINE

_encode_leaf = msgspec.msgpack.Encoder().encode
_decode_leaf = msgspec.msgpack.Decoder(Leaf).decode


class HashedBatch(msgspec.Struct, array_like=True, gc=False):
    """All that the tree keeps of a batch."""

    hashes: bytes
    kept: list[tuple[str, int, bytes]]  # a task's id, the event's index, and its encoded leaf


def hash_batch(data: bytes, batch: list[events.Event], secret_check: str) -> HashedBatch:
    leaves, kept = BatchLeaves(data, secret_check), []
    if not _KEPT.isdisjoint(map(type, batch)):
        for index, event in enumerate(batch):
            task_id = getattr(event, "task", "")
            if type(event) in (_KEPT if task_id else _SHARED):
                kept.append((task_id, index, _encode_leaf(leaves.leaf(index))))
    return HashedBatch(b"".join(leaves.hashes()), kept)


class TreeIndex:
    """The Merkle tree in SQLite. `query` must write what `changes` yields, then run its SQL."""

    def __init__(self, query: Callable[..., list[Any]]) -> None:
        self._query = query
        self.frontier = Frontier()
        self.secret_check = ""
        self._position = 0
        self._block = bytearray()  # the hashes of the block that is not full yet
        self._blocks: list[tuple[int, int, bytes]] = []  # this and the next two are not written yet
        self._nodes: list[tuple[int, int, bytes]] = []
        self._kept: list[tuple[str, int, bytes]] = []

    def add(self, position: int, data: bytes, batch: list[events.Event]) -> None:
        """Take the next batch: its bytes, and its decoded events."""
        if position == 1 and batch and isinstance(batch[0], events.LogOpened):
            self.secret_check = batch[0].secret_check
        self.add_hashed(position, hash_batch(data, batch, self.secret_check))

    def add_hashed(self, position: int, batch: HashedBatch) -> None:
        first, hashes, self._position = self.frontier.size, split_hashes(batch.hashes), position
        if batch.kept:
            self._kept += [(task_id, first + index, leaf) for task_id, index, leaf in batch.kept]
        self._block += batch.hashes
        self.frontier.extend(hashes, self._on_level if len(self._block) >= _BLOCK_BYTES else None)

    def _on_level(self, height: int, first: int, hashes: list[bytes]) -> None:
        if height >= _BLOCK_HEIGHT:
            self._nodes += [(height, number, each) for number, each in enumerate(hashes, first)]
        if height == _BLOCK_HEIGHT:
            for number in range(first, first + len(hashes)):
                self._blocks.append((number, self._position, bytes(self._block[:_BLOCK_BYTES])))
                del self._block[:_BLOCK_BYTES]

    def changes(self) -> Statements:
        blocks, nodes, kept = self._blocks, self._nodes, self._kept
        self._blocks, self._nodes, self._kept = [], [], []
        last_block = self.frontier.size // _BLOCK_LEAVES, self._position, bytes(self._block)
        yield "REPLACE INTO leaf_blocks VALUES (?, ?, ?)", [*blocks, last_block]
        yield "REPLACE INTO nodes VALUES (?, ?, ?)", nodes
        yield "REPLACE INTO kept_leaves VALUES (?, ?, ?)", kept
        row = self.frontier.size, b"".join(self.frontier.peaks), self.secret_check
        columns = "rowid, size, peaks, secret_check, checksum"
        yield f"REPLACE INTO frontier ({columns}) VALUES (1, ?, ?, ?, ?)", [(*row, _checksum(row))]

    def resume(self, position: int, read: Callable[..., list[Any]]) -> bool:
        """Go on from the stored tree. Return False if it is corrupt, so that it is never signed."""
        rows = read("SELECT * FROM frontier")
        if not rows or _checksum(rows[0][:3]) != rows[0][3]:
            return not position
        size, peaks, self.secret_check, _ = rows[0]
        self.frontier, self._position = Frontier(size, split_hashes(peaks)), position
        for (hashes,) in read(_BLOCK, size // _BLOCK_LEAVES):
            self._block = bytearray(hashes if isinstance(hashes, bytes) else b"")
        return len(self._block) == self.frontier.size % _BLOCK_LEAVES * _HASH_BYTES

    def kept_leaves(self, task_id: str, size: int) -> dict[int, Leaf]:
        """Return the task's rarer events among the first `size`, by number and in order."""
        query = "SELECT number, leaf FROM kept_leaves WHERE task_id = ? AND number < ? ORDER BY 1"
        return {number: _decode_leaf(leaf) for number, leaf in self._query(query, task_id, size)}

    def shared_leaves(self, size: int) -> dict[int, Leaf]:
        """Return the events about keys and configuration among the first `size`."""
        return self.kept_leaves("", size)

    def number_of(self, leaf: Leaf) -> int:
        """Return the leaf's place in the tree. Raises `LookupError`."""
        query = """SELECT number, position, hashes FROM leaf_blocks
            WHERE position >= ? ORDER BY position, number LIMIT 1 OFFSET ?"""
        wanted, passed = leaf.hash(), 0
        while rows := self._query(query, leaf.position, passed):
            number, position, block = rows[0]
            if wanted in (hashes := split_hashes(block)):
                return int(number) * _BLOCK_LEAVES + hashes.index(wanted)
            if position > leaf.position:
                break
            passed += 1
        raise LookupError(f"an event at position {leaf.position} is not in the tree")

    def hash_of(self, span: Span) -> bytes:
        """Return the hash of a subtree, of this tree or of an earlier one. Raises `LookupError`."""
        start, end = span
        number, offset = divmod(start, _BLOCK_LEAVES)
        if (size := end - start) < _BLOCK_LEAVES:
            subtree = Frontier()
            subtree.extend(split_hashes(self._query(_BLOCK, number)[0][0])[offset : offset + size])
            return subtree.root
        if size.bit_count() > 1:
            return parent(*map(self.hash_of, halves(span)))
        query = "SELECT hash FROM nodes WHERE height = ? AND number = ?"
        return bytes(self._query(query, size.bit_length() - 1, start // size)[0][0])


_BLOCK = "SELECT hashes FROM leaf_blocks WHERE number = ?"


def split_hashes(hashes: bytes) -> list[bytes]:
    return [hashes[at : at + _HASH_BYTES] for at in range(0, len(hashes), _HASH_BYTES)]


def _checksum(row: tuple[object, ...]) -> bytes:
    return sha256(repr(row).encode()).digest()

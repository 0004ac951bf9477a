"""The Merkle tree over the log's events (RFC 9162), with no I/O. docs/log-format.md specifies it.

A subtree is named by the range of leaves under it: its first leaf, and the one after its last.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256, shake_128

import msgspec

SALT_BYTES = 16

Span = tuple[int, int]


class _RawBatch(msgspec.Struct):
    position: int
    events: list[msgspec.Raw]
    format: int = 1


_decode_raw = msgspec.json.Decoder(_RawBatch).decode


class Leaf(msgspec.Struct, frozen=True):
    """All that a leaf's hash is made from."""

    position: int  # of the event's batch
    format: int  # of that batch
    salt: str
    event: str  # its JSON, exactly as in the batch

    def hash(self) -> bytes:
        start = _leaf_start(self.position, self.format)
        return sha256(start + bytes.fromhex(self.salt) + self.event.encode()).digest()


class BatchLeaves:
    """The leaves of one batch. Raises `ValueError` if `data` is no batch.

    Only someone who has the log's first event and the whole batch can compute the salts. So the
    hash of a neighbouring leaf, which a proof must hold, confirms no guess at that event.
    """

    def __init__(self, data: bytes, secret_check: str) -> None:
        self._batch = batch = _decode_raw(data)
        seed = sha256(secret_check.encode() + data).digest()
        self._salts = shake_128(seed).digest(SALT_BYTES * len(batch.events))

    def hashes(self) -> list[bytes]:
        batch, salts, join = self._batch, self._salts, b"".join
        start = _leaf_start(batch.position, batch.format)
        return [
            sha256(join((start, salts[at : at + SALT_BYTES], event))).digest()
            for at, event in zip(range(0, len(salts), SALT_BYTES), batch.events, strict=True)
        ]

    def leaf(self, index: int) -> Leaf:
        batch, salt = self._batch, self._salts[index * SALT_BYTES : (index + 1) * SALT_BYTES]
        return Leaf(batch.position, batch.format, salt.hex(), bytes(batch.events[index]).decode())


def _leaf_start(position: int, log_format: int) -> bytes:
    return b"\0%d %d " % (position, log_format)


def parent(left: bytes, right: bytes) -> bytes:
    return sha256(b"\1" + left + right).digest()


def root_of(peaks: Sequence[bytes]) -> bytes:
    root = peaks[-1] if peaks else sha256().digest()
    for peak in reversed(peaks[:-1]):
        root = parent(peak, root)
    return root


def peak_spans(size: int) -> Iterator[Span]:
    """Yield the largest complete subtrees of a tree, from left to right."""
    start = 0
    while start < size:
        end = start + (1 << (size - start).bit_length() - 1)
        yield start, end
        start = end


def halves(span: Span) -> tuple[Span, Span]:
    start, end = span
    middle = start + (1 << (end - start - 1).bit_length() - 1)
    return (start, middle), (middle, end)


@dataclass
class Frontier:
    """All that is needed to extend a tree: its size, and the hashes of its `peak_spans`."""

    size: int = 0
    peaks: list[bytes] = field(default_factory=list)

    @property
    def root(self) -> bytes:
        return root_of(self.peaks)

    def extend(
        self, hashes: list[bytes], on_level: Callable[[int, int, list[bytes]], None] | None = None
    ) -> None:
        """Append leaves. `on_level` gets each height, its first new node's number and new nodes."""
        first, height, new_peaks = self.size, 0, []
        self.size += len(hashes)
        while hashes:
            if on_level:
                on_level(height, first, hashes)
            if first & 1:
                hashes = [self.peaks.pop(), *hashes]
            if len(hashes) & 1:
                new_peaks.append(hashes[-1])
            pairs = iter(hashes)
            hashes = [sha256(b"\1" + a + b).digest() for a, b in zip(pairs, pairs, strict=False)]
            first, height = first >> 1, height + 1
        self.peaks += reversed(new_peaks)


def proof_spans(size: int, leaves: Sequence[int], cuts: Sequence[int] = ()) -> Iterator[Span]:
    """Yield the subtrees that give the root together with `leaves`, which are sorted.

    They also give the root that the tree had at each size in `cuts`. This is the union of the
    RFC's inclusion and consistency proofs, without the hashes that can be computed.
    """
    pending = [(0, size)]
    while pending:
        start, end = span = pending.pop()
        has_leaf = bisect_left(leaves, start) < bisect_left(leaves, end)
        if not has_leaf and not any(start < cut < end for cut in cuts):
            yield span
        elif end - start > 1:
            pending += reversed(halves(span))


def subtree_hashes(size: int, given: Mapping[Span, bytes]) -> dict[Span, bytes]:
    """Return the hash of every subtree from `given` up to the root.

    Raises `ValueError` unless `given` covers each leaf exactly once.
    """
    if sum(end - start for start, end in given) != size or not 0 < size < 2**63:
        raise ValueError("the hashes do not cover the tree")
    known = dict(given)

    def compute(span: Span) -> bytes:
        if span not in known:
            if span[1] - span[0] < 2:
                raise ValueError(f"no hash covers leaf {span[0]}")
            known[span] = parent(*map(compute, halves(span)))
        return known[span]

    compute((0, size))
    if any(start >= end for start, end in given):
        raise ValueError("a hash covers no leaf")
    return known

"""Checks the log's keys, heads and roots, also against the auditor's key and checkpoints."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from routebook.replay.archived_log import ArchivedLog
from routebook.replay.log_scan import LogScan, Watchers
from routebook.schemas.control import Checkpoint
from routebook.schemas.events import KeyRotated, LogOpened, Signed
from routebook.store.merkle import BatchLeaves, Frontier, root_of
from routebook.store.signatures import (
    has_valid_signatures,
    is_signed,
    is_valid_checkpoint,
    key_statement,
)

_REMEMBERED_HEADS = 10_000  # a signature follows its batch closely


class _Point(NamedTuple):
    """The log as it was at one position."""

    head: str
    events: int  # other than signatures
    leaves: int
    peaks: tuple[bytes, ...]

    def has_root_of(self, signed: Signed | Checkpoint) -> bool:
        root = signed.leaves, signed.root
        return not signed.root or root == (self.leaves, root_of(self.peaks).hex())


class SignatureCheck:
    def __init__(self, scan: LogScan, key: str | None, checkpoints: Sequence[Checkpoint]) -> None:
        self._scan, self._checkpoints = scan, checkpoints
        self._trusted = {each.public_key for each in checkpoints} if key is None else {key}
        self._awaited = {each.position for each in checkpoints}
        self._found: dict[int, _Point] = {}
        self._heads: dict[int, _Point] = {}  # by position
        self._tree = Frontier()
        self._signed_events = 0
        self._covered_events = 0
        self._trusted_seen = False
        self.keys: list[str] = []
        self.count = 0
        self.later_checkpoints = 0  # past an archive's end: only their keys count
        self.signed_through = 0
        self.trusted_through = 0  # by a trusted key, or by one that a trusted key endorsed

    @property
    def watchers(self) -> Watchers:
        return {LogOpened: self._opened, KeyRotated: self._rotated, Signed: self._signed}

    @property
    def unsigned_events(self) -> int:
        return self._scan.events - self._signed_events - self._covered_events

    def begin_at(self, tree: Frontier) -> None:
        """Start after an archive that cannot be read, with the tree that the log had there."""
        scan = self._scan
        self._tree = Frontier(tree.size, list(tree.peaks))
        self._adopt(scan.state.public_key)
        self._remember()

    def after_batch(self) -> None:
        scan, tree = self._scan, self._tree
        with suppress(ValueError, RecursionError):  # the scan has reported an unreadable batch
            tree.extend(BatchLeaves(scan.batch, scan.state.secret_check).hashes())
        self._remember()

    def _remember(self) -> None:
        scan, tree = self._scan, self._tree
        point = _Point(scan.head, scan.events - self._signed_events, tree.size, tuple(tree.peaks))
        self._heads[scan.position] = point
        self._heads.pop(scan.position - _REMEMBERED_HEADS, None)
        if scan.position in self._awaited:
            self._found[scan.position] = point

    def finish(self) -> None:
        for checkpoint in self._checkpoints:
            self._compare(checkpoint)
        if self._trusted and not self.trusted_through:
            cause = "has signed nothing in this log" if self._trusted_seen else "is not this log's"
            if self._scan.began_after and not self._trusted_seen:
                cause += ", or was replaced in the archived part, which was not read"
            self._scan.report_general(f"the trusted key {cause}")

    def _opened(self, event: LogOpened) -> None:
        if self.keys or self._scan.position != 1:
            self._scan.report("the log is opened a second time")
            self._trusted_seen = False
        self._adopt(event.public_key)

    def _rotated(self, event: KeyRotated) -> None:
        state = self._scan.state
        statement = key_statement(state.namespace, event.public_key)
        if not is_signed(state.public_key, event.endorsement, statement):
            self._scan.report("a new signing key is not endorsed by the one before it")
            self._trusted_seen = False
        self._adopt(event.public_key)

    def _adopt(self, public_key: str) -> None:
        self.keys.append(public_key)
        self._trusted_seen |= public_key in self._trusted

    def _signed(self, event: Signed) -> None:
        scan, state = self._scan, self._scan.state
        self._signed_events += 1
        point = self._heads.get(event.position)
        if not has_valid_signatures(event, state.namespace, state.public_key):
            scan.report("a signature was not made by the log's key")
        elif event.position < scan.began_after:
            return
        elif point is None or point.head != event.head:
            self._mismatch(event.position, f"the signature at position {scan.position}")
        else:
            self._check_root(point, event)
            self.count += 1
            self._cover(event.position, point.events)

    def _check_root(self, point: _Point, signed: Signed | Checkpoint) -> None:
        """Check a signed root. After reported damage every root differs, so none is checked."""
        if not (self._scan.has_problems or point.has_root_of(signed)):
            wrong = "the root that was signed here is not that of the log's events"
            self._scan.report(wrong, signed.position)

    def _cover(self, position: int, events: int) -> None:
        if position >= self.signed_through:
            self.signed_through, self._covered_events = position, events
        if self._trusted_seen:
            self.trusted_through = max(self.trusted_through, position)

    def _mismatch(self, position: int, witness: str) -> None:
        """Report a wrong signed hash, unless a break in the chain has already named the place."""
        scan = self._scan
        if not scan.has_problems:
            first = self.signed_through + 1 if self.signed_through < position else 1
            scan.report(
                f"the log was rewritten between here and position {position}: its hash there is "
                f"not the one in {witness}",
                first,
            )

    def _compare(self, checkpoint: Checkpoint) -> None:
        scan, position = self._scan, checkpoint.position
        name = f"the checkpoint of position {position}"
        if not is_valid_checkpoint(checkpoint):
            scan.report_general(f"{name} is not validly signed")
        elif checkpoint.namespace != scan.state.namespace:
            scan.report_general(f"the checkpoint is of the namespace {checkpoint.namespace}")
        elif position < scan.began_after:
            scan.report_general(f"{name} is in the archived part, which was not read")
        elif position > scan.position and isinstance(scan.source, ArchivedLog):
            self.later_checkpoints += 1
        elif position > scan.position:
            shortened = f"the log was shortened: a checkpoint shows that it reached {position}"
            scan.report(shortened, scan.position + 1)
        elif position not in self._found or self._found[position].head != checkpoint.head:
            rewritten = "the log was rewritten here or earlier: its hash is not the checkpoint's"
            scan.report(rewritten, position)
        else:
            self._check_root(self._found[position], checkpoint)
            if checkpoint.public_key in self._trusted:
                self.trusted_through = max(self.trusted_through, position)

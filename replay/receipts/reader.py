"""Reads a receipt, checks it against itself, and serves it to `replay` and `explain`."""

import codecs
from collections.abc import AsyncGenerator, Collection, Iterator
from itertools import pairwise, zip_longest
from pathlib import Path

import msgspec

from routebook.broker.bus import Stored
from routebook.replay.content_check import is_intact
from routebook.replay.receipts.format import (
    RECEIPT_FORMAT,
    RECEIPT_START,
    SEAL_START,
    Receipt,
    content_digests,
    event_of,
    seal_line,
)
from routebook.replay.receipts.inputs import TAKEN_AS_RECORDED, registry_of, restore_inputs
from routebook.replay.sources import Digest
from routebook.replay.wording import listing
from routebook.routing.examples import SetKey
from routebook.routing.state import State
from routebook.schemas import events
from routebook.schemas.errors import DamagedLog, InvalidInput
from routebook.schemas.limits import KIB
from routebook.schemas.subjects import split_id
from routebook.store.audit_file import Content, Kind
from routebook.store.batches import Chain
from routebook.store.examples import StoredSets
from routebook.store.merkle import SALT_BYTES, Span, subtree_hashes
from routebook.store.signatures import (
    is_signed,
    is_valid_checkpoint,
    key_statement,
    receipt_statement,
)


def is_receipt(path: Path) -> bool:
    """Whether the file starts as a receipt does. A pipe is left unread."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(KIB).removeprefix(codecs.BOM_UTF8).lstrip().startswith(RECEIPT_START)


class ReceiptFile:
    """A receipt, as a `Source` and an `Excerpt`. Raises `DamagedLog` if it cannot be parsed."""

    def __init__(self, data: bytes) -> None:
        lines = [line for line in data.removeprefix(codecs.BOM_UTF8).splitlines() if line.strip()]
        self.is_resaved = data != b"\n".join(lines) + b"\n"
        try:
            self.receipt = receipt = msgspec.json.decode(lines[0], type=Receipt)
            if receipt.routebook_receipt != RECEIPT_FORMAT:
                raise ValueError(f"its format is {receipt.routebook_receipt}")
            self.events = [event_of(entry) for entry in receipt.events]
            self._configuration = {entry.number: event_of(entry) for entry in receipt.configuration}
        except (ValueError, RecursionError) as error:
            raise DamagedLog(
                f"the receipt cannot be read ({error}); it is altered, or from a newer Routebook"
            ) from None
        self.has_content = receipt.with_content
        self.subtrees: dict[Span, bytes] = {}  # all that follow from the proof, if it holds
        self.messages: dict[tuple[str, int], Content] = {}
        faults = (
            *self._check_signatures(lines),
            *self._check_proof(),
            *self._check_events(),
            *self._check_content(lines[2:]),
        )
        self.damage: list[tuple[int | None, str]] = [(None, fault) for fault in faults]

    @property
    def restated_agents(self) -> list[str]:
        """The agents whose settings only the seal vouches for."""
        restated = (self._configuration[e.number] for e in self.receipt.configuration if not e.salt)
        return sorted({e.agent.name for e in restated if isinstance(e, events.AgentRegistered)})

    @property
    def taken_as_recorded(self) -> list[str]:
        taken = list(TAKEN_AS_RECORDED)
        if any(each.conversation for each in self.receipt.inputs):
            taken.append("the conversation's state: its agent, its confidence and open questions")
        if agents := self.restated_agents:
            taken.append(f"the settings of {listing(agents)}, whose events hold examples' text")
        return taken

    def _check_signatures(self, lines: list[bytes]) -> Iterator[str]:
        receipt, head = self.receipt, self.receipt.checkpoint
        for key, rotation in zip(receipt.keys, receipt.rotations, strict=False):
            statement = key_statement(head.namespace, rotation.public_key)
            if not is_signed(key, rotation.endorsement, statement):
                yield "a new signing key is not endorsed by the one before it"
        if not (head.root and head.public_key == receipt.keys[-1] and is_valid_checkpoint(head)):
            yield "the receipt's root was not signed by the log's key"
        line = lines[1] if len(lines) > 1 else b""
        seal = line.removeprefix(SEAL_START)[:-2].decode(errors="replace")
        statement = receipt_statement(head.namespace, lines[0])
        if line != seal_line(seal.lower()) or not is_signed(receipt.keys[-1], seal, statement):
            yield "the receipt was altered: it does not match its seal"

    def _check_proof(self) -> Iterator[str]:
        receipt, head = self.receipt, self.receipt.checkpoint
        proved = [*receipt.events, *(entry for entry in receipt.configuration if entry.salt)]
        try:
            if any(len(bytes.fromhex(entry.salt)) != SALT_BYTES for entry in proved):
                raise ValueError("a salt has the wrong length")
            given = {(start, end): bytes.fromhex(digest) for start, end, digest in receipt.proof}
            given |= {(entry.number, entry.number + 1): entry.hash() for entry in proved}
            if len(given) != len(receipt.proof) + len(proved):
                raise ValueError("a place in the tree is given twice")
            subtrees = subtree_hashes(head.leaves, given)
        except ValueError as error:
            yield f"the proof is incomplete: {error}"
            return
        if subtrees[0, head.leaves].hex() == head.root:
            self.subtrees = subtrees
        else:
            yield "an event is not in the signed log: the proof gives another root"

    def _check_events(self) -> Iterator[str]:
        receipt = self.receipt
        if not (self.events and isinstance(self.events[0], events.Received | events.Adopted)):
            yield "the receipt does not begin with the task's arrival"
        if any(a.number >= b.number for a, b in pairwise(receipt.events)):
            yield "the events are not in the log's order"
        own = (event for event in self.events if not isinstance(event, events.DispatcherLeft))
        if any(getattr(event, "task", None) != receipt.task for event in own):
            yield "an event is not the task's"
        for entry in receipt.configuration:
            event = self._configuration[entry.number]
            may_lack_salt = entry.format == 1 and isinstance(event, events.AgentRegistered)
            if not isinstance(event, events.Change | events.Revised):
                yield "an event of the configuration is of another kind"
            elif not (entry.salt or may_lack_salt):
                yield "an event of the configuration has no proof"
        for inputs in receipt.inputs:
            if any(n >= inputs.before or n not in self._configuration for n in inputs.revision):
                yield "a revision names an event that is missing, or that came after the decision"

    def _check_content(self, lines: list[bytes]) -> Iterator[str]:
        wanted = content_digests(self.events) if self.has_content else []
        for digest, line in zip_longest(wanted, lines):
            if digest is None or line is None:
                yield "content was left out" if digest else "the file goes on after its end"
                return
            if content := _intact_content(digest, line):
                self.messages[content.content, content.sequence] = content
            else:
                yield f"the content of the {digest.kind} does not match its digest"

    def steps(self, state: State) -> Iterator[tuple[int, events.Event]]:
        receipt = self.receipt
        inputs_before = {each.before: each for each in receipt.inputs}
        for entry, event in zip(receipt.events, self.events, strict=True):
            if inputs := inputs_before.get(entry.number):
                revision = filter(None, map(self._configuration.get, inputs.revision))
                state.registry = registry_of(receipt.opened_in_format, revision)
                restore_inputs(state, receipt.task, inputs)
            if isinstance(event, events.Decided):
                state.decisions = event.number - 1
            elif isinstance(event, events.DispatcherLeft):
                state.dispatchers[event.dispatcher] = 0
            yield entry.position, event

    async def length(self) -> int | None:
        return None

    async def start(self, task_id: str | None, since_ms: int | None) -> tuple[State, Chain]:
        own = self.receipt.task
        if task_id not in (None, own, split_id(own)[1]) and not self.damage:
            raise InvalidInput(f"this receipt is of the task {own!r}, and not of {task_id!r}")
        return State(namespace=self.receipt.checkpoint.namespace), Chain()

    async def pages(self, after: Chain) -> AsyncGenerator[list[Stored], None]:
        yield []  # it holds no whole batch

    async def contents(
        self, wanted: list[Digest]
    ) -> AsyncGenerator[tuple[Digest, Content | None], None]:
        for each in wanted:
            yield each, self.messages.get((each.kind, each.sequence))

    async def message(self, kind: Kind, sequence: int) -> bytes | None:
        content = self.messages.get((kind, sequence))
        return content.data if content else None

    async def example_sets(self, keys: Collection[SetKey]) -> StoredSets:
        return {}


def _intact_content(digest: Digest, line: bytes) -> Content | None:
    """Return a line's content if it is intact and in canonical form: the seal does not cover it."""
    try:
        content = msgspec.json.decode(line, type=Content)
        is_canonical = msgspec.json.encode(content) == line
        is_canonical &= content.key == bytes.fromhex(content.key).hex()
    except (ValueError, RecursionError):
        return None
    is_in_place = (content.content, content.sequence) == (digest.kind, digest.sequence)
    is_canonical &= not (content.text and content.base64)
    return content if is_canonical and is_in_place and is_intact(digest, content) else None

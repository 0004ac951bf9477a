"""Makes and seals a receipt. This needs the signing key and the tree, so a coordinator runs it."""

import asyncio
from collections.abc import Mapping
from typing import Any, get_args

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec.structs import astuple, replace

from routebook.replay.log_scan import LogScan
from routebook.replay.receipts.format import (
    RECEIPT_FORMAT,
    Entry,
    Inputs,
    Receipt,
    Rotation,
    event_of,
    seal_line,
)
from routebook.replay.receipts.inputs import record_inputs
from routebook.replay.sources import Source
from routebook.schemas import events
from routebook.schemas.control import AskReceipt, Checkpoint
from routebook.schemas.errors import DamagedLog, Refused
from routebook.store.batches import decode_batch
from routebook.store.merkle import BatchLeaves, Leaf, proof_spans, subtree_hashes
from routebook.store.signatures import is_valid_checkpoint, receipt_statement
from routebook.store.tree_index import TreeIndex


async def issue_receipt(
    request: AskReceipt, source: Source, tree: TreeIndex, head: Checkpoint, key: Ed25519PrivateKey
) -> bytes:
    """Return the sealed receipt of a task that is in the log up to `head`, which `key` signed."""
    collector = _Collector(
        await LogScan.begin(source, request.task_id), request.task_id, tree, head
    )
    try:
        cuts = [_size_at(each, tree, head) for each in request.checkpoints if each.root]
        await collector.run()
        receipt = _assemble(request, collector, tree, head, cuts)
    except (LookupError, ValueError) as error:
        raise DamagedLog(
            f"the task index does not match the log ({error}); run `routebook verify`, and if the "
            "log is sound, delete the coordinator's index file so that it is rebuilt"
        ) from None
    line = msgspec.json.encode(receipt)
    signature = key.sign(receipt_statement(head.namespace, line)).hex()
    return b"%s\n%s\n" % (line, seal_line(signature))


def _size_at(checkpoint: Checkpoint, tree: TreeIndex, head: Checkpoint) -> int:
    if not is_valid_checkpoint(checkpoint):
        raise Refused(f"the checkpoint of position {checkpoint.position} is not validly signed")
    size = checkpoint.leaves
    if size > head.leaves or tree.hash_of((0, size)).hex() != checkpoint.root:
        raise Refused(
            f"the checkpoint of position {checkpoint.position} is not of this log, or the log was "
            "rewritten or shortened; run `routebook verify --checkpoint FILE`"
        )
    return size


class _Collector:
    """Reads the log while the task is open, for its events and the inputs of its decisions."""

    def __init__(self, scan: LogScan, task_id: str, tree: TreeIndex, head: Checkpoint) -> None:
        self._scan, self._task_id, self._tree, self._head = scan, task_id, tree, head
        self.leaves = tree.kept_leaves(task_id, head.leaves)
        self.inputs: dict[int, Inputs] = {}
        self._found: dict[events.Event, Inputs | None] = {}  # in the current batch
        self._has_ended = any(isinstance(event_of(e), events.Adopted) for e in self.leaves.values())

    async def run(self) -> None:
        scan = self._scan
        kinds = [kind for kind in get_args(events.Event) if "task" in kind.__struct_fields__]
        watchers: dict[type, Any] = dict.fromkeys(kinds, self._on_event)
        watchers[events.DispatcherLeft] = self._on_dispatcher_left
        scan.after_batch = self._after_batch
        scan.after_page.append(lambda: asyncio.sleep(0))  # the coordinator goes on routing
        await scan.run(
            watchers, until=lambda: self._has_ended or scan.position >= self._head.position
        )
        if scan.has_problems:
            raise DamagedLog(f"the log is not sound ({scan.problems[0]}); run `routebook verify`")
        if not (self.inputs or self._has_ended):
            raise DamagedLog("the part of the log that holds the task cannot be read")

    def _on_event(self, event: Any) -> None:
        if event.task != self._task_id:
            return
        if isinstance(event, events.Decided):
            self._found[event] = record_inputs(self._scan.state, event.task)
        else:
            self._found[event] = Inputs(0, ()) if isinstance(event, events.Received) else None
        self._has_ended |= isinstance(event, events.Finished)

    def _on_dispatcher_left(self, event: events.DispatcherLeft) -> None:
        task = self._scan.state.tasks.get(self._task_id)
        if task and task.holder == event.dispatcher:
            self._found[event] = None

    def _after_batch(self) -> None:
        scan = self._scan
        if self._found and scan.position <= self._head.position and not scan.has_problems:
            leaves = BatchLeaves(scan.batch, scan.state.secret_check)
            first = self._tree.number_of(leaves.leaf(0))
            kinds = set(map(type, self._found))
            for index, event in enumerate(decode_batch(scan.position, scan.batch).events):
                if type(event) in kinds and event in self._found:
                    self.leaves[first + index] = leaves.leaf(index)
                    if inputs := self._found[event]:
                        self.inputs[first + index] = inputs
        self._found.clear()


def _assemble(
    request: AskReceipt, task: _Collector, tree: TreeIndex, head: Checkpoint, cuts: list[int]
) -> Receipt:
    # The key may be newer than the head that it signed.
    shared = tree.shared_leaves(tree.frontier.size)
    shared_events = {number: event_of(leaf) for number, leaf in shared.items()}
    if not isinstance(opening := shared_events[0], events.LogOpened):
        raise LookupError("its first event is not the log's opening")
    rotations = [
        Rotation(event.public_key, event.endorsement)
        for event in shared_events.values()
        if isinstance(event, events.KeyRotated)
    ]
    while rotations and rotations[-1].public_key != head.public_key:
        rotations.pop()
    inputs = [
        replace(each, before=number, revision=_revision_before(number, shared_events))
        for number, each in task.inputs.items()
    ]
    configuration = [
        _entry(number, _without_examples(shared[number], shared_events[number]))
        for number in sorted({number for each in inputs for number in each.revision})
    ]
    own = [_entry(number, task.leaves[number]) for number in sorted(task.leaves)]
    leaves = {(e.number, e.number + 1): e.hash() for e in (*configuration, *own) if e.salt}
    spans = proof_spans(head.leaves, sorted(start for start, _ in leaves), cuts)
    proof = {span: tree.hash_of(span) for span in spans}
    if subtree_hashes(head.leaves, leaves | proof)[0, head.leaves].hex() != head.root:
        raise LookupError("its hashes do not give the signed root")
    return Receipt(
        routebook_receipt=RECEIPT_FORMAT,
        task=request.task_id,
        with_content=request.with_content,
        opened_in_format=opening.format,
        first_key=opening.public_key,
        rotations=rotations,
        checkpoint=head,
        events=own,
        configuration=configuration,
        inputs=inputs,
        proof=[(*span, digest.hex()) for span, digest in proof.items()],
    )


def _entry(number: int, leaf: Leaf) -> Entry:
    return Entry(*astuple(leaf), number)  # type: ignore[call-arg]


def _without_examples(leaf: Leaf, event: events.Event) -> Leaf:
    """Remove configured examples from a leaf of format 1: they may be other people's tasks."""
    if not (isinstance(event, events.AgentRegistered) and event.agent.examples):
        return leaf
    restated = replace(event, agent=event.agent.without_text())
    return replace(leaf, salt="", event=msgspec.json.encode(restated).decode())


def _revision_before(end: int, shared: Mapping[int, events.Event]) -> tuple[int, ...]:
    """Return the numbers of the events that make up the revision in force before leaf `end`.

    They are in the order of the registry's agents and routes, with Revised last.
    """
    in_force: dict[tuple[str, str], int] = {}
    staged: list[tuple[int, events.Change]] = []
    revised: tuple[int, ...] = ()
    for number, event in shared.items():
        if number >= end:
            break
        if isinstance(event, events.Change):
            staged.append((number, event))
        elif isinstance(event, events.Revised):
            for each in staged:
                _put_in_force(in_force, *each)
            staged, revised = [], (number,)
        elif isinstance(event, events.LeaderChanged | events.Repaired):
            staged = []
    return *in_force.values(), *revised


def _put_in_force(in_force: dict[tuple[str, str], int], number: int, change: events.Change) -> None:
    match change:
        case events.AgentRegistered():
            in_force["agent", change.agent.name] = number
        case events.RouteSet():
            in_force["route", change.route.name] = number
        case events.AgentRemoved():
            in_force.pop(("agent", change.name), None)
        case events.RouteRemoved():
            in_force.pop(("route", change.name), None)

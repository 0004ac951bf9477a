"""`verify` for a receipt: checks it, and ties it to the auditor's key and checkpoints."""

from collections.abc import Sequence
from functools import partial
from typing import Literal, get_args

from msgspec import Struct

from routebook.replay.log_scan import LogProblem, LogScan
from routebook.replay.receipts.reader import ReceiptFile
from routebook.replay.wording import count
from routebook.schemas.control import Checkpoint
from routebook.schemas.events import (
    Accepted,
    Adopted,
    Decided,
    Declined,
    Dispatched,
    Erased,
    Finished,
    Returned,
)
from routebook.store.merkle import peak_spans
from routebook.store.signatures import is_valid_checkpoint

_FollowUp = Decided | Dispatched | Accepted | Returned | Declined  # each follows from another event


class Comparison(Struct, frozen=True):
    """What a receipt and one checkpoint prove together.

    holds_all: the checkpoint's log holds every event of the receipt.
    extended: the receipt's log goes on from the checkpoint's, which ends before some events.
    unproved: nothing contradicts the checkpoint, and neither of these can be shown.
    """

    position: int
    outcome: Literal["holds_all", "extended", "unproved"]
    events_within: int  # the task's events that are proved to be in the checkpoint's log

    def describe(self, events: int) -> str:
        later = f"{count(events - self.events_within, 'event')} came after it"
        meanings = {
            "holds_all": "it covers every event",
            "extended": f"the receipt's log goes on from it, and {later}",
            "unproved": "not tied to the receipt",
        }
        return f"position {self.position}: {meanings[self.outcome]}"


class ReceiptVerification(Struct, kw_only=True, frozen=True):
    ok: bool
    verdict: str
    problems: list[LogProblem]
    task_id: str
    namespace: str
    status: str
    erased: bool
    events: int
    position: int  # where the log ended when the receipt was made
    root: str
    public_keys: list[str]  # oldest first
    signer_checked: bool
    comparisons: list[Comparison]
    content_checked: int
    caveats: list[str]

    @property
    def facts(self) -> list[tuple[str, str]]:
        """What was checked, as a heading and a sentence each."""
        status = self.status + ", and erased" * self.erased
        facts = [
            ("Task", f"{self.task_id}: {status}"),
            ("Events", f"{self.events:,}, in the log up to position {self.position}"),
            ("Root", self.root),
            ("Key", ", then ".join(self.public_keys)),
        ]
        facts += [("Checkpoint", each.describe(self.events)) for each in self.comparisons]
        if self.content_checked:
            facts.append(("Content", f"{self.content_checked:,} matching their digests"))
        return facts


async def verify_receipt(
    file: ReceiptFile, *, key: str | None = None, checkpoints: Sequence[Checkpoint] = ()
) -> ReceiptVerification:
    """Check a receipt. `key` is a trusted public key; by default, the checkpoints' keys."""
    receipt, scan = file.receipt, await LogScan.begin(file)
    await scan.run(dict.fromkeys(get_args(_FollowUp), partial(_check_for_gap, scan)))
    problems = scan.problems
    if file.is_resaved:
        resaved = "the file was saved again, with other line ends, blank lines or a byte-order mark"
        problems.append(LogProblem(None, f"{resaved}; use it as it was written"))

    trusted = {each.public_key for each in checkpoints} if key is None else {key}
    is_trusted = not trusted.isdisjoint(receipt.keys)
    if trusted and not is_trusted:
        unknown = (
            "the trusted key did not sign this receipt. Either it is of another log, or the key "
            "was rotated after the receipt was made; then use the earlier key, or ask for a new "
            "receipt"
        )
        problems.append(LogProblem(None, unknown))
    comparisons, caveats = [], []
    for checkpoint in checkpoints if file.subtrees else ():
        if fault := _contradiction(file, checkpoint):
            problems.append(
                LogProblem(None, f"the checkpoint of position {checkpoint.position} {fault}")
            )
        else:
            comparisons.append(comparison := _compare(file, checkpoint))
            if comparison.outcome == "unproved":
                caveats.append(_what_to_ask_for(checkpoint))
    if not checkpoints:
        caveats.append(
            "Only a --checkpoint shows that the key's holder did not rewrite the log."
            if key
            else "Anyone can write such a receipt. Give --key or --checkpoint to check who did."
        )
    caveats.append(
        "Only the receipt's seal says that the task had no further event up to position "
        f"{receipt.checkpoint.position}. It says nothing of later ones, such as an erasure."
    )
    return ReceiptVerification(
        ok=not problems,
        verdict="not sound" if problems else _verdict(is_trusted, comparisons),
        problems=problems,
        task_id=receipt.task,
        namespace=receipt.checkpoint.namespace,
        status=_status(file),
        erased=any(isinstance(event, Erased) for event in file.events),
        events=len(file.events),
        position=receipt.checkpoint.position,
        root=receipt.checkpoint.root,
        public_keys=receipt.keys,
        signer_checked=is_trusted and not problems,
        comparisons=comparisons,
        content_checked=len(file.messages),
        caveats=caveats,
    )


def _check_for_gap(scan: LogScan, event: _FollowUp) -> None:
    """Notice an event that the key's holder left out, where a later one depends on it."""
    if not (task := scan.state.tasks.get(event.task)):
        return  # the scan reports this
    if isinstance(event, Decided):
        follows = event.attempt == task.attempt + 1 and task.agent is None
    else:
        follows = (task.agent if isinstance(event, Dispatched) else task.holder) is not None
    if not follows:
        scan.report(f"an event before this {type(event).__name__} was left out")


def _contradiction(file: ReceiptFile, checkpoint: Checkpoint) -> str | None:
    head = file.receipt.checkpoint
    if not is_valid_checkpoint(checkpoint):
        return "is not validly signed"
    if checkpoint.namespace != head.namespace:
        return f"is of the namespace {checkpoint.namespace}"
    differs = checkpoint.position == head.position and checkpoint.head != head.head
    for span, peak in zip(peak_spans(checkpoint.leaves), checkpoint.peaks, strict=True):
        differs |= span in file.subtrees and file.subtrees[span].hex() != peak
    if differs:
        return "contradicts the receipt: it is of another log, or the log was rewritten"
    return None


def _compare(file: ReceiptFile, checkpoint: Checkpoint) -> Comparison:
    """Count the events in the checkpoint's log: those whose proof leads to one of its peaks."""
    spans = list(peak_spans(checkpoint.leaves))
    shared = [span for span in spans if span in file.subtrees]
    numbers = [entry.number for entry in file.receipt.events]
    within = sum(start <= number < end for number in numbers for start, end in shared)
    if within == len(numbers):
        return Comparison(checkpoint.position, "holds_all", within)
    is_extended = bool(spans) and shared == spans
    return Comparison(checkpoint.position, "extended" if is_extended else "unproved", within)


def _what_to_ask_for(checkpoint: Checkpoint) -> str:
    name = f"The checkpoint of position {checkpoint.position}"
    if not checkpoint.root:
        return (
            f"{name} is from an older Routebook and has no root, so only its key was used. Ask for "
            "a new one from `routebook checkpoint`, and a receipt that is made after it."
        )
    return (
        f"{name} agrees with the receipt as far as they overlap, but they are not proved to be of "
        "one history. Send it to the operator, and ask for "
        "`routebook receipt ID FILE --checkpoint CHECKPOINT`."
    )


def _verdict(is_trusted: bool, comparisons: list[Comparison]) -> str:
    if not is_trusted:
        return "consistent, signer not checked"
    outcomes = {each.outcome for each in comparisons}
    verdict = "verified: signed by the trusted key"
    if "holds_all" in outcomes:
        return f"{verdict}, and every event is in the checkpoint's log"
    if "extended" in outcomes:
        return f"{verdict}, in a log that goes on from the checkpoint"
    return f"{verdict}, but not tied to the checkpoint" if outcomes else verdict


def _status(file: ReceiptFile) -> str:
    for event in file.events:
        if isinstance(event, Finished | Adopted):
            return event.status if isinstance(event, Finished) else "adopted"
    return "open"

"""Asks the coordinator for a receipt, adds the content, and writes the file."""

from collections.abc import Sequence
from contextlib import aclosing
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from routebook.broker.requests import command
from routebook.replay.content_check import is_intact
from routebook.replay.drafts import check_folder, draft_of
from routebook.replay.receipts.format import content_digests
from routebook.replay.receipts.reader import ReceiptFile, is_receipt
from routebook.replay.sources import Digest, LiveLog, digests_in
from routebook.schemas.control import AskReceipt, Checkpoint, SealedReceipt
from routebook.schemas.errors import InvalidInput, Refused
from routebook.store.audit_file import Content

_TIMEOUT_S = 600  # the coordinator reads the log for as long as the task was open
_REMOVED = {
    "dropped": "was deleted by `archive --drop-content`",
    "erased": "has expired or was erased in the archive",
}


class SavedReceipt(Struct, frozen=True):
    file: str
    size_bytes: int
    task_id: str
    events: int
    messages: int  # of content
    checkpoint: Checkpoint  # the signed root that the receipt leads to


async def save_receipt(
    log: LiveLog,
    task_id: str,
    path: Path,
    *,
    with_content: bool = False,
    checkpoints: Sequence[Checkpoint] = (),
) -> SavedReceipt:
    """Write the receipt. It appears whole or not at all, and only its owner can read it."""
    check_folder(path)
    if path.exists() and not (is_receipt(path) or (path.is_file() and not path.stat().st_size)):
        raise InvalidInput(f"{path} exists and is not a receipt; choose another name")
    request = AskReceipt(task_id, with_content, list(checkpoints))
    sealed = (await command(log.bus, "receipt", request, SealedReceipt, _TIMEOUT_S)).text.encode()
    file = ReceiptFile(sealed)
    contents = await _contents(log, _wanted(file)) if with_content else []
    with draft_of(path, 0o600) as draft:
        size_bytes = draft.write_bytes(sealed + msgspec.json.Encoder().encode_lines(contents))
    receipt = file.receipt
    return SavedReceipt(
        str(path), size_bytes, receipt.task, len(file.events), len(contents), receipt.checkpoint
    )


def _wanted(file: ReceiptFile) -> list[Digest]:
    """Give each digest its position, which says whether its message is archived."""
    entries = zip(file.receipt.events, file.events, strict=True)
    positions = {d: entry.position for entry, event in entries for d in digests_in(event)}
    return [replace(each, position=positions[each]) for each in content_digests(file.events)]


async def _contents(log: LiveLog, wanted: list[Digest]) -> list[Content]:
    found: dict[Digest, Content] = {}
    async with aclosing(log.contents(wanted)) as contents:
        async for digest, content in contents:
            if log.keyless:
                raise log.keyless
            absence = log.archive.absence(digest) if log.archive and not content else None
            if cause := _REMOVED.get(absence or ""):
                raise Refused(f"the content of {digest.task!r} {cause}; leave out --with-content")
            if not (content and is_intact(digest, content)):
                raise Refused(
                    f"the {digest.kind} message of {digest.task!r} is gone, altered, or in an "
                    "archive that cannot be reached; leave out --with-content, or see "
                    "`routebook verify`"
                )
            found[digest] = content
    return [found[digest] for digest in wanted]

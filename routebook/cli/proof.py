"""`routebook export`, `receipt`, `checkpoint` and `verify`."""

from pathlib import Path

import msgspec

from routebook.broker.connection import open_bus
from routebook.broker.requests import command
from routebook.cli.options import NATS, Checkpoints, Json, Nats, person_in
from routebook.cli.printing import one_line, print_json, say, warn
from routebook.cli.sources import From, open_source, print_caveats, print_problems, reading
from routebook.cli.tasks import warn_of_same_user_id
from routebook.replay import export as exporting
from routebook.replay import verify as verifying
from routebook.replay.drafts import refuse_hyphen
from routebook.replay.receipts.reader import ReceiptFile
from routebook.replay.receipts.save import save_receipt
from routebook.replay.receipts.verify import ReceiptVerification, verify_receipt
from routebook.replay.sources import LiveLog
from routebook.replay.trusted import read_checkpoints, read_trusted
from routebook.replay.wording import count
from routebook.schemas.control import Checkpoint, TakeCheckpoint
from routebook.schemas.errors import InvalidInput
from routebook.schemas.tasks import check_id


async def export(
    file: Path | None = None,
    /,
    *,
    with_content: bool = False,
    user_id: str | None = None,
    json: Json = False,
    nats: Nats = NATS,
) -> int:
    """Write the log as one file, which explain, replay, history and verify read with --from.

    routebook export audit.jsonl
    routebook export ada.jsonl --user ada

    Parameters
    ----------
    file
        Where to write. An earlier export there is replaced.
        With --user it may be left out, to print the export.
    with_content
        Also include tasks, Results and LLMs' words. Erasure cannot reach such a file.
    user_id
        Write this person's tasks and answers instead, and nothing of anyone else's.
        --user means the same, unless it goes with a password.
    """
    if file:
        refuse_hyphen(file)
    user_id, nats = person_in(user_id, nats)
    if user_id:
        return await _export_user(file, user_id, json, nats)
    if not file:
        raise InvalidInput("name the file to write, as in `routebook export audit.jsonl`")
    async with (
        open_bus(nats.settings) as bus,
        reading(log := LiveLog(bus), "Exporting") as progress,
    ):
        done = await exporting.export(log, file, with_content=with_content, progress=progress)
    if json:
        print_json(done)
    else:
        content = count(done.messages, "stored message") if with_content else "no user text"
        size = f"{count(done.batches, 'batch', 'batches')}, {done.size_bytes:,} bytes"
        say(one_line(f"Wrote {file}: {size}, with {content}."))
        if not done.checkpoint:
            warn("No coordinator signed the head, so the file may end in an unsigned tail.")
        print_problems(done.problems)
    return 1 if done.problems else 0


async def _export_user(file: Path | None, user_id: str, json: bool, nats: Nats) -> int:
    from routebook.replay.user_export import export_user, write_user

    async with open_bus(nats.settings) as bus:
        if file:
            done = await export_user(bus, user_id, file)
        else:
            done = await write_user(bus, user_id, print_json, "-")
    if file and json:
        print_json(done)
    elif file:
        say(one_line(f"Wrote {file}: {count(done.tasks, 'task')} of {done.user_id}."))
    for open_id in done.open_task_ids:
        warn(f"Still open, so without a Result: {one_line(open_id)}")
    warn_of_same_user_id(done.same_id_elsewhere)
    return 0


async def receipt(
    task_id: str,
    file: Path,
    /,
    *,
    with_content: bool = False,
    checkpoints: Checkpoints = None,
    json: Json = False,
    nats: Nats = NATS,
) -> None:
    """Write the proof of one task, which verify, replay and explain read with --from.

    routebook receipt ticket-7 receipt.jsonl --checkpoint checkpoint.json
    routebook verify --from receipt.jsonl --checkpoint checkpoint.json

    Parameters
    ----------
    task_id
        The task's id. If several producers have used it, write it as @PRODUCER::ID.
    file
        Where to write. An earlier receipt there is replaced.
    with_content
        Also include the task, its Result and an LLM's words. Erasure cannot reach such a file.
    checkpoints
        A checkpoint that the auditor holds. The receipt then proves that the log goes on from it.
    """
    check_id(task_id)
    refuse_hyphen(file)
    kept = read_checkpoints(checkpoints or ())
    async with open_bus(nats.settings) as bus:
        saved = await save_receipt(
            LiveLog(bus), task_id, file, with_content=with_content, checkpoints=kept
        )
    if json:
        return print_json(saved)
    content = count(saved.messages, "stored message") if saved.messages else "no user text"
    size = f"{count(saved.events, 'event')} of {saved.task_id}, {saved.size_bytes:,} bytes"
    return say(one_line(f"Wrote {file}: {size}, with {content}."))


async def checkpoint(*, rotate_key: bool = False, json: Json = False, nats: Nats = NATS) -> None:
    """Print the log's signed head and public key. Keep it where the operator cannot change it.

    routebook checkpoint > checkpoint.json
    routebook verify --checkpoint checkpoint.json

    Parameters
    ----------
    rotate_key
        First make a new signing key, which the old one endorses.
    """
    async with open_bus(nats.settings) as bus:
        signed = await command(bus, "checkpoint", TakeCheckpoint(rotate_key), Checkpoint)
    if json:
        return print_json(signed)
    # JSON either way, so that whatever was saved can be given to verify.
    return say(msgspec.json.format(msgspec.json.encode(signed)).decode())


async def verify(
    *,
    key: str | None = None,
    checkpoints: Checkpoints = None,
    file: From = None,
    json: Json = False,
    nats: Nats = NATS,
) -> int:
    """Check that nothing in the log, or in a receipt, was altered or left out.

    routebook verify
    routebook verify --from audit.jsonl --checkpoint checkpoint.json

    Parameters
    ----------
    key
        A public key that you trust, in hex or in a file. Keys that it endorsed count too.
    checkpoints
        A file of one or more checkpoints, kept earlier. It exposes a rewritten or shortened log.
    """
    trusted, kept = read_trusted(key, checkpoints)
    report: verifying.Verification | ReceiptVerification
    async with open_source(file, nats, or_receipt=True) as source:
        if isinstance(source, ReceiptFile):
            report = await verify_receipt(source, key=trusted, checkpoints=kept)
        else:
            async with reading(source, "Verifying") as progress:
                report = await verifying.verify(
                    source, key=trusted, checkpoints=kept, progress=progress
                )
    if json:
        print_json(report)
    else:
        say(f"Result: {report.verdict}.\n")
        for heading, fact in report.facts:
            say(f"{heading:<15}{one_line(fact)}")
        print_problems(report.problems, "receipt" if isinstance(source, ReceiptFile) else "log")
        print_caveats(report.caveats)
    return 0 if report.ok else 1

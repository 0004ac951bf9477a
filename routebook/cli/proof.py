"""`routebook export`, `checkpoint` and `verify`."""

import re
from pathlib import Path
from typing import Annotated

import msgspec
from cyclopts import Parameter

from routebook.broker.connection import open_bus
from routebook.broker.requests import command
from routebook.cli.files import refuse_hyphen
from routebook.cli.options import NATS, Json, Nats
from routebook.cli.printing import one_line, print_json, say, warn
from routebook.cli.sources import From, open_source, print_caveats, print_problems, reading
from routebook.replay import export as exporting
from routebook.replay import verify as verifying
from routebook.replay.sources import LiveLog
from routebook.replay.wording import count
from routebook.schemas.control import Checkpoint, TakeCheckpoint
from routebook.schemas.errors import InvalidInput
from routebook.schemas.limits import MIB

_CHECKPOINTS_BYTES = 16 * MIB
_is_key = re.compile(r"[0-9a-fA-F]{64}").fullmatch
_decode_checkpoints = msgspec.json.Decoder(Checkpoint).decode_lines


async def export(
    file: Path, /, *, with_content: bool = False, json: Json = False, nats: Nats = NATS
) -> int:
    """Write the log as one file, which explain, replay, history and verify read with --from.

    routebook export audit.jsonl

    Parameters
    ----------
    file
        Where to write. An earlier export there is replaced.
    with_content
        Also include tasks, Results and LLMs' words. Erasure cannot reach such a file.
    """
    refuse_hyphen(file)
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
    checkpoints: Annotated[list[Path] | None, Parameter(name="--checkpoint")] = None,
    file: From = None,
    json: Json = False,
    nats: Nats = NATS,
) -> int:
    """Check that nothing in the log was altered or left out.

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
    async with open_source(file, nats) as source, reading(source, "Verifying") as progress:
        report = await verifying.verify(source, key=trusted, checkpoints=kept, progress=progress)
    if json:
        print_json(report)
    else:
        say(f"Result: {report.verdict}.\n")
        for heading, fact in report.facts:
            say(f"{heading:<15}{one_line(fact)}")
        print_problems(report.problems)
        print_caveats(report.caveats)
    return 0 if report.ok else 1


def read_trusted(key: str | None, files: list[Path] | None) -> tuple[str | None, list[Checkpoint]]:
    """What --key and --checkpoint give."""
    trusted = None if key is None else _read_key(key)
    return trusted, [each for path in files or () for each in _parse_checkpoints(path, _read(path))]


def _read_key(given: str) -> str:
    if not _is_key(text := given.strip()):
        if len(given) > 4096 or not (path := Path(given)).exists():
            raise InvalidInput(
                "--key is neither 64 hex digits nor a file; "
                "use the public_key that `routebook checkpoint` prints"
            )
        if not _is_key(text := _read(path)):
            return _parse_checkpoints(path, text)[0].public_key
    return text.lower()


def _read(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(_CHECKPOINTS_BYTES + 1)
    if len(data) > _CHECKPOINTS_BYTES:
        raise InvalidInput(f"{path} is over 16 MiB, so it is not a key or a checkpoint")
    try:
        return data.decode("utf-8-sig").strip()
    except UnicodeDecodeError:
        raise InvalidInput(f"{path} is not UTF-8 text; save it as UTF-8") from None


def _parse_checkpoints(path: Path, text: str) -> list[Checkpoint]:
    try:
        if found := _decode_checkpoints(text):
            return found
        cause = "it is empty"
    except (ValueError, RecursionError) as error:
        cause = str(error)
    raise InvalidInput(
        f"{path} is not a checkpoint ({cause}); save what `routebook checkpoint` prints"
    )

"""Reads what an auditor holds and trusts: a public key, and checkpoints."""

import re
from collections.abc import Iterable
from pathlib import Path

import msgspec

from routebook.schemas.control import Checkpoint
from routebook.schemas.errors import InvalidInput
from routebook.schemas.limits import MIB

_CHECKPOINTS_BYTES = 16 * MIB
_is_key = re.compile(r"[0-9a-fA-F]{64}").fullmatch
_decode_checkpoints = msgspec.json.Decoder(Checkpoint).decode_lines


def read_trusted(key: str | None, files: list[Path] | None) -> tuple[str | None, list[Checkpoint]]:
    """Return what --key and --checkpoint give."""
    return None if key is None else _read_key(key), read_checkpoints(files or ())


def read_checkpoints(files: Iterable[Path]) -> list[Checkpoint]:
    return [each for path in files for each in _parse_checkpoints(path, _read(path))]


def _read_key(given: str) -> str:
    if not _is_key(text := given.strip()):
        if len(given) > 4096 or not (path := Path(given)).exists() or path.is_dir():
            raise InvalidInput(
                "--key is neither 64 hex digits nor a file; "
                "use the public_key that `routebook checkpoint` prints"
            )
        if (text := _read(path)).startswith("{"):
            return _parse_checkpoints(path, text)[0].public_key
        if not _is_key(text):
            raise InvalidInput(
                f"{path} holds neither 64 hex digits nor a checkpoint; "
                "use the public_key that `routebook checkpoint` prints"
            )
    return text.lower()


def _read(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(_CHECKPOINTS_BYTES + 1)
    if len(data) > _CHECKPOINTS_BYTES:
        raise InvalidInput(f"{path} is over 16 MiB, so it is not a key or a checkpoint")
    try:
        return data.decode().replace("\ufeff", "").strip()  # joined files may each have the mark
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

"""Checks on the files that commands write."""

from pathlib import Path

from routebook.schemas.errors import InvalidInput


def refuse_hyphen(output: Path) -> None:
    """Whoever types it expects standard output, and would get a file called "-"."""
    if str(output) == "-":
        raise InvalidInput("this command cannot write to standard output; name a file")

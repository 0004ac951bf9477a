"""What the audit commands share: where the log is read from, and how findings are printed."""

from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from routebook.broker.connection import open_bus
from routebook.cli.options import Nats
from routebook.cli.printing import one_line, progress_bar, say
from routebook.cli.usage import from_hint, is_path
from routebook.replay.archived_log import is_archive, open_archive
from routebook.replay.log_scan import LogProblem, Progress
from routebook.replay.receipts.reader import ReceiptFile, is_receipt
from routebook.replay.sources import LiveLog, Source, open_file
from routebook.schemas.errors import InvalidInput, NotFound, Unreachable
from routebook.store.archive.format import MANIFEST

From = Annotated[
    Path | None,
    Parameter(
        name="--from",
        help="Read this archive, or file from `export` or `receipt`, and use no server.",
    ),
]

SHOWN = 10  # findings of one kind; --json has more


@asynccontextmanager
async def open_source(
    file: Path | None, nats: Nats, *, or_receipt: bool = False
) -> AsyncIterator[Source]:
    if file and file.name == MANIFEST:
        yield open_archive(file.parent)
    elif file and is_archive(file):
        yield open_archive(file)
    elif file and is_receipt(file):
        if not or_receipt:
            raise InvalidInput(
                f"{file} is a receipt, which only verify, explain and a plain replay can read; "
                "this needs a file from `routebook export`"
            )
        yield ReceiptFile(file.read_bytes())
    elif file:
        with open_file(file) as source:
            yield source
    else:
        async with open_bus(nats.settings) as bus:
            yield LiveLog(bus)


@contextmanager
def suggesting_from(task_id: str | None, file: Path | None) -> Iterator[None]:
    """Add a hint to the block's error if a file's name was given in place of a task's id."""
    try:
        yield
    except (NotFound, Unreachable) as error:
        if file or not task_id or not is_path(task_id):
            raise
        hint = one_line(f"{task_id} was taken as a task's id; {from_hint(task_id)}")
        raise (NotFound if isinstance(error, NotFound) else Unreachable)(
            f"{error}\n{hint}"
        ) from None


@asynccontextmanager
async def reading(source: Source, label: str) -> AsyncIterator[Progress]:
    with progress_bar(label, await source.length()) as advance:
        yield advance


def print_problems(problems: list[LogProblem], of: str = "log") -> None:
    if problems:
        say(f"\nThe {of} is not sound:")
    for problem in problems[:SHOWN]:
        say(f"  {one_line(problem)}")
    if len(problems) > SHOWN:
        say("  and more; --json lists the first hundred")


def print_caveats(caveats: Iterable[str]) -> None:
    for number, caveat in enumerate(caveats):
        say(("" if number else "\n") + one_line(caveat))

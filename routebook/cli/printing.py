"""Prints the text of users and agents safely: no escape code or markup in it takes effect.

Data goes to standard output. Warnings and progress go to standard error.
"""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

# Characters that a terminal acts on: control codes, and marks that reorder a line.
_BEYOND_ASCII = r"\x7f-\x9f\u202a-\u202e\u2066-\u2069"
_CONTROL = re.compile(rf"[\x00-\x08\x0b-\x1f\ud800-\udfff{_BEYOND_ASCII}]")
_CONTROL_IN_JSON = re.compile(f"[{_BEYOND_ASCII}]")


def plain(text: object) -> str:
    """Return the text with its control characters spelled out. Line breaks and tabs stay."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], str(text).replace("\r\n", "\n"))


def one_line(text: object, width: int | None = None) -> str:
    """Return `plain(text)` on one line, cut to `width` characters."""
    line = plain(" ".join(str(text).split()))
    return line if width is None or len(line) <= width else line[: width - 1] + "…"


def say(text: object = "", *, end: str = "\n") -> None:
    print(plain(text), end=end, flush=True)


def warn(text: object, *, end: str = "\n") -> None:
    print(plain(text), end=end, file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(json_line(value), flush=True)


def json_line(value: object) -> str:
    """Return one line of JSON, for anything that msgspec encodes."""
    from routebook.schemas.free_json import encode_exactly

    line = encode_exactly(value).decode()
    return _CONTROL_IN_JSON.sub(lambda found: f"\\u{ord(found[0]):04x}", line)


def console(*, stderr: bool = False) -> "Console":
    """Return a rich console that reads no markup."""
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    # A pipe has no width, and a wrapped row would defeat grep.
    width = None if stream.isatty() else 1000
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table. A cell that is None shows as a dash."""
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(one_line(column), overflow="fold")
    for row in rows:
        table.add_row(*("-" if cell is None else one_line(cell) for cell in row))
    console().print(table)


@contextmanager
def progress_bar(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Show a progress bar on a terminal while the block runs, and yield `advance(steps)`."""
    if not sys.stderr.isatty():
        yield lambda steps: None
        return

    from rich import progress

    screen = console(stderr=True)
    screen.soft_wrap = True  # for what is printed while the bar shows
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=screen,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        task = bar.add_task(one_line(label), total=total)
        yield lambda steps: bar.advance(task, steps)

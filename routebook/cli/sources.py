"""What the audit commands share: where the log is read from, and how findings are printed."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from routebook.broker.connection import open_bus
from routebook.cli.options import Nats
from routebook.cli.printing import one_line, progress_bar, say
from routebook.replay.sources import LiveLog, Source, open_file
from routebook.replay.walk import Problem, Progress

From = Annotated[
    Path | None,
    Parameter(name="--from", help="Read this file from `routebook export`, and use no server."),
]

SHOWN = 10  # findings of one kind; --json has more


@asynccontextmanager
async def open_source(file: Path | None, nats: Nats) -> AsyncIterator[Source]:
    if file:
        with open_file(file) as source:
            yield source
    else:
        async with open_bus(nats.settings) as bus:
            yield LiveLog(bus)


@asynccontextmanager
async def reading(source: Source, label: str) -> AsyncIterator[Progress]:
    with progress_bar(label, await source.length()) as advance:
        yield advance


def print_problems(problems: list[Problem]) -> None:
    if problems:
        say("\nThe log is not sound:")
    for problem in problems[:SHOWN]:
        say(f"  {one_line(problem)}")
    if len(problems) > SHOWN:
        say("  and more; --json lists the first hundred")


def print_caveats(caveats: Iterable[str]) -> None:
    for number, caveat in enumerate(caveats):
        say(("" if number else "\n") + one_line(caveat))

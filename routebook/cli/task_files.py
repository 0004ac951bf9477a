"""Sends a file of tasks of any length, in little memory."""

import asyncio
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import msgspec

from routebook.cli.answers import result_line, succeeded
from routebook.cli.printing import json_line, one_line, progress_bar, warn
from routebook.client.asynchronous import Client
from routebook.client.outgoing import prepare
from routebook.client.tables import read_lines
from routebook.schemas.errors import IdConflict, InvalidInput, TimedOut
from routebook.schemas.messages import Task
from routebook.schemas.tasks import parse_task

WINDOW = 1024  # tasks in flight


@contextmanager
def checked_tasks(
    path: Path, route: str | None, fields: Mapping[str, Any]
) -> Iterator[tuple[Iterator[Task], int]]:
    """Check every line, and then yield the tasks and their number.

    The tasks wait in a temporary file: standard input can be read only once, and a file can change.
    """
    prepare("check the options", route, fields)

    def check(line: bytes) -> bytes:
        task = parse_task(line)
        for name, value in fields.items():
            if getattr(task, name) not in (None, value):
                option = "--" + name.replace("_", "-")
                raise InvalidInput(f"{name} differs from {option}; give it in one place")
        outgoing = prepare(task, route, fields)
        if outgoing.id_is_new:  # the client makes its own, and then need not look for a Result
            outgoing.task.id = None
        return msgspec.json.encode(outgoing.task) + b"\n"

    with TemporaryFile() as spool:
        count = 0
        for line in read_lines(path, check):
            spool.write(line)
            count += 1
        spool.seek(0)
        yield map(parse_task, spool), count


async def send_all(
    book: Client,
    tasks: Iterator[Task],
    count: int,
    route: str | None,
    timeout: float | None,
    *,
    wait: bool,
    json: bool,
) -> int:
    """Send the tasks, print their outcomes in order, and return the exit status."""
    numbered = enumerate(tasks)
    outcomes: Counter[str] = Counter()
    begun = failures = 0

    async def send_one(task: Task) -> str:
        nonlocal failures
        try:
            if not wait:
                task_id = await book.publish(task, route=route, timeout=timeout)
                outcomes["stored"] += 1
                return json_line({"task_id": task_id}) if json else one_line(task_id)
            result = await book.ask(task, route=route, timeout=timeout)
        except (IdConflict, TimedOut) as error:
            code = "timed_out" if isinstance(error, TimedOut) else "id_conflict"
            outcomes[code] += 1
            failures += 1
            problem = {"task_id": error.task_id, "error": {"code": code, "message": str(error)}}
            return json_line(problem) if json else one_line(f"{error.task_id} {code} {error}")
        outcomes[result.status] += 1
        failures += not succeeded(result)
        return json_line(result) if json else result_line(result)

    async def work() -> None:
        nonlocal begun
        for number, task in numbered:
            begun += 1
            output.put(number, await send_one(task))
            advance(1)

    with TemporaryFile() as spool, progress_bar("Sending", count) as advance:
        output = _InOrder(spool)
        workers = [asyncio.create_task(work()) for _ in range(min(WINDOW, count))]
        try:
            await asyncio.gather(*workers)
        except BaseException:
            for worker in workers:
                worker.cancel()
            output.print_rest()
            warn(f"Stopped. Of {count:,} tasks, none after the first {begun:,} was sent.")
            raise
    summary = ", ".join(f"{number:,} {outcome}" for outcome, number in outcomes.most_common())
    warn(summary or "The file has no tasks.")
    return 1 if failures else 0


class _InOrder:
    """Prints lines by their number. Early ones wait on disk, so a slow task holds up no others."""

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool = spool
        self._offsets: dict[int, int] = {}
        self._next = 0

    def put(self, number: int, line: str) -> None:
        if number != self._next:
            self._offsets[number] = self._spool.seek(0, os.SEEK_END)
            self._spool.write(line.encode() + b"\n")
            return
        print(line, flush=True)
        self._next += 1
        while self._next in self._offsets:
            self._print(self._next)
            self._next += 1
        if not self._offsets and self._spool.tell():
            self._spool.truncate(self._spool.seek(0))

    def print_rest(self) -> None:
        for number in sorted(self._offsets):
            self._print(number)

    def _print(self, number: int) -> None:
        self._spool.seek(self._offsets.pop(number))
        print(self._spool.readline().decode(), end="", flush=True)

"""`routebook send` and `routebook result`."""

import asyncio
import mimetypes
import os
import shlex
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Group, Parameter
from msgspec.structs import asdict

from routebook.cli.answers import AnswerPrinter
from routebook.cli.options import ID, NATS, Deadline, Json, Nats, Seconds
from routebook.cli.printing import one_line, print_json, say, warn
from routebook.cli.task_files import checked_tasks, send_all
from routebook.client.asynchronous import Client
from routebook.client.outgoing import prepare
from routebook.schemas.errors import InvalidInput, NotFound, Refused, TimedOut, Unreachable
from routebook.schemas.free_json import decode_exactly
from routebook.schemas.limits import MESSAGE_BYTES
from routebook.schemas.messages import Result
from routebook.schemas.subjects import split_id
from routebook.store.late_answers import lacks_answer

FIELD = Parameter(group=Group("Task fields", sort_key=1))
PATIENCE_S = 2
_ASK_S = 2


async def send(
    text: str | None = None,
    /,
    *,
    file: Annotated[Path | None, Parameter(alias="-f")] = None,
    route: str | None = None,
    wait: Annotated[bool, Parameter(negative="--no-wait", show_default=False)] = True,
    timeout: Seconds = None,
    json: Json = False,
    id: Annotated[str | None, FIELD] = None,
    conversation: Annotated[str | None, FIELD] = None,
    user_id: Annotated[str | None, FIELD] = None,
    agent: Annotated[str | None, FIELD] = None,
    required_skills: Annotated[list[str] | None, FIELD, Parameter(alias="--skill")] = None,
    preferred_skills: Annotated[list[str] | None, FIELD] = None,
    trust_domain: Annotated[str | None, FIELD] = None,
    deadline: Annotated[Deadline, FIELD] = None,
    context: Annotated[str | None, FIELD] = None,
    metadata: Annotated[str | None, FIELD] = None,
    parts: Annotated[str | None, FIELD] = None,
    attach: Annotated[list[Path] | None, FIELD] = None,
    nats: Nats = NATS,
) -> int:
    """Publish a task, or a file of them, and print the answers.

    routebook send "Why is the VPN slow?"
    routebook send "And last week?" --conversation ticket-7
    routebook send --file tasks.jsonl --json > results.jsonl

    A file is checked whole before anything is sent, and answered in its order.
    The exit status is 1 unless every task ends completed or input_required.

    Parameters
    ----------
    text
        What the agent gets.
    file
        One JSON task on each line; - is standard input. Field options go into every task.
    route
        A route from the configuration. Default: default.
    wait
        With --no-wait, print each task's id once it is stored.
    timeout
        Stop waiting for a task after this long, such as 30s. The task goes on.
    id
        The task's id. An id runs once, so sending it again is safe.
    conversation
        Tasks that share this name are turns of one conversation.
    user_id
        The person whom the task concerns, for `erase --user` and `export --user`.
    agent
        This agent or none.
    required_skills
        Skills that the agent must have. Repeat it, or put commas between.
    preferred_skills
        Skills that count in an agent's favour.
    trust_domain
        Only agents in this domain.
    deadline
        When to give the task up: 10m (from now) or 2030-01-31T17:00:00Z.
    context
        JSON for strategies and the tiebreaker.
    metadata
        JSON that goes to the agent and comes back on the Result.
    parts
        A JSON list of A2A parts, such as [{"data": {"order": 7}}].
    attach
        A file to send as a part.
    """
    options = {
        "text": text,
        "id": id,
        "conversation": conversation,
        "user_id": user_id,
        "agent": agent,
        "required_skills": _split(required_skills),
        "preferred_skills": _split(preferred_skills),
        "trust_domain": trust_domain,
        "deadline": deadline,
        "context": _decode("--context", context),
        "metadata": _decode("--metadata", metadata),
        "parts": _parts(_decode("--parts", parts), attach),
    }
    fields: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if file:
        if text is not None or id is not None:
            raise InvalidInput("with --file, each line gives its own text and id")
        with checked_tasks(file, route, fields) as (tasks, count):
            async with nats.connect() as book, _watching_services(book):
                return await send_all(book, tasks, count, route, timeout, wait=wait, json=json)
    if text is None and "parts" not in fields:
        raise InvalidInput('give the task\'s text, as in routebook send "Hello", or use --file')

    task_id = fields["id"] = prepare(None, route, fields).task_id  # refused before connecting
    trace = {name: os.environ.get(name.upper(), "") for name in ("traceparent", "tracestate")}
    async with nats.connect() as book, _watching_services(book, task_id):
        if not wait:
            await book.publish(fields, route=route, timeout=timeout, trace=trace)
            print_json({"task_id": task_id}) if json else say(task_id)
            return 0
        answer = AnswerPrinter(json=json)
        try:
            return answer.finish(
                await book.ask(
                    fields, route=route, timeout=timeout, trace=trace, on_progress=answer.show
                )
            )
        except asyncio.CancelledError:
            warn(f"\nThe task {task_id} goes on; see `routebook result` and `routebook cancel`.")
            raise


async def result(
    task_id: Annotated[str, ID],
    /,
    *,
    wait: bool = False,
    timeout: Seconds = None,
    json: Json = False,
    nats: Nats = NATS,
) -> int:
    """Print the Result of a task that was sent earlier.

    Parameters
    ----------
    wait
        Wait until the task has ended.
    timeout
        Wait, but no longer than this, such as 30s.
    """
    async with nats.connect() as book:
        if wait or timeout:
            async with _watching_services(book, task_id, if_not_open=_no_result(task_id)):
                found = await book.result(task_id, timeout=timeout or None)
        else:
            found = await _stored_result(book, task_id)
        late = None
        with suppress(Refused):  # a producer may not read notes
            late = await book.late_answer(task_id) if lacks_answer(found) else None
    if late and json:
        print_json(asdict(found) | {"late_answer": late})
        return 1
    status = AnswerPrinter(json=json).finish(found)
    if late:
        warn("The agent answered after that:")
        AnswerPrinter(json=False).finish(late)
    return status


async def _stored_result(book: Client, task_id: str) -> Result:
    """Return a task's Result. If it has none, the error has the coordinator's reason for that."""
    try:
        return await book.result(task_id, timeout=0)
    except TimedOut as missing:
        try:
            waiting = await asyncio.wait_for(book.waiting_for(task_id), _ASK_S)
        except (NotFound, Refused, Unreachable, TimeoutError):
            raise missing from None  # a task that the coordinator has not yet read is not found
    if waiting.cause != "nothing":
        raise TimedOut(f"the task {task_id!r} is still open: {waiting.reason}")
    with suppress(TimedOut):  # it may have ended just now
        return await book.result(task_id, timeout=0)
    raise TimedOut(_no_result(task_id))


def _no_result(task_id: str) -> str:
    producer, _ = split_id(task_id)
    advice = f"; if a producer sent it, give its full id, as in @PRODUCER::{task_id}"
    return f"no Result is stored under the id {task_id!r}{'' if producer else advice}"


@asynccontextmanager
async def _watching_services(
    book: Client, task_id: str | None = None, if_not_open: str = ""
) -> AsyncIterator[None]:
    """While the block runs, print what a slow task, or a file of tasks, is waiting for."""

    async def watch() -> None:
        pause_s, reported = PATIENCE_S, set()
        with suppress(Refused):  # not every user may ask
            while True:
                await asyncio.sleep(pause_s)
                try:
                    cause, reason = await (
                        _wait_of(book, task_id, if_not_open) if task_id else _wait_of_backlog(book)
                    )
                except Unreachable as error:
                    cause, reason = "coordinator", str(error)
                if reason and cause not in reported:
                    reported.add(cause)
                    warn(one_line(f"Waiting: {reason}."))
                pause_s = min(60, 2 * pause_s)

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()


async def _wait_of(book: Client, task_id: str, if_not_open: str) -> tuple[str, str]:
    """Return what a task waits for, as a cause and a message. A working agent needs no message."""
    try:
        waiting = await book.waiting_for(task_id)
    except NotFound:  # it may still be on its way
        return "id", if_not_open
    except InvalidInput as error:  # several producers have used the id
        return "id", str(error)
    if waiting.cause == "reviewer":
        return waiting.cause, f"{waiting.reason}; see `routebook review {shlex.quote(task_id)}`"
    if waiting.cause == "nothing":
        return "id", if_not_open
    return waiting.cause, "" if waiting.cause == "answer" else waiting.reason


async def _wait_of_backlog(book: Client) -> tuple[str, str]:
    system = await book.status()
    if not system.dispatchers:
        return "dispatcher", "no dispatcher runs; start one with `routebook up`"
    unavailable = [agent for agent in system.agents if agent.queued and agent.state != "up"]
    if system.held_tasks and not unavailable:
        return "reviewer", f"{system.held_tasks:,} held for a reviewer; see `routebook review`"
    return "agent", "; ".join(
        f"{a.name} is {a.state} with {a.queued:,} queued" for a in unavailable[:3]
    )


def _split(lists: list[str] | None) -> list[str] | None:
    return lists and [name.strip() for names in lists for name in names.split(",")]


def _decode(option: str, text: str | None) -> Any:
    try:
        return decode_exactly(text) if text else None
    except (ValueError, RecursionError) as error:
        raise InvalidInput(
            f"""{option} is not JSON ({error}); write it like '{{"key": "value"}}'"""
        ) from None


def _parts(given: Any, files: list[Path] | None) -> Any:
    if not files or not isinstance(given, list | None):
        return given
    return [*(given or ()), *map(_file_part, files)]


def _file_part(path: Path) -> dict[str, object]:
    with path.open("rb") as file:
        content = file.read(MESSAGE_BYTES)  # a longer one is refused with the whole task
    media_type = mimetypes.guess_type(path)[0] or "application/octet-stream"
    return {"raw": content, "filename": path.name, "mediaType": media_type}

"""Writes all that is stored about one person, as a file that can be handed to that person."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from datetime import datetime
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from routebook.broker.bus import Bus
from routebook.broker.requests import command
from routebook.replay.drafts import check_replaceable, draft_of
from routebook.replay.sources import LiveLog
from routebook.routing.examples import SetKey
from routebook.schemas import events
from routebook.schemas.clock import now_ms, to_datetime
from routebook.schemas.control import AskUser, UserMessage, UserPage
from routebook.schemas.errors import Refused
from routebook.schemas.free_json import encode_exactly
from routebook.schemas.messages import Result, Task, decode_decision
from routebook.schemas.rules import ONE
from routebook.schemas.subjects import split_id
from routebook.schemas.tasks import InvalidTask, parse_task
from routebook.store.archive.files import Archive
from routebook.store.archive.format import task_label
from routebook.store.examples import read_sets
from routebook.store.late_answers import find_late_answer, lacks_answer
from routebook.store.results import decode_result, find_refusal, find_result

_HEADER_START = b'{"routebook_user_export"'
_AT_ONCE = 32  # tasks that are read together
_NOTE_FIELDS = {"refusal": "refusal", "late": "late_answer"}


class UserExport(Struct, frozen=True):
    file: str
    user_id: str  # with its producer
    tasks: int  # the lines after the header, duplicates included
    open_task_ids: list[str]  # these have no Result in the file
    same_id_elsewhere: list[str]  # producers' users that the file leaves out


class _Routing(Struct):
    """A Decision, without the configuration's addresses and scores, or a reviewer's name."""

    attempt: int
    time: datetime | None
    agent: str | None
    method: str
    confidence: float
    reasoning: str | None


class _Line(Struct, omit_defaults=True):
    task_id: str
    status: str  # the Result's, or open or duplicate
    received_at: datetime | None = None
    task: Task | None = None
    message: str | None = None  # in place of `task`, if it is not a valid one
    decisions: list[_Routing] = []
    result: Result | None = None
    refusal: Result | None = None  # of an agent, before the task went to another
    late_answer: Result | None = None
    example_for: str | None = None
    example_text: str | None = None  # if the example is all that is left of the task


async def export_user(bus: Bus, user_id: str, path: Path) -> UserExport:
    """Write the file. It appears whole or not at all, and only its owner can read it."""
    check_replaceable(path, _HEADER_START, "a person's export")
    with draft_of(path, 0o600) as draft, draft.open("wb") as file:
        return await write_user(
            bus, user_id, lambda line: file.write(encode_exactly(line) + b"\n"), str(path)
        )


async def write_user(
    bus: Bus, user_id: str, write_line: Callable[[object], object], file_name: str
) -> UserExport:
    """Give the export's header, and then each task, to `write_line`."""
    first = await command(bus, "user", AskUser(user_id), UserPage)
    own_id, now = split_id(first.user_id)[1], to_datetime(now_ms())
    write_line({"routebook_user_export": 1, "user_id": own_id, "exported_at": now})
    count, open_ids = 0, []
    async with aclosing(_lines(bus, first)) as lines:
        async for task_id, line in lines:
            write_line(line)
            count += 1
            open_ids += [task_id] * (line.status == "open")
    return UserExport(file_name, first.user_id, count, open_ids, first.same_id_elsewhere)


async def _lines(bus: Bus, page: UserPage) -> AsyncGenerator[tuple[str, _Line], None]:
    """Yield each task's full id and its line, from this page on."""
    while True:
        archived = await _archived_lines(bus, [each for each in page.messages if each.is_archived])
        for start in range(0, len(page.messages), _AT_ONCE):
            some = page.messages[start : start + _AT_ONCE]
            lines = await asyncio.gather(*(_line_of(bus, each, archived) for each in some))
            for each, line in zip(some, lines, strict=True):
                if line:
                    yield each.task_id, line
        if page.next is None:
            return
        page = await command(bus, "user", AskUser(page.user_id, page.next), UserPage)


async def _archived_lines(bus: Bus, messages: list[UserMessage]) -> dict[int, _Line]:
    if not messages:
        return {}
    await (log := LiveLog(bus)).join_archive()
    if not log.archive:
        raise Refused(f"the export would lack this person's archived tasks: {log.unseen}")
    return await asyncio.to_thread(_read_archive, log.archive.archive, messages)


def _read_archive(archive: Archive, messages: list[UserMessage]) -> dict[int, _Line]:
    """Return the lines by sequence. An archive holds no Decisions, only the events behind them."""
    lines = {
        m.sequence: _Line(split_id(m.task_id)[1], "duplicate", example_for=m.example_for)
        for m in messages
    }
    tasks = {each.task_id: lines[each.sequence] for each in messages if not each.is_duplicate}
    task_ids = {each.task_id for each in messages}
    erased = set()
    for event in archive.events(set(map(task_label, task_ids))):
        if isinstance(event, events.Received | events.Duplicated) and event.sequence in lines:
            lines[event.sequence].received_at = to_datetime(event.at)
        elif isinstance(event, events.Decided) and event.task in tasks:
            chosen = event.choice.agent, event.choice.method, event.choice.confidence / ONE
            routing = _Routing(event.attempt, to_datetime(event.at), *chosen, None)
            tasks[event.task].decisions.append(routing)
        elif isinstance(event, events.Finished) and event.task in tasks:
            tasks[event.task].status = event.status
        elif isinstance(event, events.Erased):
            erased.add(event.task)
    for item in archive.items_of(task_ids):
        field = "result" if item.content == "result" else _NOTE_FIELDS.get(item.note)
        if item.content == "task" and item.sequence in lines:
            _set_task(lines[item.sequence], item.data)
        elif field and item.task in tasks:
            with suppress(ValueError, RecursionError):  # a foreign note
                result = decode_result(item.body or item.data)
                setattr(tasks[item.task], field, replace(result, body_ref=None))
    # content_retention logs no event for a task in the archive, and may keep its example longer.
    gone = {
        m.sequence: m.task_id
        for m in messages
        if not (m.is_duplicate or m.example_for or tasks[m.task_id].task)
        and m.task_id not in erased
    }
    erased.update(archive.erased_among(gone))
    for task_id in erased & tasks.keys():
        tasks[task_id].status = "erased"
    return lines


def _set_task(line: _Line, data: bytes) -> None:
    try:
        line.task = parse_task(data)
    except InvalidTask:
        line.message = data.decode(errors="backslashreplace")


async def _line_of(bus: Bus, found: UserMessage, archived: dict[int, _Line]) -> _Line | None:
    if old := archived.get(found.sequence):
        if found.is_duplicate:
            return old if old.task or old.message else None
        marker = await find_result(bus, found.task_id, whole=False)
        if old.status == "erased" or (marker and marker.status == "erased"):
            return _Line(old.task_id, "erased")
        if old.example_for and not old.task:
            for examples, _ in (await read_sets(bus, [SetKey("task", found.task_id)])).values():
                old.example_text = "\n".join(examples.texts)
        return old
    line = _Line(split_id(found.task_id)[1], "duplicate" if found.is_duplicate else "open")
    if stored := await bus.get(bus.names.task_stream, found.sequence):
        line.received_at = to_datetime(stored.time_ms)
        _set_task(line, stored.data)
    if found.is_duplicate:  # all else under this id belongs to the first task that had it
        return line if stored else None
    if result := await find_result(bus, found.task_id):
        line.status = result.status
        if result.status == "erased":
            return _Line(line.task_id, "erased")
        line.result = replace(result, body_ref=None)
        if result.attempts > 1 and result.status != "rejected":
            line.refusal = await find_refusal(bus, found.task_id)
        if lacks_answer(result):
            line.late_answer = await find_late_answer(bus, found.task_id)
    line.decisions, line.example_for = await _decisions_of(bus, found), found.example_for
    return line


async def _decisions_of(bus: Bus, found: UserMessage) -> list[_Routing]:
    decisions = []
    for number in found.decisions:
        stored = await bus.get(bus.names.decision_stream, number)
        with suppress(ValueError, RecursionError):  # gone, or a foreign message in its place
            if (one := decode_decision(stored.data if stored else b"")).full_id == found.task_id:
                # An LLM or a strategy may have quoted another person's turn.
                names_others = found.shares_conversation or one.method == "review"
                decisions.append(
                    _Routing(
                        one.attempt,
                        one.time,
                        one.selected_agent,
                        one.method,
                        one.confidence,
                        None if names_others else one.reasoning,
                    )
                )
    return decisions

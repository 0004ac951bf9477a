"""Keeps an agent's answer that came after its task had ended without one."""

from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing, suppress

from routebook.broker.bus import Bus, NoStream, retry_forever
from routebook.broker.consumer import scan
from routebook.schemas.errors import DamagedLog
from routebook.schemas.messages import Result
from routebook.schemas.subjects import key_of
from routebook.store.archive.format import Item
from routebook.store.results import as_message, decode_result, find_result, store_note, whole_result
from routebook.store.wiping import wipe_message, wipe_objects

_KIND = "late"


def lacks_answer(result: Result) -> bool:
    """Whether the task ended while its agent may still have been working on it."""
    code = result.error.code if result.error else None
    return result.status == "unknown" or code in ("timeout", "deadline", "cancel_unconfirmed")


async def store_late_answer(bus: Bus, answer: Result) -> None:
    """Store the answer as a note, which is erased with its task."""

    async def stored_result() -> Result | None:
        return await retry_forever(lambda: find_result(bus, answer.full_id, whole=False))

    if not (result := await stored_result()) or not lacks_answer(result):
        return
    sequence = await store_note(bus, answer.full_id, _KIND, await as_message(bus, answer))
    # An erasure replaces the Result first, and may have passed the notes before this one was there.
    if (result := await stored_result()) and result.status == "erased":
        names = bus.names
        await retry_forever(lambda: wipe_message(bus, names.note_stream, sequence))
        bodies = f"{key_of(answer.full_id)}.*"
        await retry_forever(lambda: wipe_objects(bus, names.body_bucket, bodies))


async def find_late_answer(bus: Bus, task_id: str) -> Result | None:
    stored = await bus.get(bus.names.note_stream, bus.names.notes(key_of(task_id), _KIND))
    return await whole_result(bus, stored.data) if stored else None


async def all_late_answers(bus: Bus) -> AsyncGenerator[Result, None]:
    names = bus.names
    with suppress(NoStream):
        async with aclosing(scan(bus, names.note_stream, subject=names.notes("*", _KIND))) as pages:
            async for page in pages:
                for stored in page:
                    with suppress(ValueError, RecursionError, DamagedLog):  # foreign, or erased
                        yield await whole_result(bus, stored.data)


def late_answers_among(items: Iterable[Item]) -> Iterator[Result]:
    """Yield the late answers in an archive's content, up to any damage, which `verify` names."""
    with suppress(DamagedLog):
        for item in items:
            if item.note == _KIND:
                with suppress(ValueError, RecursionError):  # a foreign note
                    yield decode_result(item.body or item.data)

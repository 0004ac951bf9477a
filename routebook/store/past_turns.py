"""Reads finished turns of a conversation from the task and result streams."""

from collections.abc import Iterable
from contextlib import suppress

import msgspec

from routebook.broker.bus import Bus
from routebook.broker.objects import get_object
from routebook.broker.streams import read_message, read_task
from routebook.schemas.errors import DamagedLog
from routebook.schemas.limits import MESSAGE_BYTES
from routebook.schemas.messages import BodyRef
from routebook.schemas.tasks import parse_task, text_of
from routebook.schemas.turns import PastTurn, Turn


class _ResultText(msgspec.Struct):
    text: str = ""
    body_ref: BodyRef | None = None


async def read_turns(bus: Bus, past: Iterable[PastTurn]) -> list[Turn]:
    """Return what was said in these turns. One whose content is gone is left out."""
    # One at a time, so that at most one large Result is in memory.
    return [turn for each in past if (turn := await _read_turn(bus, each))]


async def _read_turn(bus: Bus, past: PastTurn) -> Turn | None:
    task = await read_task(bus, past.task_sequence)
    result = await read_message(bus, bus.names.result_stream, past.result_sequence)
    if task is None or result is None:
        return None
    reply = msgspec.json.decode(result.data, type=_ResultText)
    if reply.body_ref:
        body = None
        with suppress(DamagedLog):  # it is being erased
            body = await get_object(bus, bus.names.body_bucket, reply.body_ref.name)
        if body is None:
            return None
        reply = msgspec.json.decode(body, type=_ResultText)
    return Turn(text_of(parse_task(task.data)), past.agent, reply.text[:MESSAGE_BYTES])

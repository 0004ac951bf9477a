"""Reads finished turns of a conversation from the task and result streams."""

import asyncio
from collections.abc import Iterable

import msgspec

from routebook.broker.bus import Bus
from routebook.schemas.tasks import parse_task, text_of
from routebook.schemas.turns import PastTurn, Turn


class _ResultText(msgspec.Struct):
    text: str = ""


async def read_turns(bus: Bus, past: Iterable[PastTurn]) -> list[Turn]:
    """Return what was said in these turns. One whose content is gone is left out."""
    turns = await asyncio.gather(*(_read_turn(bus, turn) for turn in past))
    return [turn for turn in turns if turn]


async def _read_turn(bus: Bus, past: PastTurn) -> Turn | None:
    task = await bus.get(bus.names.task_stream, past.task_sequence)
    result = await bus.get(bus.names.result_stream, past.result_sequence)
    if task is None or result is None:
        return None
    reply = msgspec.json.decode(result.data, type=_ResultText).text
    return Turn(text_of(parse_task(task.data)), past.agent, reply)

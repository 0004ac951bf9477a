"""Reads the earlier turns of a task's conversation from the task and result streams."""

import asyncio

import msgspec

from routebook.broker.bus import Bus
from routebook.client.llm.prompt import Turn
from routebook.routing.conversations import recent_turns
from routebook.routing.state import PastTurn, State
from routebook.schemas.tasks import parse_task, text_of


class _Reply(msgspec.Struct):
    text: str = ""


async def read_turns(bus: Bus, state: State, task_id: str) -> list[Turn]:
    """Return the turns that the LLM may see, oldest first. An erased turn is left out."""
    task = state.tasks.get(task_id)
    past = recent_turns(state, task.request) if task else []
    turns = await asyncio.gather(*(_read_turn(bus, turn) for turn in past))
    return [turn for turn in turns if turn]


async def _read_turn(bus: Bus, past: PastTurn) -> Turn | None:
    task = await bus.get(bus.names.task_stream, past.task_sequence)
    result = await bus.get(bus.names.result_stream, past.result_sequence)
    if task is None or result is None:
        return None
    reply = msgspec.json.decode(result.data, type=_Reply).text
    return Turn(text_of(parse_task(task.data)), past.agent, reply)

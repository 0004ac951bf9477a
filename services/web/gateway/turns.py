"""Reads an A2A task from NATS as a series of turns. Each turn is one Routebook task.

The ids are derived from the first message, so the gateway needs no store of its own.
"""

from dataclasses import dataclass
from urllib.parse import unquote

from routebook.agents.answers import INTERRUPTED
from routebook.schemas.messages import Result, Task
from routebook.schemas.subjects import full_id, key_of
from routebook.schemas.tasks import InvalidTask, parse_task
from routebook.services.web.callers import Caller
from routebook.services.web.gateway.ids import is_a2a_id
from routebook.store.results import store_note

MESSAGE_ID_HEADER = "routebook-message-id"
MOST_TURNS = 100

_ABANDONED = "abandoned"


def turn_id(task_id: str, number: int) -> str:
    return task_id if number == 1 else f"{task_id}-{number}"


@dataclass
class GatewayTurn:
    id: str
    number: int
    message_id: str
    route: str
    task: Task
    received_at: int
    started_at: int = 0  # when a dispatcher took it, if one has
    result: Result | None = None
    abandoned_at: int = 0  # when the caller canceled instead of answering its question
    is_held: bool = False  # for a reviewer

    @property
    def asks(self) -> bool:
        """Whether the turn ended with a question that can still be answered."""
        return bool(self.result and self.result.status in INTERRUPTED and not self.abandoned_at)


class TurnErased(Exception):
    """The task's latest turn has been erased."""


async def read_turns(caller: Caller, task_id: str) -> list[GatewayTurn]:
    """Return the task's turns, without earlier ones that were erased. Empty if there is none."""
    turns: list[GatewayTurn] = []
    if not is_a2a_id(task_id):
        return turns
    erased = False
    for number in range(1, MOST_TURNS + 1):
        try:
            turn = await read_turn(caller, task_id, number)
        except TurnErased:
            erased = True
            continue
        if turn is None:
            break
        erased = False
        turns.append(turn)
        if not turn.asks:
            break
    if erased:
        raise TurnErased
    if turns and turns[-1].asks:
        turns[-1].abandoned_at = await abandoned_at(caller, turns[-1].id)
    return turns


async def read_turn(caller: Caller, task_id: str, number: int) -> GatewayTurn | None:
    name = turn_id(task_id, number)
    if not (found := await caller.tasks.find(name)):
        return None
    is_erased = found.result and found.result.status == "erased"
    if is_erased or not (stored := await caller.tasks.message(found)):
        raise TurnErased
    try:
        task = parse_task(stored.data)
    except InvalidTask:  # some other client published under this id
        raise TurnErased from None
    message_id = unquote((stored.headers or {}).get(MESSAGE_ID_HEADER, name))
    route = caller.bus.names.route_of(stored.subject)
    turn = GatewayTurn(
        name, number, message_id, route, task, stored.time_ms, found.started_at, found.result
    )
    turn.is_held = bool(caller.tasks.hold_of(name))
    return turn


async def wait_for_result(caller: Caller, turn: GatewayTurn) -> None:
    """Wait for the turn's Result, and put it in the turn."""
    turn.result = turn.result or await caller.client.result(turn.id)
    if turn.result.status == "erased":
        raise TurnErased


async def abandoned_at(caller: Caller, name: str) -> int:
    """Return when the turn's question was abandoned, or 0."""
    names, key = caller.bus.names, key_of(full_id(caller.producer, name))
    note = await caller.bus.get(names.note_stream, names.notes(key, _ABANDONED))
    return note.time_ms if note else 0


async def abandon(caller: Caller, turn: GatewayTurn) -> None:
    """Cancel a turn that asks a question. It already has its Result, so a note records this."""
    await caller.client.cancel(turn.id)  # so that no later message is taken as the answer
    await store_note(caller.bus, full_id(caller.producer, turn.id), _ABANDONED, b"{}")

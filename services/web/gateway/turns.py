"""Reads an A2A task from NATS as a series of turns. Each turn is one Routebook task.

The ids are derived from the first message, so the gateway needs no store of its own.
"""

from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import unquote

from routebook.agents.answers import INTERRUPTED
from routebook.schemas.messages import Result, Task
from routebook.schemas.subjects import full_id, key_of
from routebook.schemas.tasks import InvalidTask, parse_task
from routebook.services.web.callers import Caller
from routebook.services.web.gateway.ids import is_a2a_id
from routebook.store.results import find_result, store_note_once

MESSAGE_ID_HEADER = "routebook-message-id"
MOST_TURNS = 100

_ABANDONED = "abandoned"


def turn_id(task_id: str, number: int) -> str:
    return task_id if number == 1 else f"{task_id}-{number}"


class Question(NamedTuple):
    result: Result  # of the turn or child that asked
    artifact_prefix: str  # a child's number, so that two agents' artifact ids do not collide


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
    # The rest is only for a task that was split.
    queued: list[Question] = field(default_factory=list)  # children's questions yet to be answered
    artifact_prefix: str = ""
    failed_turn: str = ""  # an earlier turn that did not complete its request

    @property
    def questions(self) -> list[Question]:
        """The questions that are left when the turn ends. The next message answers the first."""
        if not (result := self.result) or result.status == "canceled":
            return []
        if result.status in INTERRUPTED and not result.children:
            return [Question(result, self.artifact_prefix), *self.queued]
        return self.queued

    @property
    def status(self) -> str:
        """The status of the whole A2A task, once this turn has its Result."""
        assert self.result
        if self.abandoned_at:
            return "canceled"
        if self.questions:
            return self.questions[0].result.status
        is_partial = self.failed_turn and self.result.status == "completed"
        return "partial" if is_partial else self.result.status

    @property
    def asks(self) -> bool:
        """Whether the turn ended with a question that can still be answered."""
        return bool(self.questions) and not self.abandoned_at

    def follow(self, previous: "GatewayTurn") -> None:
        """Make this turn the answer to the previous turn's first question."""
        if previous.result and previous.questions and previous.number == self.number - 1:
            answered, *self.queued = previous.questions
            self.artifact_prefix = answered.artifact_prefix
            has_failed = previous.result.status not in ("completed", *INTERRUPTED)
            self.failed_turn = previous.id if has_failed else previous.failed_turn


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
        if turns:
            turn.follow(turns[-1])
        turns.append(turn)
        if not turn.asks and len(turns) == number:  # an erased turn may have had more questions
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
    await _queue_childrens_questions(caller, turn)
    return turn


async def wait_for_result(caller: Caller, turn: GatewayTurn) -> None:
    """Wait for the turn's Result, and put it in the turn."""
    turn.result = turn.result or await caller.client.result(turn.id)
    if turn.result.status == "erased":
        raise TurnErased
    await _queue_childrens_questions(caller, turn)
    if turn.queued and turn.asks:  # it may have been canceled while it ran
        turn.abandoned_at = await abandoned_at(caller, turn.id)


async def _queue_childrens_questions(caller: Caller, turn: GatewayTurn) -> None:
    if not (turn.result and turn.result.children and turn.result.status in INTERRUPTED):
        return
    by_agent: dict[str | None, list[Question]] = {}
    for number, child in enumerate(turn.result.children, 1):
        if child.status in INTERRUPTED:
            result = await find_result(caller.bus, full_id(caller.producer, child.task_id))
            if not result or result.status == "erased":
                raise TurnErased
            # A conversation continues only an agent's latest A2A task, so that one goes first.
            by_agent.setdefault(child.agent, []).insert(0, Question(result, f"{number}-"))
    turn.queued = [question for questions in by_agent.values() for question in questions]


async def abandoned_at(caller: Caller, name: str) -> int:
    """Return when the turn's question was abandoned, or 0."""
    names, key = caller.bus.names, key_of(full_id(caller.producer, name))
    note = await caller.bus.get(names.note_stream, names.notes(key, _ABANDONED))
    return note.time_ms if note else 0


async def abandon(caller: Caller, turn: GatewayTurn) -> None:
    """Cancel a turn and all open questions. Their Results cannot change, so a note records it."""
    for name in (turn.id, *(question.result.task_id for question in turn.queued)):
        await caller.client.cancel(name)  # so that no later message is taken as the answer
    await store_note_once(caller.bus, full_id(caller.producer, turn.id), _ABANDONED, b"{}")

"""Turns an A2A message into a Routebook task, which runs once however often it is sent."""

from dataclasses import dataclass
from urllib.parse import quote

import msgspec
from a2a.utils.errors import InvalidParamsError, TaskNotFoundError, UnsupportedOperationError

from routebook.agents.shapes import Json
from routebook.client.outgoing import Outgoing, prepare
from routebook.schemas.errors import did_you_mean
from routebook.schemas.messages import Task
from routebook.schemas.subjects import DEFAULT_ROUTE
from routebook.services.web.callers import Caller
from routebook.services.web.gateway.ids import TaskIds
from routebook.services.web.gateway.turns import (
    MESSAGE_ID_HEADER,
    MOST_TURNS,
    GatewayTurn,
    TurnErased,
    read_turn,
    read_turns,
    turn_id,
)

_OPTIONS = (
    "route",
    "required_skills",
    "preferred_skills",
    "trust_domain",
    "agent",
    "deadline",
    "context",
    "user_id",
)
_INHERITED = ("required_skills", "trust_domain", "user_id")

_encode_sorted = msgspec.json.Encoder(order="sorted").encode


@dataclass
class Submission:
    """A checked message, and the A2A task that it belongs to."""

    task_id: str
    context_id: str
    message_id: str
    turns: list[GatewayTurn]
    outgoing: Outgoing | None  # None: the message is a resend, and is already among the turns

    async def publish(self, caller: Caller, headers: dict[str, str]) -> None:
        """Publish the message, if it is new, and add its turn to `turns`."""
        if not self.outgoing:
            return
        headers = headers | {MESSAGE_ID_HEADER: quote(self.message_id, safe="")}
        await caller.publisher.publish_with(self.outgoing, headers)
        # Another caller may have just published this turn. The first in the stream runs.
        turn = await read_turn(caller, self.task_id, _next_number(self.turns))
        if turn is None:
            raise TurnErased
        if not _is_resend(turn, self.message_id, self.outgoing.task):
            raise UnsupportedOperationError("another message has just answered the task's question")
        if self.turns:
            turn.follow(self.turns[-1])
        self.turns.append(turn)


async def read_submission(
    caller: Caller, ids: TaskIds, message: Json, options: object, url_route: str | None
) -> Submission:
    """Check a message, and work out whether it starts a task, answers one or is a resend.

    `options` is the request's `metadata.routebook`; `url_route` is the route in its path.
    """
    fields = _content_of(message) | _checked(options)
    route = _chosen_route(fields.pop("route", None), url_route)
    if task_id := message.get("taskId"):
        return await _answer(caller, task_id, message, fields, route)
    # Callers reuse messageIds such as "1", so only the same request by the same caller is a resend.
    # Its deadline may have been computed afresh.
    request = caller.name, route or DEFAULT_ROUTE, message["messageId"], fields | {"deadline": None}
    task_id, context_id = await ids.for_message(_encode_sorted(request), message.get("contextId"))
    outgoing = prepare({"id": task_id}, route, fields | {"conversation": context_id})
    try:
        turns = await read_turns(caller, task_id)
    except TurnErased:
        raise InvalidParamsError(
            "this message has been sent before, and its task erased; give it a new messageId"
        ) from None
    if not turns:
        await caller.check_route(outgoing.route)
    return Submission(task_id, context_id, message["messageId"], turns, None if turns else outgoing)


async def _answer(
    caller: Caller, task_id: str, message: Json, fields: Json, route: str | None
) -> Submission:
    """Prepare an answer for the agent that asked. It keeps the task's limits unless it sets any."""
    if not (turns := await read_turns(caller, task_id)):
        raise TaskNotFoundError("there is no such task; to start one, leave taskId out")
    last, message_id = turns[-1], message["messageId"]
    context_id = last.task.conversation or ""
    if message.get("contextId", context_id) != context_id:
        raise InvalidParamsError("message.contextId is not that of the task; leave it out")
    for name in _INHERITED:
        fields[name] = fields.get(name) or getattr(last.task, name)
    asker = last.questions[0].result.agent if last.questions else None
    fields |= {"conversation": context_id, "agent": asker}
    outgoing = prepare({"id": turn_id(task_id, last.number + 1)}, last.route, fields)
    if any(_is_resend(turn, message_id, outgoing.task) for turn in turns):
        return Submission(task_id, context_id, message_id, turns, None)
    if not last.asks:
        raise UnsupportedOperationError(
            "the task is not waiting for an answer; to go on, send the message with the same "
            "contextId and no taskId"
        )
    if route not in (None, last.route):
        raise InvalidParamsError(f"the task is on the route {last.route}, and must stay on it")
    if last.number == MOST_TURNS:
        raise UnsupportedOperationError(f"a task takes at most {MOST_TURNS} messages")
    return Submission(task_id, context_id, message_id, turns, outgoing)


def _content_of(message: Json) -> Json:
    parts = message["parts"]
    content: Json = {"parts": parts, "metadata": message.get("metadata")}
    if parts and parts[0].keys() == {"text"} and (parts[0]["text"] or len(parts) == 1):
        content |= {"text": parts[0]["text"], "parts": parts[1:]}
    return {name: value for name, value in content.items() if value}


def _checked(options: object) -> Json:
    if options is None:
        return {}
    if type(options) is not dict:
        raise InvalidParamsError("metadata.routebook must be an object")
    if unknown := options.keys() - _OPTIONS:
        name = min(unknown)
        advice = did_you_mean(name[:60], _OPTIONS) or f"use {', '.join(_OPTIONS)}"
        raise InvalidParamsError(f"metadata.routebook has no field {name[:60]!r}; {advice}")
    return options


def _chosen_route(named: object, url_route: str | None) -> str | None:
    if named in (None, ""):
        return url_route
    if type(named) is not str:
        raise InvalidParamsError("metadata.routebook.route must be a string")
    if url_route not in (None, named):
        raise InvalidParamsError("metadata.routebook.route is not the route in the URL; drop one")
    return named


def _next_number(turns: list[GatewayTurn]) -> int:
    return turns[-1].number + 1 if turns else 1


def _is_resend(turn: GatewayTurn, message_id: str, task: Task) -> bool:
    if turn.message_id != message_id:
        return False
    first, second = (_encode_sorted((t.text, t.parts, t.metadata)) for t in (turn.task, task))
    return first == second

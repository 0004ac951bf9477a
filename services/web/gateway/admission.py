"""Turns a message into a Routebook task, once."""

from typing import Any
from urllib.parse import quote

import msgspec
from a2a.utils.errors import InvalidParamsError, TaskNotFoundError, UnsupportedOperationError

from routebook.agents.shapes import Json
from routebook.broker.bus import Bus
from routebook.client.publishing import Outgoing, Publisher, prepare
from routebook.schemas.hints import did_you_mean
from routebook.schemas.limits import ID_CHARS
from routebook.schemas.messages import Task
from routebook.services.web.gateway.turns import (
    MESSAGE_ID_HEADER,
    MOST_TURNS,
    Erased,
    Turn,
    Turns,
    first_ids,
    turn_id,
)

MOST_PARTS = 1_000
_OPTIONS = ("required_skills", "preferred_skills", "trust_domain", "agent", "deadline", "context")

_encode_sorted = msgspec.json.Encoder(order="sorted").encode


class Admission:
    def __init__(self, bus: Bus, turns: Turns) -> None:
        self._turns, self._publisher = turns, Publisher(bus)

    async def earlier_turns(self, message: Json) -> tuple[str, list[Turn]]:
        """The id of the A2A task that the message belongs to, and that task so far."""
        if not 0 < len(message.get("messageId", "")) <= ID_CHARS:
            raise InvalidParamsError(f"message.messageId must have 1 to {ID_CHARS} characters")
        if len(message["parts"]) > MOST_PARTS:
            raise InvalidParamsError(f"the message has over {MOST_PARTS:,} parts; join some")
        named, context_id = message.get("taskId"), message.get("contextId", "")
        task_id = named or first_ids(message["messageId"], context_id)[0]
        try:
            turns = await self._turns.of(task_id)
        except Erased:
            if named:
                raise
            raise InvalidParamsError(
                "this messageId has been used, and its task erased; give the message a new id"
            ) from None
        if named and not turns:
            raise TaskNotFoundError("there is no such task; to start one, leave taskId out")
        if turns and context_id not in ("", turns[-1].task.conversation):
            raise InvalidParamsError("message.contextId is not that of the task; leave it out")
        return task_id, turns

    def draft(
        self, task_id: str, turns: list[Turn], message: Json, options: object
    ) -> Outgoing | None:
        """The next turn, or None if the message is one that the task already has."""
        fields = _content_of(message) | _checked(options)
        last = turns[-1] if turns else None
        fields["conversation"] = first_ids(message["messageId"], message.get("contextId", ""))[1]
        if last:
            fields |= _inherited(last, fields)
        outgoing = prepare({"id": turn_id(task_id, last.number + 1 if last else 1)}, None, fields)
        for turn in turns:
            if turn.message_id == message["messageId"]:
                _check_is_repeat(turn, outgoing.task)
                return None
        if last and not last.asks:
            raise UnsupportedOperationError(
                "the task is not waiting for an answer; to go on, send the message with the same "
                "contextId and no taskId"
            )
        if last and last.number == MOST_TURNS:
            raise UnsupportedOperationError(f"a task takes at most {MOST_TURNS} messages")
        return outgoing

    async def publish(
        self, task_id: str, turns: list[Turn], outgoing: Outgoing, message_id: str, headers: Json
    ) -> Turn:
        headers = headers | {MESSAGE_ID_HEADER: quote(message_id, safe="")}
        await self._publisher.publish_with(outgoing, headers)
        # Another caller may have just published this turn. The first in the stream runs.
        turn = await self._turns.one(task_id, turns[-1].number + 1 if turns else 1)
        if turn is None:
            raise Erased
        if turn.message_id != message_id:
            raise UnsupportedOperationError("another message has just answered the task's question")
        _check_is_repeat(turn, outgoing.task)
        return turn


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
        mend = did_you_mean(name[:60], _OPTIONS) or f"use {', '.join(_OPTIONS)}"
        raise InvalidParamsError(f"metadata.routebook has no field {name[:60]!r}; {mend}")
    return options


def _inherited(last: Turn, fields: Json) -> dict[str, Any]:
    """An answer goes to the agent that asked, and under the same limits unless it sets its own."""
    return {
        "conversation": last.task.conversation,
        "agent": last.result and last.result.agent,
        "required_skills": fields.get("required_skills") or last.task.required_skills,
        "trust_domain": fields.get("trust_domain") or last.task.trust_domain,
    }


def _check_is_repeat(turn: Turn, task: Task) -> None:
    first, second = (_encode_sorted((t.text, t.parts, t.metadata)) for t in (turn.task, task))
    if first != second:
        raise InvalidParamsError(
            "this messageId has been used for a message with other content, so this one did not "
            "run; give it a new id"
        )

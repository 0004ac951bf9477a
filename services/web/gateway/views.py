"""Builds the A2A tasks and events that a caller sees from a task's turns."""

from contextlib import suppress
from typing import TypeVar

from a2a import types as a2a
from google.protobuf.json_format import ParseDict, ParseError
from google.protobuf.message import Message as Proto

from routebook.agents.json_passthrough import JsonPassthrough
from routebook.agents.shapes import Json, objects, string
from routebook.schemas.clock import now_ms, to_ms
from routebook.services.web.gateway.turns import GatewayTurn

P = TypeVar("P", a2a.Message, a2a.Artifact)

# The A2A state for each status that A2A lacks. A2A's own "unknown" is not used, since clients wait
# for it to change.
_STATES = {
    "unroutable": "rejected",
    "invalid": "rejected",
    "denied": "rejected",
    "partial": "failed",
    "undeliverable": "failed",
    "expired": "failed",
    "unknown": "failed",
}
_AGENTS_OWN_ERRORS = ("agent_failed", "declined")


def a2a_state(status: str) -> str:
    return _STATES.get(status, status)


def artifacts_of(turns: list[GatewayTurn]) -> dict[str, Json]:
    """Return the artifacts by id. An agent that continues its task repeats the earlier ones."""
    artifacts: dict[str, Json] = {}
    for turn in turns:
        seen = set()
        for index, artifact in enumerate(turn.result.artifacts if turn.result else ()):
            name = string(artifact.get("artifactId"))
            if not name or name in seen:
                name = f"{name or 'artifact'}-{turn.number}-{index}"
            seen.add(name)
            name = turn.artifact_prefix + name
            artifacts[name] = artifact | {"artifactId": name}
    return artifacts


class View:
    """One A2A task, for one caller."""

    def __init__(self, task_id: str, context_id: str, passthrough: JsonPassthrough) -> None:
        self._task_id, self._context_id, self._passthrough = task_id, context_id, passthrough

    def task(self, turns: list[GatewayTurn], *, with_artifacts: bool = True) -> a2a.Task:
        artifacts, history = artifacts_of(turns) if with_artifacts else {}, []
        for turn in turns:
            parts = [{"text": turn.task.text}] if turn.task.text else []
            fields = {"parts": parts + (turn.task.parts or []), "metadata": turn.task.metadata}
            history.append(self._message(fields, turn.message_id, a2a.Role.ROLE_USER))
            if (turn is not turns[-1] or turn.abandoned_at) and (
                question := self._status_message(turn)
            ):
                history.append(question)
        return a2a.Task(
            id=self._task_id,
            context_id=self._context_id,
            status=self._status_of(turns[-1]),
            artifacts=[self._fill(each, a2a.Artifact()) for each in artifacts.values()],
            history=history,
            metadata=_metadata(turns[-1]),
        )

    def refusal(self, reason: str) -> a2a.Task:
        message = self._message({"parts": [{"text": reason}]}, f"{self._task_id}-answer")
        status = _status("rejected", now_ms(), message)
        return a2a.Task(id=self._task_id, context_id=self._context_id, status=status)

    def final_status(self, turn: GatewayTurn) -> a2a.TaskStatusUpdateEvent:
        return self._update(self._status_of(turn), _metadata(turn))

    def working(self, parts: list[Json], message_id: str) -> a2a.TaskStatusUpdateEvent:
        message = self._message({"parts": parts}, message_id) if parts else None
        return self._update(_status("working", now_ms(), message), None)

    def chunk(self, artifact: Json, *, append: bool, last: bool) -> a2a.TaskArtifactUpdateEvent:
        return a2a.TaskArtifactUpdateEvent(
            task_id=self._task_id,
            context_id=self._context_id,
            artifact=self._fill(artifact, a2a.Artifact()),
            append=append,
            last_chunk=last,
        )

    def _update(self, status: a2a.TaskStatus, metadata: Json | None) -> a2a.TaskStatusUpdateEvent:
        return a2a.TaskStatusUpdateEvent(
            task_id=self._task_id, context_id=self._context_id, status=status, metadata=metadata
        )

    def _status_of(self, turn: GatewayTurn) -> a2a.TaskStatus:
        if turn.abandoned_at:
            return _status("canceled", turn.abandoned_at)
        if result := turn.result:
            ended_at = to_ms(result.finished_at) if result.finished_at else turn.received_at
            return _status(a2a_state(turn.status), ended_at, self._status_message(turn))
        if turn.started_at:
            return _status("working", turn.started_at)
        if turn.is_held:
            fields = {"parts": [{"text": "The task is held for a reviewer."}]}
            return _status("submitted", turn.received_at, self._message(fields, f"{turn.id}-held"))
        return _status("submitted", turn.received_at)

    def _status_message(self, turn: GatewayTurn) -> a2a.Message | None:
        """Return the agent's last message, after the reason if Routebook ended the turn.

        In a split task, the next child's question follows it.
        """
        assert turn.result
        # A parent's own message has all the questions at once.
        fields = {} if turn.result.children and turn.questions else turn.result.message or {}
        if reason := _reason(turn):
            fields = {"parts": [{"text": reason}, *objects(fields.get("parts"))]}
        if turn.questions and (asked := turn.questions[0].result) is not turn.result:
            question = objects((asked.message or {}).get("parts"))
            fields = {"parts": [*objects(fields.get("parts")), *question]}
        return self._message(fields, f"{turn.id}-answer") if fields.get("parts") else None

    def _message(
        self, fields: Json, default_id: str, role: a2a.Role = a2a.Role.ROLE_AGENT
    ) -> a2a.Message:
        message = self._fill(fields, a2a.Message())
        message.message_id = message.message_id or default_id
        message.task_id, message.context_id, message.role = self._task_id, self._context_id, role
        message.ClearField("reference_task_ids")  # the agent's ids, which mean nothing here
        return message

    def _fill(self, fields: Json, proto: P) -> P:
        """Copy into `proto` the fields that fit the specification; SDKs read no others."""
        others = self._passthrough.hide(fields | {"parts": None})
        for name, value in others.items():
            _merge({name: value}, proto)
        proto.parts.extend(map(self._part, objects(fields.get("parts"))))
        return proto

    def _part(self, fields: Json) -> a2a.Part:
        if fields.keys() == {"text"} and type(fields["text"]) is str:
            return a2a.Part(text=fields["text"])
        part = a2a.Part()
        if not (_merge(self._passthrough.hide(fields), part) and part.WhichOneof("content")):
            _merge(self._passthrough.hide({"data": fields}), part := a2a.Part())
        return part


def _merge(fields: Json, proto: Proto) -> bool:
    with suppress(ParseError):
        ParseDict(fields, proto, ignore_unknown_fields=True)
        return True
    return False


def _status(state: str, time_ms: int, message: a2a.Message | None = None) -> a2a.TaskStatus:
    status = a2a.TaskStatus(state=f"TASK_STATE_{state.upper()}", message=message)
    status.timestamp.FromMilliseconds(time_ms)
    return status


def _reason(turn: GatewayTurn) -> str | None:
    result = turn.result
    assert result
    if turn.failed_turn and turn.status == "partial":
        return f"partial: an earlier request (task {turn.failed_turn}) did not complete"
    if not result.error or (result.message and result.error.code in _AGENTS_OWN_ERRORS):
        return None
    return f"{result.status}: {result.error.message}"


def _metadata(turn: GatewayTurn) -> Json:
    metadata = {"taskId": turn.id}
    if result := turn.result:
        metadata["status"] = result.status
        metadata |= {"agent": result.agent} if result.agent else {}
        metadata |= {"error": result.error.code} if result.error else {}
    return {"routebook": metadata}

"""Builds an agent's answer from its replies, stream events and polls."""

from typing import NamedTuple

from routebook.agents.messages import ending_with, joined, last_message, readable, replies_in
from routebook.agents.reading import too_large
from routebook.agents.shapes import Json, is_thought, modernise, objects, state_of, string, texts
from routebook.schemas import limits

TERMINAL = frozenset({"completed", "failed", "canceled", "rejected"})
INTERRUPTED = frozenset({"input_required", "auth_required"})
RUNNING = frozenset({"submitted", "working"})
_FINAL = TERMINAL | INTERRUPTED
_WRAPPERS = ("task", "statusUpdate", "artifactUpdate", "message")


class ProgressUpdate(NamedTuple):
    """Progress to relay: a change of status, or a chunk of the artifact `artifact_id`."""

    parts: list[Json]
    state: str = ""
    artifact_id: str | None = None
    append: bool = False
    artifact_name: str = ""


class AgentAnswer:
    """What the agent has said so far in reply to one message, in 1.0's shape."""

    def __init__(self, message_id: str) -> None:
        self.message_id = message_id
        self.task_id = ""
        self.context_id = ""
        self.state = ""
        self.stale = False  # the status is left over from the previous turn
        self.replied = False  # the agent itself ended its reply
        self.poll_error = ""  # why the latest poll failed, if it did
        self.updates: list[ProgressUpdate] = []  # the caller relays and clears these
        self._status: Json = {}
        self._messages: list[Json] = []  # the agent's messages in this turn
        self._last_was_message = False  # the latest event was a message
        self._ended_by_message = False
        self._was_cut = False
        self._awaits_chunks = False  # the latest chunk of an artifact was not marked as its last
        self._has_record = False  # the latest whole task had some content of this turn
        self._artifacts: dict[str, Json] = {}
        self._sizes: dict[str, int] = {}
        self.size = 0  # the bytes of the events that this answer keeps
        self._earlier_status: Json | None = None
        self._earlier_parts: dict[str, list[Json]] = {}
        self._earlier_task_id = ""

    @property
    def final(self) -> bool:
        return self.state in _FINAL and not self.stale

    @property
    def begun(self) -> bool:
        """Whether the agent has sent anything, after which no error proves that nothing ran."""
        return bool(self.task_id or self.state)

    @property
    def completed_without_content(self) -> bool:
        """Whether the task has completed with neither an artifact nor a message in its status."""
        return self.state == "completed" and not (self._artifacts or self._status.get("message"))

    @property
    def is_lost(self) -> bool:
        """Whether the task completed after its stream broke, and the agent kept none of it."""
        return self._was_cut and self.state == "completed" and not self._has_record

    @property
    def artifacts(self) -> list[Json]:
        return list(self._artifacts.values())

    @property
    def message(self) -> Json | None:
        """The agent's last message, with its pieces joined."""
        return joined(self._pieces())

    @property
    def message_text(self) -> str:
        """The text of `message`."""
        return "".join("\n".join(texts(piece["parts"])) for piece in self._pieces())

    @property
    def text(self) -> str:
        """The text of this turn's artifacts and of any question; else that of the last message."""
        lines = self._new_texts()
        if not lines or self.state in INTERRUPTED:
            message_text = self.message_text
            if not message_text and self.state in INTERRUPTED:
                message_text = self._question_in_data(with_artifacts=not lines)
            if message_text and message_text not in lines:
                lines.append(message_text)
        if not lines and self._earlier_parts:
            lines = ["".join(texts(parts)) for parts in self._earlier_parts.values()]
        return "\n".join(lines)

    def continue_from(self, task: Json) -> None:
        """Remember the task's state before this turn, to tell its old question from a new one."""
        self._earlier_task_id = string(task.get("id"))
        self._earlier_status = status = _status_in(task)
        if state_of(status) not in INTERRUPTED:
            self._earlier_status = None
        for name, artifact in _artifacts_in(task).items():
            self._earlier_parts[name] = list(artifact["parts"])
            self._artifacts[name] = artifact

    def take(self, event: object, size: int = 0) -> bool:
        """Take a task, message or update of either version. Return False for anything else."""
        if type(event) is not dict:
            return False
        if "kind" not in event and "status" not in event:
            event = next((event[key] for key in _WRAPPERS if type(event.get(key)) is dict), event)
        self._last_was_message = "parts" in event
        if self._last_was_message:
            self._take_message(modernise(event), size)
        elif type(event.get("artifact")) is dict:
            self._identify(event.get("taskId"), event)
            self._take_chunk(modernise(event["artifact"]), event.get("append") is True, size)
            self._awaits_chunks = event.get("lastChunk") is not True
        elif "taskId" in event and "status" in event:
            self._identify(event["taskId"], event)
            self._take_status(status := _status_in(event), stale=False)
            if self.state not in _FINAL and (message := _message_in(status)):
                self._keep(message, size)
        elif "status" in event or "artifacts" in event:
            self._identify(event.get("id"), event)
            self._take_task(event, size)
        else:
            return False
        return True

    def reply_ended(self) -> None:
        """Note that the agent has ended its reply. A message that nothing follows is the answer."""
        self.replied = True
        if self.stale and any(self._new_parts()):
            self.stale = False  # the agent answered without changing its final status
        if self._last_was_message and not self.final:
            self._status, self.state, self.stale = {}, "completed", False
            self._ended_by_message = True
        if not self.final and (self._awaits_chunks or len(self._pieces()) > 1):
            self.stream_broke()  # a proxy may close a stream cleanly

    def stream_broke(self) -> None:
        """Note that pieces may have been missed. Those so far must not pass for the whole."""
        self._was_cut = True

    def _identify(self, task_id: object, event: Json) -> None:
        if not self.task_id and self.state and not self._status:
            self.state, self._ended_by_message = "", False  # the bare messages were a preamble
        self.task_id = string(task_id) or self.task_id
        self.context_id = string(event.get("contextId")) or self.context_id
        if self._earlier_task_id and self.task_id != self._earlier_task_id:
            self._earlier_task_id, self._earlier_status = "", None  # the agent began a new task
            self._earlier_parts, self._artifacts = {}, {}

    def _take_message(self, message: Json, size: int) -> None:
        self.context_id = string(message.get("contextId")) or self.context_id
        if message.get("role") == "ROLE_USER" and message.get("messageId") == self.message_id:
            self._last_was_message = False  # an echo of our own message
            return
        self._keep(message, size)
        if self.task_id:
            self.updates.append(ProgressUpdate(message["parts"], "working"))
        else:
            self.state = "working"  # more may follow, until the reply ends

    def _keep(self, message: Json, size: int) -> None:
        if not is_thought(message):
            self._messages.append(message)
            self._count(size)

    def _pieces(self) -> list[Json]:
        """Return the agent's last message, as the pieces in which it came."""
        if self.state in _FINAL and (final := _message_in(self._status)):
            return [final] if self.stale else ending_with(self._messages, final)
        if not self._ended_by_message and self._new_texts():
            return []  # an interim message counts only if no artifact has text
        return last_message(self._messages) if self.task_id else self._messages

    def _question_in_data(self, *, with_artifacts: bool) -> str:
        """Return a question that came as data parts, such as a LangGraph interrupt, as text."""
        sources = [piece["parts"] for piece in self._pieces()]
        if not sources and with_artifacts:
            sources = self._new_parts()
        return "\n".join(readable(p["data"]) for parts in sources for p in parts if "data" in p)

    def _take_task(self, task: Json, size: int) -> None:
        status, before = _status_in(task), self._artifacts
        if artifacts := _artifacts_in(task):
            self._artifacts, self._sizes, self.size = artifacts, {}, size
        earlier = self._earlier_status
        stale = earlier is not None and _is_unchanged(status, earlier)
        if not stale:
            self._take_history(objects(task.get("history")), status)
        self._take_status(status, stale=stale)
        if self._was_cut:
            has_artifact = bool(artifacts and self._new_parts())
            self._has_record = bool(has_artifact or self._messages or _message_in(status))
        if not self.final:
            for name, artifact in artifacts.items():
                known = before[name]["parts"] if name in before else []
                grown = bool(known) and artifact["parts"][: len(known)] == known
                if parts := artifact["parts"][len(known) if grown else 0 :]:
                    self.updates.append(
                        ProgressUpdate(parts, "", name, grown, string(artifact.get("name")))
                    )

    def _take_history(self, history: list[Json], status: Json) -> None:
        """Take the agent's messages in this turn from a whole task."""
        messages = replies_in(history)
        message = _message_in(status) if state_of(status) not in _FINAL else None
        if message and message not in messages[-1:]:
            messages.append(message)
        is_known = not messages or messages == self._messages[-len(messages) :]
        if self._was_cut or not is_known:
            self._messages = messages

    def _take_status(self, status: Json, *, stale: bool) -> None:
        state, message = state_of(status), _message_in(status)
        changed = state != self.state or message != self._status.get("message")
        self._status, self.state, self.stale = status, state, stale
        if stale:
            return
        self._earlier_status = None
        if changed and state not in _FINAL and (message or state == "working"):
            self.updates.append(ProgressUpdate(message["parts"] if message else [], state))

    def _take_chunk(self, chunk: Json, append: bool, size: int) -> None:
        name, parts = string(chunk.get("artifactId")), chunk["parts"]
        known = self._artifacts.get(name)
        if not known or append or parts != known["parts"]:  # a repeated chunk is not relayed
            self.updates.append(
                ProgressUpdate(list(parts), "", name, append, string(chunk.get("name")))
            )
        if known and append:
            _extend(known, chunk)
        else:
            self._artifacts[name] = chunk
            self._earlier_parts.pop(name, None)
            self.size -= self._sizes.pop(name, 0)
        self._sizes[name] = self._sizes.get(name, 0) + size
        self._count(size)

    def _count(self, size: int) -> None:
        self.size += size
        if self.size > limits.RESULT_BYTES:
            self._artifacts, self.updates = {}, []
            self.state, self._status, self._messages = "", {}, []
            raise too_large()

    def _new_texts(self) -> list[str]:
        """Return the text of each artifact that this turn made or added to."""
        return [text for parts in self._new_parts() if (text := "".join(texts(parts)))]

    def _new_parts(self) -> list[list[Json]]:
        found = []
        for name, artifact in self._artifacts.items():
            parts, earlier = artifact["parts"], self._earlier_parts.get(name)
            if earlier and parts[: len(earlier)] == earlier:
                parts = parts[len(earlier) :]
            if parts:
                found.append(parts)
        return found


def holds_message(task: Json, message_id: str) -> bool:
    return any(entry.get("messageId") == message_id for entry in objects(task.get("history")))


def still_asks_the_old_question(task: Json, message_id: str) -> bool:
    """Whether a task has taken the message, and has shown no reaction to it yet."""
    status, history = _status_in(task), objects(task.get("history"))
    if state_of(status) not in INTERRUPTED or history[-1].get("messageId") != message_id:
        return False
    question = _message_in(status)
    return not question or holds_message(task, string(question.get("messageId")))


def state_in(task: Json) -> str:
    return state_of(_status_in(task))


def _status_in(event: Json) -> Json:
    status = event.get("status")
    return status if type(status) is dict else {"state": status}


def _message_in(status: Json) -> Json | None:
    message = status.get("message")
    if type(message) is str:
        status["message"] = message = {"role": "ROLE_AGENT", "parts": [{"text": message}]}
    return modernise(message) if type(message) is dict else None


def _is_unchanged(status: Json, earlier: Json) -> bool:
    # Some servers move the question into the history as soon as its answer arrives.
    return (
        state_of(status) == state_of(earlier)
        and status.get("timestamp") == earlier.get("timestamp")
        and _message_in(status) in (None, _message_in(earlier))
    )


def _artifacts_in(task: Json) -> dict[str, Json]:
    artifacts: dict[str, Json] = {}
    for index, artifact in enumerate(objects(task.get("artifacts"))):
        name = string(artifact.get("artifactId"))
        artifacts[f"{name}#{index}" if name in artifacts else name] = modernise(artifact)
    return artifacts


def _extend(artifact: Json, chunk: Json) -> None:
    artifact["parts"] += chunk.pop("parts")
    for key, value in chunk.items():
        if type(value) is dict and type(artifact.get(key)) is dict:
            artifact[key] |= value
        elif value:
            artifact[key] = value

"""Builds an agent's answer from its replies, stream events and polls."""

from typing import NamedTuple

from routebook.agents.reading import too_large
from routebook.agents.shapes import Json, modernise, objects, state_of, string, texts
from routebook.schemas import limits

TERMINAL = frozenset({"completed", "failed", "canceled", "rejected"})
INTERRUPTED = frozenset({"input_required", "auth_required"})
RUNNING = frozenset({"submitted", "working"})
_ENDINGS = TERMINAL | INTERRUPTED
_WRAPPERS = ("task", "statusUpdate", "artifactUpdate", "message")


class News(NamedTuple):
    """A change of status, or with `artifact_id` a chunk."""

    parts: list[Json]
    state: str = ""
    artifact_id: str | None = None
    append: bool = False
    artifact_name: str = ""


class Answer:
    """What the agent has said so far in reply to one message, in 1.0's shape."""

    def __init__(self, message_id: str) -> None:
        self.message_id = message_id
        self.task_id = ""
        self.context_id = ""
        self.state = ""
        self.stale = False  # the status is still that of the turn before
        self.replied = False  # the reply to the message came to its proper end
        self.news: list[News] = []  # for the caller to take
        self._status: Json = {}
        self._last_said: Json | None = None
        self._said_last = False  # the latest event was a message
        self._in_pieces = False  # the answer is several bare messages, which are chunks
        self._artifacts: dict[str, Json] = {}
        self._sizes: dict[str, int] = {}
        self._size = 0
        self._earlier_status: Json | None = None
        self._earlier_parts: dict[str, list[Json]] = {}
        self._earlier_task_id = ""

    @property
    def final(self) -> bool:
        return self.state in _ENDINGS and not self.stale

    @property
    def artifacts(self) -> list[Json]:
        return list(self._artifacts.values())

    @property
    def message(self) -> Json | None:
        """The agent's last word. One said on the way counts only where nothing else was."""
        if last_word := _message_in(self._status):
            return last_word
        return self._last_said if self._last_said and not self._new_texts() else None

    @property
    def remark(self) -> str:
        message = self.message
        return ("" if self._in_pieces else "\n").join(texts(message["parts"])) if message else ""

    @property
    def text(self) -> str:
        """This turn's artifacts, and the question if there is one; else the agent's last word."""
        pieces = list(filter(None, self._new_texts()))
        if not pieces or self.state in INTERRUPTED:
            remark = self.remark
            if remark and remark not in pieces:
                pieces.append(remark)
        if not pieces and self._earlier_parts:
            pieces = ["".join(texts(parts)) for parts in self._earlier_parts.values()]
        return "\n".join(pieces)

    def continue_from(self, task: Json) -> None:
        """Notes how a task stood before this turn, so that the old is not taken for the new."""
        self._earlier_task_id = string(task.get("id"))
        self._earlier_status = status = _status_in(task)
        if state_of(status) not in INTERRUPTED:
            self._earlier_status = None
        for name, artifact in _artifacts_in(task).items():
            self._earlier_parts[name] = list(artifact["parts"])
            self._artifacts[name] = artifact

    def take(self, event: object, size: int = 0) -> bool:
        """Takes in a task, message or update of either version. False if it is none of them."""
        if type(event) is not dict:
            return False
        if "kind" not in event and "status" not in event:
            event = next((event[key] for key in _WRAPPERS if type(event.get(key)) is dict), event)
        self._said_last = "parts" in event
        if self._said_last:
            self._take_message(modernise(event), size)
        elif type(event.get("artifact")) is dict:
            self._identify(event.get("taskId"), event)
            self._take_chunk(modernise(event["artifact"]), event.get("append") is True, size)
        elif "taskId" in event and "status" in event:
            self._identify(event["taskId"], event)
            self._take_status(_status_in(event), stale=False)
        elif "status" in event or "artifacts" in event:
            self._identify(event.get("id"), event)
            self._take_task(event, size)
        else:
            return False
        return True

    def reply_ended(self) -> None:
        """A message that nothing follows is the answer, even in the middle of a task."""
        self.replied = True
        if self.stale and self._new_texts():
            self.stale = False  # an answer, under the same closing status as the last one
        if self._said_last and not self.final:
            self._take_status({"state": "completed", "message": self._last_said}, stale=False)

    def _identify(self, task_id: object, event: Json) -> None:
        if not self.task_id and self.state:  # what seemed the whole answer was only a preamble
            self.state, self._status, self._in_pieces = "", {}, False
        self.task_id = string(task_id) or self.task_id
        self.context_id = string(event.get("contextId")) or self.context_id
        if self._earlier_task_id and self.task_id != self._earlier_task_id:
            self._earlier_task_id, self._earlier_status = "", None  # the agent began afresh
            self._earlier_parts, self._artifacts = {}, {}

    def _take_message(self, message: Json, size: int) -> None:
        self.context_id = string(message.get("contextId")) or self.context_id
        if message.get("role") == "ROLE_USER" and message.get("messageId") == self.message_id:
            self._said_last = False  # an echo of the question
            return
        if self.task_id:
            self._last_said = message
            self.news.append(News(message["parts"], "working"))
        elif self._last_said:
            self._in_pieces = True
            self._last_said["parts"] += message["parts"]
            self._count(size)
        else:
            self._last_said = message
            self.reply_ended()

    def _take_task(self, task: Json, size: int) -> None:
        status, before = _status_in(task), self._artifacts
        if artifacts := _artifacts_in(task):
            self._artifacts, self._sizes, self._size = artifacts, {}, size
        earlier = self._earlier_status
        stale = earlier is not None and _is_unchanged(status, earlier)
        if not stale:
            self._last_said = _reply_in(objects(task.get("history"))) or self._last_said
        self._take_status(status, stale=stale)
        if not self.final:
            for name, artifact in artifacts.items():
                known = before[name]["parts"] if name in before else []
                grown = bool(known) and artifact["parts"][: len(known)] == known
                if parts := artifact["parts"][len(known) if grown else 0 :]:
                    self.news.append(News(parts, "", name, grown, string(artifact.get("name"))))

    def _take_status(self, status: Json, *, stale: bool) -> None:
        state, message = state_of(status), _message_in(status)
        changed = state != self.state or message != self._status.get("message")
        self._status, self.state, self.stale = status, state, stale
        if stale:
            return
        self._earlier_status = None
        self._last_said = message or self._last_said
        if changed and state not in _ENDINGS and (message or state == "working"):
            self.news.append(News(message["parts"] if message else [], state))

    def _take_chunk(self, chunk: Json, append: bool, size: int) -> None:
        name, parts = string(chunk.get("artifactId")), chunk["parts"]
        known = self._artifacts.get(name)
        if not known or append or parts != known["parts"]:  # a repeat is no news
            self.news.append(News(list(parts), "", name, append, string(chunk.get("name"))))
        if known and append:
            _extend(known, chunk)
        else:
            self._artifacts[name] = chunk
            self._earlier_parts.pop(name, None)
            self._size -= self._sizes.pop(name, 0)
        self._sizes[name] = self._sizes.get(name, 0) + size
        self._count(size)

    def _count(self, size: int) -> None:
        self._size += size
        if self._size > limits.RESULT_BYTES:
            self._artifacts, self.news = {}, []
            self.state, self._status, self._last_said = "", {}, None
            raise too_large()

    def _new_texts(self) -> list[str]:
        """The text of each artifact that this turn made or grew. Chunks join with no space."""
        found = []
        for name, artifact in self._artifacts.items():
            parts, earlier = artifact["parts"], self._earlier_parts.get(name)
            if earlier and parts[: len(earlier)] == earlier:
                parts = parts[len(earlier) :]
            if parts:
                found.append("".join(texts(parts)))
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


def _reply_in(history: list[Json]) -> Json | None:
    """The agent's last entry, if it comes after the user's."""
    spoke_last = history and history[-1].get("role") in ("agent", "ROLE_AGENT")
    return modernise(history[-1]) if spoke_last else None

"""The public messages: Task, Decision, Result and Progress."""

from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal

import msgspec
from msgspec import Struct

from routebook.schemas.limits import ID_CHARS
from routebook.schemas.strict import Strict
from routebook.schemas.subjects import full_id, split_id

Method = Literal[
    "structured",
    "llm_tiebreaker",
    "tiebreaker_failed",
    "pinned",
    "conversation",
    "explore",
    "strategy",
    "strategy_failed",
    "fallback",
    "review",
    "split",
    "no_candidates",
]

# Why a task is held for a reviewer.
HoldReason = Literal["approval", "unsure", "strategy_failed"]

Status = Literal[
    "completed",
    "partial",
    "failed",
    "rejected",
    "canceled",
    "input_required",
    "auth_required",
    "unroutable",
    "denied",
    "undeliverable",
    "unknown",
    "expired",
    "erased",
    "invalid",
]
# The statuses that an agent can give.
AGENT_STATUSES = frozenset({"completed", "failed", "input_required", "auth_required", "rejected"})


class Task(Struct, omit_defaults=True):
    """A piece of work for one agent. `text` alone is a whole task."""

    text: str | None = None
    id: str | None = None
    parts: list[dict[str, Any]] | None = None
    required_skills: list[str] | None = None
    preferred_skills: list[str] | None = None
    trust_domain: str | None = None
    context: Any = None
    conversation: str | None = None
    agent: str | None = None
    deadline: datetime | None = None
    metadata: Any = None
    user_id: str | None = None  # the person whom the task concerns


class _Keyed(Struct, frozen=True):
    """Reads like the dicts that stand beside it in a message: `score["agent"]` is `score.agent`."""

    def __getitem__(self, key: str) -> Any:
        if key not in self.__struct_fields__:
            raise KeyError(key)
        return getattr(self, key)


class Score(_Keyed, frozen=True):
    """One candidate's scores, each from 0 to 1."""

    agent: str
    composite: float
    capability_fit: float
    cost_fit: float
    latency_fit: float
    trust_compatibility: float
    historical_performance: float


class AboutTask:
    """A message about one task. Given a full id, it keeps the producer and its own id apart."""

    __slots__ = ()
    if TYPE_CHECKING:
        task_id: str
        producer: str | None

    def __post_init__(self) -> None:
        if self.producer is None and self.task_id.startswith("@"):
            self.producer, self.task_id = split_id(self.task_id)  # type: ignore[misc]

    @property
    def full_id(self) -> str:
        """The id by which an operator or an auditor names the task."""
        return full_id(self.producer, self.task_id)


class Decision(Struct, AboutTask, kw_only=True):
    """Where one attempt at a task went, and why."""

    task_id: str = ""
    producer: str | None = None
    parent: str | None = None  # the task that this one was split from
    attempt: int = 0
    route: str = ""
    time: datetime | None = None
    position: int = 0
    selected_uri: str | None = None
    selected_agent: str | None = None
    method: str = "strategy"
    reasoning: str = ""
    confidence: float = 0.0
    unsure: bool = False
    also: list[str] = []  # the other agents that a part of the text asks for
    held: HoldReason | None = None  # if set, the agent is only proposed, and a reviewer decides
    reviewer: str | None = None  # who decided, where the method is review
    scores: list[Score] = []
    rejected: list[dict[str, str]] = []  # {uri, reason}
    rejected_counts: dict[str, int] = {}
    tiebreaker_tokens: dict[str, int] | None = None  # {input, output}
    matcher: str | None = None
    revision: int = 0


class Problem(_Keyed, frozen=True):
    code: str
    message: str


class Child(_Keyed, frozen=True):
    """How one request of a split task ended."""

    task_id: str
    agent: str | None
    status: Status


class BodyRef(Struct, frozen=True):
    """The object that holds a Result too large for one message."""

    bucket: str
    name: str
    sha256: str = ""


class Remote(Strict, frozen=True, omit_defaults=True):
    """The agent's own ids for a task and its context."""

    task_id: str = ""
    context_id: str = ""

    @property
    def fits_in_log(self) -> bool:
        return max(len(self.task_id), len(self.context_id)) <= ID_CHARS


class Result(Struct, AboutTask, kw_only=True):
    """How a task ended. There is exactly one for each task."""

    task_id: str
    producer: str | None = None  # whose id that is
    status: Status
    agent: str | None = None
    attempts: int = 0
    route: str | None = None
    conversation: str | None = None
    text: str = ""
    artifacts: list[dict[str, Any]] = []
    message: dict[str, Any] | None = None
    error: Problem | None = None
    metadata: Any = None
    received_at: datetime | None = None
    started_at: datetime | None = None
    finished_at: datetime | None = None
    duration_ms: int | None = None  # from received to finished
    remote: Remote | None = None
    task_sequence: int = 0  # the task's place in the task stream
    task_sha256: str | None = None  # tells a repeat of the task from another use of its id
    body_ref: BodyRef | None = None
    parent: str | None = None  # the task that this one was split from
    children: list[Child] = []  # in the order of the requests, if the task was split


class Progress(Struct, AboutTask, omit_defaults=True):
    """A live update from a working agent: a change of status, or a chunk of its answer."""

    task_id: str
    agent: str
    kind: Literal["status", "chunk"]
    state: str = ""
    text: str = ""
    parts: list[dict[str, Any]] = []
    artifact_id: str = ""
    append: bool = False
    artifact_name: str = ""
    producer: str | None = None


decode_decision = msgspec.json.Decoder(Decision).decode

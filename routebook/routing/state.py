"""All that the log implies: the fold of its events, and what a snapshot holds."""

from functools import cached_property
from typing import Literal

import msgspec
from msgspec import Struct, field

from routebook.routing.examples import ExampleIndex
from routebook.routing.history import History
from routebook.routing.registry import Registry
from routebook.schemas.choices import Note, Request
from routebook.schemas.events import LOG_FORMAT, Change, Corrected, Erased, Fault
from routebook.schemas.messages import AGENT_STATUSES, HoldReason, Remote, Status
from routebook.schemas.rules import ONE
from routebook.schemas.turns import PastTurn

# Raise this with any change to what a State holds: snapshots of other formats are passed over.
# An archived log starts from a stored State, so store/archive/baseline.py must then upgrade that.
SNAPSHOT_FORMAT = 2


class Hold(Struct, frozen=True, array_like=True, gc=False):
    """Why a task waits for a reviewer, and what the router proposes."""

    reason: HoldReason
    agent: str | None
    alternatives: tuple[str, ...]
    number: int  # of the Decision that held it
    at: int


class ChildState(Struct, array_like=True, gc=False):
    task: str = ""  # empty until the child has been read from the task stream
    status: Status | None = None  # None until it has ended
    agent: str | None = None


class Split(Struct, array_like=True, gc=False):
    """The children of a task, and where their texts come from."""

    children: list[ChildState]
    spans: tuple[tuple[int, int], ...] = ()  # in the task's text, if the matcher found them
    rewritten: Note | None = None  # or else the LLM's words


class OpenTask(Struct, array_like=True, gc=False):
    """A task from Received until Finished."""

    sequence: int
    received_at: int
    digest: str
    request: Request
    attempt: int = 0
    agent: str | None = None  # None until it is decided, and while it is held
    revision: int = 0  # the revision under which it was decided
    equals: tuple[str, ...] | None = None  # who else may take it; None if it is bound to `agent`
    declined: tuple[str, ...] = ()
    holder: str | None = None  # a dispatcher
    ticket: int = 0
    started_at: int = 0
    accepted: Remote | None = None
    in_doubt: bool = False  # a holder that is gone may have sent it
    first_holder: tuple[str, int] | None = None  # (that holder, its ticket), if no other has sent
    cancel_requested: bool = False
    closed: tuple[Status, str] | None = None  # the status and code of the Result to write
    confidence: int = ONE  # that `agent` is right
    trust_domain: str | None = None  # of `agent` when a turn was sent to it
    hold: Hold | None = None
    is_approved: bool = False  # a reviewer chose `agent` for this attempt
    reviews: tuple[str, ...] = ()  # each Review.request so far
    split: Split | None = None
    parent: str | None = None

    @property
    def may_have_run(self) -> bool:
        return self.in_doubt or self.accepted is not None

    def was_answered(self, status: Status) -> bool:
        """Whether a Result with this status came from the agent, and not from the coordinator."""
        return status in AGENT_STATUSES and not self.closed


class Conversation(Struct, array_like=True):
    turns: list[str] = []  # open tasks, in order; only the first may run
    agent: str | None = None
    context_id: str = ""  # as that agent gave it
    question: str | None = None  # its A2A task, while that waits for an answer
    active_at: int = 0
    confidence: int = ONE  # that `agent` is right
    earlier: dict[str, Remote] = {}  # the agents that it has left, each with any open question
    recent: tuple[PastTurn, ...] = ()
    awaits_sign_in: bool = False  # the status of `question` is auth_required

    def remote_of(self, agent: str | None) -> Remote:
        """Return the conversation's context at an agent, and any A2A task that awaits an answer."""
        if agent == self.agent:
            return Remote(self.question or "", self.context_id)
        return self.earlier.get(agent or "", Remote())


class ArchiveState(Struct):
    location: str = ""
    position: int = 0  # the archive holds the log up to here
    cleared: int = 0  # and up to here it has left NATS
    baseline: str = ""  # this and the next two are from the last Archived
    tasks_read: int = 0
    finished: int = 0
    content_before: int = 0  # no message from this time on has been copied to the archive


class State(Struct, dict=True):
    format: int = LOG_FORMAT
    namespace: str = ""
    public_key: str = ""
    secret_check: str = ""
    leader: str = ""
    rotation_requests: list[str] = []  # the latest few

    registry: Registry = field(default_factory=Registry)
    staged: list[Change] = []  # waiting for Revised
    sources: list[str] = []  # digests of every file applied
    files: dict[str, tuple[int, str]] = {}  # Revised.file: when it was last applied, and its digest
    added_by_file: dict[str, str] = {}  # "agent NAME" or "route NAME": Revised.file
    producers: dict[str, None] = {}  # those that have sent a task

    tasks: dict[str, OpenTask] = {}
    conversations: dict[str, Conversation] = {}
    conversations_swept_at: int = 0
    history: History = field(default_factory=History)
    examples: ExampleIndex = field(default_factory=ExampleIndex)
    corrected: dict[str, tuple[str, bool]] = {}  # the latest feedback; task: (agent, taught)
    erasing: dict[str, Erased] = {}
    erased_on_request: dict[str, int] = {}  # task: when; until that is archived

    down: dict[str, int] = {}  # agent: since when
    faults: dict[str, Fault] = {}  # agent: why its circuit breaker is open
    load: dict[str, int] = {}  # agent: its open tasks, waiting or in flight
    paused: dict[str, int] = {}
    failing_since: dict[str, int] = {}  # agent: since when; cleared only by an answered task
    dispatchers: dict[str, int] = {}  # dispatcher: capacity

    tasks_read: int = 0
    last_task_at: int = 0
    results_read: int = 0
    decisions: int = 0
    decision_numbers_skipped: int = 0
    moved_decisions: dict[int, int] = {}  # number: the number that it had before
    task_messages_removed: int = 0  # erased, archived or logged as lost; an upper bound
    in_doubt_through: int = 0  # see Repaired
    tickets: int = 0
    used_ids: int = 0
    finished: dict[str, int] = {}  # by status
    reviews: dict[str, int] = {}  # by reviewer
    archive: ArchiveState = field(default_factory=ArchiveState)

    @cached_property
    def used(self) -> dict[str, None]:
        """The used ids that the fold has met. Not a field, since it would grow with history.

        A service moves them to its task index, so there, ask `UsedIds`.
        """
        return {}

    @property
    def results_kept(self) -> int:
        """How many tasks must have a Result in NATS."""
        return sum(self.finished.values()) - self.archive.finished

    def is_corrected_by(self, event: Corrected) -> bool:
        """Whether this feedback has been recorded already."""
        right, _ = self.corrected.get(event.task, (None, False))
        label = self.examples.by_people.get(event.task)
        return right == event.right and (not event.taught or bool(label and label.agent == right))

    def outage(self, agent: str) -> Literal["down", "paused"] | None:
        return "paused" if agent in self.paused else "down" if agent in self.down else None


encode_state = msgspec.msgpack.Encoder().encode
decode_state = msgspec.msgpack.Decoder(State).decode

"""The log's events, and the batch that carries them.

They hold numbers, codes, configured names, task ids and digests, and never a user's text.
Times are milliseconds since 1970.
"""

from typing import Literal

import msgspec

from routebook.schemas.agents import Agent
from routebook.schemas.choices import Choice, Observations, Request
from routebook.schemas.messages import Remote, Status
from routebook.schemas.rules import Route, Settings
from routebook.schemas.strict import Strict

LOG_FORMAT = 2


class Happened(Strict, frozen=True, tag=True, omit_defaults=True):
    at: int


# The log itself


class LogOpened(Happened, frozen=True):
    """The first event."""

    format: int
    namespace: str
    public_key: str
    secret_check: str  # tells a coordinator whether it holds the log's secret


class FormatUpgraded(Happened, frozen=True):
    """A log that an older Routebook opened is written in a newer format from here on."""

    format: int


class LeaderChanged(Happened, frozen=True):
    """A new coordinator leads. Any revision that the last leader had not finished is dropped."""

    leader: str


class Signed(Happened, frozen=True):
    """Signs the batch at `position`, whose hash is `head`, and so all batches before it."""

    position: int
    head: str
    signature: str
    leaves: int = 0  # the events up to there; format 1 and a repair sign no root
    root: str = ""  # of their Merkle tree
    root_signature: str = ""


class KeyRotated(Happened, frozen=True):
    public_key: str
    endorsement: str  # the old key's signature of the new
    request: str = ""  # a digest of the request's id, so that a repeat of it rotates nothing


class SnapshotTaken(Happened, frozen=True):
    """The digest of the state before this event, which ends its batch."""

    format: int
    digest: str


class Repaired(Happened, frozen=True):
    """`routebook repair` has run. The ContentLost events before this one say what is gone."""

    findings: tuple[str, ...]
    # Where the log had lost events, tasks up to this sequence may have run, and are never started.
    in_doubt_through: int = 0
    decisions: int = 0  # the next Decision's number is above this
    evidence: str = ""  # the stream that holds a copy of the damaged log


class ContentLost(Happened, frozen=True):
    """These messages are gone from their stream, or replaced, and no erasure accounts for it."""

    kind: Literal["task", "result", "note", "decision"]
    ranges: tuple[tuple[int, int], ...]  # of sequences: the first and the last


# Archiving


class ArchiveOpened(Happened, frozen=True):
    """A run of `routebook archive` begins. It takes what was logged before the time `before`."""

    location: str
    before: int
    with_content: bool = False


class Archived(Happened, frozen=True):
    """The archive has a verified copy of the batches from position `first` to `last`."""

    segment: str
    first: int
    last: int
    first_at: int  # the times of their earliest and their latest event
    last_at: int
    tasks_read: int  # this and the next are the log's totals at `last`
    finished: int
    baseline: str  # the digest of what NATS keeps in their place
    with_content: bool = False


class ArchiveCleared(Happened, frozen=True):
    """What was archived up to `position` has left NATS."""

    position: int


class ArchiveExpired(Happened, frozen=True):
    """content_retention erases the archived content of the tasks that had ended by `until`."""

    until: int


# A revision is any number of changes, and then Revised, which puts them in force together.


class AgentRegistered(Happened, frozen=True):
    agent: Agent


class AgentRemoved(Happened, frozen=True):
    name: str


class RouteSet(Happened, frozen=True):
    route: Route


class RouteRemoved(Happened, frozen=True):
    name: str


class Revised(Happened, frozen=True):
    revision: int
    settings: Settings
    by: str = ""  # self-declared, unless `authenticated`
    message: str = ""
    source: str | None = None  # the digest of the file that was applied
    file: str | None = None  # that file's path, or "up -c" and its name
    authenticated: bool = False


class Requested(Happened, frozen=True):
    """An authenticated user called a control verb, and it was carried out."""

    verb: str
    caller: str
    task: str = ""
    agent: str = ""


# A task's life


class Received(Happened, frozen=True):
    task: str
    sequence: int  # in the task stream; `at` is that message's time
    digest: str
    request: Request | None = None  # None: the message is not a task
    producer: str | None = None  # the authenticated user who sent it
    user: str | None = None  # the keyed digest of its user_id
    parent: str | None = None  # the task that this one was split from
    part: int = 0  # which of that task's requests this is, from 1


class RequestUpdated(Happened, frozen=True):
    """A task that is not decided yet names a skill, domain or agent that has since become known."""

    task: str
    request: Request


class Duplicated(Happened, frozen=True):
    """A message under an id that is already used. It gets no Result of its own."""

    task: str
    sequence: int
    digest: str
    producer: str | None = None
    user: str | None = None


class Decided(Happened, frozen=True):
    task: str
    attempt: int
    number: int  # the Decision's sequence in its stream
    revision: int
    route: str
    choice: Choice
    observed: Observations
    parent: str | None = None


class DecisionMoved(Happened, frozen=True):
    """A Decision of the task is stored at `number`, because a foreign message took its place.

    Without `was`, a repair found it there, and the log has lost its Decided event.
    """

    task: str
    number: int
    was: int = 0


class Withdrawn(Happened, frozen=True):
    """A task that was never sent leaves its agent's queue, to be decided again."""

    task: str
    reason: Literal["unavailable", "removed", "not_permitted", "needs_approval", "busy"]


class Dispatched(Happened, frozen=True):
    task: str
    dispatcher: str
    ticket: int  # a serial number, which names this assignment


class Accepted(Happened, frozen=True):
    task: str
    remote: Remote


class Returned(Happened, frozen=True):
    """The holder gives the attempt back.

    unreachable: no connection could be made.
    cut_off: the same, after a call to an idempotent agent that may have arrived.
    stopping: the holder did not send it, or the agent's task id is in the log.
    never_sent: it was in doubt, and every earlier holder says that it did not send it.
    """

    task: str
    reason: Literal["unreachable", "cut_off", "stopping", "never_sent"]


class Declined(Happened, frozen=True):
    task: str


class CancelRequested(Happened, frozen=True):
    task: str


class QuestionCanceled(Happened, frozen=True):
    """A task that ended with a question was canceled, so no later turn answers that question."""

    task: str
    conversation: str
    agent: str


class Closed(Happened, frozen=True):
    """The coordinator ends a task that no dispatcher holds, and will write its Result."""

    task: str
    status: Status
    code: str


class Finished(Happened, frozen=True):
    """The task's Result was read from its stream."""

    task: str
    sequence: int  # in the result stream
    digest: str
    status: Status
    remote: Remote | None = None  # kept for the next turn of a conversation


class Adopted(Happened, frozen=True):
    """A Result was found for an id that no task has used. The id now counts as used."""

    task: str
    sequence: int


class Corrected(Happened, frozen=True):
    """Feedback: the task belonged with `right`."""

    task: str
    sequence: int  # in the task stream
    right: str
    wrong: str | None = None
    taught: bool = False
    by: str = ""  # self-declared, unless a Requested event names the caller


class ExamplesImported(Happened, frozen=True):
    """Labelled tasks become examples. Their texts are stored apart, under `digest`."""

    source: str  # such as the file's name
    digest: str
    count: int
    by: str = ""
    replaces: str | None = None  # an earlier import, of which these are the rows that remain


class ExamplesForgotten(Happened, frozen=True):
    """These imports and tasks are examples no longer, and their copies are to be overwritten."""

    imports: tuple[str, ...] = ()  # digests
    tasks: tuple[str, ...] = ()
    by: str = ""


class Erased(Happened, frozen=True):
    """The task's content is to be overwritten. Wiped follows once that is done."""

    task: str
    sequences: tuple[int, ...]  # in the task stream: the task and its duplicates
    decisions: tuple[int, ...] = ()
    reason: Literal["request", "retention"] = "request"


class DuplicatesErased(Happened, frozen=True):
    """One person's duplicates are to be overwritten. The task with that id is someone else's."""

    task: str
    sequences: tuple[int, ...]  # in the task stream


class Wiped(Happened, frozen=True):
    task: str


# Agents and dispatchers


# The error codes of failures that are about the agent, and not about the task.
Fault = Literal[
    "agent_error",
    "bad_answer",
    "connection_lost",
    "credentials",
    "forbidden",
    "gateway_error",
    "http_error",
    "no_endpoint",
    "redirected",
    "refused",
    "throttled",
    "timeout",
    "tls",
    "unauthorized",
    "wrong_protocol",
]


class AgentWentDown(Happened, frozen=True):
    agent: str
    cause: Fault | None = None  # what opened its circuit breaker; None if it could not be reached


class AgentCameUp(Happened, frozen=True):
    agent: str


class AgentPaused(Happened, frozen=True):
    agent: str


class AgentResumed(Happened, frozen=True):
    agent: str


class DispatcherJoined(Happened, frozen=True):
    dispatcher: str
    capacity: int


class DispatcherLeft(Happened, frozen=True):
    """A dispatcher stopped, or its lease lapsed. Any attempt that it held may have been sent."""

    dispatcher: str
    lapsed: bool


Change = AgentRegistered | AgentRemoved | RouteSet | RouteRemoved

Event = (
    LogOpened
    | FormatUpgraded
    | LeaderChanged
    | Signed
    | KeyRotated
    | SnapshotTaken
    | Repaired
    | ContentLost
    | ArchiveOpened
    | Archived
    | ArchiveCleared
    | ArchiveExpired
    | Change
    | Revised
    | Requested
    | Received
    | RequestUpdated
    | Duplicated
    | Decided
    | DecisionMoved
    | Withdrawn
    | Dispatched
    | Accepted
    | Returned
    | Declined
    | CancelRequested
    | QuestionCanceled
    | Closed
    | Finished
    | Adopted
    | Corrected
    | ExamplesImported
    | ExamplesForgotten
    | Erased
    | DuplicatesErased
    | Wiped
    | AgentWentDown
    | AgentCameUp
    | AgentPaused
    | AgentResumed
    | DispatcherJoined
    | DispatcherLeft
)


class Batch(Strict, frozen=True):
    """One message of the log. Its hash is the SHA-256 of its bytes."""

    position: int  # its sequence in the log stream, from 1
    previous: str  # the hash of the batch before; empty in the first
    writer: str
    events: list[Event]
    format: int = 1  # format 1 did not write this field


decode_event = msgspec.json.Decoder(Event).decode

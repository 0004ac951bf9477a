"""The messages between a coordinator and its dispatchers.

The leader sends each committed Dispatched as an Assignment, and sends it again until a Heartbeat
acknowledges its ticket. A dispatcher repeats each Report until a Lease acknowledges it.
"""

from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct, field

from routebook.schemas.agents import Endpoint
from routebook.schemas.config_values import SubjectName
from routebook.schemas.events import Fault
from routebook.schemas.limits import DISPATCHER_CAPACITY
from routebook.schemas.messages import Remote
from routebook.schemas.turns import PastTurn

LEASE_MS = 10_000
HEARTBEAT_MS = 1_000

# The last four are explained at the event Returned.
ReportKind = Literal[
    "accepted", "failing", "declined", "unreachable", "cut_off", "stopping", "never_sent"
]

# What a dispatcher that lost its lease says about a ticket that it held.
HolderAnswer = Literal["not_sent", "waiting", "ended"]


class Assignment(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One attempt for a dispatcher to deliver. Times are the leader's, in ms since 1970."""

    ticket: int
    task_id: str
    attempt: int
    route: str
    agent: str
    sequence: int  # in the task stream
    received_at: int
    started_at: int  # when the attempt was first dispatched
    give_up_at: int  # `started_at` plus the route's max_wait, which limits throttling
    message_id: str  # the same for every assignment of one attempt
    context_id: str
    deadline: int | None = None
    continues: str | None = None  # the A2A task whose question this turn answers
    accepted: Remote | None = None  # follow this task; send nothing
    in_doubt: bool = False  # an earlier holder may have sent it
    body: Raw = Raw(b"null")  # the task, where it is small and at hand; else read `sequence`
    trace: dict[str, str] = {}  # the task's carried headers, where `body` is given
    via: str = ""  # this Routebook's identity, by which its A2A gateway detects a loop
    elapsed_ms: int = 0  # since the attempt was first dispatched, by a monotonic clock
    first_holder: tuple[str, int] | None = None  # (dispatcher, ticket) whose lapse left the doubt
    after_sign_in: bool = False  # the task in `continues` was waiting for authorization
    handoff: tuple[PastTurn, ...] = ()  # earlier turns to give the agent
    parent: str | None = None  # the task that this one was split from


class Assignments(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A batch for one dispatcher, which takes it only once it has seen the ticket `after`.

    The dispatcher skips any ticket that it has already seen.
    """

    after: int
    assignments: list[Assignment] = field(default_factory=list, name="orders")  # as in 0.1.0
    endpoints: dict[str, Endpoint] = {}
    cancel: list[int] = []  # tickets; to be noted before any of `assignments` starts
    recall: list[int] = []  # tickets to hand back, unless the agent may have the task


class Report(Struct, frozen=True, omit_defaults=True):
    ticket: int
    task_id: str
    kind: ReportKind
    remote: Remote | None = None  # with accepted
    fault: Fault | None = None  # with failing


class Heartbeat(Struct, frozen=True, omit_defaults=True):
    dispatcher: SubjectName  # random, and never used by two processes or after a lapse
    capacity: Annotated[int, Meta(ge=0, le=DISPATCHER_CAPACITY)]  # attempts at once
    seen: int = 0  # the highest ticket that it has taken
    reports: list[Report] = []
    # At "gone", tickets above `seen` count as never sent; any other still held, as in doubt.
    phase: Literal["joining", "working", "draining", "gone"] = "working"


class Lease(Struct, frozen=True, omit_defaults=True):
    """The reply to a Heartbeat, sent once its reports are in the log.

    It lasts `LEASE_MS` from when the Heartbeat was sent.
    """

    granted: bool  # False: the lease has lapsed; send nothing more, and join under a new name
    cancel: list[int] = []  # every held ticket whose task is to be cancelled
    recall: list[int] = []  # as in Assignments

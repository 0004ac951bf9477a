"""The machine's inputs. A Heartbeat, an Apply and some events are inputs too."""

from typing import Literal

from msgspec import Struct

from routebook.schemas.choices import Advice, Match, Request, Review, Verdict
from routebook.schemas.control import Apply
from routebook.schemas.dispatch import Heartbeat
from routebook.schemas.events import Event
from routebook.schemas.messages import Remote, Status


class Arrival(Struct, frozen=True, gc=False):
    """A message of the task stream."""

    task: str
    sequence: int
    at: int
    digest: str
    request: Request | None  # None: it is not a task
    producer: str | None = None
    user: str | None = None  # the keyed digest of its user_id
    parent: str | None = None  # this and `part` are set for a child of a split task
    part: int = 0


class Outcome(Struct, frozen=True, gc=False):
    """A message of the result stream."""

    task: str
    sequence: int
    digest: str
    status: Status
    remote: Remote | None = None
    code: str | None = None  # of its error


class Reread(Struct, frozen=True):
    """A task's request, read again because the names that are known have changed."""

    task: str
    request: Request


class Probed(Struct, frozen=True):
    """The outcome of a harmless call to an agent that is down with a fault, or suspected of one."""

    agent: str
    passed: bool
    was_refused: bool = False  # it passed with a 4xx, which may only mean that it keeps no tasks


class Observation(Struct, frozen=True, gc=False):
    """The answer to one of the `Needs` of `decide`."""

    task: str
    answer: Match | Verdict | Advice
    revision: int  # under which it was made


class ReviewGiven(Struct, frozen=True):
    """A reviewer's choice for a held task."""

    task: str
    review: Review


class Unanswerable(Struct, frozen=True):
    """An observation that `decide` needs cannot be made."""

    task: str
    code: Literal["content_lost", "matcher_failed"]


class Cancellation(Struct, frozen=True):
    task: str


class NoResponders(Struct, frozen=True):
    """No dispatcher received these assignments, and they were sent only once."""

    dispatcher: str
    assignments: list[tuple[int, str]]  # (ticket, task)


class Tick(Struct, frozen=True):
    stalled: bool = False  # the leader could not receive heartbeats, so no lease may lapse


# An Event is an input where there is nothing to decide: it is logged as it is, and then acted on.
Input = (
    Arrival
    | Outcome
    | Reread
    | Probed
    | Observation
    | ReviewGiven
    | Unanswerable
    | Cancellation
    | NoResponders
    | Tick
    | Heartbeat
    | Apply
    | Event
)

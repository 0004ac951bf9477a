"""Requests to `<namespace>.control.<verb>`, and their replies.

A request that fails is answered with `{"error": {"code": ..., "message": ...}}`.
"""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct

from routebook.schemas.agents import Agent
from routebook.schemas.limits import NAME_CHARS
from routebook.schemas.messages import Decision, HoldReason
from routebook.schemas.rules import Matching, Route, Rules, Storage
from routebook.schemas.subjects import DEFAULT_ROUTE


class Command(Struct, frozen=True, forbid_unknown_fields=True):
    """The base of every request. An unknown field is refused."""


class Apply(Command, frozen=True):
    """Agents and routes to add or replace. A section left as None stays as it is."""

    agents: tuple[Agent, ...] = ()
    routes: tuple[Route, ...] = ()
    matcher: Matching | None = None
    storage: Storage | None = None
    rules: Rules | None = None
    prune: bool = False  # remove or reset all that is not named here
    by: str = ""
    message: str = ""
    source: str | None = None  # a digest of the file's meaning
    only_if_new: bool = False  # as `up -c` applies a file: see routing/revisions.py
    file: str | None = None  # the file's absolute path
    file_modified_at: int = 0
    remove_agents: tuple[str, ...] = ()
    remove_routes: tuple[str, ...] = ()
    only_fields: tuple[str, ...] | None = None  # an agent that exists keeps its other fields
    caller: str | None = None  # the authenticated user; the coordinator sets this


class Applied(Struct, frozen=True):
    revision: int
    outcome: Literal["applied", "unchanged", "applied_before"]
    changes: list[str] = []  # such as "added agent billing"
    unread_cards: dict[str, str] = {}  # agent: why its card could not be fetched


class Cancel(Command, frozen=True):
    task_id: str


class Canceled(Struct, frozen=True):
    task_id: str
    outcome: Literal["canceled", "requested", "already_finished"]


class AskWaiting(Command, frozen=True):
    task_id: str


class Waiting(Struct, frozen=True):
    """What a task waits for."""

    cause: Literal[
        "reviewer",
        "earlier_turn",
        "children",
        "matcher",
        "strategy",
        "llm",
        "card",
        "agent_down",
        "agent_paused",
        "agent_busy",
        "dispatcher",
        "storage",
        "answer",
        "nothing",  # it has ended
    ]
    reason: str  # the same in words, such as "billing is paused"
    agent: str | None = None  # the one that has the task, or is proposed for it
    turn: str | None = None  # the full id of the earlier turn


class ListHeld(Command, frozen=True):
    """Asks for a page of the held tasks, oldest first, or for one of them in full."""

    task_id: str | None = None
    route: str | None = None
    after: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0  # the `next` of the page before
    limit: Annotated[int, Meta(ge=1, le=1_000)] = 50


class HeldTask(Struct, frozen=True, kw_only=True):
    task_id: str  # with its producer, as `approve` and `deny` take it
    attempt: int
    route: str
    reason: HoldReason
    proposed_agent: str | None
    confidence: float
    alternatives: list[str]  # the next best agents that the task's limits allow
    held_at: datetime
    ends_at: datetime  # its deadline, or the end of the route's max_wait
    text: str
    is_partial: bool  # the text is cut short, or the task has parts, context or metadata
    task: Raw = Raw(b"null")  # the whole Task, where one was asked for


class HeldPage(Struct, frozen=True):
    tasks: list[HeldTask]
    total: int
    next: int | None = None  # None on the last page


class Deny(Command, frozen=True):
    task_id: str
    attempt: int | None = None  # the one that the reviewer saw; a later one is left held
    by: Annotated[str, Meta(max_length=NAME_CHARS)] = ""  # a user's authenticated name replaces it


class Approve(Deny, frozen=True):
    agent: str | None = None  # None: the proposed one


class Reviewed(Struct, frozen=True):
    task_id: str
    agent: str | None  # None: it is denied
    outcome: Literal["approved", "redirected", "denied", "already_decided"]
    taught: bool = False  # its text is now an example


class Feedback(Command, frozen=True):
    task_id: str
    agent: str
    teach: bool = False
    by: Annotated[str, Meta(max_length=NAME_CHARS)] = ""  # a user's authenticated name replaces it


class Noted(Struct, frozen=True):
    task_id: str
    right: str
    wrong: str | None
    taught: bool
    rerun_id: str | None = None  # set by the client, which publishes the rerun


class Learn(Command, frozen=True):
    """Imports labelled tasks: all of them, or none."""

    rows: list[tuple[str, str | None]]  # a text and its agent; None where no agent fits
    source: str  # names the import, for listing and forgetting
    by: str = ""


class Learned(Struct, frozen=True):
    source: str
    added: int
    known: int  # rows that were examples already, or that a later row repeats


class Forget(Command, frozen=True):
    """Removes the examples from one source, and those with these texts from any source."""

    source: str | None = None
    texts: list[str] = []
    by: str = ""


class Forgotten(Struct, frozen=True):
    removed: int


class ExampleSource(Struct, frozen=True):
    source: str  # an import's name, or configuration, feedback, reviewer or llm
    examples: int
    lost: int  # whose text is no longer stored; for the configuration, agents
    imports: int = 0  # that were made under this name


class ExampleStatus(Struct, frozen=True):
    sources: list[ExampleSource]
    expired: int  # examples that content_retention has erased with their task
    learning: bool  # the matcher that serves does not yet have the latest change
    unread: int  # examples that the model has yet to read
    problem: str | None  # why the matcher could not be built


class Erase(Command, frozen=True):
    task_id: str | None = None
    conversation: str | None = None
    user_id: str | None = None


class Erasure(Struct, frozen=True):
    """The fields after `task_ids` are filled only by the erasure of a user."""

    task_ids: list[str]
    open_task_ids: list[str] = []  # not erased: erase the user again once they have ended
    duplicates: int = 0  # the user's messages under the ids of other people's tasks
    same_id_elsewhere: list[str] = []  # not erased: producers' users such as @support::42


class AskUser(Command, frozen=True):
    """Asks for a page of one person's messages, oldest first."""

    user_id: str
    after: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0  # the `next` of the page before


class UserMessage(Struct, frozen=True, omit_defaults=True):
    task_id: str
    sequence: int  # in the task stream
    is_duplicate: bool = False
    decisions: tuple[int, ...] = ()  # sequences in the decision stream
    example_for: str | None = None  # the agent, if the text is a routing example
    shares_conversation: bool = False  # with a task that is not this person's
    is_archived: bool = False  # so that nothing of it is in NATS


class UserPage(Struct, frozen=True):
    user_id: str  # with its producer
    messages: list[UserMessage]
    same_id_elsewhere: list[str]
    next: int | None  # None on the last page


class Switch(Command, frozen=True):
    """The request of both pause and resume."""

    agent: str


class AgentStatus(Struct, frozen=True):
    name: str
    url: str
    state: Literal["up", "down", "paused", "no_card"]
    queued: int
    in_flight: int
    concurrency: int
    oldest_queued_ms: int
    history: float
    problem: str | None = None


class SystemStatus(Struct, frozen=True, kw_only=True):
    namespace: str
    leader: str
    position: int
    revision: int
    matcher: str
    dispatchers: int
    unread_tasks: int
    open_tasks: int
    decisions: int
    finished: dict[str, int]  # by status
    agents: list[AgentStatus]
    stored_bytes: int
    accepting: bool  # False: there is no free space for new tasks
    held_tasks: int = 0
    oldest_held_ms: int = 0
    reviews: dict[str, int] = {}  # by reviewer


class Preview(Command, frozen=True):
    """Asks where a task would go, without sending it."""

    task: Raw
    route: str = DEFAULT_ROUTE


class Previewed(Struct, frozen=True, kw_only=True):
    decision: Decision  # with no strategy or LLM asked
    text_fits: dict[str, float]  # this and the next are by agent
    rejected: dict[str, str]
    weights: dict[str, float]
    would_ask_strategy: str | None
    would_ask_llm: list[str]  # the agents that it would be shown


class TakeCheckpoint(Command, frozen=True):
    rotate_key: bool = False


class Checkpoint(Struct, frozen=True):
    """A signed head of the log. Kept elsewhere, it exposes a rewritten or shortened log."""

    namespace: str
    position: int
    head: str
    signature: str
    public_key: str
    leaves: int = 0  # the events up to `position`; a checkpoint of format 1 ends before this field
    root: str = ""  # of their Merkle tree
    root_signature: str = ""
    peaks: tuple[str, ...] = ()  # its largest complete subtrees, to which receipts are tied


class AskReceipt(Command, frozen=True):
    task_id: str
    with_content: bool = False  # the caller will add the content lines
    checkpoints: list[Checkpoint] = []  # the receipt is to prove that the log goes on from these


class SealedReceipt(Struct, frozen=True):
    text: str  # the file's first two lines


class OpenArchive(Command, frozen=True):
    """Begins a run of `routebook archive`, and ends any other."""

    location: str
    before: int
    with_content: bool


class OpenedArchive(Struct, frozen=True):
    run: str
    baseline: str  # the digest of the one that the next segment must follow
    problem: str | None = None  # why the coordinator cannot reach the archive


class AddSegment(Command, frozen=True):
    """Without a baseline, this only asks whether the run may go on."""

    run: str
    baseline: bytes = b""
    summary: bytes = b""


class AddedSegment(Struct, frozen=True):
    accepted: bool


class AskArchived(Command, frozen=True):
    task_ids: list[str]
    producer: str | None = None  # the authenticated producer; the coordinator sets this


class ArchivedTasks(Struct, frozen=True):
    task_ids: list[str]  # those of the request that have ended, and have left NATS


class AskKeys(Command, frozen=True):
    """Asks for the keys under which these tasks' content was digested."""

    task_ids: list[str]


class ContentKeys(Struct, frozen=True):
    keys: dict[str, str]  # task id: hex

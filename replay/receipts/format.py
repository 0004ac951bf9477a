"""What a receipt holds. docs/log-format.md specifies it.

The file has the receipt on its first line, the seal on the second, and then any content lines.
"""

import msgspec

from routebook.replay.sources import Digest, digests_in
from routebook.schemas import events
from routebook.schemas.control import Checkpoint
from routebook.schemas.strict import Strict
from routebook.schemas.upgrades import decode_batch
from routebook.store.merkle import Leaf

RECEIPT_FORMAT = 1
RECEIPT_START = b'{"routebook_receipt":'
SEAL_START = b'{"seal":"'


class Entry(Leaf, frozen=True, forbid_unknown_fields=True):
    """A leaf, and its place in the tree.

    Without a salt it is no leaf: it restates an agent whose logged event has its examples' text.
    """

    number: int


class RecordedConversation(Strict, frozen=True, omit_defaults=True):
    """As much of a conversation as `decide` reads. It names agents, and no turn."""

    agent: str
    confidence: int
    awaits_answer: bool = False
    waiting_agents: tuple[str, ...] = ()  # earlier agents whose question is still open
    recent_agents: tuple[str, ...] = ()  # of the last turns; only with `waiting_agents`


class Inputs(Strict, frozen=True, omit_defaults=True):
    """The state before one of the task's events, as far as other events of the log made it."""

    before: int  # that event's number
    revision: tuple[int, ...]  # the numbers of its agents' and routes' events, and of its Revised
    # For each agent: successes, outcomes and rate.
    success_rates: dict[str, tuple[int, int, int]] = msgspec.field(default_factory=dict)
    down: tuple[str, ...] = ()
    paused: tuple[str, ...] = ()
    load: dict[str, int] = msgspec.field(default_factory=dict)
    conversation: RecordedConversation | None = None


class Rotation(Strict, frozen=True):
    public_key: str
    endorsement: str


class Receipt(Strict, frozen=True):
    routebook_receipt: int
    task: str
    with_content: bool
    opened_in_format: int  # of the log; the default route depends on it
    first_key: str
    rotations: list[Rotation]
    checkpoint: Checkpoint  # the signed root that the proof leads to
    events: list[Entry]
    configuration: list[Entry]
    inputs: list[Inputs]
    proof: list[tuple[int, int, str]]  # subtrees: first leaf, the one after the last, and hash

    @property
    def keys(self) -> list[str]:
        return [self.first_key, *(each.public_key for each in self.rotations)]


def seal_line(signature: str) -> bytes:
    return SEAL_START + signature.encode() + b'"}'


def event_of(leaf: Leaf) -> events.Event:
    """Return the leaf's event in today's shape. Raises `ValueError` or `NewerFormat`."""
    event = msgspec.json.decode(leaf.event, type=msgspec.Raw)  # refuses all but one JSON value
    batch = {"position": 0, "previous": "", "writer": "", "format": leaf.format, "events": [event]}
    return decode_batch(msgspec.json.encode(batch)).events[0]


def content_digests(task_events: list[events.Event]) -> list[Digest]:
    """Return the messages that a receipt with content holds, in order. An erased task has none.

    Duplicates are left out, since another person may have sent one under the same id.
    """
    if any(isinstance(event, events.Erased) for event in task_events):
        return []
    own = (event for event in task_events if not isinstance(event, events.Duplicated))
    return list(dict.fromkeys(each for event in own for each in digests_in(event)))

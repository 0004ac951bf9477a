"""The names of a namespace's subjects, streams and buckets, and the ids that go into them."""

import hashlib
import re
from typing import NamedTuple

from routebook.schemas.errors import InvalidInput
from routebook.schemas.limits import NAME_CHARS

DEFAULT_NAMESPACE = "routebook"
DEFAULT_ROUTE = "default"
SERVICE_USER = "service"  # the NATS user of coordinators, dispatchers and the web server

is_plain = re.compile(r"[A-Za-z0-9_-]+").fullmatch
_match_full_id = re.compile(rf"@([A-Za-z0-9_-]{{1,{NAME_CHARS}}})::(.+)", re.DOTALL).fullmatch
_match_sender = re.compile(rf"(.+)\.(from|by)\.([A-Za-z0-9_-]{{1,{NAME_CHARS}}})").fullmatch


class Sender(NamedTuple):
    """The user who sent a task or a control request. NATS appends it to the subject."""

    name: str
    is_producer: bool  # a producer has ids and conversations of its own

    @property
    def suffix(self) -> str:
        return f".{'from' if self.is_producer else 'by'}.{self.name}"

    def full_id(self, task_id: str) -> str:
        return full_id(self.name if self.is_producer else None, task_id)


def full_id(producer: str | None, task_id: str) -> str:
    """The id by which the log and the services know a task, such as `@support::ticket-7`."""
    return f"@{producer}::{task_id}" if producer else task_id


def split_id(task_id: str) -> tuple[str | None, str]:
    """Return the producer in a full id, if there is one, and the id as that producer knows it."""
    found = _match_full_id(task_id)
    return (found[1], found[2]) if found else (None, task_id)


def id_of_message(given: str | None, sequence: int, time_ms: int, sender: Sender | None) -> str:
    """Return a stored task's full id. A task without an id is named by its sequence and time."""
    task_id = given or f"t{sequence}-{time_ms}"
    return sender.full_id(task_id) if sender else task_id


def own_id(task_id: str | None) -> str | None:
    """Return the id as its producer knows it."""
    return task_id and split_id(task_id)[1]


def retry_prefix(task_id: str) -> str:
    """Return how the ids of the task's retries and reruns begin."""
    producer, own_id = split_id(task_id)
    return full_id(producer, re.sub(r"-retry-[0-9a-f]{10}\Z", "", own_id)[:180] + "-retry-")


def is_subject_name(name: str) -> bool:
    """Whether the name is valid for a route, a strategy or a durable reader."""
    return len(name) <= NAME_CHARS and bool(is_plain(name))


def key_of(task_id: str) -> str:
    """The form of an id that is safe as one token of a subject."""
    if is_plain(task_id):
        return task_id
    producer, own = split_id(task_id)
    if producer:
        return key_prefix(producer) + key_of(own)
    return "=" + hashlib.sha256(task_id.encode()).hexdigest()


def key_prefix(producer: str) -> str:
    """What the keys of a producer's tasks start with."""
    return f"{producer}~"


class Names:
    """The streams, buckets and subjects of one namespace."""

    def __init__(self, namespace: str = DEFAULT_NAMESPACE) -> None:
        # Lower case only: streams are named in upper case, so `a` and `A` would share them.
        if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", namespace):
            raise InvalidInput(
                f"the namespace is {namespace!r}; use up to 64 lower-case letters, digits, - and _"
            )
        self.namespace = namespace
        prefix = namespace.upper()
        self.task_stream = f"{prefix}_TASKS"
        self.decision_stream = f"{prefix}_DECISIONS"
        self.result_stream = f"{prefix}_RESULTS"
        self.log_stream = f"{prefix}_LOG"
        self.note_stream = f"{prefix}_NOTES"
        self.example_stream = f"{prefix}_EXAMPLES"
        self.shut_stream = f"{prefix}_SHUT"  # empty; refuses tasks while space is short
        self.body_bucket = f"{prefix}_BODIES"
        self.snapshot_bucket = f"{prefix}_SNAPSHOTS"
        self.archive_bucket = f"{prefix}_ARCHIVED"
        self.log = f"{namespace}.log"
        self.leader = f"{namespace}.internal.leader"
        self.shut = f"{namespace}.internal.shut"
        self.heartbeats = f"{namespace}.internal.heartbeats"

    def tasks(self, route: str = DEFAULT_ROUTE) -> str:
        return f"{self.namespace}.tasks" + ("" if route == DEFAULT_ROUTE else f".{route}")

    def children(self, route: str) -> str:
        """Where the coordinator stores the children of split tasks, in the task stream."""
        return f"{self.namespace}.children.{route}"

    def split_sender(self, subject: str) -> tuple[str, Sender | None]:
        """Return a task's or a control request's subject as the user wrote it, and that user."""
        found = subject.count(".") == 4 and _match_sender(subject)
        return (found[1], Sender(found[3], found[2] == "from")) if found else (subject, None)

    def route_of(self, subject: str) -> str:
        subject, _ = self.split_sender(subject)
        route = subject[len(self.namespace) + 1 :].partition(".")[2] or DEFAULT_ROUTE
        return route if len(route) <= NAME_CHARS else f"{route[: NAME_CHARS - 3]}..."

    def decisions(self, route: str) -> str:
        return f"{self.namespace}.decisions.{route}"

    def results(self, key: str) -> str:
        return f"{self.namespace}.results.{key}"

    def stored(self, key: str) -> str:
        """Where the server repeats each Result that it has stored."""
        return f"{self.namespace}.stored.{key}"

    def progress(self, key: str) -> str:
        return f"{self.namespace}.progress.{key}"

    def notes(self, key: str, kind: str) -> str:
        """Text about a task that must stay out of the log, such as reasoning or a refusal."""
        return f"{self.namespace}.notes.{key}.{kind}"

    def examples(self, tokens: str) -> str:
        """The texts and vectors that the matcher learns from."""
        return f"{self.namespace}.examples.{tokens}"

    def control(self, verb: str) -> str:
        return f"{self.namespace}.control.{verb}"

    def for_producer(self, producer: str, subject: str) -> str:
        """Where to publish so that only this producer receives the message, on `subject`."""
        return f"{self.namespace}.internal.producers.{producer}.{subject}"

    def jetstream_proxy(self, role: str, user: str, path: str) -> str:
        """Where a user's call to `$JS.API.<path>` arrives if it has to be checked first."""
        return f"{self.namespace}.internal.jetstream.{role}.{user}.{path}"

    def pushed(self, user: str, subject: str) -> str:
        """Where a push consumer delivers so that only this user receives it, on `subject`."""
        return f"{self.namespace}.internal.pushed.{user}.{subject}"

    def strategy(self, name: str) -> str:
        return f"{self.namespace}.strategy.{name}"

    def is_strategy(self, subject: str) -> bool:
        prefix = self.strategy("")
        return subject.startswith(prefix) and all(map(is_plain, subject[len(prefix) :].split(".")))

    def holder(self, dispatcher: str) -> str:
        """Where a dispatcher that lost its lease says what became of a ticket."""
        return f"{self.namespace}.internal.holders.{dispatcher}"

    def assignments(self, dispatcher: str) -> str:
        return f"{self.namespace}.internal.orders.{dispatcher}"

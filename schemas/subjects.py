"""The names of a namespace's subjects, streams and buckets."""

import hashlib
import re

from routebook.schemas.errors import InvalidInput
from routebook.schemas.limits import NAME_CHARS

DEFAULT_NAMESPACE = "routebook"
DEFAULT_ROUTE = "default"

is_plain = re.compile(r"[A-Za-z0-9_-]+").fullmatch


def is_subject_name(name: str) -> bool:
    """Whether it can name a route, a strategy or a durable reader."""
    return len(name) <= NAME_CHARS and bool(is_plain(name))


def key_of(task_id: str) -> str:
    """The form of an id that is safe as one token of a subject."""
    return task_id if is_plain(task_id) else "=" + hashlib.sha256(task_id.encode()).hexdigest()


class Names:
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
        self.shut_stream = f"{prefix}_SHUT"  # holds nothing; refuses tasks while room is short
        self.body_bucket = f"{prefix}_BODIES"
        self.snapshot_bucket = f"{prefix}_SNAPSHOTS"
        self.log = f"{namespace}.log"
        self.leader = f"{namespace}.internal.leader"
        self.shut = f"{namespace}.internal.shut"
        self.heartbeats = f"{namespace}.internal.heartbeats"

    def tasks(self, route: str = DEFAULT_ROUTE) -> str:
        return f"{self.namespace}.tasks" + ("" if route == DEFAULT_ROUTE else f".{route}")

    def route_of(self, subject: str) -> str:
        route = subject[len(self.namespace) + len(".tasks.") :] or DEFAULT_ROUTE
        return route if len(route) <= NAME_CHARS else f"{route[: NAME_CHARS - 3]}..."

    def decisions(self, route: str) -> str:
        return f"{self.namespace}.decisions.{route}"

    def results(self, key: str) -> str:
        return f"{self.namespace}.results.{key}"

    def stored(self, key: str) -> str:
        """Where the server repeats a Result once it is stored; a refused one is not heard here."""
        return f"{self.namespace}.stored.{key}"

    def progress(self, key: str) -> str:
        return f"{self.namespace}.progress.{key}"

    def notes(self, key: str, kind: str) -> str:
        """Words about a task that may not enter the log: an LLM's, a strategy's, a refusal."""
        return f"{self.namespace}.notes.{key}.{kind}"

    def control(self, verb: str) -> str:
        return f"{self.namespace}.control.{verb}"

    def strategy(self, name: str) -> str:
        return f"{self.namespace}.strategy.{name}"

    def is_strategy(self, subject: str) -> bool:
        prefix = self.strategy("")
        return subject.startswith(prefix) and all(map(is_plain, subject[len(prefix) :].split(".")))

    def orders(self, dispatcher: str) -> str:
        return f"{self.namespace}.internal.orders.{dispatcher}"

"""What each role may do."""

from typing import Literal, NamedTuple

from routebook.broker.streams import object_stream
from routebook.schemas.access import ANONYMOUS_USER
from routebook.schemas.subjects import Names

ALL = ("*",)
_ABOUT_A_TASK = ("waiting", "archived")  # a client asks these of a task that has no Result


class Rights(NamedTuple):
    sends_tasks: bool
    reads: Literal["own results", "results", "everything"]  # "results" includes Decisions
    verbs: tuple[str, ...]  # the control verbs that it may call

    def streams(self, names: Names) -> tuple[str, ...]:
        """Return the streams that the role may read whole."""
        results = (names.result_stream, names.decision_stream, object_stream(names.body_bucket))
        return {"own results": (), "results": results, "everything": ALL}[self.reads]


RIGHTS = {
    "producer": Rights(True, "own results", ("cancel", *_ABOUT_A_TASK)),
    "reader": Rights(False, "results", ("status", *_ABOUT_A_TASK)),
    "reviewer": Rights(
        False, "results", ("status", *_ABOUT_A_TASK, "review", "approve", "deny", "feedback")
    ),
    "auditor": Rights(
        False,
        "everything",
        ("status", *_ABOUT_A_TASK, "checkpoint", "keys", "receipt", "user", "tasks", "related"),
    ),
    "operator": Rights(True, "everything", ALL),
    ANONYMOUS_USER: Rights(True, "results", ()),
}

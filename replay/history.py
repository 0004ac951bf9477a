"""Who changed the rules, when and why: each revision as a difference."""

from datetime import datetime
from typing import Self

from msgspec import Struct

from routebook.replay.log_scan import LogProblem, LogScan, Progress
from routebook.replay.sources import LiveLog, Source
from routebook.replay.wording import moment
from routebook.routing.differences import RevisionChange, differences
from routebook.schemas.events import Requested, Revised

SELF_DECLARED = "Unless marked authenticated, an author is self-declared: the name is not checked."


class Revision(Struct, frozen=True):
    revision: int
    time: datetime
    position: int
    by: str
    message: str
    decisions_before: int
    changes: list[RevisionChange]
    authenticated: bool = False  # NATS vouches for `by`

    @classmethod
    def of(
        cls, event: Revised, position: int, decisions: int, changes: list[RevisionChange]
    ) -> Self:
        when = event.revision, moment(event.at), position
        return cls(*when, event.by, event.message, decisions, changes, event.authenticated)


class ControlCall(Struct, frozen=True):
    """A control verb that an authenticated user called."""

    time: datetime
    caller: str
    verb: str
    task_id: str | None
    agent: str | None

    @classmethod
    def of(cls, event: Requested) -> Self:
        return cls(
            moment(event.at), event.caller, event.verb, event.task or None, event.agent or None
        )


class RevisionHistory(Struct, frozen=True):
    ok: bool
    revisions: list[Revision]
    problems: list[LogProblem]
    caveats: list[str]
    requests: list[ControlCall] = []


async def history(source: Source, progress: Progress | None = None) -> RevisionHistory:
    scan = await LogScan.begin(source)
    revisions: list[Revision] = []
    requests: list[ControlCall] = []

    def revised(event: Revised) -> None:
        state = scan.state
        changes = differences(state.registry, state.registry.revised(state.staged, event.settings))
        revisions.append(Revision.of(event, scan.position, state.decisions, changes))

    def requested(event: Requested) -> None:
        requests.append(ControlCall.of(event))

    await scan.run({Revised: revised, Requested: requested}, progress=progress)
    caveats = [] if all(each.authenticated for each in revisions) else [SELF_DECLARED]
    caveats += source.caveats() if isinstance(source, LiveLog) else []
    return RevisionHistory(not scan.problems, revisions, scan.problems, caveats, requests)

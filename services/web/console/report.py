"""The audit as one page that needs no server, script or other file."""

import base64
import hashlib
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress

from markupsafe import Markup
from msgspec import Struct
from msgspec.structs import replace

from routebook.replay.differences import NONSENSE
from routebook.replay.explain import Explanation, explain_each
from routebook.replay.history import SELF_DECLARED, Revision
from routebook.replay.recompute import ReplayReport, replay
from routebook.replay.sources import Source
from routebook.replay.verify import Verification, verify
from routebook.replay.walk import Progress, Walk, Watcher
from routebook.replay.what_if import WhatIfReport, what_if
from routebook.routing.registry import Registry
from routebook.schemas.clock import now_ms
from routebook.schemas.control import Checkpoint
from routebook.schemas.errors import DamagedLog
from routebook.schemas.events import Decided, Event, Finished, Received
from routebook.services.web.console.revisions import Revisions
from routebook.services.web.console.search import Query
from routebook.services.web.console.table import TaskTable
from routebook.services.web.console.traffic import Traffic, extent, measure
from routebook.services.web.console.views import asset, render

MOST_TASKS = 100
_MOST_REVISIONS = 50
_MOST_DIVERGED = 5
_LEAST_SPAN_MS = 60_000

Stage = Callable[[str], AbstractAsyncContextManager[Progress | None]]


class Audit(Struct, kw_only=True):
    verification: Verification
    replayed: ReplayReport
    extent_ms: tuple[int, int] | None
    traffic: Traffic | None
    revisions: list[Revision]  # the latest
    revision_count: int
    explanations: list[Explanation]
    what_if: WhatIfReport | None
    grew: bool  # later passes read more of a live log than the first

    @property
    def ok(self) -> bool:
        return self.verification.ok and self.replayed.ok


async def audit(
    source: Source,
    stage: Stage,
    *,
    key: str | None = None,
    checkpoints: Sequence[Checkpoint] = (),
    other: Registry | None = None,
    task_ids: Sequence[str] = (),
) -> Audit:
    """`stage` is entered for each pass over the log. `other` is the configuration to try."""
    length = await source.length()
    async with stage("Charting") as progress:
        table, revisions, examples = await _survey(source, progress)
    async with stage("Replaying") as progress:
        # Content is left to `verify`, and with it the caveat that it was not checked.
        replayed = replace(await replay(source, check_content=False, progress=progress), caveats=[])
    diverged = [each.task_id for each in replayed.divergences[:_MOST_DIVERGED]]
    async with stage("Explaining") as progress:
        wanted = list(dict.fromkeys([*(task_ids or examples), *diverged]))
        explanations = await explain_each(source, wanted, progress)
    async with stage("Verifying") as progress:
        verification = await verify(source, key=key, checkpoints=checkpoints, progress=progress)
    supposed, traffic, described = None, None, []
    if other is not None:
        async with stage("Supposing") as progress:
            supposed = await what_if(source, other, progress=progress)
    if times := extent(table):
        until_ms = max(times[1] + 1, times[0] + _LEAST_SPAN_MS)
        traffic = await measure(table, Query(), times[0], until_ms)
    with suppress(DamagedLog):  # which the verification reports
        described = await revisions.describe(revisions.numbers()[:_MOST_REVISIONS])
    return Audit(
        verification=verification,
        replayed=replayed,
        extent_ms=times,
        traffic=traffic,
        revisions=described,
        revision_count=len(revisions.numbers()),
        explanations=explanations,
        what_if=supposed,
        grew=await source.length() != length,
    )


async def _survey(
    source: Source, progress: Progress | None
) -> tuple[TaskTable, Revisions, list[str]]:
    """Also picks the latest task that each method decided."""
    walk, table, revisions = await Walk.begin(source), TaskTable(), Revisions()
    latest: dict[str, str] = {}

    def on_task(event: Event) -> None:
        if isinstance(event, Decided):
            latest[event.choice.method] = event.task
        try:  # noqa: SIM105 - three times a task, where `suppress` is slow
            table.newest.take(event)
        except NONSENSE:
            pass  # an altered event, which the other passes report

    watchers: dict[type, Watcher] = dict.fromkeys((Received, Decided, Finished), on_task)
    watchers |= dict.fromkeys(Revisions.EVENTS, lambda e: revisions.take(walk.position, e))
    await walk.run(watchers, progress=progress)
    return table, revisions, [latest[m] for m in table.codes["method"] if m in latest]


def page(found: Audit, *, origin: str, other_name: str | None, with_content: bool) -> str:
    style = asset("views.css") + asset("report.css")
    return render(
        "report.html",
        audit=found,
        origin=origin,
        other_name=other_name,
        with_content=with_content,
        written_at=now_ms(),
        self_declared=SELF_DECLARED,
        style=Markup(style),
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
    )

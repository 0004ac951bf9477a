"""The audit as one page that needs no server, script or other file."""

import base64
import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, closing, suppress
from typing import get_args

from markupsafe import Markup
from msgspec import Struct
from msgspec.structs import replace

from routebook.replay.explain import Explanation, explain_each
from routebook.replay.history import SELF_DECLARED, Revision
from routebook.replay.log_scan import LogScan, Progress, Watcher
from routebook.replay.recompute import ReplayReport, replay
from routebook.replay.sources import Source
from routebook.replay.verify import Verification, verify
from routebook.replay.what_if import WhatIfReport, what_if
from routebook.routing.registry import Registry
from routebook.schemas.clock import now_ms
from routebook.schemas.control import Checkpoint
from routebook.schemas.errors import DamagedLog
from routebook.schemas.events import Decided, Event, Finished, Received, Requested
from routebook.schemas.messages import Method
from routebook.services.web.console.revisions import Revisions
from routebook.services.web.console.traffic import Traffic, extent, measure
from routebook.services.web.console.views import asset, render
from routebook.store.task_index import CONFIGURATION, TaskIndex, fits_in_index
from routebook.store.task_search import Query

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
    callers: dict[tuple[str, str], int]  # by user and by control verb, or "send a task"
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
    """Run every pass of the audit, each inside `stage`. `other` is the configuration to try."""
    length = await source.length()
    async with stage("Charting") as progress:
        with closing(TaskIndex()) as index:
            examples, callers = await _fill(index, source, progress)
            revisions, traffic = Revisions(index), None
            if times := extent(index):
                until_ms = max(times[1] + 1, times[0] + _LEAST_SPAN_MS)
                traffic = await measure(index, Query(), times[0], until_ms)
    async with stage("Replaying") as progress:
        # Content is left to `verify`, and with it the caveat that it was not checked.
        replayed = replace(await replay(source, check_content=False, progress=progress), caveats=[])
    diverged = [each.task_id for each in replayed.divergences[:_MOST_DIVERGED]]
    async with stage("Explaining") as progress:
        wanted = list(dict.fromkeys([*(task_ids or examples), *diverged]))
        explanations = await explain_each(source, wanted, progress)
    async with stage("Verifying") as progress:
        verification = await verify(source, key=key, checkpoints=checkpoints, progress=progress)
    what_if_report, described = None, []
    if other is not None:
        async with stage("Trying") as progress:
            what_if_report = await what_if(source, other, progress=progress)
    with suppress(DamagedLog):  # which the verification reports
        described = await revisions.describe(revisions.numbers()[:_MOST_REVISIONS])
    return Audit(
        verification=verification,
        replayed=replayed,
        extent_ms=times,
        traffic=traffic,
        revisions=described,
        revision_count=len(revisions.numbers()),
        callers=callers,
        explanations=explanations,
        what_if=what_if_report,
        grew=await source.length() != length,
    )


async def _fill(
    index: TaskIndex, source: Source, progress: Progress | None
) -> tuple[list[str], Counter[tuple[str, str]]]:
    """Index the log, past any damage.

    Returns the latest task that each method decided, and how often each user made each request.
    """
    scan = await LogScan.begin(source)
    latest: dict[str, str] = {}
    callers: Counter[tuple[str, str]] = Counter()

    def on_request(event: Requested) -> None:
        callers[event.caller, event.verb] += 1

    def on_event(event: Event) -> None:
        if isinstance(event, Decided):
            latest[event.choice.method] = event.task
        elif isinstance(event, Received) and event.producer:
            callers[event.producer, "send a task"] += 1
        if fits_in_index(event):
            index.chain.position = scan.position
            index.add([event])

    watchers: dict[type, Watcher] = {Requested: on_request}
    watchers |= dict.fromkeys((Received, Decided, Finished, *CONFIGURATION), on_event)
    await scan.run(watchers, progress=progress)
    return [latest[method] for method in get_args(Method) if method in latest], callers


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

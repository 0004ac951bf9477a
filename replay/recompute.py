"""Replay: each logged decision is made again, by the coordinator's own `decide`, and compared."""

from collections import defaultdict
from collections.abc import Awaitable
from datetime import datetime
from math import inf

from msgspec import Struct

from routebook.replay.content_check import ContentCheck, ContentCounts
from routebook.replay.divergence import ALTERED_EVENT_ERRORS, Difference, differences
from routebook.replay.full_ids import with_full_id
from routebook.replay.log_scan import LISTED, Excerpt, LogProblem, LogScan, Progress, Watcher
from routebook.replay.rematch import Rematched, Rematcher
from routebook.replay.sources import LiveLog, Source, no_such_task
from routebook.replay.wording import count, moment
from routebook.routing.state import SNAPSHOT_FORMAT, encode_state
from routebook.schemas.clock import to_ms
from routebook.schemas.errors import InvalidInput
from routebook.schemas.events import Adopted, Decided, Dispatched, Erased, Received, SnapshotTaken
from routebook.store.batches import hash_of

_HISTORY = "each agent's history"
RECOMPUTED = (
    "who was allowed and relevant",
    "every score",
    _HISTORY,
    "the choice, its method and its confidence",
    "each rejection's reason",
)


class Divergence(Struct, frozen=True):
    task_id: str
    attempt: int
    position: int
    time: datetime
    differences: list[Difference]


class Recorded(Struct):
    """How many decisions used each kind of recorded answer."""

    matcher_fits: int = 0
    llm_verdicts: int = 0
    strategy_replies: int = 0
    reviews: int = 0


class ReplayReport(Struct, kw_only=True):
    ok: bool = True  # nothing diverged, and the log showed no problem
    checked: int = 0
    matched: int = 0
    diverged: int = 0
    divergences: list[Divergence] = []  # the first hundred
    problems: list[LogProblem] = []
    recomputed: list[str] = []
    taken_as_recorded: list[str] = []
    recorded: Recorded
    methods: dict[str, int] = {}
    agents: dict[str, int] = {}
    snapshots_checked: int = 0
    content: ContentCounts
    rematch: Rematched | None = None
    caveats: list[str] = []

    @property
    def summary(self) -> str:
        if not self.checked:
            return "There is no decision to replay."
        decisions = count(self.checked, "decision")
        return f"Replayed {decisions}: {self.matched:,} matched, {self.diverged:,} diverged."


class Window:
    """The decisions that a command is about."""

    def __init__(self, task_id: str | None, since: datetime | None, until: datetime | None) -> None:
        self.task_id = task_id
        self.is_whole = task_id is None and not since and not until
        self.since_ms = to_ms(since.astimezone()) if since else None
        self._from = -inf if self.since_ms is None else self.since_ms
        self._to = to_ms(until.astimezone()) if until else inf
        if self._from >= self._to:
            raise InvalidInput("--since is not before --until, so no time lies between them")

    def holds(self, event: Received | Decided | Dispatched) -> bool:
        return self._from <= event.at < self._to and self.task_id in (None, event.task)


async def replay(
    source: Source,
    task_id: str | None = None,
    *,
    since: datetime | None = None,
    until: datetime | None = None,
    rematch: bool = False,
    check_content: bool = True,
    progress: Progress | None = None,
) -> ReplayReport:

    async def run(task_id: str | None) -> ReplayReport:
        window = Window(task_id, since, until)
        scan = await LogScan.begin(source, task_id, window.since_ms)
        return await _Replay(scan, window, rematch, check_content).run(progress)

    return await with_full_id(source, task_id, run)


class _Replay:
    def __init__(self, scan: LogScan, window: Window, rematch: bool, check_content: bool) -> None:
        self._scan, self._state, self._window = scan, scan.state, window
        self._content = ContentCheck(scan)
        self._skips_content = not check_content
        self._checks_content = check_content and scan.source.has_content
        self._rematcher = Rematcher(scan) if rematch else None
        self._report = ReplayReport(recorded=Recorded(), content=self._content.counts)
        self._methods: defaultdict[str, int] = defaultdict(int)
        self._agents: defaultdict[str | None, int] = defaultdict(int)
        self._seen = False

    async def run(self, progress: Progress | None) -> ReplayReport:
        scan, task_id = self._scan, self._window.task_id
        watchers: dict[type, Watcher] = {
            Decided: self._decided,
            Dispatched: self._dispatched,
            SnapshotTaken: self._snapshot_taken,
            Erased: self._content.on_erased,
        }
        if task_id is not None or self._checks_content:
            watchers |= {Received: self._arrived, Adopted: self._arrived}
        await self._content.run(watchers, progress, self._has_ended)
        if task_id is not None and not self._seen and not scan.problems:
            raise no_such_task(task_id)
        return self._finished()

    def _has_ended(self) -> bool:
        """Whether the one wanted task has ended. A file is always read up to its end line."""
        live = isinstance(self._scan.source, LiveLog)
        return live and self._seen and self._window.task_id not in self._state.tasks

    def _arrived(self, event: Received | Adopted) -> None:
        self._seen |= event.task == self._window.task_id
        if self._checks_content and isinstance(event, Received) and self._window.holds(event):
            self._content.expect(event)

    def _decided(self, event: Decided) -> Awaitable[None] | None:
        if not (self._window.is_whole or self._window.holds(event)):
            return None
        report, choice, observed = self._report, event.choice, event.observed
        report.checked += 1
        if found := differences(self._state, event):
            report.diverged += 1
            if len(report.divergences) < LISTED:
                where = event.task, event.attempt, self._scan.position, moment(event.at)
                report.divergences.append(Divergence(*where, found))
        self._methods[choice.method] += 1
        self._agents[None if choice.held else choice.agent] += 1
        if observed.review:
            report.recorded.reviews += 1
        if observed.match:
            report.recorded.matcher_fits += 1
        if observed.verdict or observed.advice:
            report.recorded.llm_verdicts += observed.verdict is not None
            report.recorded.strategy_replies += observed.advice is not None
            if self._checks_content:
                self._content.expect(event)
        if self._rematcher and observed.match and (task := self._state.tasks.get(event.task)):
            return self._rematcher.check(event, task, observed.match)
        return None

    def _dispatched(self, event: Dispatched) -> None:
        task = self._state.tasks.get(event.task)
        if task and (task.agent is None or task.closed) and self._window.holds(event):
            self._scan.report(f"task {event.task!r} was dispatched with no decision in force")

    def _snapshot_taken(self, event: SnapshotTaken) -> None:
        if event.format != SNAPSHOT_FORMAT:
            return
        self._report.snapshots_checked += 1
        try:
            sound = hash_of(encode_state(self._state)) == event.digest
        except ALTERED_EVENT_ERRORS:
            sound = False
        if not sound:
            self._scan.report("the snapshot is not the state that the events before it give")

    def _finished(self) -> ReplayReport:
        report, scan = self._report, self._scan
        report.matched, report.problems = report.checked - report.diverged, scan.problems
        report.ok = not report.diverged and not report.problems
        report.methods = dict(self._methods)
        report.agents = {agent: number for agent, number in self._agents.items() if agent}
        report.recomputed = list(RECOMPUTED)
        fits = report.recorded.matcher_fits
        if self._rematcher:
            report.rematch = self._rematcher.report
            report.caveats += [f"{why}." for why in self._rematcher.texts.unavailable.values()]
            if report.rematch.checked:
                fits -= report.rematch.checked
                report.recomputed.append(f"the matcher's fits ({report.rematch.checked:,})")
        if report.snapshots_checked:
            report.recomputed.append(count(report.snapshots_checked, "snapshot"))
        if report.content.checked:
            report.recomputed.append(count(report.content.checked, "content digest"))
        answers = {
            "the matcher's fits": fits,
            "an LLM's answer": report.recorded.llm_verdicts,
            "a strategy's reply": report.recorded.strategy_replies,
            "a reviewer's choice": report.recorded.reviews,
        }
        report.taken_as_recorded = [
            *(f"{what} ({count(n, 'decision')})" for what, n in answers.items() if n),
            "what each task asked for",
            "the agents' outcomes and outages",
        ]
        if isinstance(scan.source, Excerpt):
            report.recomputed.remove(_HISTORY)
            report.taken_as_recorded[-1:] = scan.source.taken_as_recorded
        if scan.began_after:
            report.taken_as_recorded.append(f"the snapshot at position {scan.began_after}")
        if self._skips_content:
            report.caveats.append("Content digests were not checked.")
        else:
            report.caveats += self._content.caveats()
        return report

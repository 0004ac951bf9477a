"""Finds the past tasks that another configuration would have sent elsewhere."""

from collections import Counter
from collections.abc import Awaitable
from datetime import datetime

from msgspec import Struct

from routebook.replay.divergence import ALTERED_EVENT_ERRORS
from routebook.replay.full_ids import with_full_id
from routebook.replay.log_scan import LogProblem, LogScan, Progress
from routebook.replay.recompute import Window
from routebook.replay.sources import LiveLog, Source, no_such_task
from routebook.replay.texts import Texts
from routebook.replay.what_if_decision import Unknown, WhatIf
from routebook.replay.wording import NO_AGENT, count
from routebook.routing.decisions import REASONS, reasoning_of
from routebook.routing.registry import Registry
from routebook.routing.state import OpenTask
from routebook.schemas.choices import Choice
from routebook.schemas.events import Decided, Received
from routebook.store.states import nearest_state

HISTORY_FIXED = (
    "History is held fixed: success rates, outages and conversations are as they really were."
)
RECENT_TASKS = 1_000

_EXAMPLES = 3


class MovedTask(Struct, frozen=True):
    task_id: str
    reason: str


class Move(Struct, rename={"origin": "from", "destination": "to"}):
    origin: str | None  # these two are values of `_destination`
    destination: str | None
    count: int
    examples: list[MovedTask]  # the first few, each with its reason
    task_ids: list[str] = []  # all of them


class WhatIfReport(Struct, kw_only=True):
    """Counts each task's first decision. `checked` is the sum of the five counts after it."""

    ok: bool = True  # the log showed no problem
    checked: int = 0
    moved: int = 0
    unchanged: int = 0
    would_tie: int = 0  # an LLM would have to be asked anew
    needs_text: int = 0  # the text would have to be matched anew, and cannot be
    needs_strategy: int = 0  # a strategy would have to be asked anew
    moves: list[Move] = []  # the commonest first
    problems: list[LogProblem] = []
    caveats: list[str] = []

    @property
    def summary(self) -> str:
        if not self.checked:
            return "There is no past decision to try it on."
        tasks = count(self.checked, "past task")
        if not (judged := self.moved + self.unchanged):
            return " ".join([f"Of {tasks}, none could be judged.", *self._causes()])
        counts = f"Of {tasks}, {self.moved:,} would have moved and {self.unchanged:,} stayed"
        rest = self.checked - judged
        return f"{counts}; {rest:,} could not be judged." if rest else f"{counts}."

    @property
    def unknowns(self) -> list[str]:
        """The `_causes` that the summary does not give."""
        return self._causes() if self.moved + self.unchanged else []

    def _causes(self) -> list[str]:
        """Return a sentence for each kind of task whose outcome cannot be known."""
        causes = {
            "would have been a new question for the LLM": self.would_tie,
            "cannot be judged without matching the text again, and the text, a card or the model "
            "is not available": self.needs_text,
            "would have been a new question for a strategy": self.needs_strategy,
        }
        return [f"{count(n, 'task')} {cause}." for cause, n in causes.items() if n]


async def what_if(
    source: Source,
    other: Registry,
    task_id: str | None = None,
    *,
    since: datetime | None = None,
    until: datetime | None = None,
    progress: Progress | None = None,
) -> WhatIfReport:
    async def run(task_id: str | None) -> WhatIfReport:
        window = Window(task_id, since, until)
        scan = await LogScan.begin(source, task_id, window.since_ms)
        return await _Trial(scan, other, window).run(progress)

    return await with_full_id(source, task_id, run)


async def what_if_lately(log: LiveLog, other: Registry) -> WhatIfReport:
    """Try the registry on the last `RECENT_TASKS` tasks."""
    before = await log.bus.last_sequence(log.bus.names.task_stream) - RECENT_TASKS
    scan = LogScan(log, *await nearest_state(log.bus, lambda taken: taken.tasks_read <= before))
    return await _Trial(scan, other, Window(None, None, None), before).run(None)


class _Trial:
    """Decides each task of the window again under `other`, and counts the outcomes."""

    def __init__(self, scan: LogScan, other: Registry, window: Window, after: int = 0) -> None:
        self._scan, self._other, self._window, self._after = scan, other, window, after
        self._texts = Texts(scan.source)
        self._what_if = WhatIf(scan.state, other, self._texts)
        self._report = WhatIfReport()
        self._moves: dict[tuple[str | None, str | None], Move] = {}
        self._seen = window.task_id is None
        self._revisions: Counter[int] = Counter()

    async def run(self, progress: Progress | None) -> WhatIfReport:
        scan, report = self._scan, self._report
        await scan.run({Received: self._received, Decided: self._decided}, progress=progress)
        if not self._seen and not scan.has_problems:
            raise no_such_task(self._window.task_id or "")
        report.moves = sorted(self._moves.values(), key=lambda move: -move.count)
        report.ok, report.problems = not scan.has_problems, scan.problems
        report.caveats = [f"{why}." for why in self._texts.unavailable.values()]
        if report.needs_text and not scan.source.has_content:
            report.caveats.append("`routebook export --with-content` keeps the tasks' text.")
        if older := report.checked - self._revisions[scan.state.registry.revision]:
            report.caveats.append(
                f"{count(older, 'task')} came before the latest revision, so changes that have "
                "been applied since count too."
            )
        report.caveats += [HISTORY_FIXED] * (report.checked > 0)
        return report

    def _received(self, event: Received) -> None:
        self._seen |= event.task == self._window.task_id

    def _decided(self, event: Decided) -> Awaitable[None] | None:
        task = self._scan.state.tasks.get(event.task)
        if task and not task.attempt and task.sequence > self._after and self._window.holds(event):
            return self._try(event, task)
        return None

    async def _try(self, event: Decided, task: OpenTask) -> None:
        try:
            self._count(event, await self._what_if.decide_again(event, task))
        except ALTERED_EVENT_ERRORS as error:
            self._scan.report(f"task {event.task!r} cannot be decided again ({error!r})")

    def _count(self, event: Decided, outcome: Choice | Unknown) -> None:
        report, was = self._report, _destination(event.choice)
        report.checked += 1
        self._revisions[event.revision] += 1
        if not isinstance(outcome, Choice):
            setattr(report, outcome, getattr(report, outcome) + 1)
        elif (now := _destination(outcome)) == was:
            report.unchanged += 1
        else:
            report.moved += 1
            move = self._moves.setdefault((was, now), Move(was, now, 0, []))
            move.count += 1
            move.task_ids.append(event.task)
            if len(move.examples) < _EXAMPLES:
                move.examples.append(
                    MovedTask(event.task, self._reason(event.choice.agent, outcome))
                )

    def _reason(self, was: str | None, choice: Choice) -> str:
        if was is not None and was not in self._other.agents:
            return f"{was} is not in this configuration. {reasoning_of(choice)}"
        if why := dict(choice.rejected).get(was or ""):
            return f"{was} is rejected: {REASONS[why]}. {reasoning_of(choice)}"
        return reasoning_of(choice)


def _destination(choice: Choice) -> str | None:
    """Return the task's agent, or None if it has none. A split or a hold is named in brackets."""
    if choice.children:
        return "(split)"
    return f"{choice.agent or NO_AGENT} (held)" if choice.held else choice.agent

"""Runs the matcher again on past tasks.

A different fit is drift, not a divergence: the decision rightly followed the fits that were logged.
"""

from msgspec import Struct
from msgspec.structs import replace

from routebook.replay.divergence import ALTERED_EVENT_ERRORS
from routebook.replay.log_scan import LISTED, LogScan
from routebook.replay.texts import Texts
from routebook.replay.wording import fraction
from routebook.routing.decide import NeedsMatch, decide
from routebook.routing.state import OpenTask
from routebook.schemas.choices import Choice, Match, Observations
from routebook.schemas.events import Decided


class Drift(Struct, frozen=True):
    task_id: str
    position: int
    gap: float  # the largest change of a fit
    logged_matcher: str
    matcher: str
    changes_choice: bool


class Rematched(Struct):
    checked: int = 0
    same: int = 0
    drifted: int = 0
    changes_choice: int = 0  # of those that drifted
    no_text: int = 0
    no_model: int = 0
    drifts: list[Drift] = []


class Rematcher:
    def __init__(self, scan: LogScan) -> None:
        self._scan = scan
        self.texts = Texts(scan.source)
        self.report = Rematched()

    async def check(self, event: Decided, task: OpenTask, logged: Match) -> None:
        try:
            await self._check(event, task, logged)
        except ALTERED_EVENT_ERRORS as error:
            self._scan.report(f"task {event.task!r} cannot be matched again ({error!r})")

    async def _check(self, event: Decided, task: OpenTask, logged: Match) -> None:
        state, report = self._scan.state, self.report
        needs = decide(state, event.task, task.request, Observations(), task.declined)
        if not isinstance(needs, NeedsMatch):
            return
        if not (content := await self.texts.task(task.sequence)):
            report.no_text += 1
            return
        # A coordinator that cannot load the configured model goes on with words alone.
        model = None if logged.used_a_model else "none"
        if not (match := await self.texts.match(content, needs.allowed, state, model)):
            report.no_text += self.texts.lacks_examples
            report.no_model += not self.texts.lacks_examples
            return
        report.checked += 1
        if match.fits == logged.fits:
            report.same += 1
            return
        observed = replace(event.observed, match=match)
        choice = decide(state, event.task, task.request, observed, task.declined)
        changes = not isinstance(choice, Choice) or choice.agent != event.choice.agent
        report.drifted += 1
        report.changes_choice += changes
        if len(report.drifts) < LISTED:
            position, gap = self._scan.position, _gap(logged, match)
            drift = Drift(event.task, position, gap, logged.matcher, match.matcher, changes)
            report.drifts.append(drift)


def _gap(logged: Match, match: Match) -> float:
    old, new = ({(fit.agent, fit.skill): fit.value for fit in m.fits} for m in (logged, match))
    return fraction(max(abs(old.get(key, 0) - new.get(key, 0)) for key in old | new))

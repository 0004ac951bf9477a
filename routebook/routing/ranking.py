"""The working of one decision: who is in the running, in what order, and who is out."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Mapping
from hashlib import blake2b
from itertools import chain, islice, takewhile
from operator import itemgetter

from msgspec.structs import replace

from routebook.routing.compiled import CompiledRequest
from routebook.routing.discover import Rejection
from routebook.routing.score import Ranking, rank
from routebook.routing.state import State
from routebook.schemas.choices import Choice, Reason, Scores
from routebook.schemas.messages import Method
from routebook.schemas.rules import ONE

_Rejections = tuple[tuple[Rejection, ...], tuple[tuple[Reason, int], ...]]  # the nearest; counts

_REMEMBERED_CASES = 4_096
_REMEMBERED_NAMES = 32  # in one case


class CandidateRanking:
    def __init__(self, state: State, terms: CompiledRequest, task_id: str) -> None:
        self._state, self._terms, self.task_id = state, terms, task_id
        self.registry = state.registry
        self.rules = state.registry.settings.rules
        self.fits: dict[str, int] | None = None  # None where the text plays no part
        self.marks: dict[str, Scores] = {}  # of all who entered
        self.ranking: Ranking = []  # those still in the running
        self._left_out_for: Reason = "not_relevant"
        self._rejected: list[Rejection] = []  # after they entered

    def score(self, name: str) -> Scores:
        fit = None if self.fits is None else self.fits.get(name, 0)
        return self._terms.scorer.marks(name, fit, self._state.history)

    def enter(self, names: list[str], others: Reason = "not_relevant") -> None:
        """These are in the running; the rest of the pool is out, for the reason `others`."""
        self.marks, self.ranking, self._left_out_for = {}, [], others
        for name in names:
            marks = self.marks[name] = self.score(name)
            self.ranking.append((-marks.composite, name))
        self.ranking.sort()
        if self._rejected:  # by a strategy, which then left nobody
            self._rejected = [entry for entry in self._rejected if entry[0] not in names]
            self.marks |= {name: self.score(name) for name, _ in self._rejected}

    def overrule(self, composites: Mapping[str, int], pick: str | None = None) -> None:
        """A strategy's candidates take the place of those in the running."""
        kept = {name: replace(self.score(name), composite=c) for name, c in composites.items()}
        if pick and pick not in kept:
            kept[pick] = self.score(pick)
        self._rejected = [(name, "strategy") for _, name in self.ranking if name not in kept]
        self.marks, self.ranking = self.marks | kept, rank(kept)

    def enter_all(self) -> None:
        """The whole pool is in the running, and the text is ignored."""
        self.fits = None
        self.ranking, self.marks = self._terms.standings.current(self._state.history)

    def outages(self) -> dict[str, Reason]:
        state = self._state
        return {name: why for name in (*state.down, *state.paused) if (why := state.outage(name))}

    def pass_over_outages(self) -> None:
        """With none left, all stay in: the task then waits for the best of them."""
        if not (self._state.down or self._state.paused):
            return
        out, ranking = self.outages(), self.ranking
        entries = sorted((-self.marks[name].composite, name) for name in out if name in self.marks)
        found = ((bisect_left(ranking, entry), entry) for entry in entries)
        places = [at for at, entry in found if ranking[at : at + 1] == [entry]]
        if 0 < len(places) < len(ranking):
            self._rejected += [(ranking[at][1], out[ranking[at][1]]) for at in places]
            self.ranking = ranking.copy()  # it may be the pool's standings
            for at in reversed(places):
                del self.ranking[at]

    def is_running(self, name: str | None) -> bool:
        return name in self.marks and all(name != out for out, _ in self._rejected)

    def reject(self, names: list[str], reason: Reason) -> None:
        already = {name for name, _ in self._rejected}
        self._rejected[:0] = [(n, reason) for n in names if n in self.marks and n not in already]

    def in_order(self) -> Iterator[str]:
        """Best first. A hash of the task's id says which of those tied at the top leads."""
        ranking = self.ranking
        tied = bisect_left(ranking, (ranking[0][0] + 1, "")) if ranking else 0
        first = 0
        if tied > 1:
            first = int.from_bytes(blake2b(self.task_id.encode(), digest_size=8).digest()) % tied
        for place in chain(range(first, tied), range(first), range(tied, len(ranking))):
            yield ranking[place][1]

    def best(self) -> str:
        return next(self.in_order()) if self._is_dead_heat() else self.ranking[0][1]

    def leaders(self, count: int) -> list[Scores]:
        marks = self.marks
        if self._is_dead_heat():
            return [marks[name] for name in islice(self.in_order(), count)]
        return [marks[name] for _, name in self.ranking[:count]]

    def _is_dead_heat(self) -> bool:
        ranking = self.ranking
        return len(ranking) > 1 and ranking[0][0] == ranking[1][0]

    def within(self, threshold: int, near_misses: Iterable[str]) -> tuple[str, ...]:
        """The near tie at the top."""
        if self._terms.pool.one_card:
            return (self.best(),)
        lowest = -self.ranking[0][0] - threshold
        near = takewhile(lambda name: self.marks[name].composite >= lowest, self.in_order())
        doubtful = (name for name in near_misses if self.score(name).composite >= lowest)
        return self.distinct(chain(near, doubtful), self.rules.tie_size)

    def near_misses(self, threshold: int) -> list[str]:
        """Those whose fit is too low to be scored beside the best, and too close to be sure."""
        fits, outage = self.fits or {}, self._state.outage
        lowest = max(self.rules.floor, max(fits.values(), default=0) - threshold)
        left_out = (name for name in fits if name not in self.marks and not outage(name))
        return [name for name in left_out if fits[name] >= lowest]

    def admit(self, names: Iterable[str]) -> None:
        for name in names:
            marks = self.marks[name] = self.score(name)
            insort(self.ranking, (-marks.composite, name))

    def distinct(self, names: Iterable[str], count: int) -> tuple[str, ...]:
        """The first few that are not copies of one card."""
        firsts: dict[int, str] = {}
        for name in names:
            firsts.setdefault(id(self.registry.copies[name]), name)
            if len(firsts) == count:
                break
        return tuple(firsts.values())

    def by_fit(self) -> Iterator[str]:
        """The whole pool, the best fits first."""
        fits = self.fits or {}
        return chain(fits, (name for name in self._terms.pool.names if name not in fits))

    def choose(
        self,
        agent: str | None,
        method: Method,
        confidence: int | None = None,
        cause: str | None = None,
    ) -> Choice:
        scores = self.leaders(self.rules.scores_listed)
        if agent is not None and self.marks[agent] not in scores:
            scores[-1] = self.marks[agent]
        if confidence is None:
            confidence = self._confidence(agent or "", scores)
        rejected, counts = self._remembered_rejections()
        return Choice(agent, method, confidence, tuple(scores), rejected, counts, cause)

    def _confidence(self, agent: str, scores: list[Scores]) -> int:
        """The text's fit, halved at a dead heat with a different card and whole at a clear lead."""
        fit = ONE if self.fits is None else self.fits.get(agent, 0)
        copies, clear = self.registry.copies, max(1, self.rules.clear_lead)
        for rival in scores:
            if copies[rival.agent] is not copies[agent]:
                lead = min(clear, max(0, self.marks[agent].composite - rival.composite))
                return fit * (clear + lead) // (2 * clear)
        return fit

    def _remembered_rejections(self) -> _Rejections:
        """Most tasks leave out the same agents, for the same reasons, as an earlier one did."""
        fits = self.fits or ()
        if self._rejected or len(self.marks) + len(fits) > _REMEMBERED_NAMES:
            return self._rejections()
        remembered: dict[object, _Rejections] = self.registry.rejections_memo
        case = (self._terms.serial, self._left_out_for, len(fits), *fits, *self.marks)
        if (found := remembered.get(case)) is None:
            if len(remembered) >= _REMEMBERED_CASES:
                remembered.clear()
            found = remembered[case] = self._rejections()
        return found

    def _rejections(self) -> _Rejections:
        pool, marks, listed = self._terms.pool, self.marks, self.rules.rejections_listed
        counts, barred = pool.counts.copy(), pool.rejected
        for _, reason in self._rejected:
            counts[reason] = counts.get(reason, 0) + 1
        entered = len(marks)
        fallback = self._terms.route.fallback
        if fallback in marks and fallback not in pool.members:  # its card is unread
            barred = [rejection for rejection in barred if rejection[0] != fallback]
            entered -= 1
            counts["no_card"] -= 1
        nearest = barred
        if left_out := len(pool.names) - entered:
            why, fits = self._left_out_for, self.fits or {}
            counts[why] = left_out
            near, far = [], pool.first_rejected(listed + entered, why)
            for name in marks:
                far.pop(name, None)
            for name in fits:
                if name not in marks:
                    near.append(far.pop(name, (name, why)))
            nearest = [*near, *barred, *far.values()]
        nearest = (self._rejected + nearest)[:listed]
        return tuple(nearest), tuple(sorted(filter(itemgetter(1), counts.items())))

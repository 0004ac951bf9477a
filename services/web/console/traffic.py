"""The matches of a search, counted over time and by name."""

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from routebook.schemas.clock import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS
from routebook.store.pace import Pace
from routebook.store.task_index import OPEN, TaskIndex
from routebook.store.task_search import CHOICES, Column, Query

_MOST_STEPS = 96
_STEPS_MS = (
    *(n * SECOND_MS for n in (1, 2, 5, 10, 15, 30)),
    *(n * MINUTE_MS for n in (1, 2, 5, 10, 15, 30)),
    *(n * HOUR_MS for n in (1, 2, 3, 6, 12)),
    *(n * DAY_MS for n in (1, 2, 7, 14)),
)
_DURATION_BINS = 4096  # each 1% wider than the last
_DURATION_BASE = np.log(1.01)


class Traffic(Struct):
    since_ms: int
    until_ms: int
    start_ms: int  # of the first step, which may begin before `since_ms`
    step_ms: int
    over_time: dict[str, dict[str, Column]]  # for each name of `CHOICES`, a number for each step
    tokens: dict[str, Column]  # input and output
    totals: dict[str, dict[str, int]]  # by column, the commonest name first
    median_ms: int | None  # from arrival to Result, to within 1%
    p95_ms: int | None

    @property
    def tasks(self) -> int:
        return sum(self.totals["status"].values())

    @property
    def finished(self) -> int:
        return self.tasks - self.totals["status"].get(OPEN, 0)

    @property
    def ties(self) -> int:
        methods = self.totals["method"]
        return methods.get("llm_tiebreaker", 0) + methods.get("tiebreaker_failed", 0)

    def count(self, *certainties: str) -> int:
        """Return how many tasks have one of these certainties; with none given, any at all."""
        totals = self.totals["certainty"]
        return sum(totals.get(name, 0) for name in certainties or CHOICES["certainty"])

    @property
    def tokens_spent(self) -> int:
        return int(sum(column.sum() for column in self.tokens.values()))


def extent(index: TaskIndex) -> tuple[int, int] | None:
    """Return the times of the first and the last task."""
    if not (blocks := list(index.blocks())):
        return None
    return min(block.first_ms for block in blocks), max(block.last_ms for block in blocks)


async def measure(index: TaskIndex, query: Query, since_ms: int, until_ms: int) -> Traffic:
    """Count the matches between two times. Each task counts at the time of its arrival."""
    query = replace(query, since_ms=since_ms, until_ms=until_ms)
    least_ms = max(1, until_ms - since_ms) / _MOST_STEPS
    step_ms = next(
        (ms for ms in _STEPS_MS if ms >= least_ms), (int(least_ms) // DAY_MS + 1) * DAY_MS
    )
    start_ms = since_ms - since_ms % step_ms
    steps = max(1, -((start_ms - until_ms) // step_ms))

    over_time = {c: {name: np.zeros(steps, int) for name in ("", *CHOICES[c])} for c in CHOICES}
    tokens = {"input": np.zeros(steps), "output": np.zeros(steps)}
    totals: dict[str, dict[str, int]] = {"agent": {}, "route": {}}
    durations, pace = np.zeros(_DURATION_BINS, int), Pace()
    for block, columns in query.matches(index):
        step = (columns["at"] - start_ms) // step_ms
        for column, series in over_time.items():
            names = block.names[column]
            cells = np.bincount(
                columns[column].astype(int) * steps + step, None, len(names) * steps
            )
            for name, counts in zip(names, cells.reshape(-1, steps), strict=True):
                series[name] += counts
        for direction, column in (("input", "tokens_in"), ("output", "tokens_out")):
            if columns[column].any():
                tokens[direction] += np.bincount(step, columns[column], steps)
        for column, total in totals.items():
            counts, names = np.bincount(columns[column]), block.names[column]
            for code in np.flatnonzero(counts):
                total[names[code]] = total.get(names[code], 0) + int(counts[code])
        took_ms, statuses = columns["took_ms"], block.names["status"]
        if OPEN in statuses:
            took_ms = took_ms[columns["status"] != statuses.index(OPEN)]
        bins = np.rint(np.log1p(took_ms) / _DURATION_BASE).astype(int)
        durations += np.bincount(np.minimum(bins, _DURATION_BINS - 1), None, _DURATION_BINS)
        await pace.yield_if_due()

    for column, series in over_time.items():
        totals[column] = {name: int(each.sum()) for name, each in series.items() if each.any()}
    ranked = {c: dict(sorted(t.items(), key=lambda item: -item[1])) for c, t in totals.items()}
    median, p95 = (_quantile_ms(durations, share) for share in (0.5, 0.95))
    return Traffic(since_ms, until_ms, start_ms, step_ms, over_time, tokens, ranked, median, p95)


def _quantile_ms(durations: Column, share: float) -> int | None:
    if not (count := durations.sum()):
        return None
    place = np.searchsorted(durations.cumsum(), share * count)
    return round(float(np.expm1(place * _DURATION_BASE)))

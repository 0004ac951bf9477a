"""The matches of a search, counted over time and by name."""

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from routebook.schemas.clock import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS
from routebook.services.web.console.pace import Pace
from routebook.services.web.console.search import NAMED, Query
from routebook.services.web.console.table import OPEN, Column, TaskTable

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
    start_ms: int
    step_ms: int
    by_status: dict[str, Column]  # each column has a number for each step
    by_method: dict[str, Column]
    tokens: dict[str, Column]  # input and output
    totals: dict[str, dict[str, int]]  # for each of `NAMED`, the commonest name first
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

    @property
    def tokens_spent(self) -> int:
        return int(sum(column.sum() for column in self.tokens.values()))


def extent(table: TaskTable) -> tuple[int, int] | None:
    """The times of the first and the last task."""
    times = [block["at"] for block in table.blocks()]
    if not times:
        return None
    return min(int(at.min()) for at in times), max(int(at.max()) for at in times)


async def measure(table: TaskTable, query: Query, since_ms: int, until_ms: int) -> Traffic:
    """Each task counts at the time of its arrival."""
    query = replace(query, since_ms=since_ms, until_ms=until_ms)
    least_ms = max(1, until_ms - since_ms) / _MOST_STEPS
    step_ms = next(
        (ms for ms in _STEPS_MS if ms >= least_ms), (int(least_ms) // DAY_MS + 1) * DAY_MS
    )
    start_ms = since_ms - since_ms % step_ms
    steps = max(1, -((start_ms - until_ms) // step_ms))

    over_time = {c: np.zeros((len(table.codes[c]), steps), int) for c in ("status", "method")}
    tokens = {"input": np.zeros(steps), "output": np.zeros(steps)}
    totals: dict[str, dict[str, int]] = {column: {} for column in NAMED}
    durations, pace = np.zeros(_DURATION_BINS, int), Pace()
    for block in table.blocks():
        if not len(slots := query.slots(table, block)):
            continue
        step = (block["at"][slots] - start_ms) // step_ms
        codes = {column: block[column][slots].astype(int) for column in NAMED}
        for column, grid in over_time.items():
            grid += np.bincount(codes[column] * steps + step, None, grid.size).reshape(grid.shape)
        tokens["input"] += np.bincount(step, block["tokens_in"][slots], steps)
        tokens["output"] += np.bincount(step, block["tokens_out"][slots], steps)
        for column, total in totals.items():
            counts, names = np.bincount(codes[column]), table.codes[column].names
            for code in np.flatnonzero(counts):
                total[names[code]] = total.get(names[code], 0) + int(counts[code])
        took_ms = block["took_ms"][slots][codes["status"] != table.codes["status"][OPEN]]
        bins = np.rint(np.log1p(took_ms) / _DURATION_BASE).astype(int)
        durations += np.bincount(np.minimum(bins, _DURATION_BINS - 1), None, _DURATION_BINS)
        await pace.breathe()

    by_status, by_method = (
        dict(zip(table.codes[column].names, grid, strict=True))
        for column, grid in over_time.items()
    )
    ranked = {c: dict(sorted(t.items(), key=lambda item: -item[1])) for c, t in totals.items()}
    median, p95 = (_quantile_ms(durations, share) for share in (0.5, 0.95))
    return Traffic(start_ms, step_ms, by_status, by_method, tokens, ranked, median, p95)


def _quantile_ms(durations: Column, share: float) -> int | None:
    if not (count := durations.sum()):
        return None
    place = np.searchsorted(durations.cumsum(), share * count)
    return round(float(np.expm1(place * _DURATION_BASE)))

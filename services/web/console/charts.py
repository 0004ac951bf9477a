"""The geometry of stacked bars over time. Lengths are percentages, so a chart fits any width."""

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from routebook.replay.wording import moment
from routebook.schemas.clock import DAY_MS, MINUTE_MS, SECOND_MS
from routebook.services.web.console.traffic import Traffic
from routebook.store.task_index import OPEN
from routebook.store.task_search import Column

_TICK_STEPS_MS = tuple(
    n * SECOND_MS for n in (5, 15, 30, 60, 120, 300, 900, 1800, 3600, 7200, 21_600, 43_200, 86_400)
)
_MOST_TICKS, _MOST_TICKS_NARROW = 5, 3
_MOST_BARS_NARROW = 12  # so that a finger can hit one
_ROUND = (2, 4, 6, 8, 10, 12, 16, 20, 24, 30, 40, 50, 60, 80, 100)
_LEAST_HEIGHT = 1.2  # so that one failure shows beside ten thousand successes

WENT_WRONG = ("failed", "rejected", "undeliverable", "unknown", "expired", "invalid", "partial")

# tone: its name in a legend, and the statuses that have it
_STATUS_GROUPS = {
    "good": ("completed", ("completed",)),
    "ask": ("asked back", ("input_required", "auth_required")),
    "warn": ("unroutable", ("unroutable",)),
    "bad": ("went wrong", WENT_WRONG),
    "quiet": ("canceled", ("canceled", "denied", "erased")),
    "open": (OPEN, (OPEN,)),
}
# certainty: its tone, and its name in a legend
CERTAINTIES = {
    "sure": ("good", "sure"),
    "unsure": ("warn", "guessed"),
    "llm": ("accent", "asked the LLM"),
    "reviewer": ("ask", "asked a reviewer"),
    "corrected": ("bad", "corrected"),
}
TONES = {status: tone for tone, (_, statuses) in _STATUS_GROUPS.items() for status in statuses}


class Series(Struct, frozen=True):
    label: str
    tone: str
    values: Column
    name: str = ""  # the value of the chart's filter that finds these tasks

    @property
    def total(self) -> int:
        return int(self.values.sum())


class ChartBar(Struct, frozen=True):
    x: float
    caption: str
    pieces: list[tuple[str, float, float]]  # tone, y, height
    filters: dict[str, str]  # which, added to the page's own, find exactly this bar's tasks


class Plot(Struct, frozen=True):
    step_ms: int
    top: int
    slot_width: float
    bars: list[ChartBar]
    ticks: list[tuple[float, str]]  # x, label


class Chart(Struct, frozen=True):
    traffic: Traffic
    series: list[Series]
    field: str = ""  # the filter that tells the series' tasks from others
    is_shares: bool = False  # each bar is 100%

    def wide(self) -> Plot:
        return self._plot(1, _MOST_TICKS)

    def narrow(self) -> Plot:
        """Return the plot for a phone, with several steps to a bar."""
        steps = len(self.series[0].values)
        return self._plot(-(-steps // _MOST_BARS_NARROW), _MOST_TICKS_NARROW)

    def _plot(self, merged: int, most_ticks: int) -> Plot:
        firsts = np.arange(0, len(self.series[0].values), merged)
        series = [replace(s, values=np.add.reduceat(s.values, firsts)) for s in self.series]
        heights = np.sum([each.values for each in series], axis=0)
        top = 100 if self.is_shares else _round_up(int(heights.max()))
        step_ms, slot_width, bars = merged * self.traffic.step_ms, 100 / len(heights), []
        for step in np.flatnonzero(heights).tolist():
            parts = [(each, int(each.values[step])) for each in series if each.values[step]]
            full, pieces, y = int(heights[step]) if self.is_shares else top, [], 100.0
            for each, value in parts:
                height = max(_LEAST_HEIGHT, 100 * value / full)
                y -= height
                pieces.append((each.tone, y, height))
            start_ms = self.traffic.start_ms + step * step_ms
            counts = ", ".join(f"{value:,} {each.label}" for each, value in parts)
            caption = f"{moment(start_ms):%Y-%m-%d %H:%M:%S}: {counts}"
            filters = time_filters(self.traffic, start_ms, start_ms + step_ms)
            if self.field:
                filters[self.field] = ",".join(dict.fromkeys(each.name for each, _ in parts))
            bars.append(ChartBar(step * slot_width, caption, pieces, filters))
        ticks = _ticks(self.traffic.start_ms, len(heights) * step_ms, most_ticks)
        return Plot(step_ms, top, slot_width, bars, ticks)


def outcomes(traffic: Traffic) -> Chart:
    by_status = traffic.over_time["status"]
    series = [
        Series(label, tone, np.sum([by_status[status] for status in statuses], axis=0))
        for tone, (label, statuses) in _STATUS_GROUPS.items()
    ]
    return Chart(traffic, series)


def ties(traffic: Traffic) -> Chart:
    kinds = (
        ("settled by the LLM", "accent", "llm_tiebreaker"),
        ("tiebreaker failed", "bad", "tiebreaker_failed"),
    )
    counts = traffic.over_time["method"]
    series = [Series(label, tone, counts[method], method) for label, tone, method in kinds]
    return Chart(traffic, series, "method")


def tokens(traffic: Traffic) -> Chart:
    tones = {"input": "accent", "output": "warn"}
    series = [Series(kind, tones[kind], spent, "yes") for kind, spent in traffic.tokens.items()]
    return Chart(traffic, series, "tokens")


def certainty(traffic: Traffic) -> Chart:
    counts = traffic.over_time["certainty"]
    series = [Series(label, tone, counts[n], n) for n, (tone, label) in CERTAINTIES.items()]
    return Chart(traffic, series, "certainty", is_shares=True)


def time_filters(traffic: Traffic, start_ms: int = 0, end_ms: int = 2**62) -> dict[str, str]:
    """Return `since` and `until` for a part of the time that was counted, to the millisecond."""
    times = {"since": max(start_ms, traffic.since_ms), "until": min(end_ms, traffic.until_ms)}
    return {
        field: moment(ms).isoformat(" ", "milliseconds")[:23].removesuffix(".000")
        for field, ms in times.items()
    }


def _round_up(number: int) -> int:
    """Round up to a round number whose half is whole."""
    unit: int = 10 ** max(0, len(str(number)) - 2)
    return next(n * unit for n in _ROUND if n * unit >= number)


def _ticks(start_ms: int, span_ms: int, most: int) -> list[tuple[float, str]]:
    least_ms = span_ms // most
    days_ms = (least_ms // DAY_MS + 1) * DAY_MS
    step_ms = next((ms for ms in _TICK_STEPS_MS if ms >= least_ms), days_ms)
    ticks = []
    for at in range(start_ms + -start_ms % step_ms, start_ms + span_ms, step_ms):
        if at % DAY_MS == 0:
            layout = "%b %Y" if span_ms > 365 * DAY_MS else "%d %b"
        else:
            layout = "%H:%M:%S" if step_ms < MINUTE_MS else "%H:%M"
        if 4 < (x := 100 * (at - start_ms) / span_ms) < 96:
            ticks.append((x, moment(at).strftime(layout)))
    return ticks

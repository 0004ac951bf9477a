"""The geometry of stacked bars over time. Lengths are percentages, so a chart fits any width."""

import numpy as np
from msgspec import Struct

from routebook.replay.wording import moment
from routebook.schemas.clock import DAY_MS, MINUTE_MS, SECOND_MS
from routebook.store.task_search import Column
from routebook.services.web.console.traffic import Traffic
from routebook.store.task_index import OPEN

_TICK_STEPS_MS = tuple(
    n * SECOND_MS for n in (5, 15, 30, 60, 120, 300, 900, 1800, 3600, 7200, 21_600, 43_200, 86_400)
)
_MOST_TICKS = 5
_ROUND = (2, 4, 6, 8, 10, 12, 16, 20, 24, 30, 40, 50, 60, 80, 100)
_LEAST_HEIGHT = 1.2  # so that one failure shows beside ten thousand successes

# tone: its name in a legend, and the statuses that have it
_ENDINGS = {
    "good": ("completed", ("completed",)),
    "ask": ("asked back", ("input_required", "auth_required")),
    "warn": ("unroutable", ("unroutable",)),
    "bad": ("went wrong", ("failed", "rejected", "undeliverable", "unknown", "expired", "invalid")),
    "quiet": ("canceled", ("canceled", "denied", "erased")),
    "open": (OPEN, (OPEN,)),
}
TONES = {status: tone for tone, (_, statuses) in _ENDINGS.items() for status in statuses}


class Series(Struct, frozen=True):
    label: str
    tone: str
    values: Column

    @property
    def total(self) -> int:
        return int(self.values.sum())


class Bar(Struct, frozen=True):
    x: float
    start_ms: int
    end_ms: int
    caption: str
    pieces: list[tuple[str, float, float]]  # tone, y, height


class Chart(Struct, frozen=True):
    series: list[Series]
    step_ms: int
    top: int
    slot_width: float
    bars: list[Bar]
    ticks: list[tuple[float, str]]  # x, label


def endings(traffic: Traffic) -> Chart:
    series = [
        Series(label, tone, np.sum([traffic.by_status[status] for status in statuses], axis=0))
        for tone, (label, statuses) in _ENDINGS.items()
    ]
    return _chart(traffic, series)


def ties(traffic: Traffic) -> Chart:
    settled = Series("settled by the LLM", "accent", traffic.by_method["llm_tiebreaker"])
    failed = Series("tiebreaker failed", "bad", traffic.by_method["tiebreaker_failed"])
    return _chart(traffic, [settled, failed])


def tokens(traffic: Traffic) -> Chart:
    spent = traffic.tokens
    series = [Series("input", "accent", spent["input"]), Series("output", "ask", spent["output"])]
    return _chart(traffic, series)


def _chart(traffic: Traffic, series: list[Series]) -> Chart:
    heights = np.sum([each.values for each in series], axis=0)
    top, slot_width = _round_up(int(heights.max())), 100 / len(heights)
    series = [each for each in series if each.total]
    bars = []
    for step in np.flatnonzero(heights).tolist():
        parts = [(each, int(each.values[step])) for each in series if each.values[step]]
        pieces, y = [], 100.0
        for each, value in parts:
            height = max(_LEAST_HEIGHT, 100 * value / top)
            y -= height
            pieces.append((each.tone, y, height))
        start_ms = traffic.start_ms + step * traffic.step_ms
        counts = ", ".join(f"{value:,} {each.label}" for each, value in parts)
        caption = f"{moment(start_ms):%Y-%m-%d %H:%M:%S}: {counts}"
        bars.append(Bar(step * slot_width, start_ms, start_ms + traffic.step_ms, caption, pieces))
    ticks = _ticks(traffic.start_ms, len(heights) * traffic.step_ms)
    return Chart(series, traffic.step_ms, top, slot_width, bars, ticks)


def _round_up(number: int) -> int:
    """To a round number whose half is whole."""
    unit: int = 10 ** max(0, len(str(number)) - 2)
    return next(n * unit for n in _ROUND if n * unit >= number)


def _ticks(start_ms: int, span_ms: int) -> list[tuple[float, str]]:
    least_ms = span_ms // _MOST_TICKS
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

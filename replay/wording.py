"""Formats numbers, times and lists for the audit's sentences and JSON."""

from collections.abc import Iterable
from datetime import datetime

from routebook.schemas.clock import to_datetime
from routebook.schemas.rules import ONE

NO_AGENT = "no agent"

_LATEST_MS = 253_402_300_799_999  # the end of the year 9999


def moment(time_ms: int) -> datetime:
    """Return the time, clamped to the years 1970 to 9999: an altered log may hold any number."""
    return to_datetime(min(max(time_ms, 0), _LATEST_MS))


def utc(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S}.{time.microsecond // 1000:03} UTC"


def fraction(score: int) -> float:
    return min(max(score, -(10**15)), 10**15) / ONE


def chance(probability: int, below: int = ONE) -> str:
    """Return a percentage, rounded as a confidence is shown, but never up to `below`."""
    return f"{max(0, min(round(fraction(probability), 2), round(fraction(below), 2) - 0.01)):.0%}"


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def listing(names: Iterable[str]) -> str:
    *rest, last = list(names) or ["none"]
    return f"{', '.join(rest)} and {last}" if rest else last

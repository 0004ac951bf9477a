"""Times and durations: milliseconds in the log, RFC 3339 on the wire, and as people type them."""

import re
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Literal

from routebook.schemas.errors import InvalidInput

SECOND_MS = 1_000
MINUTE_MS = 60 * SECOND_MS
HOUR_MS = 60 * MINUTE_MS
DAY_MS = 24 * HOUR_MS

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def monotonic_ms() -> int:
    """Return the time to measure durations by. Setting the wall clock does not change it."""
    return time.monotonic_ns() // 1_000_000


def to_datetime(time_ms: int) -> datetime:
    return _EPOCH + time_ms * _MILLISECOND


def to_ms(moment: datetime) -> int:
    return (moment - _EPOCH) // _MILLISECOND


_UNIT_MS = {
    **dict.fromkeys(("ms", "millisecond", "milliseconds"), 1),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), SECOND_MS),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), MINUTE_MS),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), HOUR_MS),
    **dict.fromkeys(("d", "day", "days"), DAY_MS),
    **dict.fromkeys(("w", "week", "weeks"), 7 * DAY_MS),
}
_TERM = r"([0-9]{1,20}(?:\.[0-9]{1,9})?) ?([a-zA-Z]+) ?"


def parse_duration(text: str) -> timedelta:
    """Reads `90s`, `1h30m` or `2 days`. `6M` is refused: it may mean months."""
    if re.fullmatch(f"({_TERM}){{1,6}}", text.strip()):
        terms = re.findall(_TERM, text)
        if len(terms) > 1 or terms[0][1] != "M":
            with suppress(KeyError, OverflowError):
                total_ms = sum(Decimal(number) * _UNIT_MS[unit.lower()] for number, unit in terms)
                return timedelta(milliseconds=int(total_ms))
    raise InvalidInput(f'"{text}" is not a duration; use one such as 500ms, 30s, 5m, 2h or 7d')


def parse_moment(text: str, durations_point: Literal["back", "ahead"] = "back") -> datetime:
    """Reads a duration from now, a date (its start) or an ISO 8601 time; without a zone, local."""
    text = text.strip()
    try:
        if re.match(r"[0-9]{4}-[0-9]{2}-[0-9]{2}", text):
            return datetime.fromisoformat(text.upper().replace(" UTC", "Z")).astimezone(UTC)
        if text.lower() == "now":
            return datetime.now(UTC)
        if durations_point == "back":
            return datetime.now(UTC) - parse_duration(text.removesuffix(" ago"))
        return datetime.now(UTC) + parse_duration(text)
    except (ValueError, OverflowError):
        raise InvalidInput(
            f'"{text}" is not a time that can be read in only one way; use a duration (30m, 2h, '
            "7d), a date (2030-01-31) or an RFC 3339 time (2030-01-31T17:00:00Z)"
        ) from None

"""Times and durations: milliseconds in the log, RFC 3339 on the wire, and as people type them."""

import re
import time
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta, tzinfo
from decimal import Decimal
from typing import Literal

from routebook.schemas.errors import InvalidInput

SECOND_MS = 1_000
MINUTE_MS = 60 * SECOND_MS
HOUR_MS = 60 * MINUTE_MS
DAY_MS = 24 * HOUR_MS
# The longest that the main thread blocks at a time. It would miss a Ctrl-C that another thread
# takes, or that comes as the wait begins.
SIGNAL_CHECK_S = 0.2

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)
_LAST_DAY = date.max - timedelta(3)  # people type 9999-12-31 for "no end"; this fits any zone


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
_DAY_AND_TIME = re.compile(
    r"""(?: (today|yesterday) | (\d{4})[-/](\d\d?)[-/](\d\d?) )?
    (?: (?: ^(?=\d\d?:) | (?<=.)[t_\ ] )
        (\d\d?) (?: :?(\d\d) (?: :?(\d\d(?:[.,]\d+)?) )? )?
        \ ?( z | utc | gmt | [+-]\d\d(?::?\d\d)? )?
    )?""",
    re.ASCII | re.IGNORECASE | re.VERBOSE,
)


def parse_duration(text: str) -> timedelta:
    """Read a duration such as `90s`, `1h30m` or `2 days`.

    `M` may mean months, so it is refused unless it stands beside hours or seconds, as in `1H30M`.
    """
    text = " ".join(text.split())
    if re.fullmatch(f"({_TERM}){{1,6}}", text):
        terms = re.findall(_TERM, text)
        units = [unit for _, unit in terms]
        with suppress(KeyError, OverflowError):
            if "M" not in units or {HOUR_MS, SECOND_MS} & {_UNIT_MS[u.lower()] for u in units}:
                total_ms = sum(Decimal(number) * _UNIT_MS[unit.lower()] for number, unit in terms)
                return timedelta(milliseconds=int(total_ms))
    raise InvalidInput(f'"{text[:80]}" is not a duration; use one such as 500ms, 30s, 5m, 2h or 7d')


def parse_moment(
    text: str,
    durations_point: Literal["back", "ahead"] = "back",
    *,
    zone: tzinfo | None = None,
    end_of_day: bool = False,
) -> datetime:
    """Read a duration from now, a day, a time of today, or a day with a time.

    A day alone means its start, or its end with `end_of_day`. A time that names no zone is in
    `zone`, which is by default the local one.
    """
    text = " ".join(text.split())
    with suppress(ValueError, OverflowError):
        if text.lower() == "now":
            return datetime.now(UTC)
        if not (text and (written := _DAY_AND_TIME.fullmatch(text))):
            if durations_point == "back":
                return datetime.now(UTC) - parse_duration(re.sub("(?i) ago$", "", text))
            return datetime.now(UTC) + parse_duration(re.sub("(?i)^in ", "", text))
        word, year, month, number, hour, minute, second, offset = written.groups("")
        day = datetime.now(zone).date() - timedelta(word.lower() == "yesterday")
        if year:
            day = min(date(int(year), int(month), int(number)), _LAST_DAY)
        if end_of_day and not hour:
            day += timedelta(1)
        offset = "Z" if offset.isalpha() else offset
        moment = datetime.fromisoformat(f"{day}T{hour:0>2}:{minute:0>2}:{second:0>2}{offset}")
        if durations_point == "back" or hour or year:  # the start of today is never ahead
            return moment.replace(tzinfo=moment.tzinfo or zone).astimezone(UTC)
    raise InvalidInput(
        f'"{text[:80]}" is not a time that can be read in only one way; use a duration (30m, 2h; '
        "90d for months), 15:10, 2030-01-31, 2030-01-31 17:00 or 2030-01-31T17:00:00Z"
    )

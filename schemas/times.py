"""Durations and moments as people type them."""

import re
from datetime import UTC, datetime, timedelta
from typing import Literal

from routebook.schemas.errors import InvalidInput

_UNIT_S = {
    **dict.fromkeys(("ms", "millisecond", "milliseconds"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3_600),
    **dict.fromkeys(("d", "day", "days"), 86_400),
    **dict.fromkeys(("w", "week", "weeks"), 604_800),
}
_TERM = re.compile(r"([0-9]{1,12}(?:\.[0-9]+)?) *([a-zA-Z]+) *")


def parse_duration(text: str) -> timedelta:
    """Reads `90s`, `1h30m` or `2 days`."""
    terms = _TERM.findall(text[:100])
    if any(unit == "M" for _, unit in terms):
        raise InvalidInput(
            f'"{text}" could mean months or minutes; use d for days or m for minutes'
        )
    if terms and not _TERM.sub("", text[:100]).strip() and len(text) <= 100:
        try:
            return timedelta(seconds=sum(float(n) * _UNIT_S[unit.lower()] for n, unit in terms))
        except (KeyError, OverflowError):
            pass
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

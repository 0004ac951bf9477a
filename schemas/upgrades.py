"""Reads a batch of any released format, and returns its events in today's shape.

This is the only module that knows what an older format meant. Decoding is strict at every depth,
so a service never routes without a limit that it cannot read.
"""

import msgspec
from msgspec.structs import replace

from routebook.schemas.errors import DamagedLog
from routebook.schemas.events import LOG_FORMAT, Batch, Event, Revised, RouteSet
from routebook.schemas.rules import Route

# What a route did before format 2 gave it these keys.
_FORMAT_1_ROUTE = {"on_strategy_failure": "builtin", "min_confidence": 0, "learn": False}

_decode = msgspec.json.Decoder(Batch).decode


class NewerFormat(DamagedLog):
    """A newer Routebook wrote this part of the log."""

    def __init__(self, what: str) -> None:
        super().__init__(f"the log uses {what}, from a newer Routebook; upgrade Routebook")


class _Versioned(msgspec.Struct):
    format: int


def decode_batch(data: bytes) -> Batch:
    """Decode a batch. Raises `NewerFormat`, or `ValueError` if the bytes are not a batch."""
    try:
        batch = _decode(data)
    except msgspec.ValidationError:
        check_format(_format_of(data))
        raise
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if batch.format == LOG_FORMAT:
        return batch
    check_format(batch.format)
    return replace(batch, events=[_from_format_1(event) for event in batch.events])


def check_format(log_format: int) -> None:
    if log_format > LOG_FORMAT:
        raise NewerFormat(f"format {log_format}")


def route_of_format_1(route: Route) -> Route:
    """Return the route with the values that format 1 implied for the keys that it lacked."""
    return replace(route, **_FORMAT_1_ROUTE)


def with_new_defaults(route: Route) -> Route:
    """Return a route of format 1 with today's defaults for the keys that it could not set."""
    defaults = Route(route.name)
    return replace(route, **{key: getattr(defaults, key) for key in _FORMAT_1_ROUTE})


def _from_format_1(event: Event) -> Event:
    if isinstance(event, RouteSet):
        return replace(event, route=route_of_format_1(event.route))
    if isinstance(event, Revised) and event.source and event.message.startswith("routebook up -c "):
        return replace(event, file=event.message.removeprefix("routebook "))
    return event


def _format_of(data: bytes) -> int:
    try:
        return msgspec.json.decode(data, type=_Versioned).format
    except (ValueError, RecursionError):
        return 1

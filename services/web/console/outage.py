"""Finds out whether tasks are being routed, for the banner on every page."""

from contextlib import suppress

from msgspec import Struct

from routebook.broker.bus import Bus, NoStream
from routebook.routing.state import State
from routebook.schemas.errors import RoutebookError

_TIMEOUT_S = 1.0


class Outage(Struct, frozen=True):
    headline: str
    cause: str
    waiting: int  # tasks that have no Result
    is_count_exact: bool = True


async def find_outage(bus: Bus, state: State) -> Outage | None:
    stopped = "Nothing is being routed"
    if (last_task := await _last_task(bus)) is None:
        return Outage(stopped, "NATS does not answer", len(state.tasks), is_count_exact=False)
    try:
        await bus.request(bus.names.leader, b"", timeout_s=_TIMEOUT_S)
    except RoutebookError:
        waiting = len(state.tasks) + max(0, last_task - state.tasks_read)
        return Outage(stopped, "no coordinator answers", waiting)
    if state.public_key and not state.dispatchers:
        return Outage("Nothing is being delivered", "no dispatcher runs", len(state.tasks))
    return None


async def _last_task(bus: Bus) -> int | None:
    """Return the task stream's last sequence, or None if NATS does not answer."""
    if bus.connection.is_connected:
        with suppress(RoutebookError):
            try:
                return int((await bus.info(bus.names.task_stream, _TIMEOUT_S))["state"]["last_seq"])
            except NoStream:
                return 0
    return None

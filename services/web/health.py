"""Finds out whether tasks are being routed, for `/healthz` and for the console's banner."""

from contextlib import suppress

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from routebook.broker.bus import Bus, NoStream
from routebook.routing.state import State
from routebook.schemas.errors import RoutebookError
from routebook.store.damage import ping_leader

_HEALTHZ_TIMEOUT_S = 2.0
_BANNER_TIMEOUT_S = 1.0


class Outage(Struct, frozen=True):
    headline: str
    cause: str
    waiting: int  # tasks that have no Result
    is_count_exact: bool = True


async def healthz(bus: Bus, _: Request) -> Response:
    """Say whether a task that is sent now can be stored and routed."""
    nats = await _last_task(bus, _HEALTHZ_TIMEOUT_S) is not None
    leader = nats and bool(await ping_leader(bus, _HEALTHZ_TIMEOUT_S))
    body = {"status": "ok" if leader else "unavailable", "nats": nats, "leader": leader}
    return JSONResponse(body, 200 if leader else 503, {"Cache-Control": "no-store"})


async def find_outage(bus: Bus, state: State) -> Outage | None:
    stopped = "Nothing is being routed"
    if (last_task := await _last_task(bus, _BANNER_TIMEOUT_S)) is None:
        return Outage(stopped, "NATS does not answer", len(state.tasks), is_count_exact=False)
    if not await ping_leader(bus, _BANNER_TIMEOUT_S):
        waiting = len(state.tasks) + max(0, last_task - state.tasks_read)
        return Outage(stopped, "no coordinator answers", waiting)
    if state.public_key and not state.dispatchers:
        return Outage("Nothing is being delivered", "no dispatcher runs", len(state.tasks))
    return None


async def _last_task(bus: Bus, timeout_s: float) -> int | None:
    """Return the task stream's last sequence, or None if NATS does not answer."""
    if bus.connection.is_connected:
        with suppress(RoutebookError):
            try:
                return int((await bus.info(bus.names.task_stream, timeout_s))["state"]["last_seq"])
            except NoStream:
                return 0
    return None

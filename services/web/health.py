"""Serves `/healthz`, which says whether a task sent now can be stored and routed."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route

from routebook.broker.bus import Bus, NoStream
from routebook.schemas.errors import RoutebookError

_TIMEOUT_S = 2.0


class Health:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self.routes: list[BaseRoute] = [Route("/healthz", self._answer)]

    async def run(self) -> None:
        """There is no background job: each request checks afresh."""

    async def _answer(self, _: Request) -> Response:
        nats = self._bus.connection.is_connected and await self._streams_answer()
        leader = nats and await self._leader_answers()
        body = {"status": "ok" if leader else "unavailable", "nats": nats, "leader": leader}
        return JSONResponse(body, 200 if leader else 503, {"Cache-Control": "no-store"})

    async def _streams_answer(self) -> bool:
        try:
            await self._bus.info(self._bus.names.log_stream, _TIMEOUT_S)
        except NoStream:
            return True
        except RoutebookError:
            return False
        return True

    async def _leader_answers(self) -> bool:
        try:
            await self._bus.request(self._bus.names.leader, b"", timeout_s=_TIMEOUT_S)
        except RoutebookError:
            return False
        return True

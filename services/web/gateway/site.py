"""The A2A gateway's routes: a card and the operations, at `/` and at `/routes/NAME/`."""

import asyncio

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from routebook.agents.endpoint import CARD_PATHS, ServedCard, base_url, operation_routes
from routebook.broker.bus import Bus
from routebook.schemas.headers import identity_of
from routebook.schemas.subjects import DEFAULT_ROUTE
from routebook.services.web.callers import Callers
from routebook.services.web.gateway.card import gateway_card, skills_of
from routebook.services.web.gateway.handler import GatewayHandler
from routebook.services.web.gateway.ids import TaskIds

_PREFIXES = ("", "/routes/{route}")
_KEPT_CARDS = 32


class Gateway:
    def __init__(self, bus: Bus, callers: Callers) -> None:
        self._callers = callers
        self._cards: dict[tuple[int, str], ServedCard] = {}  # by revision and URL
        self.routes: list[Route] = []
        handler = GatewayHandler(callers, TaskIds(bus))
        for prefix in _PREFIXES:
            self.routes += [Route(prefix + path, self._card) for path in CARD_PATHS]
            self.routes += operation_routes(handler, prefix)

    async def _card(self, request: Request) -> Response:
        caller, route = await self._callers.of(request), request.path_params.get("route")
        state = await caller.projection.current()
        await caller.check_route(route or DEFAULT_ROUTE)
        registry, identity = state.registry, identity_of(state.public_key)
        url = base_url(request) + (f"/routes/{route}/" if route else "/")

        def build() -> ServedCard:
            skills = skills_of(registry, identity, route or DEFAULT_ROUTE)
            needs_token = request.app.state.needs_token
            return ServedCard(gateway_card(skills, identity, url, needs_token=needs_token))

        if not (card := self._cards.get(key := (registry.revision, url))):
            if len(self._cards) >= _KEPT_CARDS:
                self._cards.clear()
            card = self._cards[key] = await asyncio.to_thread(build)
        return card.response(request)

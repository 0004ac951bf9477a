"""Puts together all that `up --http` serves: the routes, and the background jobs behind them."""

from functools import partial
from pathlib import Path

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from routebook.agents.http_server import BODY_BYTES
from routebook.broker.bus import Bus
from routebook.broker.connection import NatsSettings
from routebook.schemas.errors import RoutebookError
from routebook.services.web.api import api_routes
from routebook.services.web.callers import Callers
from routebook.services.web.console.content import TaskContent
from routebook.services.web.console.page import Backend
from routebook.services.web.console.site import console_routes
from routebook.services.web.gateway.site import Gateway
from routebook.services.web.guard import Guard, restrict
from routebook.services.web.health import healthz
from routebook.services.web.host import Host, http_status
from routebook.services.web.metrics import Metrics
from routebook.services.web.state_projection import StateProjection


async def serve_web(
    host: Host, bus: Bus, nats: NatsSettings, index_folder: Path | None = None
) -> None:
    """Serve until the host is stopped, or a background job fails."""
    projection = StateProjection(bus, index_folder)
    callers, content = Callers(bus, projection, nats), TaskContent(bus, projection, index_folder)
    metrics, gateway = Metrics(bus, projection), Gateway(bus, callers)
    restrict(metrics.routes, lambda rights: rights.reads != "own results")
    restrict(gateway.routes, lambda rights: rights.sends_tasks)
    app = Starlette(
        routes=[
            Route("/healthz", partial(healthz, bus)),
            *metrics.routes,
            *gateway.routes,
            *api_routes(callers),
            *console_routes(Backend(bus, projection, content, callers)),
        ],
        middleware=[
            Middleware(Guard, host.settings),
            Middleware(RequestBodyLimitMiddleware, BODY_BYTES),
        ],
        exception_handlers={RoutebookError: _error_response, ClientDisconnect: _error_response},
    )
    with host.sharing_owner_key() as owner_key:
        app.state.needs_token, app.state.owner_key = host.settings.needs_token, owner_key
        await host.run(app, projection.run, callers.keep_connections, content.keep_indexed)


async def _error_response(_: Request, error: Exception) -> Response:
    return PlainTextResponse(
        f"{error}\n", http_status(error), {"X-Content-Type-Options": "nosniff"}
    )

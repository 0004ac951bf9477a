"""What all pages share: their headers, the banner, and how an error is shown."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import parse_qsl

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from routebook.broker.bus import Bus, NoRespondersError
from routebook.broker.requests import call
from routebook.routing.state import State
from routebook.schemas.control import Command
from routebook.schemas.errors import (
    InvalidInput,
    Refused,
    RoutebookError,
    Unreachable,
    did_you_mean,
)
from routebook.services.web.callers import Callers
from routebook.services.web.console.content import TaskContent
from routebook.services.web.console.viewer import Viewer
from routebook.services.web.console.views import render
from routebook.services.web.health import find_outage
from routebook.services.web.host import http_status
from routebook.services.web.state_projection import StateProjection
from routebook.store.task_index import TaskIndex

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; "
    "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",  # a browser's cache would outlive an erasure
}
# An open page names the tasks whose content it shows, and is told which of them are erased.
_SHOWN, _ERASED = "Routebook-Shown", "Routebook-Erased"
_CATCH_UP_S = 0.5

T = TypeVar("T")
Values = dict[str, Any]  # of a template
Filler = Callable[["Backend", Request, Values], Awaitable[Response | None]]


@dataclass
class Backend:
    """All that a page reads from."""

    bus: Bus
    projection: StateProjection
    content: TaskContent
    callers: Callers

    @property
    def state(self) -> State:
        return self.projection.state

    @property
    def index(self) -> TaskIndex:
        return self.projection.index

    async def is_behind(self) -> bool:
        """Wait a moment for the log to be read to its end. Return True if it still is not."""
        try:
            await self.projection.catch_up(_CATCH_UP_S)
        except Unreachable:
            return True
        return False

    def check_connected(self) -> None:
        """Fail at once, where a request would otherwise wait for NATS until it timed out."""
        if not self.bus.connection.is_connected:
            raise Unreachable("this needs NATS, which does not answer")

    async def ask(self, verb: str, request: Command, answer: type[T], timeout_s: float = 1) -> T:
        self.check_connected()
        try:
            return await call(self.bus, self.bus.names.control(verb), request, answer, timeout_s)
        except NoRespondersError:
            raise Unreachable("no coordinator is running; start one with `routebook up`") from None


def page(backend: Backend, path: str, name: str, fill: Filler, *methods: str) -> Route:
    """Serve the template `name` with the values that `fill` sets, unless it returns a response.

    A page that meets an error still shows what had been filled in before it.
    """

    async def respond(request: Request) -> Response:
        values: Values = {"page": name, "error": None, "viewer": Viewer.of(request)}
        status, erased = 200, ""
        outage = asyncio.create_task(find_outage(backend.bus, backend.state))
        try:
            try:
                if response := await fill(backend, request, values):
                    return response
                erased = _erased_among(backend.index, request.headers.get(_SHOWN, ""))
            except RoutebookError as error:
                values["error"] = str(error)
                status = 409 if type(error) is Refused else http_status(error)
            values.update(outage=await outage, projection=backend.projection)
        finally:
            outage.cancel()
        html = render(f"{name}.html", namespace=backend.bus.names.namespace, **values)
        return HTMLResponse(html, status, HEADERS | {_ERASED: erased})

    return Route(path, respond, methods=list(methods or ["GET"]))


def _erased_among(index: TaskIndex, shown: str) -> str:
    if not (sequences := [int(each) for each in shown.split() if _is_number(each)]):
        return ""
    rows = index.select("erased AND sequence IN (SELECT value FROM json_each(?))", str(sequences))
    return " ".join(str(row.sequence) for row in rows)


def check_fields(request: Request, known: Collection[str]) -> None:
    """Refuse an unknown or repeated filter, which would otherwise seem to have been applied."""
    for field in request.query_params:
        if field not in known:
            hint = did_you_mean(field, known) or f"use {', '.join(known)}"
            raise InvalidInput(f'this page cannot filter by "{field[:50]}"; {hint}')
        if len(request.query_params.getlist(field)) > 1:
            raise InvalidInput(f'"{field}" is in the address twice; leave one out')


def whole_number(text: str | None, field: str) -> int | None:
    if text and not _is_number(text):
        raise InvalidInput(f'"{field}" is not a whole number; leave it out')
    return int(text) if text else None


def _is_number(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 19


async def form_of(request: Request) -> dict[str, str]:
    return dict(parse_qsl((await request.body()).decode(errors="replace")))

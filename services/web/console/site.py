"""The console's routes. A page reads the task index, the log or the coordinator."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, get_args
from urllib.parse import parse_qsl

import msgspec
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from routebook.broker.bus import Bus, NoRespondersError
from routebook.broker.requests import call
from routebook.replay.attempts import Attempt, Rejection
from routebook.replay.explain import explain
from routebook.replay.history import SELF_DECLARED
from routebook.replay.recompute import replay
from routebook.replay.sources import no_such_task
from routebook.routing.decisions import REASONS
from routebook.routing.state import State
from routebook.schemas.clock import MINUTE_MS, now_ms
from routebook.schemas.control import Command, Preview, Previewed, SystemStatus
from routebook.schemas.errors import InvalidInput, RoutebookError, Unreachable
from routebook.schemas.events import Erased, Event, Wiped
from routebook.schemas.messages import Method, Result, Status
from routebook.schemas.rules import ONE
from routebook.schemas.subjects import DEFAULT_ROUTE
from routebook.schemas.tasks import check_id
from routebook.services.web.console.pace import PacedLog
from routebook.services.web.console.previews import PreviewCache
from routebook.services.web.console.revisions import Revisions
from routebook.store.task_search import FIELDS, SearchPage, Query, names_in, search
from routebook.services.web.console.traffic import Traffic, extent, measure
from routebook.services.web.console.views import asset, render
from routebook.services.web.host import http_status
from routebook.services.web.state_projection import StateProjection
from routebook.store.results import find_result
from routebook.store.task_index import OPEN

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; "
    "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",  # a browser's cache would outlive an erasure
}
_ASSETS = {
    "views.css": "text/css",
    "console.css": "text/css",
    "console.js": "text/javascript",
    "icon.svg": "image/svg+xml",
}
_RECENT_MS = tuple(minutes * MINUTE_MS for minutes in (1, 2, 5, 10, 15, 30, 60))
_STATUS_S, _PREVIEW_S = 2, 30
_CATCH_UP_S = 0.5
_PAGE_REVISIONS = 20

Values = dict[str, Any]


class Console:
    def __init__(self, bus: Bus, mirror: StateProjection) -> None:
        self._bus, self._mirror, self._openings = bus, mirror, PreviewCache(bus)
        mirror.listeners.append(self._forget_erased)
        self.routes = [
            self._page("/", "tasks", self._tasks),
            self._page("/task", "task", self._task),
            self._page("/agents", "agents", self._agents),
            self._page("/traffic", "traffic", self._traffic),
            self._page("/revisions", "revisions", self._revisions),
            self._page("/try", "try", self._try, "POST"),
            *(
                Route(f"/static/{name}", Response(asset(name), 200, _HEADERS, media_type))
                for name, media_type in _ASSETS.items()
            ),
        ]

    async def run(self) -> None:
        """The console has no job of its own: `StateProjection` follows the log."""

    def _forget_erased(self, _: State, event: Event) -> None:
        if isinstance(event, Erased | Wiped):
            self._openings.forget()

    def _page(
        self, path: str, name: str, fill: Callable[[Request, Values], Awaitable[None]], *more: str
    ) -> Route:
        """A page that meets an error still shows what had been filled in before it."""

        async def respond(request: Request) -> Response:
            values: Values = {"page": name, "error": None, "follower": self._mirror}
            status = 200
            try:
                await fill(request, values)
            except RoutebookError as error:
                values["error"], status = str(error), http_status(error)
            html = render(f"{name}.html", namespace=self._bus.names.namespace, **values)
            return HTMLResponse(html, status, _HEADERS)

        return Route(path, respond, methods=["GET", *more])

    async def _tasks(self, request: Request, values: Values) -> None:
        given = {field: request.query_params.get(field, "") for field in FIELDS}
        values.update(given=given, choices=self._choices(), found=SearchPage(), now=now_ms(), one=ONE)
        query, before = Query.parse(given), _whole_number(request, "before")
        values["is_behind"] = not await self._catch_up()
        found = await search(self._mirror.index, query, before)
        traffic, recent_ms = await self._measure(query, whole=query != Query())
        values.update(found=found, traffic=traffic, recent_ms=recent_ms, openings={})
        if not values["is_behind"]:
            values["openings"] = await self._openings.of([row.sequence for row in found.rows])

    async def _traffic(self, request: Request, values: Values) -> None:
        values["given"] = {field: request.query_params.get(field, "") for field in FIELDS}
        query = Query.parse(values["given"])
        values["is_behind"] = not await self._catch_up()
        values["traffic"], _ = await self._measure(query, whole=True)

    async def _task(self, request: Request, values: Values) -> None:
        task_id = values["task_id"] = request.query_params.get("id", "")
        sequence = await self._locate(check_id(task_id))
        log = PacedLog(self._bus, task_id, sequence, rest=1 if self._mirror.is_busy else 0)
        told = await explain(log, task_id)
        values.update(told=told, result=None if told.erased else await self._result(task_id))
        if "replay" in request.query_params:
            values["replayed"] = await replay(log, task_id)

    async def _agents(self, request: Request, values: Values) -> None:
        status = values["status"] = await self._ask("status", Command(), SystemStatus, _STATUS_S)
        values["agents"] = sorted(status.agents, key=lambda a: (a.state == "up", not a.queued))
        now = now_ms()
        values["traffic"] = await measure(
            self._mirror.index, Query(), now - _RECENT_MS[-1], now + 1
        )

    async def _revisions(self, request: Request, values: Values) -> None:
        before = _whole_number(request, "before")
        values["is_behind"] = not await self._catch_up()
        revisions = Revisions(self._mirror.index)
        numbers = [number for number in revisions.numbers() if before is None or number < before]
        values["revisions"] = await revisions.describe(numbers[:_PAGE_REVISIONS])
        values["has_newer"] = len(numbers) < len(revisions.numbers())
        values.update(has_older=len(numbers) > _PAGE_REVISIONS, caveat=SELF_DECLARED)

    async def _try(self, request: Request, values: Values) -> None:
        """The text is posted, so that it stays out of the browser's history."""
        form = dict(parse_qsl((await request.body()).decode(errors="replace")))
        text, route = form.get("text", "").replace("\r\n", "\n"), form.get("route", "").strip()
        values.update(text=text, route=route, routes=sorted(self._mirror.state.registry.routes))
        if request.method == "POST":
            task = msgspec.Raw(msgspec.json.encode({"text": text}))
            preview = Preview(task, route or DEFAULT_ROUTE)
            previewed = await self._ask("preview", preview, Previewed, _PREVIEW_S)
            values.update(previewed=previewed, attempt=_as_attempt(previewed))

    async def _locate(self, task_id: str) -> int | None:
        """Return the task's sequence in its stream, or None if the index cannot tell yet."""
        await self._mirror.current()
        sequence = self._mirror.index.sequence_of(task_id)
        if sequence is None and self._mirror.loaded == 1:
            raise no_such_task(task_id)
        return sequence

    async def _result(self, task_id: str) -> Result | None:
        with suppress(ValueError):  # anyone who may write Results can write a broken one
            return await find_result(self._bus, task_id, whole=False)
        return None

    def _choices(self) -> dict[str, list[str]]:
        """For each field of a search, the names that tasks have had or that are configured."""
        registry, index = self._mirror.state.registry, self._mirror.index
        return {
            "agent": sorted({"", *registry.agents, *names_in(index)["agent"]}),
            "route": sorted({"", *registry.routes, *names_in(index)["route"]}),
            "method": ["", *get_args(Method)],
            # An erased task keeps the status that it ended with.
            "status": [OPEN, *(status for status in get_args(Status) if status != "erased")],
        }

    async def _catch_up(self) -> bool:
        try:
            await self._mirror.catch_up(_CATCH_UP_S)
        except Unreachable:
            return False
        return True

    async def _measure(self, query: Query, *, whole: bool) -> tuple[Traffic, int | None]:
        """Over the query's own times, or else all time, or else the recent past and its length."""
        until_ms = now_ms() + 1 if query.until_ms is None else query.until_ms
        if query.since_ms is not None:
            return await measure(self._mirror.index, query, query.since_ms, until_ms), None
        first_ms, _ = extent(self._mirror.index) or (until_ms, until_ms)
        span_ms = max(MINUTE_MS, until_ms - first_ms)
        if not whole:
            span_ms = next((ms for ms in _RECENT_MS if ms >= span_ms), _RECENT_MS[-1])
        traffic = await measure(self._mirror.index, query, until_ms - span_ms, until_ms)
        return traffic, None if whole else span_ms

    async def _ask(self, verb: str, request: Command, answer: type, timeout_s: float) -> Any:
        try:
            return await call(self._bus, self._bus.names.control(verb), request, answer, timeout_s)
        except NoRespondersError:
            raise Unreachable("no coordinator is running; start one with `routebook up`") from None


def _whole_number(request: Request, field: str) -> int | None:
    if not (text := request.query_params.get(field)):
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise InvalidInput(f'"{field}" in the address is not a whole number; leave it out')
    return int(text)


def _as_attempt(previewed: Previewed) -> Attempt:
    fits, counts = previewed.text_fits, previewed.decision.rejected_counts
    rejected = previewed.rejected.items()
    return Attempt(
        decision=previewed.decision,
        differences=[],
        weights=previewed.weights,
        text_fits=fits,
        rejections=[Rejection(name, why, REASONS[why], fits.get(name)) for name, why in rejected],
        unlisted_rejections=sum(counts.values()) - len(rejected),
    )

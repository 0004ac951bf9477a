"""The plain HTTP API: send a task, get its Result, or ask where a task would go."""

import re
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from http import HTTPMethod
from urllib.parse import quote

import msgspec
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from routebook.broker.requests import call
from routebook.client.outgoing import check_route_name
from routebook.schemas.control import Preview, Previewed
from routebook.schemas.errors import IdConflict, InvalidInput, NotFound, RoutebookError, TimedOut
from routebook.schemas.free_json import encode_exactly
from routebook.schemas.headers import carried
from routebook.schemas.messages import Result, Task
from routebook.schemas.subjects import DEFAULT_ROUTE
from routebook.schemas.tasks import InvalidTask, check_id, parse_task, task_sha256
from routebook.services.tracing import start_request_span
from routebook.services.web.callers import Caller, Callers, UnknownRoute, while_connected
from routebook.services.web.host import http_status
from routebook.services.web.openapi import openapi_document

_Operation = Callable[[Caller, Request], Awaitable[Response]]

_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_CODES = {400: "invalid_request", 403: "denied", 404: "not_found", 409: "id_conflict"}
_PREVIEW_S = 30
_wait_preference = re.compile(r'(?:^|,)\s*wait\s*=\s*"?([0-9]{1,9})\b').search


class _AnyText(PathConvertor):
    regex = "(?s:.*)"  # an id may hold slashes and line breaks


register_url_convertor("any_text", _AnyText())


def api_routes(callers: Callers) -> list[Route]:
    def route(method: str, path: str, parameter: str, operation: _Operation) -> Route:
        async def respond(request: Request) -> Response:
            try:
                # A mistyped `route` must not send the task on the default route.
                given = [name for name, _ in request.query_params.multi_items()]
                if given not in ([], [parameter]):
                    raise InvalidInput(f'the query may have only "{parameter}", and only once')
                return await operation(await callers.of(request), request)
            except RoutebookError as error:
                status = http_status(error)
                return _failure(status, _code_of(error, status), str(error), error.task_id)

        return Route(path, respond, methods=[method])

    return [
        route("POST", "/api/tasks", "route", _send_task),
        route("GET", "/api/tasks/{id:any_text}", "id", _get_result),
        route("POST", "/api/route", "route", _preview),
        Route("/api/openapi.json", _describe),
        Route("/api/{path:any_text}", _no_such_operation, methods=list(HTTPMethod)),
    ]


async def _send_task(caller: Caller, request: Request) -> Response:
    (task, route), headers = await _read_task(caller, request), carried(request.headers)
    span, task_id = start_request_span(request.scope, headers), task.id
    try:
        wait_s = _preferred_wait_s(request, default=None)
        if wait_s is None and not task_id:  # the usual case, with the fewest round trips
            asking = caller.client.ask(task, route=route, trace=headers)
            result = await while_connected(request, asking)
            task_id = result.task_id
            return _result(result)
        task_id = await caller.client.publish(task, route=route, trace=headers)
        if task.id:
            await _check_same_task(caller, task_id, task_sha256(task, route))
        return await _wait(caller, request, task_id, wait_s)
    finally:
        if span:
            span.note(task_id=task_id)
            span.end()


async def _get_result(caller: Caller, request: Request) -> Response:
    task_id = check_id(request.path_params["id"] or request.query_params.get("id", ""))
    if not (found := await caller.tasks.find(task_id)):
        caller.tasks.raise_if_archived(task_id)
        raise NotFound(f"there is no task {task_id!r}")
    if found.result:
        return _json(found.result)
    return await _wait(caller, request, task_id, _preferred_wait_s(request, default=0))


async def _preview(caller: Caller, request: Request) -> Response:
    task, route = await _read_task(caller, request)
    asked = Preview(msgspec.Raw(encode_exactly(task)), route)
    subject = caller.bus.names.control("preview")
    return _json((await call(caller.own_bus, subject, asked, Previewed, _PREVIEW_S)).decision)


async def _describe(request: Request) -> Response:
    return _json(openapi_document(needs_token=request.app.state.needs_token))


async def _no_such_operation(_: Request) -> Response:
    known = "POST /api/tasks, GET /api/tasks/ID or POST /api/route"
    return _failure(404, "not_found", f"there is no such operation; use {known}", None)


async def _read_task(caller: Caller, request: Request) -> tuple[Task, str]:
    """Return the task and its route. The body is JSON even if `curl -d` calls it a form."""
    task = parse_task(await request.body())
    route = check_route_name(request.query_params.get("route", DEFAULT_ROUTE))
    await caller.check_route(route)
    return task, route


async def _check_same_task(caller: Caller, task_id: str, sha256: str) -> None:
    """Raise IdConflict if the task that holds this id has other content, or another route."""
    found = await caller.tasks.find(task_id)
    if not found or not (first := await caller.tasks.message(found)):
        return  # erased, so there is nothing to compare
    with suppress(InvalidTask):
        if task_sha256(parse_task(first.data), caller.bus.names.route_of(first.subject)) == sha256:
            return
    error = IdConflict(f"another task has the id {task_id!r}, so this one did not run; change it")
    error.task_id = task_id
    raise error


def _preferred_wait_s(request: Request, default: int | None) -> int | None:
    """Return how long the caller will wait for a Result, by its Prefer header (RFC 7240)."""
    preferences = ",".join(request.headers.getlist("prefer")).lower()
    if wait := _wait_preference(preferences):
        return int(wait[1])
    return 0 if "respond-async" in preferences else default


async def _wait(caller: Caller, request: Request, task_id: str, wait_s: int | None) -> Response:
    if wait_s != 0:
        with suppress(TimedOut):
            waiting = caller.client.result(task_id, timeout=wait_s)
            return _result(await while_connected(request, waiting))
    # Clients remove "." and ".." from a path.
    location = "/api/tasks/" + ("?id=" if task_id in (".", "..") else "") + quote(task_id, safe="")
    body = {"task_id": task_id, "status": "open"}
    if held := caller.tasks.hold_of(task_id):
        body["held"] = held
    return _json(body, 202, {"Location": location})


def _result(result: Result) -> Response:
    if result.status == "invalid" and result.error:  # its route was removed just now
        return _failure(400, result.error.code, result.error.message, result.task_id)
    return _json(result)


def _code_of(error: RoutebookError, status: int) -> str:
    """Return the code that an `invalid` Result would have, or else one for the status."""
    if isinstance(error, InvalidTask):
        return "invalid_task"
    return "unknown_route" if isinstance(error, UnknownRoute) else _CODES.get(status, "unavailable")


def _failure(status: int, code: str, message: str, task_id: str | None) -> Response:
    return _json({"task_id": task_id, "error": {"code": code, "message": message}}, status)


def _json(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    body = encode_exactly(value) + b"\n"
    return Response(body, status, {**_HEADERS, **(headers or {})}, "application/json")

"""The pages that list history: Tasks, Traffic and Quality, which share filters, and Revisions."""

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from routebook.replay.history import SELF_DECLARED
from routebook.schemas.clock import MINUTE_MS, now_ms
from routebook.services.web.console.page import HEADERS, Backend, Values, check_fields, whole_number
from routebook.services.web.console.revisions import Revisions
from routebook.services.web.console.traffic import Traffic, extent, measure
from routebook.store.task_search import CHOICES, FIELDS, Query, SearchPage, names_in, search

_RECENT_MS = tuple(minutes * MINUTE_MS for minutes in (1, 2, 5, 10, 15, 30, 60))
_UNROUTABLE_ROWS = 20
_PAGE_REVISIONS = 20


async def tasks(backend: Backend, request: Request, values: Values) -> Response | None:
    if not values["viewer"].reads_everything:
        return RedirectResponse("/review", 303, HEADERS)
    values.update(choices=_choices(backend), found=SearchPage(), now=now_ms(), previews={})
    query = await _query(backend, request, values, "before")
    before = whole_number(request.query_params.get("before"), "before")
    found = values["found"] = await search(backend.index, query, before)
    is_filtered = any(value.strip() for value in values["given"].values())
    values["traffic"], values["recent_ms"] = await _measure(backend, query, whole=is_filtered)
    await _add_previews(backend, found, values)
    return None


async def traffic(backend: Backend, request: Request, values: Values) -> None:
    query = await _query(backend, request, values)
    values["traffic"], _ = await _measure(backend, query, whole=True)


async def quality(backend: Backend, request: Request, values: Values) -> None:
    query = await _query(backend, request, values)
    values["traffic"], _ = await _measure(backend, query, whole=True)
    statuses = {"unroutable"}.intersection(query.named.get("status", ["unroutable"]))
    unroutable = replace(query, named=query.named | {"status": tuple(statuses)})
    found = await search(backend.index, unroutable, limit=_UNROUTABLE_ROWS)
    values.update(found=found, now=now_ms(), previews={})
    await _add_previews(backend, found, values)


async def revisions(backend: Backend, request: Request, values: Values) -> None:
    before = whole_number(request.query_params.get("before"), "before")
    values["is_behind"] = await backend.is_behind()
    history = Revisions(backend.index)
    numbers = [number for number in history.numbers() if before is None or number < before]
    values["revisions"] = await history.describe(numbers[:_PAGE_REVISIONS])
    values["has_newer"] = len(numbers) < len(history.numbers())
    values.update(has_older=len(numbers) > _PAGE_REVISIONS, caveat=SELF_DECLARED)


async def _query(backend: Backend, request: Request, values: Values, *more: str) -> Query:
    given = values["given"] = {field: request.query_params.get(field, "") for field in FIELDS}
    check_fields(request, (*FIELDS, *more))
    query = Query.parse(given)
    values["is_behind"] = await backend.is_behind()
    query, values["searched"] = await backend.content.resolve(query)
    return query


async def _add_previews(backend: Backend, found: SearchPage, values: Values) -> None:
    """Add the tasks' first words, unless the log is behind and may hide an erasure."""
    if not values["is_behind"]:
        kept = [row.sequence for row in found.rows if not row.erased]
        values["previews"] = await backend.content.previews(kept)


def _choices(backend: Backend) -> dict[str, list[str]]:
    """Return, for each filter that is a list, the names that are configured or have been used."""
    registry, used = backend.state.registry, names_in(backend.index)
    return {
        "agent": sorted({*registry.agents, *used["agent"]}),
        "route": sorted({*registry.routes, *used["route"]}),
        "producer": sorted(used["producer"]),
        **{field: [n for n in names if n != "erased"] for field, names in CHOICES.items()},
    }


async def _measure(backend: Backend, query: Query, *, whole: bool) -> tuple[Traffic, int | None]:
    """Count over the query's own times; else over all time if `whole`; else over the recent past.

    Also returns the length of that recent past.
    """
    first_ms, last_ms = extent(backend.index) or (now_ms(), 0)
    until_ms = max(now_ms(), last_ms) + 1 if query.until_ms is None else query.until_ms
    if query.since_ms is not None:
        return await measure(backend.index, query, query.since_ms, until_ms), None
    span_ms = max(MINUTE_MS, until_ms - first_ms)
    if not whole:
        span_ms = next((ms for ms in _RECENT_MS if ms >= span_ms), _RECENT_MS[-1])
    counted = await measure(backend.index, query, until_ms - span_ms, until_ms)
    return counted, None if whole else span_ms

"""The console's routes, and who may use each."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from routebook.broker.bus import Bus
from routebook.replay.history import SELF_DECLARED
from routebook.services.access.roles import Rights
from routebook.services.web.callers import Callers
from routebook.services.web.console import agent_pages, list_pages, review_pages
from routebook.services.web.console.content import TaskContent
from routebook.services.web.console.page import HEADERS, Backend, Values, page, whole_number
from routebook.services.web.console.revisions import Revisions
from routebook.services.web.console.task_page import task
from routebook.services.web.console.try_page import try_text
from routebook.services.web.console.views import asset
from routebook.services.web.guard import restrict
from routebook.services.web.state_projection import StateProjection

_ASSETS = {
    "views.css": "text/css",
    "console.css": "text/css",
    "live.js": "text/javascript",
    "keys.js": "text/javascript",
    "forms.js": "text/javascript",
    "icon.svg": "image/svg+xml",
}
_PAGE_REVISIONS = 20


class Console:
    def __init__(
        self, bus: Bus, projection: StateProjection, callers: Callers, index_folder: Path | None
    ) -> None:
        self._content = TaskContent(bus, projection, index_folder)
        backend = Backend(bus, projection, self._content, callers)
        for_reviewers_too = [
            page(backend, "/", "tasks", _home),
            page(backend, "/task", "task", task),
            page(backend, "/review", "review", review_pages.review),
            page(backend, "/act", "act", review_pages.act, "POST"),
            *(
                Route(f"/static/{name}", Response(asset(name), 200, HEADERS, media_type))
                for name, media_type in _ASSETS.items()
            ),
        ]
        others = [
            page(backend, "/agents", "agents", agent_pages.agents),
            page(backend, "/agent", "agent", agent_pages.agent),
            page(backend, "/traffic", "traffic", list_pages.traffic),
            page(backend, "/quality", "quality", list_pages.quality),
            page(backend, "/revisions", "revisions", _revisions),
            page(backend, "/try", "try", try_text, "GET", "POST"),
        ]
        restrict(for_reviewers_too, lambda rights: _reads_all(rights) or "review" in rights.verbs)
        restrict(others, _reads_all)
        self.routes = [*for_reviewers_too, *others]

    async def run(self) -> None:
        await self._content.keep_indexed()


def _reads_all(rights: Rights) -> bool:
    return rights.reads == "everything"


async def _home(backend: Backend, request: Request, values: Values) -> Response | None:
    if not values["viewer"].reads_everything:
        return RedirectResponse("/review", 303, HEADERS)
    await list_pages.tasks(backend, request, values)
    return None


async def _revisions(backend: Backend, request: Request, values: Values) -> None:
    before = whole_number(request.query_params.get("before"), "before")
    values["is_behind"] = await backend.is_behind()
    revisions = Revisions(backend.index)
    numbers = [number for number in revisions.numbers() if before is None or number < before]
    values["revisions"] = await revisions.describe(numbers[:_PAGE_REVISIONS])
    values["has_newer"] = len(numbers) < len(revisions.numbers())
    values.update(has_older=len(numbers) > _PAGE_REVISIONS, caveat=SELF_DECLARED)

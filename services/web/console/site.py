"""The console's routes, and who may use each."""

from starlette.responses import Response
from starlette.routing import Route

from routebook.services.access.roles import Rights
from routebook.services.web.console import agent_pages, list_pages, review_pages
from routebook.services.web.console.page import HEADERS, Backend, page
from routebook.services.web.console.task_page import task
from routebook.services.web.console.try_page import try_text
from routebook.services.web.console.views import asset
from routebook.services.web.guard import restrict

_ASSETS = {
    "views.css": "text/css",
    "console.css": "text/css",
    "live.js": "text/javascript",
    "keys.js": "text/javascript",
    "forms.js": "text/javascript",
    "icon.svg": "image/svg+xml",
}


def console_routes(backend: Backend) -> list[Route]:
    for_reviewers_too = [
        page(backend, "/", "tasks", list_pages.tasks),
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
        page(backend, "/revisions", "revisions", list_pages.revisions),
        page(backend, "/try", "try", try_text, "GET", "POST"),
    ]
    restrict(for_reviewers_too, lambda rights: _reads_all(rights) or "review" in rights.verbs)
    restrict(others, _reads_all)
    return [*for_reviewers_too, *others]


def _reads_all(rights: Rights) -> bool:
    return rights.reads == "everything"

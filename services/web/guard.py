"""Refuses requests for another host name or from another site, and identifies the caller."""

from collections.abc import Callable, Iterable
from functools import partial
from hashlib import sha256
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from routebook.agents.http_server import is_from_another_site, presented_token, split_host
from routebook.schemas.access import User
from routebook.services.access.roles import RIGHTS, Rights
from routebook.services.web.address import HOSTS_VARIABLE, TOKEN_VARIABLE, HttpSettings

_OPEN_PATH = "/healthz"
_OWNER = ""  # whoever has the server's token, or any local caller if it has none


class Guard:
    """Middleware. Handlers find the caller's name in `request.user`.

    For a user of the access file, `request.auth` is that `User`; otherwise it is None.
    """

    def __init__(self, app: ASGIApp, settings: HttpSettings) -> None:
        self._app, self._settings = app, settings
        # Looking up a token's hash takes no longer for a guess that is nearly right.
        self._by_hash: dict[bytes, User | None] = {
            sha256(user.secret().encode()).digest(): user for user in settings.users
        }
        if settings.token:
            self._by_hash.setdefault(sha256(settings.token.encode()).digest(), None)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        scope["user"], scope["auth"] = self._identify(headers)
        await (self._refusal(scope, headers) or self._app)(scope, receive, send)

    def _identify(self, headers: Headers) -> tuple[str | None, User | None]:
        """Return the caller's name, which is None if its token is missing or wrong."""
        if not self._settings.needs_token:
            return _OWNER, None
        if (key := sha256(presented_token(headers)).digest()) not in self._by_hash:
            return None, None
        user = self._by_hash[key]
        return user.name if user else _OWNER, user

    def _refusal(self, scope: Scope, headers: Headers) -> Response | None:
        if not self._settings.answers_to(split_host(headers.get("host", ""))[0]):
            return PlainTextResponse(
                f"This server has another name. To allow this one, add it to {HOSTS_VARIABLE}.\n",
                400,
            )
        if scope["method"] not in ("GET", "HEAD") and is_from_another_site(headers):
            return PlainTextResponse("Pages of other sites may not post here.\n", 403)
        if scope["user"] is None and scope["path"] != _OPEN_PATH:
            # A browser prompts for Basic itself, and unlike a cookie sends it only to this port.
            is_browser = "sec-fetch-site" in headers or "text/html" in headers.get("accept", "")
            secret = "your secret" if self._settings.users else f"the value of {TOKEN_VARIABLE}"
            return PlainTextResponse(
                f"Send {secret} as a Bearer token. "
                "In a browser, give it as the password, with any user name.\n",
                401,
                {"WWW-Authenticate": f'{"Basic" if is_browser else "Bearer"} realm="Routebook"'},
            )
        return None


def restrict(routes: Iterable[Any], is_allowed: Callable[[Rights], bool]) -> None:
    """Make the routes answer 403 to each user whose role does not have the right."""

    async def checked(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        user: User | None = scope["auth"]
        if user and not is_allowed(RIGHTS[user.role]):
            app = PlainTextResponse(f"The role {user.role} may not use this address.\n", 403)
        await app(scope, receive, send)

    for route in routes:
        route.app = partial(checked, route.app)

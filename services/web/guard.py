"""Refuses requests for another host name or from another site, and identifies the caller."""

import hmac

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from routebook.agents.http_server import is_from_another_site, presented_token, split_host
from routebook.services.web.address import HOSTS_VARIABLE, TOKEN_VARIABLE, HttpSettings

_OPEN_PATH = "/healthz"
_OWNER = ""  # whoever has the server's token, or any local caller if it has none


class Guard:
    """Middleware. Handlers find the caller's name in `request.user`."""

    def __init__(self, app: ASGIApp, settings: HttpSettings) -> None:
        self._app, self._settings = app, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        scope["user"] = self._identify(headers)
        await (self._refusal(scope, headers) or self._app)(scope, receive, send)

    def _identify(self, headers: Headers) -> str | None:
        """Return the caller's name, or None if its token is missing or wrong."""
        token = self._settings.token
        if token and not hmac.compare_digest(presented_token(headers), token.encode()):
            return None
        return _OWNER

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
            return PlainTextResponse(
                f"Send the value of {TOKEN_VARIABLE} as a Bearer token. "
                "In a browser, give it as the password, with any user name.\n",
                401,
                {"WWW-Authenticate": f'{"Basic" if is_browser else "Bearer"} realm="Routebook"'},
            )
        return None

"""Turns away requests for another host, from another site, or without the token."""

import base64
import hmac

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from routebook.services.web.address import HOSTS_VARIABLE, TOKEN_VARIABLE, HttpSettings, split_host

_OPEN_PATH = "/healthz"


class Guard:
    def __init__(self, app: ASGIApp, settings: HttpSettings) -> None:
        self._app, self._settings = app, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._refusal(scope) or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        headers, token = Headers(scope=scope), self._settings.token
        if not self._settings.answers_to(split_host(headers.get("host", ""))[0]):
            return PlainTextResponse(
                f"This server has another name. To allow this one, add it to {HOSTS_VARIABLE}.\n",
                400,
            )
        if scope["method"] not in ("GET", "HEAD") and _is_from_another_site(headers):
            return PlainTextResponse("Pages of other sites may not post here.\n", 403)
        if token and scope["path"] != _OPEN_PATH:
            if hmac.compare_digest(_presented_token(headers), token.encode()):
                return None
            # A browser asks for Basic itself, and keeps it to this port, as it would not a cookie.
            is_browser = "sec-fetch-site" in headers or "text/html" in headers.get("accept", "")
            return PlainTextResponse(
                f"Send the value of {TOKEN_VARIABLE} as a Bearer token. "
                "In a browser, give it as the password, with any user name.\n",
                401,
                {"WWW-Authenticate": f'{"Basic" if is_browser else "Bearer"} realm="Routebook"'},
            )
        return None


def _is_from_another_site(headers: Headers) -> bool:
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = headers.get("origin")
    return origin is not None and split_host(origin) != split_host(headers["host"])


def _presented_token(headers: Headers) -> bytes:
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return value.strip().encode()
    try:
        return base64.b64decode(value).partition(b":")[2] if scheme.lower() == "basic" else b""
    except ValueError:
        return b""

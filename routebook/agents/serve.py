"""`routebook.serve`: a function as an A2A agent."""

import asyncio
import hmac
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, Self

import msgspec
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from routebook.agents import endpoint, http_server
from routebook.agents.function_calls import Function, describe
from routebook.agents.function_handler import FunctionHandler
from routebook.schemas.agents import Skill
from routebook.schemas.clock import SIGNAL_CHECK_S
from routebook.schemas.errors import InvalidInput
from routebook.schemas.hosts import LOOPBACK, dial_address, is_loopback


def serve(
    function: Callable[..., object],
    *,
    name: str | None = None,
    description: str | None = None,
    port: int = 0,
    background: bool = False,
    **options: Any,
) -> "AgentServer":
    """Serve `function` as an A2A agent until Ctrl-C. The other options are AgentServer's.

    With `background=True` it returns at once: the agent is at `.url` until `.close()`.
    """
    server = AgentServer(function, name=name, description=description, port=port, **options).start()
    if not background:
        print(f"{server.name} is at {server.url}", flush=True)
        with server, suppress(KeyboardInterrupt):
            while True:
                time.sleep(SIGNAL_CHECK_S)
    return server


class AgentServer:
    """An A2A agent that answers each message by calling `function` with its text.

    `with` runs it in a thread of its own. `async with` runs it in the current event loop, which
    an async function needs if it uses a session that was opened in that loop.

    Args:
        function: A plain or async function, or a generator of either kind.
        name: By default, the function's name.
        description: What the agent does; tasks are routed by it. By default, the docstring.
        examples: Requests that the agent is right for.
        skills: A2A skills, as dicts with `id`, `name`, `description`, `tags` and `examples`.
        host: The address to listen on.
        port: 0 takes a free port.
        token: A bearer token that callers must send.
        debug: Log the messages and tracebacks of exceptions, which may hold secrets.
    """

    def __init__(
        self,
        function: Callable[..., object],
        *,
        name: str | None = None,
        description: str | None = None,
        examples: Iterable[str] = (),
        skills: Iterable[Mapping[str, object]] = (),
        host: str = LOOPBACK,
        port: int = 0,
        token: str | None = None,
        debug: bool = False,
    ) -> None:
        called = Function(function)
        own_name, docstring = describe(function)
        self.name, self._description = name or own_name, description or docstring
        self._skills = _skills_of(self.name, self._description, examples, skills)
        if token is not None and not token.strip():
            raise InvalidInput("the token is empty; give a long random string, or leave it out")
        self._token = token and token.strip().encode()
        self._handler = FunctionHandler(called, self.name, debug=debug)
        self._app = Starlette(
            routes=[Route(path, self._card) for path in endpoint.CARD_PATHS]
            + endpoint.operation_routes(self._handler),
            middleware=[Middleware(RequestBodyLimitMiddleware, http_server.BODY_BYTES)],
        )
        self._listener = http_server.listen(host, port, "free that port, or use another")
        address, port = self._listener.getsockname()[:2]
        self._is_local = is_loopback(address)
        self._server = http_server.HttpServer(self._answer, self._listener)
        self._thread: threading.Thread | None = None
        self._stop_thread: Callable[[], object] = self._listener.close
        self.url = f"http://{dial_address(address, port)}"

    def start(self) -> Self:
        """Start serving in a thread, which does not keep the program from ending."""
        if not self._thread:
            loop, stop = asyncio.new_event_loop(), asyncio.Event()

            async def serve_until_stopped() -> None:
                async with self:
                    await stop.wait()

            def run() -> None:
                with asyncio.Runner(loop_factory=lambda: loop) as runner:
                    runner.run(serve_until_stopped())

            self._stop_thread = lambda: loop.call_soon_threadsafe(stop.set)
            self._thread = threading.Thread(target=run, name="routebook-serve", daemon=True)
            self._thread.start()
        return self

    def close(self) -> None:
        """Stop serving and free the port. Tasks that are still running fail."""
        stop, self._stop_thread = self._stop_thread, self._listener.close
        stop()
        if self._thread:
            self._thread.join()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        if self._thread in (None, threading.current_thread()):
            self._serving = asyncio.create_task(self._server.run())
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._thread not in (None, threading.current_thread()):
            await asyncio.to_thread(self.close)
            return
        self._server.stop()
        await self._handler.aclose()
        await self._serving

    def __repr__(self) -> str:
        return f"<AgentServer {self.name} at {self.url}>"

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._refusal(scope) or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        if self._token:
            if hmac.compare_digest(http_server.presented_token(headers), self._token):
                return None
            text = "Send this agent's token as a Bearer token.\n"
            return PlainTextResponse(text, 401, {"WWW-Authenticate": "Bearer"})
        # A web page can point a host name of its own at the loopback address.
        if self._is_local and not is_loopback(http_server.split_host(headers.get("host", ""))[0]):
            return PlainTextResponse(f"Call this agent at {self.url}, or give it a token.\n", 400)
        if scope["method"] != "GET" and http_server.is_from_another_site(headers):
            return PlainTextResponse("Pages of other sites may not post here.\n", 403)
        return None

    async def _card(self, request: Request) -> Response:
        url, description = f"{endpoint.base_url(request)}/", self._description or self.name
        card = endpoint.card_json(
            self.name, description, self._skills, url, needs_token=bool(self._token)
        )
        return endpoint.ServedCard(card).response(request)


def _skills_of(
    name: str, description: str, examples: Iterable[str], skills: Iterable[Mapping[str, object]]
) -> list[Skill]:
    """Return the given skills, and one for the whole agent if it has examples or no others."""
    listed, examples = list(skills), [examples] if isinstance(examples, str) else list(examples)
    if not (description or examples or listed):
        raise InvalidInput(
            f"nothing says what {name} does, so no task could be routed to it; "
            "give serve a description, or the function a docstring"
        )
    if examples or not listed:
        listed.append({"id": name, "description": description, "examples": examples})
    try:
        return msgspec.convert(listed, list[Skill])
    except msgspec.ValidationError as error:
        raise InvalidInput(f"the skills or examples of {name} are wrong: {error}") from None

"""Serves custom strategies to coordinators, over NATS."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any, Self

import msgspec

from routebook.client.connecting import connect
from routebook.client.strategy import CoordinatorStrategy
from routebook.client.strategy_stages import answer
from routebook.schemas.errors import InvalidInput, Refused
from routebook.schemas.limits import NAME_CHARS
from routebook.schemas.strategy import Locate, Question, ServerSubject
from routebook.schemas.subjects import is_subject_name

_QUEUE_GROUP = "strategies"

logger = logging.getLogger("routebook")


class StrategyServer:
    """Serves strategies. It takes the arguments of `routebook.connect`.

    `run()` blocks. In async code, use `await server.serve()` or `async with server:`. Several
    servers of one strategy share its tasks.
    """

    def __init__(self, url: str | None = None, **options: Any) -> None:
        self._settings = connect(url, **options).settings
        self._strategies: dict[str, CoordinatorStrategy] = {}
        self._stack: AsyncExitStack | None = None

    def register(self, name: str, strategy: CoordinatorStrategy) -> None:
        """Add a strategy, which the routes with `strategy = name` will consult."""
        if not is_subject_name(name):
            raise InvalidInput(
                f"the strategy's name is {name!r}; "
                f"use up to {NAME_CHARS} ASCII letters, digits, - and _"
            )
        if isinstance(strategy, type):
            raise InvalidInput(f"{name} is a class; register an instance: {strategy.__name__}()")
        if not any(hasattr(strategy, stage) for stage in ("discover", "score", "decide")):
            raise InvalidInput(f"{name} is not a strategy; subclass routebook.CoordinatorStrategy")
        if self._stack:
            raise InvalidInput(f"the server is running; register {name} before it starts")
        self._strategies[name] = strategy

    def run(self) -> None:
        """Serve until Ctrl-C. Like `routebook up`, it prints a line that starts with "ready"."""
        names, address = ", ".join(self._strategies), self._settings.address
        line = f"ready: {names} in the namespace {self._settings.namespace} at {address}"
        with suppress(KeyboardInterrupt):
            asyncio.run(self.serve(lambda: print(line, flush=True)))

    async def serve(self, on_ready: Callable[[], object] = lambda: None) -> None:
        """Serve until it is cancelled."""
        async with self:
            on_ready()
            await asyncio.Future()

    async def __aenter__(self) -> Self:
        if not self._strategies:
            raise InvalidInput("there is no strategy to serve; call register(name, strategy) first")
        async with AsyncExitStack() as stack:
            from routebook.broker.app import Subscriber, open_app  # FastStream is slow to import

            app = await stack.enter_async_context(open_app(self._settings))
            subscribers = []
            for name in self._strategies:
                shared = app.bus.names.strategy(name)
                own = f"{shared}.{secrets.token_hex(8)}"  # for a question that comes in parts
                handler = partial(self._answer, name, own)
                subscribers.append(Subscriber(shared, Question | Locate, handler, _QUEUE_GROUP))
                subscribers.append(Subscriber(own, Question | Locate, handler))
            await stack.enter_async_context(app.serving(subscribers, drain=True))
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        stack, self._stack = self._stack, None
        if stack:
            await stack.aclose()

    async def _answer(self, name: str, own_subject: str, request: Question | Locate) -> object:
        if isinstance(request, Locate):
            return ServerSubject(own_subject)
        task_id = request.task.id
        try:
            async with asyncio.timeout(request.timeout_ms / 1000):
                return msgspec.Raw(
                    msgspec.json.encode(await answer(self._strategies[name], request))
                )
        except TimeoutError:
            logger.warning("%s was too slow for the task %r, and was cancelled", name, task_id)
            return None
        except Exception as error:
            logger.exception("%s failed on the task %r", name, task_id)
            if isinstance(error, Refused):
                raise
            raise Refused("its answer could not be read; see the strategy server's log") from None

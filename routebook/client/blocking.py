"""The client for scripts and notebooks.

It runs a Client on an event loop in a thread of its own, so it works beside a running loop too.
"""

from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from contextlib import AsyncExitStack
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from routebook.broker.connection import NatsSettings
from routebook.client.asynchronous import Client, open_client
from routebook.client.loop_thread import LoopThread
from routebook.schemas.errors import Unreachable

P = ParamSpec("P")
T = TypeVar("T")


def _call(
    method: Callable[Concatenate[Client, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["BlockingClient", P], T]:
    def blocking(self: "BlockingClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._run(method(self._client, *args, **kwargs))

    return wraps(method)(blocking)


def _iterate(
    method: Callable[Concatenate[Client, P], AsyncGenerator[T, None]],
) -> Callable[Concatenate["BlockingClient", P], Iterator[T]]:
    def blocking(self: "BlockingClient", /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        # The loop closes the generator once nothing refers to it.
        items = method(self._client, *args, **kwargs)

        async def step() -> T | None:
            return await anext(items, None)

        while (item := self._run(step())) is not None:
            yield item

    return wraps(method)(blocking)


class BlockingClient:
    """Has every method of Client, without `await`. Threads may share it."""

    def __init__(self, settings: NatsSettings) -> None:
        self._loop = LoopThread()
        self._closed = False
        self._stack = AsyncExitStack()
        try:
            self._client = self._run(self._stack.enter_async_context(open_client(settings)))
        except BaseException:
            self.close()
            raise

    ask = _call(Client.ask)
    publish = _call(Client.publish)
    result = _call(Client.result)
    late_answer = _call(Client.late_answer)
    progress = _iterate(Client.progress)
    decisions = _iterate(Client.decisions)
    results = _iterate(Client.results)
    preview = _call(Client.preview)
    cancel = _call(Client.cancel)
    waiting_for = _call(Client.waiting_for)
    review = _call(Client.review)
    approve = _call(Client.approve)
    deny = _call(Client.deny)
    retry = _call(Client.retry)
    feedback = _call(Client.feedback)
    learn = _call(Client.learn)
    unread_examples = _iterate(Client.unread_examples)
    examples = _call(Client.examples)
    forget = _call(Client.forget)
    erase = _call(Client.erase)
    tasks = _iterate(Client.tasks)
    export = _call(Client.export)
    replay = _call(Client.replay)
    explain = _call(Client.explain)
    receipt = _call(Client.receipt)
    archive = _call(Client.archive)
    pause = _call(Client.pause)
    resume = _call(Client.resume)
    repair = _call(Client.repair)
    status = _call(Client.status)
    agents = _call(Client.agents)
    config = _call(Client.config)
    apply = _call(Client.apply)
    add_agent = _call(Client.add_agent)
    remove_agent = _call(Client.remove_agent)
    add_route = _call(Client.add_route)

    def close(self) -> None:
        if self._closed:
            return
        self._loop.check_caller()
        try:
            self._run(self._stack.aclose())
        finally:
            self._closed = True
            self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, step: Coroutine[Any, Any, T]) -> T:
        if self._closed:
            step.close()
            raise Unreachable("the client was closed")
        return self._loop.run(step)

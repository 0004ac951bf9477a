"""The A2A operations on one agent, in whichever dialect it turns out to speak."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Any, TypeVar

import aiohttp

from routebook.agents import addresses, errors
from routebook.agents.answers import Answer
from routebook.agents.dialects import Outgoing, Request, Way, ways_to
from routebook.agents.errors import (
    AgentError,
    AmbiguousError,
    CallError,
    NoEndpoint,
    NotRun,
    WrongDialect,
    trouble_in,
)
from routebook.agents.reading import Decoder, read_body, read_events
from routebook.agents.shapes import Json, objects
from routebook.agents.transport import MaySend, Transport
from routebook.schemas import limits
from routebook.schemas.agents import Endpoint

T = TypeVar("T")
Heard = Callable[[], Awaitable[None]]  # called after each event that the Answer has taken

_QUERY_S = 60
_ERROR_BYTES = 64 * limits.KIB
_QUIET_S = 3
_LINGER_S = 1  # how long a stream may stay open after its last event, to keep its connection


class AgentClient:
    """Raises Trouble, and nothing else, whatever the agent does."""

    def __init__(self, session: aiohttp.ClientSession, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.way: Way | None = None  # the one that last worked
        self._ways = ways_to(endpoint)
        self._streaming = endpoint.streaming
        self._transport = Transport(session, endpoint.url, endpoint.access)
        self.redact = self._transport.credentials.redact

    async def send(
        self, message: Outgoing, answer: Answer, heard: Heard, may_send: MaySend
    ) -> None:
        """Returns when the reply ends, which may be before the task does."""

        async def by(way: Way) -> None:
            # Told not to wait, some servers answer a follow-up with the old question.
            wait = message.task_id is not None
            stream = self._streaming
            try:
                await self._send(way, way.send(message, stream=stream, wait=wait), *listeners)
            except CallError as trouble:
                begun = answer.task_id or answer.state
                if not stream or begun or not _may_lack_streaming(way, trouble):
                    raise
                await self._send(way, way.send(message, stream=False, wait=wait), *listeners)
                self._streaming = False

        listeners = answer, heard, may_send
        await self._somehow(by)

    async def get(self, task_id: str) -> Json:
        return await self._somehow(lambda way: self._query(way, way.get(task_id)))

    async def cancel(self, task_id: str) -> Json:
        return await self._somehow(lambda way: self._query(way, way.cancel(task_id)))

    async def tasks_in(self, context_id: str) -> list[Json]:
        """The newest tasks of a context. Raises WrongDialect where the agent cannot list."""
        offers = self.endpoint.interfaces
        older = bool(offers) and all(offer.version != "1.0" for offer in offers)
        if not self.way.current if self.way else older:
            raise WrongDialect("wrong_protocol", "A2A 0.3 cannot list tasks")
        page = await self._somehow(lambda way: self._query(way, way.list(context_id)), current=True)
        return objects(page.get("tasks"))

    async def _somehow(self, call: Callable[[Way], Awaitable[T]], *, current: bool = False) -> T:
        """Tries one way after another, for as long as each shows that nothing ran."""
        known, misses = self.way, list[CallError]()
        if known:
            try:
                return await call(known)
            except (WrongDialect, NoEndpoint) as miss:
                misses.append(miss)
        missing = {(known.url, known.rest)} if known and type(misses[0]) is NoEndpoint else set()
        for way in self._ways:
            # Once the agent is found, a card's other guesses could only lead to a stranger.
            astray = known is not None and (way is known or way.url != known.url)
            if astray or (way.url, way.rest) in missing or (current and not way.current):
                continue
            try:
                outcome = await call(way)
            except (WrongDialect, NoEndpoint) as miss:
                misses.append(miss)
                if type(miss) is NoEndpoint:
                    missing.add((way.url, way.rest))
            except AgentError as error:
                if error.number == errors.TASK_NOT_FOUND:
                    self.way = way
                raise
            else:
                self.way = way
                return outcome
        raise next((miss for miss in misses if type(miss) is WrongDialect), misses[0])

    async def _send(
        self, way: Way, request: Request, answer: Answer, heard: Heard, may_send: MaySend
    ) -> None:
        response = await self._transport.open(request, may_send)
        lingers = False
        try:
            if response.status < 300 and _is_stream(response):
                await self._take_stream(way, response, answer, heard)
                lingers = not response.content.is_eof()
            elif answer.take(await self._result(way, response)):
                answer.reply_ended()
                await heard()
        except (aiohttp.ClientError, OSError) as error:
            if not answer.final:
                raise self._transport.broken(error) from None
        finally:
            if lingers:
                asyncio.get_running_loop().call_later(_LINGER_S, response.close)
            else:
                response.close()
        if not answer.final and not answer.task_id:
            raise AmbiguousError(
                "bad_answer", "the agent's reply held neither a task nor a message"
            )

    async def _take_stream(
        self, way: Way, response: aiohttp.ClientResponse, answer: Answer, heard: Heard
    ) -> None:
        decoder, quiet = Decoder(), None
        try:
            async with aclosing(read_events(response)) as events:
                async for data in events:
                    if not data.startswith(b"{"):  # such as a keep-alive, or [DONE]
                        continue
                    event = _event(way, response, decoder.decode(data), answer)
                    if not answer.take(event, len(data)):
                        continue
                    self.way = way
                    await heard()
                    if quiet:
                        quiet.cancel()
                    if answer.final and answer.task_id:
                        return
                    if answer.final:  # a bare message should end its stream, yet more may follow
                        quiet = asyncio.get_running_loop().call_later(_QUIET_S, response.close)
        finally:
            if quiet:
                quiet.cancel()
        answer.reply_ended()

    async def _query(self, way: Way, request: Request) -> Json:
        try:
            async with asyncio.timeout(_QUERY_S):
                response = await self._transport.open(request)
                try:
                    result = await self._result(way, response)
                finally:
                    response.close()
        except (aiohttp.ClientError, OSError) as error:
            raise self._transport.broken(error) from None
        return result["task"] if type(result.get("task")) is dict else result

    async def _result(self, way: Way, response: aiohttp.ClientResponse) -> Json:
        if response.status < 300:
            return _unwrapped(way, response, Decoder().decode(await read_body(response)))
        if response.status >= 500 and response.connection:
            # After a crash in a handler, some servers close the connection without saying so.
            response.connection.protocol.force_close()  # type: ignore[union-attr]
        document = None
        with suppress(CallError, aiohttp.ClientError, OSError):  # the status alone says enough
            document = Decoder().decode(await _error_body(response))
        raise _trouble(response, document)


def _may_lack_streaming(way: Way, trouble: CallError) -> bool:
    """A card may claim it falsely. The older SDKs then answer with an internal error."""
    if isinstance(trouble, AgentError):
        words = trouble.message.lower()
        return trouble.number == errors.UNSUPPORTED or "streaming is not supported" in words
    return isinstance(trouble, WrongDialect) or (way.rest and isinstance(trouble, NoEndpoint))


def _is_stream(response: aiohttp.ClientResponse) -> bool:
    return response.headers.get("Content-Type", "").lower().startswith("text/event-stream")


def _event(way: Way, response: aiohttp.ClientResponse, document: Any, answer: Answer) -> Json:
    try:
        return _unwrapped(way, response, document)
    except NotRun as trouble:
        if answer.task_id or answer.state:  # too late to say that nothing ran
            raise AgentError(errors.INTERNAL, trouble.message) from None
        raise


def _unwrapped(way: Way, response: aiohttp.ClientResponse, document: Any) -> Json:
    if type(document) is dict and not document.get("error"):
        result = document if way.rest else document.get("result")
        if type(result) is dict:
            return result
    raise _trouble(response, document)


def _trouble(response: aiohttp.ClientResponse, document: object) -> CallError:
    address = addresses.shown(str(response.url))
    return trouble_in(response.status, document, response.headers.get("Retry-After"), address)


async def _error_body(response: aiohttp.ClientResponse) -> bytes:
    try:
        async with asyncio.timeout(_LINGER_S):
            return await response.content.readexactly(_ERROR_BYTES)
    except asyncio.IncompleteReadError as short:
        return short.partial

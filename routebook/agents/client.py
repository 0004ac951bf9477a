"""The A2A operations on one agent, in whichever dialect it turns out to speak."""

import asyncio
import copy
import hashlib
import re
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import aiohttp

from routebook.agents import addresses, errors
from routebook.agents.answers import AgentAnswer, state_in
from routebook.agents.card_shapes import parse_card
from routebook.agents.cloud import default_session_header
from routebook.agents.dialects import Dialect, HttpRequest, OutgoingMessage, dialects_of
from routebook.agents.errors import (
    AgentError,
    AmbiguousError,
    CallError,
    CardProblem,
    NoEndpoint,
    NotRun,
    WrongDialect,
    error_in,
)
from routebook.agents.memory import BUDGET
from routebook.agents.reading import Decoder, read_body, read_events, read_up_to
from routebook.agents.send_gate import SendGate
from routebook.agents.shapes import Json, from_older_rest, objects
from routebook.agents.transport import MaySend, Transport
from routebook.schemas import limits
from routebook.schemas.agents import Endpoint

T = TypeVar("T")
OnEvent = Callable[[], Awaitable[None]]  # called after each event that the AgentAnswer has taken

PROBE_S = 10
_NO_SUCH_TASK = "routebook-check"
_QUERY_S = 60
_ERROR_BYTES = 64 * limits.KIB
_LINGER_S = 1  # how long a stream may stay open after its last event, to keep its connection
_is_session_id = re.compile(r"[A-Za-z0-9][\w-]{32,255}", re.ASCII).fullmatch  # by AgentCore's rule
# An agent that keeps no tasks may say so in any error. This never decides whether a call ran.
_is_about_tasks = re.compile(r"(?i)task|not (implemented|supported)|unsupported").search
# HTTP+JSON in A2A 0.3 has no error codes: the status stands for one.
_OLDER_REST_ERRORS = {422: errors.INVALID_PARAMS, 500: errors.INTERNAL, 501: errors.UNSUPPORTED}


@dataclass
class _Observed:
    """What calls have shown about an agent, whatever its card says."""

    streams: bool
    dialect: Dialect | None = None  # the one that last worked
    takes_contexts: bool = False  # it has kept a context id that we proposed
    broken_streams: int = 0  # in a row, each before its first event


class AgentClient:
    """Calls one agent. Its methods raise only `CallError`, whatever the agent does."""

    def __init__(self, session: aiohttp.ClientSession, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._observed = _Observed(endpoint.streaming)
        self._gate = SendGate()
        self._dialects = dialects_of(endpoint)
        self._transport = Transport(session, endpoint.url, endpoint.access)
        self._session_header = endpoint.session_header or default_session_header(endpoint.url)
        # Calls outside a conversation share one session, since each new one may start a machine.
        self.session_headers = self._headers_for(_NO_SUCH_TASK)
        self.redactor = self._transport.redactor
        self.redact, self.redact_answer = self.redactor.redact, self.redactor.redact_answer

    @property
    def streams(self) -> bool:
        return self._observed.streams

    @property
    def dialect(self) -> Dialect | None:
        return self._observed.dialect

    def for_context(self, context_id: str) -> Self:
        """Return a client whose calls all reach the host's session for this A2A context."""
        if not self._session_header:
            return self
        client = copy.copy(self)
        client.session_headers = self._headers_for(context_id)
        return client

    async def send(
        self, message: OutgoingMessage, answer: AgentAnswer, on_event: OnEvent, may_send: MaySend
    ) -> None:
        """Send a message. Return when the reply ends, which may be before the task does."""

        async def send_in(dialect: Dialect) -> None:
            # Wait for a follow-up's answer: otherwise some servers return the old question.
            wait = message.task_id is not None
            if self._observed.streams:
                try:
                    request = dialect.send(message, stream=True, wait=wait)
                    await self._send(dialect, request, answer, on_event, may_send)
                    return
                except CallError as error:
                    if answer.begun or not await self._refuses_streams(dialect, error):
                        raise
            request = dialect.send(message, stream=False, wait=wait)
            await self._send(dialect, request, answer, on_event, may_send)
            self._observed.streams = False

        try:
            with self._gate:
                await self._in_any_dialect(send_in)
        except AmbiguousError as error:
            if not answer.begun:
                self._gate.note_loss(error.code)
            raise
        except AgentError as error:
            self._gate.note_reply()
            # An agent may refuse a context that it did not issue (specification 3.4.1).
            refused = error.number == errors.INVALID_PARAMS and not answer.begun
            may_be_the_context = message.context_id and not self._observed.takes_contexts
            if not refused or message.task_id or not may_be_the_context:
                raise
            message.context_id = ""
            await self._in_any_dialect(send_in)
        self._gate.note_reply()
        # Outside a conversation, the context id that we propose is the message's id.
        self._observed.takes_contexts |= answer.context_id == message.message_id

    async def wait_to_send(
        self, sleep: Callable[[float], Awaitable[bool]], on_outage: Callable[[str], None]
    ) -> None:
        """Wait while the agent may be failing, as `SendGate.wait` describes."""
        await self._gate.wait(self._is_probe_lost, sleep, on_outage)

    async def _is_probe_lost(self) -> bool:
        try:
            await self.probe()
        except CallError as error:
            return isinstance(error, AmbiguousError)
        return False

    async def get(self, task_id: str) -> Json:
        return await self._ask(lambda dialect: dialect.get(task_id))

    async def cancel(self, task_id: str) -> Json:
        return await self._ask(lambda dialect: dialect.cancel(task_id))

    async def extended_card(self) -> Json:
        return await self._ask(Dialect.extended_card)

    async def tasks_in(self, context_id: str) -> list[Json]:
        """Return a context's newest tasks. Raise `WrongDialect` if the agent cannot list them."""
        offers = self.endpoint.interfaces
        older = bool(offers) and all(offer.version != "1.0" for offer in offers)
        if not self.dialect.current if self.dialect else older:
            raise WrongDialect("wrong_protocol", "A2A 0.3 cannot list tasks")
        page = await self._ask(lambda dialect: dialect.list(context_id), only_current=True)
        return objects(page.get("tasks"))

    async def probe(self) -> CallError | None:
        """Ask for a task that cannot exist, and raise `CallError` if a real call would fail too.

        Return None, or why an agent that seems to take tasks cannot be asked about one.
        """
        try:
            async with asyncio.timeout(PROBE_S):
                await self.get(_NO_SUCH_TASK)
        except TimeoutError:
            raise AmbiguousError(
                "timeout", f"its endpoint did not answer within {PROBE_S} s"
            ) from None
        except CallError as error:
            error.message = self.redact(error.message)[:500]
            if isinstance(error, AgentError) and error.number == errors.TASK_NOT_FOUND:
                return None
            if not _only_lacks_get_task(error):
                raise
            return error
        return None

    def _headers_for(self, context_id: str) -> dict[str, str]:
        if not self._session_header:
            return {}
        if not _is_session_id(context_id):
            context_id = hashlib.sha256(context_id.encode()).hexdigest()
        return {self._session_header: context_id}

    async def _ask(
        self, request_in: Callable[[Dialect], HttpRequest], *, only_current: bool = False
    ) -> Json:
        return await self._in_any_dialect(
            lambda dialect: self._query(dialect, request_in(dialect)), only_current=only_current
        )

    async def _in_any_dialect(
        self, call: Callable[[Dialect], Awaitable[T]], *, only_current: bool = False
    ) -> T:
        """Try the call in each dialect in turn, as long as each failure proves that nothing ran."""
        known, misses = self._observed.dialect, list[CallError]()
        if known:
            try:
                return await call(known)
            except (WrongDialect, NoEndpoint) as miss:
                misses.append(miss)
        missing = {known.paths} if known and type(misses[0]) is NoEndpoint else set()
        for dialect in self._dialects:
            # Once the agent is found, another address could only be another agent's.
            ruled_out = known is not None and (dialect is known or dialect.url != known.url)
            if ruled_out or dialect.paths in missing or (only_current and not dialect.current):
                continue
            try:
                outcome = await call(dialect)
            except (WrongDialect, NoEndpoint) as miss:
                misses.append(miss)
                if type(miss) is NoEndpoint:
                    missing.add(dialect.paths)
            except AgentError as error:
                if error.number == errors.TASK_NOT_FOUND:
                    self._observed.dialect = dialect
                raise
            else:
                self._observed.dialect = dialect
                return outcome
        raise next((miss for miss in misses if type(miss) is WrongDialect), misses[0])

    async def _refuses_streams(self, dialect: Dialect, error: CallError) -> bool:
        """Whether a streaming call provably did not run, and may work without streaming."""
        if not isinstance(error, AgentError):
            return type(error) is WrongDialect or (dialect.rest and type(error) is NoEndpoint)
        if error.number == errors.INTERNAL and "streaming" in error.message.lower():
            # The older SDKs refuse with an internal error, which they also give once the agent has
            # run. The proof is in their card: a server that offers no streaming must refuse it.
            return await self._card_denies_streaming()
        return error.number == errors.UNSUPPORTED

    async def _card_denies_streaming(self) -> bool:
        for place, kind in addresses.card_places(self.endpoint.url).items():
            with suppress(CallError, CardProblem, aiohttp.ClientError, OSError):
                if kind == "certain":
                    request = HttpRequest(place, None, {})
                    async with asyncio.timeout(PROBE_S), await self._open(request) as response:
                        return not parse_card(
                            await read_up_to(response, limits.CARD_BYTES)
                        ).streaming
        return False

    async def _open(
        self, request: HttpRequest, may_send: MaySend | None = None
    ) -> aiohttp.ClientResponse:
        if self.session_headers:
            request = request._replace(headers=request.headers | self.session_headers)
        return await self._transport.open(request, may_send)

    async def _send(
        self,
        dialect: Dialect,
        request: HttpRequest,
        answer: AgentAnswer,
        on_event: OnEvent,
        may_send: MaySend,
    ) -> None:
        response = await self._open(request, may_send)
        observed, lingers = self._observed, False
        is_stream = response.status < 300 and _is_stream(response)
        try:
            if is_stream:
                await self._take_stream(dialect, response, answer, on_event)
                lingers = not response.content.is_eof()
            elif answer.take(await self._result(dialect, response)):
                answer.reply_ended()
                await on_event()
        except (aiohttp.ClientError, OSError) as error:
            if is_stream and not answer.begun:
                observed.broken_streams += 1
                observed.streams &= observed.broken_streams < 2  # one break may be a restart
            if not answer.final:
                if is_stream:
                    answer.stream_broke()
                raise self._transport.broken(error) from None
        except AmbiguousError:
            if is_stream and not answer.final:
                answer.stream_broke()
            raise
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
        self,
        dialect: Dialect,
        response: aiohttp.ClientResponse,
        answer: AgentAnswer,
        on_event: OnEvent,
    ) -> None:
        async with aclosing(self._events(dialect, response, answer)) as events:
            async for event, size in events:
                if not answer.take(event, size):
                    continue
                self._observed.dialect, self._observed.broken_streams = dialect, 0
                self._gate.note_reply()
                if answer.completed_without_content:
                    # agno sends its files only in a whole task, which follows the final status.
                    with suppress(CallError, aiohttp.ClientError, OSError):
                        async with asyncio.timeout(_LINGER_S):
                            last = await anext(events, None)
                        if last and state_in(_task_in(last[0])) == "completed":
                            answer.take(*last)
                await on_event()
                if answer.final:
                    return
        if not answer.begun:
            self._observed.streams = False  # it claims to stream, and sends no events
        answer.reply_ended()

    async def _events(
        self, dialect: Dialect, response: aiohttp.ClientResponse, answer: AgentAnswer
    ) -> AsyncGenerator[tuple[Json, int]]:
        """Yield each event of a stream, with its size in bytes."""
        decoder = Decoder()
        async with aclosing(read_events(response)) as events:
            async for data in events:
                if data == b"[DONE]":
                    return
                if not data.startswith(b"{"):  # such as a keep-alive
                    continue
                await BUDGET.reserve(answer.size + len(data))
                try:
                    event = self._unwrapped(dialect, response, decoder.decode(data))
                except NotRun as error:
                    if answer.begun:  # too late to say that nothing ran
                        raise AgentError(errors.INTERNAL, error.message) from None
                    raise
                yield event, len(data)

    async def _query(self, dialect: Dialect, request: HttpRequest) -> Json:
        try:
            async with asyncio.timeout(_QUERY_S):
                response = await self._open(request)
                try:
                    result = await self._result(dialect, response)
                finally:
                    response.close()
        except (aiohttp.ClientError, OSError) as error:
            raise self._transport.broken(error) from None
        return _task_in(result)

    async def _result(self, dialect: Dialect, response: aiohttp.ClientResponse) -> Json:
        if response.status < 300:
            return self._unwrapped(dialect, response, Decoder().decode(await read_body(response)))
        document = None
        with suppress(CallError, aiohttp.ClientError, OSError):  # the status alone says enough
            async with asyncio.timeout(_LINGER_S):
                document = Decoder().decode(await read_up_to(response, _ERROR_BYTES))
        raise self._error(dialect, response, document)

    def _unwrapped(self, dialect: Dialect, response: aiohttp.ClientResponse, document: Any) -> Json:
        """Return the result in a reply, without our secrets, or raise the error in it."""
        if type(document) is dict and not document.get("error"):
            result = document if dialect.rest else document.get("result")
            if type(result) is dict:
                if dialect.older_rest:
                    from_older_rest(result)
                redacted: Json = self.redact_answer(result)
                return redacted
        raise self._error(dialect, response, document)

    def _error(
        self, dialect: Dialect, response: aiohttp.ClientResponse, document: Any
    ) -> CallError:
        status, address = response.status, addresses.shown(str(response.url))
        if dialect.older_rest and type(document) is dict and document.keys() == {"message"}:
            lacks_task = status == 404 and _is_about_tasks(str(document["message"]))
            number = errors.TASK_NOT_FOUND if lacks_task else _OLDER_REST_ERRORS.get(status)
            document = {"error": document | {"code": number}}
        retry_after = response.headers.get("Retry-After")
        return error_in(status, self.redact_answer(document), retry_after, address)


def _only_lacks_get_task(error: CallError) -> bool:
    """Whether an error in reply to GetTask leaves it likely that the agent takes messages."""
    if isinstance(error, AgentError):
        if error.number in (errors.UNSUPPORTED, errors.INVALID_PARAMS):
            return True
        return error.number != errors.EXTENSION_REQUIRED and bool(_is_about_tasks(error.message))
    return isinstance(error, WrongDialect) or error.code in ("refused", "throttled", "bad_answer")


def _task_in(result: Json) -> Json:
    return result["task"] if type(result.get("task")) is dict else result


def _is_stream(response: aiohttp.ClientResponse) -> bool:
    return response.headers.get("Content-Type", "").lower().startswith("text/event-stream")

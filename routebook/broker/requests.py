"""JSON requests and replies between clients and services, with errors as replies.

A control request is repeated until it is answered, so that one which a dying leader took reaches
the next. Its copies share the header `Routebook-Request`. A leader acts on the first, and answers
later ones with the same reply.
"""

import asyncio
import hashlib
import secrets
from collections import OrderedDict
from collections.abc import Hashable
from contextlib import suppress
from typing import TypeVar

import msgspec
from nats.aio.msg import Msg

from routebook.broker.bus import Bus, NoRespondersError, abandon
from routebook.broker.parts import split
from routebook.schemas import errors
from routebook.schemas.limits import REQUEST_BYTES
from routebook.schemas.messages import Problem

T = TypeVar("T")

_REQUEST = "Routebook-Request"
_REPEAT_S = 1.0
_REMEMBERED = 10_000
_REMEMBERED_BYTES = REQUEST_BYTES
_REPLY_SUBJECT_BYTES = 2048  # a server hangs up on a line of over 4 KiB
_TAKEOVER_S = 3.0
_ELECTION_S = 15.0
_ERRORS: dict[str, type[errors.RoutebookError]] = {
    "not_found": errors.NotFound,
    "invalid_config": errors.InvalidConfig,
    "invalid": errors.InvalidInput,
    "unavailable": errors.Unreachable,
    "refused": errors.Refused,
}


class _Envelope(msgspec.Struct):
    error: Problem | None = None


def request_id_of(message: Msg) -> str:
    """A digest of the header that all copies of one request share; empty if there is none."""
    name = (message.headers or {}).get(_REQUEST)
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:32] if name else ""


class RecentReplies:
    """The replies to the latest requests, so that a repeat is answered and not carried out."""

    def __init__(self) -> None:
        self._replies: OrderedDict[Hashable, bytes] = OrderedDict()  # empty while in progress
        self._size_bytes = 0

    def begin(self, key: Hashable) -> bool:
        """Note that a request has started. Return False if it is a repeat."""
        if key in self._replies:
            return False
        self._replies[key] = b""
        return True

    def get(self, key: Hashable) -> msgspec.Raw | None:
        return msgspec.Raw(reply) if (reply := self._replies.get(key)) else None

    def end(self, key: Hashable, reply: object) -> None:
        if reply is None or isinstance(reply, errors.Unreachable):  # a repeat may try again
            self._replies.pop(key, None)
            return
        self._replies[key] = data = msgspec.json.encode(_on_the_wire(reply))
        self._size_bytes += len(data)
        while len(self._replies) > _REMEMBERED or self._size_bytes > _REMEMBERED_BYTES:
            self._size_bytes -= len(self._replies.popitem(last=False)[1])


def _on_the_wire(reply: object) -> object:
    if not isinstance(reply, errors.RoutebookError):
        return reply
    code = next((code for code, kind in _ERRORS.items() if isinstance(reply, kind)), "refused")
    return _Envelope(Problem(code, str(reply)))


async def respond(bus: Bus, reply: str, answer: object) -> None:
    """Send `answer`, which may be one of our errors, to the subject that a request named."""
    if answer is None or not 0 < len(reply.encode()) <= _REPLY_SUBJECT_BYTES:
        return
    try:
        parts = split(msgspec.json.encode(_on_the_wire(answer)))
    except errors.InvalidInput as error:
        too_large = Problem("refused", f"the request was carried out, but its answer of {error}")
        parts = split(msgspec.json.encode(_Envelope(too_large)))
    with suppress(errors.Unreachable):
        for data, headers in parts:
            await bus.tell(reply, data, headers or None)


async def call(
    bus: Bus, subject: str, body: object, answer: type[T], timeout_s: float, request_id: str = ""
) -> T:
    """Send a request and return its decoded reply.

    Raises `NoRespondersError` if nothing listens, and `TimedOut` if the outcome is unknown. With a
    `request_id`, the request is repeated until it is answered.
    """
    named = {_REQUEST: request_id} if request_id else {}
    parts = [(data, headers | named) for data, headers in split(msgspec.json.encode(body))]
    copies: list[asyncio.Future[Msg]] = []
    answered: set[asyncio.Future[Msg]] = set()
    try:
        async with asyncio.timeout(timeout_s):
            while not answered:
                copies.append(await bus.send_parts(subject, parts, timeout_s + _REPEAT_S))
                answered, _ = await asyncio.wait(
                    copies,
                    timeout=_REPEAT_S * len(parts) if named else None,
                    return_when=asyncio.FIRST_COMPLETED,
                )
        reply = next(copy for copy in copies if copy in answered).result().data
    except TimeoutError:
        raise errors.TimedOut(f"no answer on {subject} within {timeout_s:g} s") from None
    finally:
        abandon(copies)
    if problem := msgspec.json.decode(reply, type=_Envelope).error:
        raise _ERRORS.get(problem.code, errors.Refused)(problem.message)
    return msgspec.json.decode(reply, type=answer)


async def command(bus: Bus, verb: str, body: object, answer: type[T], timeout_s: float = 60) -> T:
    """Call a control verb, and retry while the coordinators or a stream elect a new leader."""
    clock, subject = asyncio.get_running_loop().time, bus.names.control(verb)
    retry_until, leaderless_until = clock() + min(timeout_s, _ELECTION_S), clock() + _TAKEOVER_S
    request_id, give_up_at = secrets.token_hex(8), clock() + timeout_s
    while True:
        asked_at = clock()
        try:
            return await call(bus, subject, body, answer, timeout_s, request_id)
        except errors.TimedOut as error:
            raise errors.Unreachable(f"{error}; the request may have taken effect") from None
        except NoRespondersError:
            leaderless_until += clock() - asked_at
            if clock() > leaderless_until:
                raise errors.Unreachable(
                    f"no coordinator leads the namespace {bus.names.namespace}; "
                    "start one with `routebook up`"
                ) from None
        except errors.Unreachable:
            if clock() - asked_at > _ELECTION_S:  # the leader was lost in the midst of long work
                retry_until = min(give_up_at, clock() + _ELECTION_S)
            if clock() > retry_until or bus.connection.is_closed:
                raise
            leaderless_until = clock() + _TAKEOVER_S
        await asyncio.sleep(0.1)

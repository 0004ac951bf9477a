"""The dispatcher: holds a lease, takes assignments, and runs a Delivery for each."""

import asyncio
import logging
import resource
import time
from collections.abc import Coroutine
from contextlib import suppress
from functools import partial

import aiohttp
import msgspec
from nats.aio.msg import Msg

from routebook.agents.client import AgentClient
from routebook.agents.session import open_session
from routebook.broker.bulk import GroupCommit
from routebook.broker.bus import Bus
from routebook.routing.attempt import holder_answer
from routebook.schemas.dispatch import Assignments, Lease
from routebook.schemas.errors import Refused, RoutebookError
from routebook.schemas.limits import DISPATCHER_CAPACITY
from routebook.services.dispatcher.delivery import Delivery
from routebook.services.dispatcher.lease_session import LeaseSession

logger = logging.getLogger("routebook")

DEFAULT_CAPACITY = 10_000
_FINISH_S = 1.0  # a task that is nearly done is not worth handing over
_STORE_S = 20.0  # how long a stop waits for NATS to store the answers already received
_LEAVE_S = 3.0
_ANSWER_HOLDERS_S = 600.0  # how long after a lapse a successor can still ask about its tickets
_SPARE_FILES = 256


class _Numbered(msgspec.Struct):
    """The one field that every version of `Assignments` has."""

    after: int


_decode_assignments = msgspec.json.Decoder(Assignments).decode


class Dispatcher:
    """Delivers assignments.

    It keeps nothing on disk and never reads the log; any number may run.
    """

    def __init__(self, bus: Bus, capacity: int = DEFAULT_CAPACITY) -> None:
        self.ready = asyncio.Event()
        self._bus, self._result_group = bus, GroupCommit(bus)
        self._capacity = min(capacity, _connections_allowed(capacity), DISPATCHER_CAPACITY)
        self._session = LeaseSession(bus, self._capacity)
        self._clients: dict[str, AgentClient] = {}
        self._held: dict[tuple[LeaseSession, int], tuple[Delivery, asyncio.Task[None]]] = {}
        self._background: set[asyncio.Task[None]] = set()
        self._draining = False
        self._waits_for_agents = True
        self._takes_assignments = True
        self._fatal: RoutebookError | None = None
        self._serving: asyncio.Task[None] | None = None

    async def run(self) -> None:
        """Serve until `drain` ends. Cancelling this acts like a crash: nothing is handed back."""
        async with open_session() as http:
            self._serving = serving = asyncio.create_task(self._serve(http))
            try:
                await asyncio.wait([serving])
            finally:
                tasks = [serving, *self._background, *(task for _, task in self._held.values())]
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
            if not serving.cancelled():
                serving.result()
        if self._fatal:
            raise self._fatal

    async def drain(self, timeout_s: float | None = None) -> None:
        """Hand back every attempt that is unsent or has a task id, and wait for the others.

        Nobody else could get their answers, so the wait lasts until each agent's timeout, unless
        `timeout_s` or `stop_waiting` ends it sooner.
        """
        self._draining, session, serving = True, self._session, self._serving
        session.close()
        if not serving:
            return
        if session.phase != "joining":
            session.phase = "draining"
            session.beat_now()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._wait_for_deliveries(min(_FINISH_S, (timeout_s or _FINISH_S) / 2))
        if self._held:
            logger.warning("stopping with %d calls unanswered", len(self._held))
        self._takes_assignments = False
        if self.ready.is_set():
            await self._leave(session, serving)
        serving.cancel()

    def stop_waiting(self) -> None:
        """Cut a `drain` short. The calls that it was waiting for are then in doubt."""
        self._waits_for_agents = False

    async def _wait_for_deliveries(self, pause_s: float) -> None:
        announced, active_at = False, time.monotonic()
        while self._held and time.monotonic() - active_at < _STORE_S:
            await asyncio.wait([task for _, task in self._held.values()], timeout=pause_s)
            pause_s = 0.1
            for delivery, _ in self._held.values():
                delivery.drain()
            if not self._waits_for_agents:
                await asyncio.sleep(pause_s)  # for the last hand-backs
                return
            attempts = [delivery.attempt for delivery, _ in self._held.values()]
            if calls := sum(attempt.awaits_agent for attempt in attempts):
                active_at = time.monotonic()
                if not announced:
                    announced = True
                    logger.warning(
                        "waiting for %d call(s) that no other dispatcher could follow; "
                        "a second signal stops now, and they may then end unknown",
                        calls,
                    )

    async def _leave(self, session: LeaseSession, serving: asyncio.Task[None]) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_LEAVE_S):
                while session.reports and not serving.done():
                    await asyncio.sleep(0.01)
                session.phase = "gone"
                session.beat_now()
                await asyncio.wait([serving])

    async def _serve(self, http: aiohttp.ClientSession) -> None:
        while not self._draining:
            session, lapsed = self._session, asyncio.Event()
            self._start(self._answer_successors(session, lapsed))
            subject = self._bus.names.assignments(session.name)
            async with self._bus.listening(subject, partial(self._on_assignments, http, session)):
                while (lease := await session.beat()).granted:
                    self.ready.set()
                    self._cancel_and_recall(session, lease)
            lapsed.set()
            if not self._draining:
                logger.warning("the dispatcher's lease has lapsed; joining again")
                self._session = LeaseSession(self._bus, self._capacity)
                await asyncio.sleep(0.05)
        if self._session.phase != "gone":  # the lease lapsed during a drain, which goes on
            await asyncio.Event().wait()

    def _start(self, job: Coroutine[None, None, None]) -> None:
        self._background.add(task := asyncio.create_task(job))
        task.add_done_callback(self._background.discard)

    async def _on_assignments(
        self, http: aiohttp.ClientSession, session: LeaseSession, message: Msg
    ) -> None:
        # An assignment that was never taken counts as never sent.
        if not self._takes_assignments or not (batch := self._decode(message.data)):
            return
        if batch.after > session.seen:
            session.beat_now()  # shows the gap to the leader, which sends what is missing
            return
        for name, endpoint in batch.endpoints.items():
            if name not in self._clients or self._clients[name].endpoint != endpoint:
                self._clients[name] = AgentClient(http, endpoint)
        for assignment in batch.assignments:
            if assignment.ticket > session.seen:
                client = self._clients[assignment.agent].for_context(assignment.context_id)
                delivery = Delivery(assignment, client, session, self._bus, self._result_group)
                key = session, assignment.ticket
                self._held[key] = delivery, asyncio.create_task(self._run(key, delivery))
                session.seen = assignment.ticket
        self._cancel_and_recall(session, batch)

    def _decode(self, data: bytes) -> Assignments | None:
        """Decode assignments.

        Skip a foreign message, and stop the dispatcher at an unreadable one.
        """
        try:
            return _decode_assignments(data)
        except (ValueError, RecursionError) as error:
            with suppress(ValueError, RecursionError):
                msgspec.json.decode(data, type=_Numbered)
                self._fatal = Refused(
                    f"the coordinator sent an assignment that this dispatcher cannot read "
                    f"({error}); upgrade Routebook"
                )
                self._takes_assignments = False
                self._start(self.drain())
            return None

    async def _run(self, key: tuple[LeaseSession, int], delivery: Delivery) -> None:
        try:
            await delivery.run()
        except Exception as error:
            # The attempt would stay held for ever. Letting the lease lapse frees it.
            logger.error("a Result could not be stored: %s", error)
            key[0].abandon()
        finally:
            del self._held[key]

    def _cancel_and_recall(self, session: LeaseSession, message: Assignments | Lease) -> None:
        for ticket in message.cancel:
            if held := self._held.get((session, ticket)):
                held[0].stop("cancel")
        for ticket in message.recall:
            if held := self._held.get((session, ticket)):
                held[0].recall()

    async def _answer_successors(self, session: LeaseSession, lapsed: asyncio.Event) -> None:
        """Tell the dispatchers that take over this session's attempts what became of them."""

        async def answer(message: Msg) -> None:
            with suppress(ValueError, RoutebookError):
                ticket = int(message.data)
                session.abandon()  # being asked means a lapse; "not_sent" must stay true
                held = self._held.get((session, ticket))
                unsent = ticket > session.seen or ticket in session.unsent
                reply = holder_answer(held[0].attempt if held else None, unsent)
                await self._bus.tell(message.reply, reply.encode())

        async with self._bus.listening(self._bus.names.holder(session.name), answer):
            await lapsed.wait()
            await asyncio.sleep(_ANSWER_HOLDERS_S)
            while any(holder is session for holder, _ in self._held):
                await asyncio.sleep(_ANSWER_HOLDERS_S)


def _connections_allowed(wanted: int) -> int:
    """Raise the limit on open files as far as allowed: each call in flight needs a socket."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = 2 * wanted + _SPARE_FILES
    if soft == resource.RLIM_INFINITY:
        return wanted
    if soft < needed:
        raised = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
            soft = raised
    return max(soft // 2, soft - _SPARE_FILES)

"""The dispatcher: holds a lease, takes Orders, and runs a Delivery for each."""

import asyncio
import logging
import resource
from contextlib import suppress
from functools import partial

import aiohttp
import msgspec
from nats.aio.msg import Msg

from routebook.agents.client import AgentClient
from routebook.agents.session import open_session
from routebook.broker.bus import Bus
from routebook.schemas.dispatch import Assignments, Lease
from routebook.schemas.limits import DISPATCHER_CAPACITY
from routebook.services.dispatcher.delivery import Delivery
from routebook.services.dispatcher.lease_session import LeaseSession

logger = logging.getLogger("routebook")

DEFAULT_CAPACITY = 10_000
DRAIN_S = 20.0
_FINISH_S = 1.0  # a task that is nearly done is not worth handing over
_FAREWELL_S = 3.0
_SPARE_FILES = 256

_decode_orders = msgspec.json.Decoder(Assignments).decode


class Dispatcher:
    """Keeps nothing on disk, and never reads the log. Any number may run."""

    def __init__(self, bus: Bus, capacity: int = DEFAULT_CAPACITY) -> None:
        self.ready = asyncio.Event()
        self._bus = bus
        self._capacity = min(capacity, _connections_allowed(capacity), DISPATCHER_CAPACITY)
        self._lease_session = LeaseSession(bus, self._capacity)
        self._clients: dict[str, AgentClient] = {}
        self._held: dict[tuple[LeaseSession, int], tuple[Delivery, asyncio.Task[None]]] = {}
        self._draining = False
        self._leaving = False
        self._serving: asyncio.Task[None] | None = None

    async def run(self) -> None:
        """Returns after `drain`. Cancelling it is like a crash: nothing is handed back."""
        async with open_session() as session:
            self._serving = serving = asyncio.create_task(self._serve(session))
            try:
                await asyncio.wait([serving])
            finally:
                tasks = [serving, *(task for _, task in self._held.values())]
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
            if not serving.cancelled():
                serving.result()

    async def drain(self, timeout_s: float = DRAIN_S) -> None:
        """Hands back what is unsent or accepted, and waits up to `timeout_s` for the rest."""
        self._draining, lease_session, serving = True, self._lease_session, self._serving
        lease_session.close()
        if not serving:
            return
        if lease_session.phase != "joining":
            lease_session.phase = "draining"
            lease_session.beat_now()
        await self._let_finish(timeout_s)
        if self._held:
            logger.warning("stopping with %d calls unanswered", len(self._held))
        self._leaving = True
        if self.ready.is_set():
            await self._say_farewell(lease_session, serving)
        serving.cancel()

    async def _let_finish(self, timeout_s: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                pause_s = min(_FINISH_S, timeout_s / 2)
                while self._held:
                    await asyncio.wait([task for _, task in self._held.values()], timeout=pause_s)
                    pause_s = 0.1
                    for delivery, _ in self._held.values():
                        delivery.hand_over()

    async def _say_farewell(self, lease_session: LeaseSession, serving: asyncio.Task[None]) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_FAREWELL_S):
                while lease_session.reports and not serving.done():
                    await asyncio.sleep(0.01)
                lease_session.phase = "gone"
                lease_session.beat_now()
                await asyncio.wait([serving])

    async def _serve(self, session: aiohttp.ClientSession) -> None:
        while not self._draining:
            lease_session = self._lease_session
            orders = self._bus.names.orders(lease_session.name)
            async with self._bus.listening(orders, partial(self._take, session, lease_session)):
                while (lease := await lease_session.beat()).granted:
                    self.ready.set()
                    self._heed(lease_session, lease)
            if not self._draining:
                logger.warning("the dispatcher's lease has lapsed; joining again")
                self._lease_session = LeaseSession(self._bus, self._capacity)
                await asyncio.sleep(0.05)

    async def _take(
        self, session: aiohttp.ClientSession, lease_session: LeaseSession, message: Msg
    ) -> None:
        if self._leaving:
            return  # an order that was never taken counts as never sent
        batch = _decode_orders(message.data)
        if batch.after > lease_session.seen:
            lease_session.beat_now()  # shows the gap, and so brings what is missing
            return
        for name, endpoint in batch.endpoints.items():
            if name not in self._clients or self._clients[name].endpoint != endpoint:
                self._clients[name] = AgentClient(session, endpoint)
        for order in batch.orders:
            if order.ticket > lease_session.seen:
                delivery = Delivery(order, self._clients[order.agent], lease_session, self._bus)
                key = lease_session, order.ticket
                self._held[key] = delivery, asyncio.create_task(self._run(key, delivery))
                lease_session.seen = order.ticket
        self._heed(lease_session, batch)

    async def _run(self, key: tuple[LeaseSession, int], delivery: Delivery) -> None:
        try:
            await delivery.run()
        except Exception as error:
            # Held and never ended, the attempt would be stuck; a lapse frees it.
            logger.error("a Result could not be stored: %s", error)
            key[0].abandon()
        finally:
            del self._held[key]

    def _heed(self, lease_session: LeaseSession, word: Assignments | Lease) -> None:
        for ticket in word.cancel:
            if held := self._held.get((lease_session, ticket)):
                held[0].halt("cancel")
        for ticket in word.recall:
            if held := self._held.get((lease_session, ticket)):
                held[0].recall()


def _connections_allowed(wanted: int) -> int:
    """Raises the limit on open files, as far as it goes: each call in flight needs a socket."""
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

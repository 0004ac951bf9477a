"""One term as leader: read inputs, step the state, append, run the effects."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from nats.aio.msg import Msg

from routebook.cards import CardFetcher
from routebook.log.batches import Chain
from routebook.log.bus import persist
from routebook.log.control import respond
from routebook.log.keys import Keys
from routebook.routing.state import State
from routebook.schemas import events
from routebook.schemas.clock import now_ms
from routebook.schemas.control import Applied, Apply
from routebook.services.app import App
from routebook.services.coordinator.contents import Contents
from routebook.services.coordinator.control import Control
from routebook.services.coordinator.endings import Endings
from routebook.services.coordinator.erasure import Eraser
from routebook.services.coordinator.gate import Gate
from routebook.services.coordinator.health import Health
from routebook.services.coordinator.intake import Intake
from routebook.services.coordinator.ledger import Effect, Ledger
from routebook.services.coordinator.matchers import Matchers
from routebook.services.coordinator.notary import Notary
from routebook.services.coordinator.observers import Observers
from routebook.services.coordinator.orders import OrderDesk
from routebook.services.coordinator.publisher import DecisionPublisher
from routebook.services.coordinator.snapshots import Snapshots
from routebook.services.coordinator.tiebreaker import Judge
from routebook.services.coordinator.watchdog import Watchdog

_RESIGN_S = 3.0

logger = logging.getLogger("routebook")


@dataclass(frozen=True)
class Equipment:
    """What outlasts a term."""

    app: App
    keys: Keys
    matchers: Matchers
    judge: Judge
    fetcher: CardFetcher
    snapshot_every_events: int
    disk: Path | None


class Leader:
    """Its jobs run in `group`. The first of them to fail, as with `Deposed`, ends them all."""

    def __init__(
        self, kit: Equipment, state: State, chain: Chain, group: asyncio.TaskGroup
    ) -> None:
        self._kit, self._group = kit, group
        ledger = self._ledger = Ledger(kit.app.bus, state, chain, secrets.token_hex(8))
        if not state.public_key:
            namespace, public_key = kit.app.bus.names.namespace, kit.keys.new_signing_key()
            ledger.submit(
                events.LogOpened(
                    now_ms(), events.LOG_FORMAT, namespace, public_key, kit.keys.secret_check
                )
            )
        contents, self._health = Contents(ledger.bus), Health(ledger, kit.fetcher)
        self._gate = Gate(ledger, kit.disk)
        self._intake = Intake(ledger, kit.keys, contents, self._gate)
        self._observers = Observers(ledger, kit.keys, contents, kit.matchers, kit.judge, group)
        self._orders = OrderDesk(ledger, contents, group)
        self._decisions = DecisionPublisher(ledger)
        self._endings = Endings(ledger, contents)
        self._notary = Notary(ledger, kit.keys)
        self._snapshots = Snapshots(ledger, kit.snapshot_every_events)
        self._watchdog = Watchdog(ledger, self._decisions.recheck)
        self._eraser = Eraser(ledger, kit.keys, self._decisions, group)
        self._control = Control(
            ledger,
            kit.keys,
            self._health,
            self._notary,
            kit.matchers,
            self._eraser,
            self._gate,
            group,
        )
        ledger.effect_of, ledger.on_want = self._effect_of, self._observers.want

    async def lead(
        self,
        first: Apply | None,
        on_ready: Callable[[Applied | None], None],
        stopping: asyncio.Event,
    ) -> None:
        app, ledger, names = self._kit.app, self._ledger, self._kit.app.bus.names
        async with app.bus.listening(names.leader, self._on_ping):
            await persist(self._watchdog.check)
            self._orders.resume()
            self._start(ledger.run(), self._watchdog.watch())
            ledger.submit(events.LeaderChanged(now_ms(), ledger.writer))
            await ledger.committed()
            logger.info("leading from position %d", ledger.chain.position)
            self._start(self._intake.read_results(), self._orders.run(), self._decisions.run())
            self._start(self._endings.run(), self._orders.take_back_bounces())
            self._start(self._notary.run(), self._gate.run())
            self._eraser.resume()
            async with app.serving(names.heartbeats, self._orders.on_heartbeat):
                # Before any task is read, so that those already waiting meet the configuration.
                applied = await persist(partial(self._control.apply, first)) if first else None
                self._start(self._intake.read_tasks(self._room), self._watchdog.tick())
                self._start(self._observers.run(), self._health.run(), self._snapshots.run())
                self._start(self._eraser.run())
                async with app.serving(names.control("*"), self._control.on_request):
                    if ledger.state.registry.agents:
                        await self._kit.matchers.prepare(ledger.state)
                    await ledger.committed()
                    on_ready(applied)
                    await stopping.wait()
                    await self._resign()

    def _start(self, *jobs: Coroutine[None, None, None]) -> None:
        for job in jobs:
            self._group.create_task(job)

    def _effect_of(self, event: events.Event) -> Effect | None:
        """What must follow the event's commit. All of it is safe to repeat."""
        match event:
            case events.Received(request=None) | events.Closed():
                return self._endings.write(event.task)
            case events.Dispatched():
                return self._orders.order(event.task)
            case events.Decided(choice=choice) if choice.agent is None:
                return _both(self._decisions.publish(event), self._endings.write(event.task))
            case events.Decided():
                return self._decisions.publish(event)
            case events.CancelRequested():
                return self._orders.cancel(event.task)
            case events.Revised() | events.AgentPaused():
                return self._orders.recall()
            case events.Erased():
                return self._eraser.wipe(event)
            case events.SnapshotTaken():
                return self._snapshots.taken_at
            case events.DispatcherLeft(dispatcher=dispatcher):
                return lambda _: self._orders.forget(dispatcher)
            case events.AgentWentDown(agent=agent):
                return lambda _: logger.warning("agent %s is down", agent)
            case events.AgentCameUp(agent=agent):
                return lambda _: logger.info("agent %s is back", agent)
            case _:
                return None

    async def _room(self) -> None:
        await self._observers.room()
        await self._decisions.room()
        await self._endings.room()

    async def _on_ping(self, message: Msg) -> None:
        await respond(self._ledger.bus, message.reply, self._ledger.writer)

    async def _resign(self) -> None:
        """Leaves the log signed and the Decisions published, if NATS lets it."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_RESIGN_S):
                await self._notary.checkpoint()
                await self._decisions.published(self._ledger.state.decisions)


def _both(first: Effect, second: Effect) -> Effect:
    def run(position: int) -> None:
        first(position)
        second(position)

    return run

"""One term as leader: connects the inputs and effects to a `Leader`, and starts them in order."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from nats.aio.msg import Msg

from routebook.agents.cards import CardFetcher
from routebook.broker.app import App
from routebook.broker.bus import retry_forever
from routebook.broker.requests import respond
from routebook.client.llm.tiebreaker import LlmTiebreaker
from routebook.schemas import events
from routebook.schemas.clock import now_ms
from routebook.schemas.control import Applied, Apply
from routebook.services.coordinator.contents import Contents
from routebook.services.coordinator.control.verbs import Control
from routebook.services.coordinator.effects.signer import Signer
from routebook.services.coordinator.effects.table import Effects
from routebook.services.coordinator.inputs.admission import AdmissionControl
from routebook.services.coordinator.inputs.card_watcher import CardWatcher
from routebook.services.coordinator.inputs.intake import Intake
from routebook.services.coordinator.inputs.matchers import Matchers
from routebook.services.coordinator.inputs.observers import Observers
from routebook.services.coordinator.inputs.probes import probe_failing_agents
from routebook.services.coordinator.inputs.watchdog import Watchdog
from routebook.services.coordinator.leader import Leader
from routebook.store.keys import Keys

_RESIGN_S = 3.0

logger = logging.getLogger("routebook")


@dataclass(frozen=True)
class Dependencies:
    """What a coordinator keeps from one term to the next."""

    app: App
    keys: Keys
    matchers: Matchers
    tiebreaker: LlmTiebreaker
    fetcher: CardFetcher
    snapshot_every_events: int
    disk: Path | None


class Term:
    """One term as leader.

    Its jobs run in `group`. The first of them to fail, as with `Deposed`, ends them all.
    """

    def __init__(self, deps: Dependencies, leader: Leader, group: asyncio.TaskGroup) -> None:
        self._deps, self._leader, self._group = deps, leader, group
        keys, matchers, contents = deps.keys, deps.matchers, Contents(leader.bus)
        admission = self._admission = AdmissionControl(leader, deps.disk)
        effects = self._effects = Effects(
            leader, keys, contents, admission, deps.snapshot_every_events, group
        )
        leader.effect_of = effects.of
        if not leader.state.public_key:
            opening = leader.bus.names.namespace, keys.new_signing_key(), keys.secret_check
            leader.submit(events.LogOpened(now_ms(), events.LOG_FORMAT, *opening))

        # The sources of inputs
        self._intake = Intake(leader, keys, contents, admission)
        self._observers = Observers(leader, keys, contents, matchers, deps.tiebreaker, group)
        leader.ask_for = self._observers.ask_for
        self._cards = CardWatcher(leader, deps.fetcher)
        self._watchdog = Watchdog(leader, effects.decisions.recheck)
        self._signer = Signer(leader, keys)
        self._control = Control(
            leader, keys, self._cards, self._signer, matchers, effects.eraser, admission
        )

    async def lead(
        self,
        first: Apply | None,
        on_ready: Callable[[Applied | None], None],
        stopping: asyncio.Event,
    ) -> None:
        """Take over, apply `first`, and lead until `stopping` is set."""
        app, leader, names = self._deps.app, self._leader, self._leader.bus.names
        async with app.bus.listening(names.leader, self._on_ping):
            await self._take_over()
            async with app.bus.listening(names.heartbeats, self._effects.assignments.on_heartbeat):
                # Before any task is read, so that those already waiting meet the configuration.
                applied = None
                if first:
                    applied = await retry_forever(partial(self._control.apply, first))
                await self._start_inputs()
                async with app.serving(self._control.subscribers()):
                    if leader.state.registry.agents:
                        await self._deps.matchers.warm_up(leader.state)
                    await leader.committed()
                    on_ready(applied)
                    await stopping.wait()
                    await self._resign()

    async def _take_over(self) -> None:
        """Commit `LeaderChanged`, which deposes any other leader, and only then start effects."""
        leader, keys = self._leader, self._deps.keys
        await retry_forever(self._watchdog.check)
        self._start(leader.run(), self._watchdog.watch())
        leader.submit(events.LeaderChanged(now_ms(), leader.log.writer))
        await leader.committed()
        keys.record_log()
        logger.info("leading from position %d", leader.log.chain.position)
        self._effects.start()
        self._start(self._signer.run(), self._admission.run())
        await retry_forever(self._control.learning.upgrade)

    async def _start_inputs(self) -> None:
        intake = self._intake
        await retry_forever(intake.catch_up)
        self._start(
            intake.read_results(),
            intake.read_tasks(self._wait_for_capacity),
            intake.reread_requests(),
        )
        self._start(self._watchdog.tick(), self._observers.run(), self._control.learning.run())
        self._start(self._cards.run(), probe_failing_agents(self._leader, self._deps.fetcher))
        self._start(self._effects.snapshots.run(), self._effects.eraser.run())

    def _start(self, *jobs: Coroutine[None, None, None]) -> None:
        for job in jobs:
            self._group.create_task(job)

    async def _wait_for_capacity(self) -> None:
        await self._observers.wait_for_capacity()
        await self._effects.wait_for_capacity()

    async def _on_ping(self, message: Msg) -> None:
        await respond(self._leader.bus, message.reply, self._leader.log.writer)

    async def _resign(self) -> None:
        """Leave the log signed and the Decisions published, if NATS answers in time."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_RESIGN_S):
                await self._signer.checkpoint()
                await self._effects.decisions.published(self._leader.state.decisions)

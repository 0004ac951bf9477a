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

from routebook.agents.cards import CardFetcher
from routebook.broker.app import App
from routebook.broker.bus import retry_forever
from routebook.broker.requests import respond
from routebook.client.llm.tiebreaker import LlmTiebreaker
from routebook.routing.state import State
from routebook.schemas import events
from routebook.schemas.clock import now_ms
from routebook.schemas.control import Applied, Apply
from routebook.services.coordinator.admission import AdmissionControl
from routebook.services.coordinator.assignments import AssignmentSender
from routebook.services.coordinator.contents import Contents
from routebook.services.coordinator.control import Control
from routebook.services.coordinator.erasure import Eraser
from routebook.services.coordinator.health import Health
from routebook.services.coordinator.intake import Intake
from routebook.services.coordinator.log_writer import Effect, LogWriter
from routebook.services.coordinator.matchers import Matchers
from routebook.services.coordinator.observers import Observers
from routebook.services.coordinator.probes import probe_failing_agents
from routebook.services.coordinator.publisher import DecisionPublisher
from routebook.services.coordinator.result_writer import ResultWriter
from routebook.services.coordinator.signer import Signer
from routebook.services.coordinator.snapshots import Snapshots
from routebook.services.coordinator.watchdog import Watchdog
from routebook.store.batches import Chain
from routebook.store.keys import Keys
from routebook.store.task_index import TaskIndex

_RESIGN_S = 3.0

logger = logging.getLogger("routebook")


@dataclass(frozen=True)
class Dependencies:
    """What outlasts a term."""

    app: App
    keys: Keys
    matchers: Matchers
    tiebreaker: LlmTiebreaker
    fetcher: CardFetcher
    snapshot_every_events: int
    disk: Path | None


class Leader:
    """Its jobs run in `group`. The first of them to fail, as with `Deposed`, ends them all."""

    def __init__(
        self,
        deps: Dependencies,
        state: State,
        chain: Chain,
        index: TaskIndex,
        group: asyncio.TaskGroup,
    ) -> None:
        self._deps, self._group = deps, group
        log = self._log = LogWriter(deps.app.bus, state, chain, index, secrets.token_hex(8))
        if not state.public_key:
            namespace, public_key = deps.app.bus.names.namespace, deps.keys.new_signing_key()
            log.submit(
                events.LogOpened(
                    now_ms(), events.LOG_FORMAT, namespace, public_key, deps.keys.secret_check
                )
            )
        contents, self._health = Contents(log.bus), Health(log, deps.fetcher)
        self._admission = AdmissionControl(log, deps.disk)
        self._intake = Intake(log, deps.keys, contents, self._admission)
        self._observers = Observers(log, deps.keys, contents, deps.matchers, deps.tiebreaker, group)
        self._assignments = AssignmentSender(log, contents, group)
        self._decisions = DecisionPublisher(log)
        self._results = ResultWriter(log, contents)
        self._signer = Signer(log, deps.keys)
        self._snapshots = Snapshots(log, deps.snapshot_every_events)
        self._watchdog = Watchdog(log, self._decisions.recheck)
        self._eraser = Eraser(log, deps.keys, self._decisions, group)
        self._control = Control(
            log,
            deps.keys,
            self._health,
            self._signer,
            deps.matchers,
            self._eraser,
            self._admission,
            group,
        )
        log.effect_of, log.on_want = self._effect_of, self._observers.want

    async def lead(
        self,
        first: Apply | None,
        on_ready: Callable[[Applied | None], None],
        stopping: asyncio.Event,
    ) -> None:
        app, log, names = self._deps.app, self._log, self._deps.app.bus.names
        async with app.bus.listening(names.leader, self._on_ping):
            await retry_forever(self._watchdog.check)
            self._assignments.resume()
            self._start(log.run(), self._watchdog.watch())
            log.submit(events.LeaderChanged(now_ms(), log.writer))
            await log.committed()
            self._deps.keys.record_log()
            logger.info("leading from position %d", log.chain.position)
            self._start(self._assignments.run(), self._decisions.run())
            self._start(self._results.run(), probe_failing_agents(log, self._deps.fetcher))
            self._start(self._signer.run(), self._admission.run())
            self._eraser.resume()
            await retry_forever(self._control.learning.upgrade)
            async with app.bus.listening(names.heartbeats, self._assignments.on_heartbeat):
                # Before any task is read, so that those already waiting meet the configuration.
                applied = (
                    await retry_forever(partial(self._control.apply, first)) if first else None
                )
                await retry_forever(self._intake.catch_up)
                self._start(self._intake.read_results(), self._intake.read_tasks(self._room))
                self._start(self._watchdog.tick())
                self._start(self._observers.run(), self._health.run(), self._snapshots.run())
                self._start(self._intake.reread_requests())
                self._start(self._eraser.run())
                self._start(self._control.learning.run())
                async with app.serving(self._control.endpoints()):
                    if log.state.registry.agents:
                        await self._deps.matchers.warm_up(log.state)
                    await log.committed()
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
                return self._results.write(event.task)
            case events.Decided(choice=choice) if choice.agent is None:
                return _both(self._decisions.publish(event), self._results.write(event.task))
            case events.Decided():
                return self._decisions.publish(event)
            case events.DecisionMoved():
                return self._decisions.publish_moved(event)
            case events.Erased():
                return self._eraser.wipe(event)
            case events.Duplicated():
                return self._eraser.wipe_if_erased(event)
            case events.SnapshotTaken():
                return self._snapshots.taken_at
            case events.AgentWentDown(agent=agent, cause=str(cause)):
                return _both(
                    lambda _: logger.warning("agent %s is down: its calls fail (%s)", agent, cause),
                    self._assignments.effect_of(event),
                )
            case events.AgentWentDown(agent=agent):
                return lambda _: logger.warning("agent %s is down", agent)
            case events.AgentCameUp(agent=agent):
                return lambda _: logger.info("agent %s is back", agent)
            case _:
                return self._assignments.effect_of(event)

    async def _room(self) -> None:
        await self._observers.room()
        await self._decisions.room()
        await self._results.room()

    async def _on_ping(self, message: Msg) -> None:
        await respond(self._log.bus, message.reply, self._log.writer)

    async def _resign(self) -> None:
        """Leaves the log signed and the Decisions published, if NATS lets it."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_RESIGN_S):
                await self._signer.checkpoint()
                await self._decisions.published(self._log.state.decisions)


def _both(first: Effect, second: Effect | None) -> Effect:
    def run(position: int) -> None:
        first(position)
        if second:
            second(position)

    return run

"""A coordinator's life: follow the log, and lead when nobody else does."""

import asyncio
import logging
from collections.abc import Callable
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Literal

from routebook.agents.cards import CardFetcher
from routebook.broker.app import App
from routebook.broker.bus import retry_forever
from routebook.broker.requests import command
from routebook.broker.streams import declare
from routebook.client.llm.tiebreaker import LlmTiebreaker
from routebook.routing.state import State
from routebook.schemas.clock import now_ms, to_ms
from routebook.schemas.control import Applied, Apply
from routebook.schemas.events import LOG_FORMAT
from routebook.services.coordinator.effects.snapshots import EVERY_EVENTS
from routebook.services.coordinator.inputs.matchers import Matchers
from routebook.services.coordinator.leader import Leader
from routebook.services.coordinator.term import Dependencies, Term
from routebook.store import damage
from routebook.store.archive.baseline import ArchivedMeanwhile
from routebook.store.batches import BrokenChain, Chain
from routebook.store.index_file import IndexLost
from routebook.store.keys import Keys
from routebook.store.states import catch_up, nearest_state
from routebook.store.task_index import TaskIndex, index_path, open_index
from routebook.store.writer import Deposed

_PING_S = 0.25
_PING_TIMEOUT_S = 1.0
_SILENCE_S = 2.5

logger = logging.getLogger("routebook")


class _TermOver(Exception):
    """Raised inside a task group to end its jobs."""


def _first_of(failure: Exception) -> Exception:
    while isinstance(failure, ExceptionGroup):
        failure = failure.exceptions[0]
    return failure


class Coordinator:
    """One coordinator, which leads or stands by.

    `first` is applied before any task is read. `notify` gets lines meant for the operator. `disk`
    is a folder on the NATS server's disk, where that is on this machine. `index_folder` keeps the
    task index between runs; without it, each start rebuilds the index.
    """

    def __init__(
        self,
        app: App,
        keys_folder: Path,
        first: Apply | None = None,
        notify: Callable[[str], None] = logger.warning,
        snapshot_every_events: int = EVERY_EVENTS,
        disk: Path | None = None,
        index_folder: Path | None = None,
    ) -> None:
        self._bus, self._first = app.bus, first
        self._app, self._keys_folder, self._disk = app, keys_folder, disk
        self._snapshot_every_events = snapshot_every_events
        self._matchers, self._tiebreaker = Matchers(app.bus, notify), LlmTiebreaker()
        self._fetcher = CardFetcher()
        self._index_path = index_path(index_folder, app.bus.names.namespace, "coordinator")
        self._stopping = asyncio.Event()
        self.ready = asyncio.Event()
        self.role: Literal["starting", "standby", "leader"] = "starting"
        self.applied: Applied | None = None  # what came of `first`

    def stop(self) -> None:
        """Make `run` return. A leader first signs the log."""
        self._stopping.set()

    async def run(self) -> None:
        try:
            async with self._fetcher, asyncio.TaskGroup() as group:
                group.create_task(self._serve())
                await self._stopping.wait()
                if self.role != "leader":
                    raise _TermOver
        except ExceptionGroup as failures:
            failure = _first_of(failures)
            if isinstance(failure, BrokenChain):
                raise damage.NeedsRepair([str(failure).partition(";")[0]]) from None
            if not isinstance(failure, _TermOver):
                raise failure from failure.__cause__
        finally:
            self._matchers.close()
            await self._tiebreaker.close()

    async def _serve(self) -> None:
        index = None
        while not self._stopping.is_set():
            await retry_forever(self._open_store)
            index = await open_index(self._bus, self._index_path, lost=index)
            try:
                async with asyncio.TaskGroup() as group:
                    group.create_task(index.keep_up(self._bus))
                    state, chain = await retry_forever(partial(self._load, index))
                    await self._await_vacancy(state, chain, index)
                    self._check_keys(state)
                    check = partial(damage.check_before_leading, self._bus, state, chain)
                    await retry_forever(partial(damage.refuse_if_damaged, self._bus, check))
                    now = await retry_forever(self._earliest_now)
                    term = Term(self._deps, Leader(self._bus, state, chain, index, now), group)
                    await term.lead(self._first, self._on_leading, self._stopping)
                    raise _TermOver
            except* (Deposed, ArchivedMeanwhile, _TermOver):
                pass
            except* IndexLost as lost:
                logger.warning("%s", _first_of(lost))
            finally:
                index.close()
            self.role = "standby"

    async def _open_store(self) -> None:
        """Make the keys and the streams that are missing, unless their absence is damage."""
        bus, storage = self._bus, self._first.storage if self._first else None
        check = partial(damage.check_before_start, bus, self._keys_folder)
        await damage.refuse_if_damaged(bus, check)
        self._deps = Dependencies(
            self._app,
            Keys(self._keys_folder, bus.names.namespace),
            self._matchers,
            self._tiebreaker,
            self._fetcher,
            self._snapshot_every_events,
            self._disk,
        )
        await declare(bus, storage.replicas if storage else 1)

    async def _load(self, index: TaskIndex) -> tuple[State, Chain]:
        state, chain = await nearest_state(self._bus)
        self._check_keys(state)
        if index.chain.position < chain.position:
            logger.info("bringing the task index up to position %d", chain.position)
            await index.catch_up(self._bus)
        await catch_up(self._bus, state, chain, index)
        self._check_keys(state)
        return state, chain

    async def _await_vacancy(self, state: State, chain: Chain, index: TaskIndex) -> None:
        """Return when no leader answers. If NATS was slow too, it may be the cause: ask again."""
        clock = asyncio.get_running_loop().time
        while True:
            if await damage.is_led(self._bus):
                await self._stand_by(state, chain, index)
            silent_at = clock()
            check = partial(damage.deleted_streams, self._bus)
            await retry_forever(partial(damage.refuse_if_damaged, self._bus, check))
            await retry_forever(lambda: catch_up(self._bus, state, chain, index))
            if clock() - silent_at < _SILENCE_S:
                return

    async def _earliest_now(self) -> int:
        """Return our time or NATS's, whichever is earlier, so that no clock ends a wait early."""
        theirs = (await self._bus.info(self._bus.names.log_stream)).get("ts")  # not in NATS 2.9
        return min(now_ms(), to_ms(datetime.fromisoformat(theirs))) if theirs else now_ms()

    def _check_keys(self, state: State) -> None:
        if state.secret_check not in ("", self._deps.keys.secret_check):
            raise self._deps.keys.mismatch()

    def _on_leading(self, applied: Applied | None) -> None:
        self.role, self.applied, self._first = "leader", applied or self.applied, None
        self.ready.set()

    async def _stand_by(self, state: State, chain: Chain, index: TaskIndex) -> None:
        """Follow the log as a standby, and return when the leader has fallen silent."""
        self.role = "standby"
        logger.info("standing by")
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(catch_up(self._bus, state, chain, index, follow=True))
                group.create_task(self._get_ready(state))
                await self._await_silence()
                raise _TermOver
        except* _TermOver:
            pass

    async def _get_ready(self, state: State) -> None:
        """As a standby, have the leader apply the first file, and keep the matcher up to date."""
        while True:
            # A leader of an older version cannot read the request, so the file waits for the next.
            if self._first and not 0 < state.format < LOG_FORMAT:
                apply = partial(command, self._bus, "apply", self._first, Applied)
                self.applied, self._first = await retry_forever(apply), None
            self._check_keys(state)
            if state.registry.agents:
                await self._matchers.warm_up(state)
            self.ready.set()
            await asyncio.sleep(1)

    async def _await_silence(self) -> None:
        """Wait until the leader has disconnected, or has not answered for `_SILENCE_S`."""
        clock, absences = asyncio.get_running_loop().time, 0
        answered_at = clock()
        while absences < 2 and clock() - answered_at < _SILENCE_S:
            await asyncio.sleep(_PING_S)
            asked_at, answer = clock(), await damage.ping_leader(self._bus, _PING_TIMEOUT_S)
            absences = absences + 1 if answer is False else 0
            # Our own freeze, or that of NATS, says nothing about the leader.
            we_stalled = clock() - asked_at > 2 * _PING_TIMEOUT_S
            if answer or we_stalled or not self._bus.connection.is_connected:
                answered_at = clock()

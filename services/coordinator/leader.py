"""The leading coordinator's whole job: take inputs, step the state, append, run the effects."""

from collections.abc import Callable

from routebook.broker.bus import Bus
from routebook.routing.inputs import Input
from routebook.routing.machine import Machine
from routebook.routing.needs import Needs
from routebook.routing.state import State
from routebook.schemas.clock import monotonic_ms, now_ms
from routebook.schemas.events import Event
from routebook.services.coordinator.log_writer import Effect, LogWriter
from routebook.store.batches import Chain
from routebook.store.task_index import TaskIndex
from routebook.store.used_ids import UsedIds


class Leader:
    """The only writer of the log. Everything else in a coordinator makes inputs or is an effect.

    `state` includes events that are still being appended, so it is read only to make inputs.
    Whatever leaves the process is an effect, or first awaits `committed`.
    """

    effect_of: Callable[[Event], Effect | None]  # these two are set by `Term`
    ask_for: Callable[[str, Needs], None]

    def __init__(self, bus: Bus, state: State, chain: Chain, index: TaskIndex, now: int) -> None:
        """The ages of the open tasks are counted up to `now`."""
        self.bus, self.state, self.index = bus, state, index
        self.log = LogWriter(bus, chain)
        self.used_ids = UsedIds(state, index)
        self.machine = Machine(state, now, monotonic_ms(), self.used_ids)

    def submit(self, given: Input) -> list[Event]:
        """Step the state with one input, and queue its events for the next append."""
        events = self.machine.step(given, now_ms(), monotonic_ms())
        for event in events:
            self.log.queue(event, self.effect_of(event))
        for task_id, needs in self.machine.take_needs():
            self.ask_for(task_id, needs)  # the answer comes back as another input
        return events

    async def run(self) -> None:
        """Append what is queued, and then run its effects. Raises `Deposed`."""
        while True:
            batch = await self.log.next_batch()
            self.index.check()  # the events rest on the index's answers about used ids
            await self.log.append(batch)
            self.index.apply(batch.events, self.log.chain)
            self.used_ids.indexed(batch.events)
            for effect in batch.effects:
                effect(self.log.chain.position)

    async def committed(self) -> None:
        """Wait until every event so far is in the log."""
        await self.log.committed()

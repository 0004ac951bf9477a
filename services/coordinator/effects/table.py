"""What follows each committed event. Every effect is safe to repeat, so a new leader redoes any."""

import asyncio
import logging

from routebook.schemas import events
from routebook.services.coordinator.contents import Contents
from routebook.services.coordinator.control.archiver import Archiver
from routebook.services.coordinator.effects.assignments import AssignmentSender
from routebook.services.coordinator.effects.children import ChildSender
from routebook.services.coordinator.effects.erasure import Eraser
from routebook.services.coordinator.effects.publisher import DecisionPublisher
from routebook.services.coordinator.effects.result_writer import ResultWriter
from routebook.services.coordinator.effects.snapshots import Snapshots
from routebook.services.coordinator.inputs.admission import AdmissionControl
from routebook.services.coordinator.leader import Leader
from routebook.services.coordinator.log_writer import Effect
from routebook.store.keys import Keys

logger = logging.getLogger("routebook")


class Effects:
    """Maps events to effects. Make it before the first input, so that it finds unfinished work."""

    def __init__(
        self,
        leader: Leader,
        keys: Keys,
        contents: Contents,
        admission: AdmissionControl,
        snapshot_every_events: int,
        group: asyncio.TaskGroup,
    ) -> None:
        self._group = group
        self.assignments = AssignmentSender(leader, contents, group)
        self.decisions = DecisionPublisher(leader)
        self.results = ResultWriter(leader, contents)
        self.children = ChildSender(leader, keys, contents, admission)
        self.archiver = Archiver(leader, self.decisions)
        self.eraser = Eraser(leader, keys, self.decisions, self.archiver, group)
        self.snapshots = Snapshots(leader, snapshot_every_events)
        self.assignments.resume()

    def of(self, event: events.Event) -> Effect | None:
        """Return what must follow the event's commit."""
        match event:
            case events.Dispatched():
                return self.assignments.effect_of(event)
            case events.Received(request=None) | events.Closed():
                return self.results.write(event.task)
            case events.Received() | events.Finished():
                return None
            case events.Decided(choice=choice) if choice.ends_task:
                return _both(self.decisions.publish(event), self.results.write(event.task))
            case events.Decided(choice=choice) if choice.children:
                return _both(self.decisions.publish(event), self.children.send(event.task))
            case events.Decided():
                return self.decisions.publish(event)
            case events.DecisionMoved():
                return self.decisions.publish_moved(event)
            case events.Erased():
                return self.eraser.wipe(event)
            case events.Duplicated():
                return self.eraser.wipe_if_erased(event)
            case events.SnapshotTaken():
                return self.snapshots.taken_at
            case events.AgentWentDown(agent=agent, cause=str(cause)):
                return _both(
                    lambda _: logger.warning("agent %s is down: its calls fail (%s)", agent, cause),
                    self.assignments.effect_of(event),
                )
            case events.AgentWentDown(agent=agent):
                return lambda _: logger.warning("agent %s is down", agent)
            case events.AgentCameUp(agent=agent):
                return lambda _: logger.info("agent %s is back", agent)
            case _:
                return self.assignments.effect_of(event)

    def start(self) -> None:
        """Begin to carry out effects. Call it once this leader has committed an event."""
        for part in (self.assignments, self.decisions, self.results, self.children):
            self._group.create_task(part.run())
        self._group.create_task(self.archiver.resume())
        self.eraser.resume()

    async def wait_for_capacity(self) -> None:
        """Wait while too many effects are pending."""
        await self.decisions.wait_for_capacity()
        await self.results.wait_for_capacity()


def _both(first: Effect, second: Effect | None) -> Effect:
    def run(position: int) -> None:
        first(position)
        if second:
            second(position)

    return run

"""The history of the configuration, from the events that the task index keeps of it."""

from routebook.replay.history import Revision
from routebook.routing.differences import differences
from routebook.routing.fold import fold
from routebook.routing.state import State
from routebook.schemas.events import Revised
from routebook.store.pace import Pace
from routebook.store.task_index import TaskIndex


class Revisions:
    def __init__(self, index: TaskIndex) -> None:
        self._events = index.configuration()

    def numbers(self) -> list[int]:
        """Return the revisions' numbers, newest first."""
        found = (event.revision for _, event in self._events if isinstance(event, Revised))
        return sorted(found, reverse=True)

    async def describe(self, wanted: list[int]) -> list[Revision]:
        """Return those revisions with their changes, newest first."""
        state, pace, described = State(), Pace(), []
        for position, event in self._events:
            before = state.registry
            fold(state, event)
            if isinstance(event, Revised) and event.revision in wanted:
                known = state.registry.revision == event.revision
                changes = differences(before, state.registry) if known else []
                described.append(Revision.of(event, position, 0, changes))
            await pace.yield_if_due()
        return described[::-1]

"""Says whether a task id has been used, without holding every id in memory."""

from routebook.routing.state import State
from routebook.schemas.events import Adopted, Event, Received
from routebook.store.task_index import TaskIndex


class UsedIds:
    """The used ids: the committed ones in the index, and the rest in `state.used`."""

    def __init__(self, state: State, index: TaskIndex) -> None:
        self._state, self._index = state, index
        self._last_free: object = None  # each arrival is asked about twice

    def __contains__(self, task_id: object) -> bool:
        if task_id in self._state.used or task_id in self._state.tasks:
            return True
        if task_id != self._last_free and str(task_id) in self._index:
            return True
        self._last_free = task_id
        return False

    def indexed(self, events: list[Event]) -> None:
        """Drop from memory the ids that the index now has."""
        self._last_free = None
        for event in events:
            if type(event) is Received or type(event) is Adopted:
                self._state.used.pop(event.task, None)

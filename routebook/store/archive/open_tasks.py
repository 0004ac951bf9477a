"""Follows which tasks stay in NATS if the log is archived up to a given event."""

from collections import defaultdict
from collections.abc import Iterator

from routebook.routing.state import State
from routebook.schemas.events import Adopted, Duplicated, Event, Finished, Received


class OpenTasks:
    """The events of the open tasks, and of their finished children.

    A child stays in NATS while its parent is open, since the parent's Result is made from it.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self._events: dict[str, list[Event]] = defaultdict(list)
        self._children: dict[str, list[str]] = defaultdict(list)

    def __iter__(self) -> Iterator[Event]:
        return (event for events in self._events.values() for event in events)

    def keep(self, event: Event) -> bool:
        """Keep the event if it is of a task that stays. A duplicate never stays."""
        task_id = getattr(event, "task", "")
        if isinstance(event, Received):
            if event.parent:
                self._children[event.parent].append(task_id)
        elif task_id not in self._events or isinstance(event, Duplicated):
            return False
        self._events[task_id].append(event)
        return True

    def end(self, event: Finished | Adopted) -> dict[str, list[Event]]:
        """Remove and return the tasks that can leave NATS with this event, folded or not."""
        arrival = self._events.get(event.task, [None])[0]
        if isinstance(arrival, Received) and arrival.parent in self._state.tasks:
            return {}
        ended, pending = {}, [event.task]
        while pending:
            task_id = pending.pop()
            ended[task_id] = self._events.pop(task_id, [])
            for child in self._children.pop(task_id, ()):
                if child in self._events and child not in self._state.tasks:
                    pending.append(child)
        return ended

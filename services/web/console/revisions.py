"""The history of the configuration, from events that are met in any order."""

from operator import itemgetter
from typing import get_args

from routebook.replay.history import Revision
from routebook.routing.differences import differences
from routebook.routing.fold import fold
from routebook.routing.state import State
from routebook.schemas.events import Change, Event, LeaderChanged, Revised
from routebook.services.web.console.pace import Pace


class Revisions:
    EVENTS = frozenset((*get_args(Change), Revised, LeaderChanged))

    def __init__(self) -> None:
        self._events: list[tuple[int, Event]] = []  # each with its position

    def take(self, position: int, event: Event) -> None:
        self._events.append((position, event))

    def numbers(self) -> list[int]:
        """Newest first."""
        found = (event.revision for _, event in self._events if isinstance(event, Revised))
        return sorted(found, reverse=True)

    async def describe(self, wanted: list[int]) -> list[Revision]:
        """Newest first. Until the first revision has been met, their changes cannot be told."""
        state, pace, described = State(), Pace(), []
        for position, event in sorted(self._events, key=itemgetter(0)):
            before = state.registry
            fold(state, event)
            if isinstance(event, Revised) and event.revision in wanted:
                known = state.registry.revision == event.revision
                changes = differences(before, state.registry) if known else []
                described.append(Revision.of(event, position, 0, changes))
            await pace.breathe()
        return described[::-1]

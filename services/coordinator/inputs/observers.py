"""Gets the observations that `decide` needs. A slow one holds up only its own task."""

import asyncio
import time
from contextlib import suppress

from routebook.client.llm.tiebreaker import LlmTiebreaker
from routebook.routing.compiled import compile_request
from routebook.routing.decide import Needs, NeedsMatch
from routebook.routing.inputs import Observation, Unanswerable
from routebook.routing.queues import FairQueue
from routebook.schemas.errors import Unreachable
from routebook.schemas.messages import Task
from routebook.schemas.tasks import text_of
from routebook.services.coordinator.contents import Contents
from routebook.services.coordinator.inputs.consultations import Consultations
from routebook.services.coordinator.inputs.matchers import Matchers, Unmatched
from routebook.services.coordinator.leader import Leader
from routebook.store.keys import Keys

_MATCH_BATCH = 64
_MATCH_BACKLOG = 2048
_LOOK_AHEAD_S = 0.25
_PAUSE_PER_LOOKUP_S = 0.002  # so that looking ahead stays cheap with many producers


class Observers:
    def __init__(
        self,
        leader: Leader,
        keys: Keys,
        contents: Contents,
        matchers: Matchers,
        tiebreaker: LlmTiebreaker,
        group: asyncio.TaskGroup,
    ) -> None:
        self._leader, self._state = leader, leader.state
        self._contents, self._matchers = contents, matchers
        self._consultations = Consultations(leader, keys, self._task, tiebreaker, group)
        self._unmatched = FairQueue()
        self._held: list[str] = []  # tasks that wait for a model or a card to be read
        self._group = group
        self._has_work = asyncio.Event()
        self._batch_matched = asyncio.Event()
        self._hurry_to = 0  # a sequence in the task stream
        self._look_at = 0.0

    def ask_for(self, task_id: str, needs: Needs) -> None:
        route = self._state.tasks[task_id].request.route
        if isinstance(needs, NeedsMatch):
            self._unmatched.add(route, task_id)
            self._has_work.set()
        else:
            self._consultations.ask(task_id, route, needs)

    async def wait_for_capacity(self) -> None:
        """Wait while the matcher is behind, unless an unread task is of a route with no backlog."""
        while len(self._unmatched) > _MATCH_BACKLOG and self._state.tasks_read >= self._hurry_to:
            self._batch_matched.clear()
            if time.monotonic() > self._look_at:
                lookups = 0
                with suppress(Unreachable):
                    lookups = await self._look_ahead()
                self._look_at = time.monotonic() + max(_LOOK_AHEAD_S, lookups * _PAUSE_PER_LOOKUP_S)
            else:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._batch_matched.wait(), _LOOK_AHEAD_S)

    async def _look_ahead(self) -> int:
        """Find the next unread task of each route, or producer, that has none in the backlog.

        Return the number of look-ups. They are made together, since each reply may have to wait
        for a batch to be matched.
        """
        bus, names, state = self._leader.bus, self._leader.bus.names, self._state
        query = {"subjects_filter": f"{names.namespace}.*.*.*.*"}  # those that name their sender
        named = (await bus.api(f"STREAM.INFO.{names.task_stream}", query))["state"].get("subjects")
        routes = state.registry.routes
        splitting = (names.children(name) for name, route in routes.items() if route.split)
        subjects = filter(self._is_quiet, (*map(names.tasks, routes), *splitting, *(named or ())))
        after = state.tasks_read + 1
        found = await asyncio.gather(*(bus.get(names.task_stream, after, s) for s in subjects))
        self._hurry_to = max((each.sequence for each in found if each), default=0)
        return len(found)

    def _is_quiet(self, subject: str) -> bool:
        """Whether the subject's route and producer have no task in the backlog."""
        names = self._leader.bus.names
        route, (_, sender) = names.route_of(subject), names.split_sender(subject)
        producer = sender.name if sender and sender.is_producer else None
        is_known = route in self._state.registry.routes
        return is_known and not self._unmatched.has_route(route, producer)

    async def run(self) -> None:
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            while self._unmatched:
                count = min(len(self._unmatched), _MATCH_BATCH)
                await self._match([self._unmatched.pop() for _ in range(count)])
                self._batch_matched.set()
                await asyncio.sleep(0)

    async def _match(self, task_ids: list[str]) -> None:
        registry = self._state.registry  # if it changes from here on, the tasks are matched again
        await self._matchers.prepare(self._state)
        found, texts, allowed = [], [], []
        for task_id, task in (await self._tasks(task_ids)).items():
            if open_task := self._state.tasks.get(task_id):
                compiled = compile_request(registry, open_task.request, open_task.declined)
                found.append(task_id)
                texts.append(text_of(task))
                allowed.append(compiled.pool.allowed if compiled else None)
        for task_id, match in zip(found, await self._matchers.match(texts, allowed), strict=True):
            if match is Unmatched.FAILED:
                self._leader.submit(Unanswerable(task_id, "matcher_failed"))
            elif match is Unmatched.LATER:
                if not self._held:
                    self._group.create_task(self._release_held())
                self._held.append(task_id)
            else:
                self._leader.submit(Observation(task_id, match, registry.revision))

    async def _release_held(self) -> None:
        await self._matchers.changed()
        held, self._held = self._held, []
        for task_id in held:
            if task := self._state.tasks.get(task_id):
                self._unmatched.add(task.request.route, task_id)
        self._has_work.set()

    async def _task(self, task_id: str) -> Task | None:
        return (await self._tasks([task_id])).get(task_id)

    async def _tasks(self, task_ids: list[str]) -> dict[str, Task]:
        """Return the content of those that still need a decision, and report any that is lost."""
        wanted = {
            task_id: open_task.sequence
            for task_id in task_ids
            if (open_task := self._state.tasks.get(task_id)) and not open_task.closed
        }
        found = {}
        for task_id, task in zip(
            wanted, await self._contents.tasks([*wanted.values()]), strict=True
        ):
            if task is None:
                self._leader.submit(Unanswerable(task_id, "content_lost"))
            else:
                found[task_id] = task
        return found

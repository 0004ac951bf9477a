"""Fetches what `decide` asks for. A slow answer holds up only its own task."""

import asyncio
from collections import deque

from msgspec.structs import replace

from routebook.log.keys import Keys
from routebook.log.results import store_note
from routebook.routing.decide import Want, WantAdvice, WantMatch, WantVerdict
from routebook.routing.inputs import ContentLost, Observation
from routebook.schemas.choices import Advice, Note, Verdict
from routebook.schemas.messages import Task
from routebook.schemas.rules import Route
from routebook.schemas.tasks import text_of
from routebook.services.coordinator.contents import Contents
from routebook.services.coordinator.ledger import Ledger
from routebook.services.coordinator.matchers import Matchers
from routebook.services.coordinator.strategies import Strategies
from routebook.services.coordinator.tiebreaker import Judge

_MATCH_BATCH = 64
_MATCH_BACKLOG = 2048


class Observers:
    def __init__(
        self,
        ledger: Ledger,
        keys: Keys,
        contents: Contents,
        matchers: Matchers,
        judge: Judge,
        group: asyncio.TaskGroup,
    ) -> None:
        self._ledger, self._keys, self._contents = ledger, keys, contents
        self._matchers, self._judge, self._group = matchers, judge, group
        self._strategies = Strategies(ledger.bus)
        self._unmatched: deque[tuple[str, WantMatch, int]] = deque()
        self._has_work = asyncio.Event()
        self._has_room = asyncio.Event()

    def want(self, task_id: str, want: Want) -> None:
        if isinstance(want, WantMatch):
            self._unmatched.append((task_id, want, self._ledger.state.registry.revision))
            self._has_work.set()
        else:
            self._group.create_task(self._ask(task_id, want))

    async def room(self) -> None:
        while len(self._unmatched) > _MATCH_BACKLOG:
            self._has_room.clear()
            await self._has_room.wait()

    async def run(self) -> None:
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            while self._unmatched:
                count = min(len(self._unmatched), _MATCH_BATCH)
                await self._match([self._unmatched.popleft() for _ in range(count)])
                self._has_room.set()

    async def _match(self, wanted: list[tuple[str, WantMatch, int]]) -> None:
        await self._matchers.prepare(self._ledger.state)
        found = [(*entry, task) for entry in wanted if (task := await self._task(entry[0]))]
        matches = await self._matchers.match(
            [text_of(task) for *_, task in found], [want.allowed for _, want, _, _ in found]
        )
        for (task_id, _, revision, _), match in zip(found, matches, strict=True):
            self._ledger.submit(Observation(task_id, match, revision))

    async def _ask(self, task_id: str, want: WantVerdict | WantAdvice) -> None:
        bus, state = self._ledger.bus, self._ledger.state
        task = await self._task(task_id)
        if task is None or task_id not in state.tasks:
            return
        registry, name = state.registry, state.tasks[task_id].request.route
        route = registry.routes.get(name) or Route(name)
        answer: Verdict | Advice
        if isinstance(want, WantVerdict):
            answer, words = await self._judge.ask(want, task, route, registry)
        else:
            answer, words = await self._strategies.consult(want, task_id, task, route, registry)
        # Stored before the log names them, so that a later leader can still publish the Decision.
        if words and task_id in state.tasks:
            data = words.encode(errors="replace")
            sequence = await store_note(bus, task_id, "words", data)
            answer = replace(answer, note=Note(sequence, self._keys.digest(task_id, data)))
        self._ledger.submit(Observation(task_id, answer, registry.revision))

    async def _task(self, task_id: str) -> Task | None:
        open_task = self._ledger.state.tasks.get(task_id)
        if open_task is None or open_task.closed:
            return None
        task = await self._contents.task(open_task.sequence)
        if task is None:
            self._ledger.submit(ContentLost(task_id))
        return task

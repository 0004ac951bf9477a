"""The leader's part in examples: it imports, lists and forgets them, and keeps their stream."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import partial

from routebook.broker.bus import retry_forever
from routebook.routing.examples import SetKey, TaskLabel, configured_keys, keys_in_use
from routebook.schemas import control, limits
from routebook.schemas.agents import Agent
from routebook.schemas.clock import now_ms
from routebook.schemas.errors import InvalidInput, NotFound, Refused, did_you_mean
from routebook.schemas.events import ExamplesForgotten, ExamplesImported
from routebook.schemas.examples import ExampleSet, rows_in_force
from routebook.services.coordinator.inputs.matchers import Matchers
from routebook.services.coordinator.leader import Leader
from routebook.store.examples import place_of, put_set, put_vectors, stored_places, wipe_set

_UPKEEP_S = 1.0
_REFIT_WAIT_S = 10.0
_VECTORS_PER_MESSAGE = 256
_TASKS_PER_EVENT = 1_000
_CONFIGURED = "configuration"
_BUILT_IN_SOURCES = (_CONFIGURED, "feedback", "reviewer", "llm")

logger = logging.getLogger("routebook")


class Learning:
    def __init__(self, leader: Leader, matchers: Matchers) -> None:
        self._leader, self._bus, self._state = leader, leader.bus, leader.state
        self._matchers, self._cache = matchers, matchers.examples
        self._stored: set[str] | None = None  # the places in the stream, once they are listed
        self._writing = asyncio.Lock()  # so that a set is not wiped before the log names it
        self._editing = asyncio.Lock()
        self._swept_at: object = None

    @property
    def version(self) -> tuple[int, int]:
        """Changes with every revision, and whenever a person adds or removes an example."""
        return self._state.registry.revision, self._state.examples.changes_by_people

    async def run(self) -> None:
        """Store new texts and vectors, and overwrite those that are no longer examples."""
        expired: int | None = self._state.examples.expired
        while True:
            await self._wipe_unused()
            await self._store_pending()
            if expired is not None and self._state.examples.expired > expired:
                logger.warning(
                    "content_retention has begun to erase tasks that were examples; "
                    "`routebook learn FILE` imports examples that stay"
                )
                expired = None
            await asyncio.sleep(_UPKEEP_S)

    async def settled(self) -> None:
        """Overwrite what was just removed, and give the matcher some time to follow."""
        await self._wipe_unused()
        await self._matchers.caught_up(self._state, _REFIT_WAIT_S)

    async def store_texts(self) -> None:
        """Copy the text of each example from its task, which is about to leave NATS."""
        await self._cache.load(self._state)
        for key, cached in list(self._cache.sets.items()):
            async with self._writing:
                if not cached.is_stored and self._is_in_use(key):
                    (await self._places()).add(place_of(key))
                    await retry_forever(partial(put_set, self._bus, key, cached.examples))
                    cached.is_stored = True

    async def upgrade(self) -> None:
        """Move configured examples that a log of format 1 holds as text into the stream."""
        if agents := tuple(a for a in self._state.registry.agents.values() if a.examples):
            async with self.storing(agents):
                message = "moved the agents' examples out of the log"
                self._leader.submit(control.Apply(agents, by="routebook", message=message))

    @asynccontextmanager
    async def storing(self, agents: Iterable[Agent]) -> AsyncIterator[None]:
        """Store the agents' configured examples, for a block that logs their revision."""
        async with self._writing:
            for examples in {ExampleSet(agent.examples) for agent in agents if agent.examples}:
                await self._put(examples)
            yield

    async def learn(self, request: control.Learn) -> control.Learned:
        rows = self._checked(request)
        async with self._editing:
            await self._cache.load(self._state)
            imports, earlier = self._state.examples.imports, self._imported_sets()
            known = rows_in_force(stored for _, stored in earlier)
            own = rows_in_force(stored for each, stored in earlier if each.source == request.source)
            added = len(dict(rows).items() - known)
            # A row that another source has is stored again, so that either can be forgotten.
            new = ExampleSet.of_new(rows, known & own) if added else None
            total = sum(each.count for each in imports) + (len(new.texts) if new else 0)
            if new and (total > limits.IMPORTED_EXAMPLES or len(imports) >= limits.IMPORTS):
                raise Refused(
                    f"that would be {total:,} examples in {len(imports) + 1:,} imports, and the "
                    f"limits are {limits.IMPORTED_EXAMPLES:,} and {limits.IMPORTS:,}; "
                    "drop some with `routebook learn --forget`"
                )
            if new:
                await self._import(request.source, new, request.by)
        self._matchers.follow(self._state)
        return control.Learned(request.source, added, len(rows) - added)

    async def forget(self, request: control.Forget) -> control.Forgotten:
        _check_author(request.by)
        texts = {text.strip()[: limits.EXAMPLE_CHARS] for text in request.texts}
        async with self._editing:
            await self._cache.load(self._state)
            self._check_source(request.source, may_be_unknown=bool(texts))
            removed = await self._forget_imported(request.source, texts, request.by)
            tasks = [
                task_id
                for task_id, label in self._state.examples.labels()
                if _source_of(label) == request.source or self._has_text(task_id, texts)
            ]
            for start in range(0, len(tasks), _TASKS_PER_EVENT):
                some = tuple(tasks[start : start + _TASKS_PER_EVENT])
                self._leader.submit(ExamplesForgotten(now_ms(), tasks=some, by=request.by))
        return control.Forgotten(removed + len(tasks))

    async def listing(self, _: control.Command) -> control.ExampleStatus:
        state, cache = self._state, self._cache
        self._matchers.follow(state)
        await cache.load(state)
        counts, lost = Counter[str](), Counter[str]()
        for key in configured_keys(state.registry):
            stored = cache.read(key)
            counts[_CONFIGURED] += len(stored.texts) if stored else 0
            lost[_CONFIGURED] += stored is None
        for each in state.examples.imports:
            is_lost = SetKey("set", each.digest) in cache.lost
            (lost if is_lost else counts)[each.source] += each.count
        for task_id, label in state.examples.labels():
            (lost if SetKey("task", task_id) in cache.lost else counts)[_source_of(label)] += 1
        imports = Counter(each.source for each in state.examples.imports)
        return control.ExampleStatus(
            [control.ExampleSource(n, counts[n], lost[n], imports[n]) for n in counts | lost],
            expired=state.examples.expired,
            learning=self._matchers.is_learning,
            unread=self._matchers.unread,
            problem=self._matchers.problem,
        )

    def _checked(self, request: control.Learn) -> list[tuple[str, str | None]]:
        _check_author(request.by)
        source, agents = request.source, self._state.registry.agents
        if source in _BUILT_IN_SOURCES or not 0 < len(source) <= limits.LABEL_CHARS:
            raise InvalidInput(f"{source[: limits.NAME_CHARS]!r} cannot name an import")
        for number, (text, agent) in enumerate(request.rows, 1):
            if not text.strip():
                raise InvalidInput(f"row {number}: its text is empty")
            if agent is not None and agent not in agents:
                raise NotFound(f"row {number}: no agent is named {agent[: limits.NAME_CHARS]!r}")
        return [(text.strip()[: limits.EXAMPLE_CHARS], agent) for text, agent in request.rows]

    def _check_source(self, source: str | None, may_be_unknown: bool) -> None:
        if source == _CONFIGURED:
            raise InvalidInput("configured examples are removed by applying a file without them")
        known = {*_BUILT_IN_SOURCES, *(each.source for each in self._state.examples.imports)}
        if source not in known and not may_be_unknown:
            name = (source or "")[: limits.NAME_CHARS]
            fix = did_you_mean(name, known) or "`routebook learn --list` lists the sources"
            raise NotFound(f"no examples came from {name!r}; {fix}")

    def _imported_sets(self) -> list[tuple[ExamplesImported, ExampleSet]]:
        imports = self._state.examples.imports
        found = ((each, self._cache.read(SetKey("set", each.digest))) for each in imports)
        return [(each, stored) for each, stored in found if stored]

    def _has_text(self, task_id: str, texts: set[str]) -> bool:
        stored = self._cache.read(SetKey("task", task_id))
        if stored is None:
            return False
        # A file's rows are read with LF line ends, so they may be cut at a later character.
        kept = stored.texts[0]
        spellings = kept.strip(), kept.replace("\r\n", "\n").strip()
        if len(kept) < limits.EXAMPLE_CHARS:
            return not texts.isdisjoint(spellings)
        return any(text.startswith(spellings) for text in texts)

    async def _forget_imported(self, source: str | None, texts: set[str], by: str) -> int:
        imports = self._state.examples.imports
        before = sum(each.count for each in imports)
        whole = [each.digest for each in imports if each.source == source]
        for each, stored in self._imported_sets():
            if each.source == source or texts.isdisjoint(stored.texts):
                continue
            if kept := ExampleSet.of_new(row for row in stored.rows() if row[0] not in texts):
                await self._import(each.source, kept, by, replaces=each.digest)
            else:
                whole.append(each.digest)
        if whole:
            self._leader.submit(ExamplesForgotten(now_ms(), imports=tuple(whole), by=by))
        return before - sum(each.count for each in self._state.examples.imports)

    async def _import(
        self, source: str, examples: ExampleSet, by: str, replaces: str | None = None
    ) -> None:
        """Store an import and log it as one event, so that an interrupted import adds no row."""
        async with self._writing:
            digest, count = await self._put(examples), len(examples.texts)
            self._leader.submit(ExamplesImported(now_ms(), source, digest, count, by, replaces))

    async def _put(self, examples: ExampleSet) -> str:
        key, stored = SetKey("set", examples.digest()), await self._places()
        if place_of(key) not in stored or key not in self._cache.sets:
            stored.add(place_of(key))
            await put_set(self._bus, key, examples)
            if key in self._cache.lost:
                self._matchers.start_over()
            self._cache.add(key, examples)
        return key.name

    async def _places(self) -> set[str]:
        if self._stored is None:
            self._stored = await retry_forever(partial(stored_places, self._bus))
        return self._stored

    async def _store_pending(self) -> None:
        cache = self._cache
        while cache.unstored:
            async with self._writing:
                key, stored = cache.unstored.pop(), await self._places()
                if not (cached := cache.sets.get(key)) or not self._is_in_use(key):
                    continue
                stored.add(place_of(key))
                if not cached.is_stored:
                    await retry_forever(partial(put_set, self._bus, key, cached.examples))
                    cached.is_stored = True
                waiting, texts = cached.unstored_vectors, cached.examples.texts
                some = [waiting.pop() for _ in range(min(len(waiting), _VECTORS_PER_MESSAGE))]
                vectors = {i: each for i in some if (each := cache.vectors.get(texts[i]))}
                if vectors:
                    await retry_forever(partial(put_vectors, self._bus, key, vectors))
                if waiting:
                    cache.unstored.add(key)

    def _is_in_use(self, key: SetKey) -> bool:
        index = self._state.examples
        if key.kind == "task":
            return any(key.name in labels for labels in (index.by_people, *index.by_llm.values()))
        imported = any(each.digest == key.name for each in index.imports)
        return imported or key in configured_keys(self._state.registry)

    async def _wipe_unused(self) -> None:
        async with self._writing:
            state, stored = self._state, await self._places()
            if self._swept_at == (now := (state.registry.revision, state.examples.changes)):
                return
            in_use = keys_in_use(state.registry, state.examples)
            if unused := stored - set(map(place_of, in_use)):
                # This also waits until the removal is in the log.
                await retry_forever(self._leader.log.confirm_leading)
            for place in unused:
                await retry_forever(partial(wipe_set, self._bus, place))
                stored.discard(place)
            self._swept_at = now


def _check_author(by: str) -> None:
    if len(by) > limits.LABEL_CHARS:
        raise InvalidInput(f"`by` may have {limits.LABEL_CHARS} characters")


def _source_of(label: TaskLabel) -> str:
    return "llm" if label.labeller == "sample" else label.labeller

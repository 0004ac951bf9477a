"""The texts and vectors of the examples in use, held in memory for the next fit."""

import asyncio
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from routebook.broker.bus import Bus, retry_forever
from routebook.routing.examples import SetKey, keys_in_use
from routebook.routing.state import State
from routebook.schemas.examples import ExampleSet
from routebook.schemas.limits import EXAMPLE_CHARS
from routebook.schemas.tasks import text_of
from routebook.services.coordinator.contents import Contents
from routebook.store.examples import Vectors, read_sets


@dataclass
class CachedSet:
    examples: ExampleSet
    is_stored: bool = True
    unstored_vectors: set[int] = field(default_factory=set)  # indexes of texts


class ExampleCache:
    """The cache. A standby fills it too, but only the leader writes to the example stream."""

    def __init__(self, bus: Bus) -> None:
        self._bus, self._tasks = bus, Contents(bus)
        self.sets: dict[SetKey, CachedSet] = {}
        self.vectors: dict[str, Vectors] = {}  # by text
        self.lost: set[SetKey] = set()  # in use, but not in the stream
        self.unstored: set[SetKey] = set()
        self._loading = asyncio.Lock()

    def read(self, key: SetKey) -> ExampleSet | None:
        cached = self.sets.get(key)
        return cached.examples if cached else None

    def add(self, key: SetKey, examples: ExampleSet, stored: Collection[int] = ()) -> CachedSet:
        """Cache a set. `stored` holds the indexes of the texts whose vectors the stream has."""
        texts = enumerate(examples.texts)
        shared = {index for index, text in texts if text in self.vectors and index not in stored}
        self.sets[key] = CachedSet(examples, unstored_vectors=shared)
        self.lost.discard(key)
        if shared:
            self.unstored.add(key)
        return self.sets[key]

    def holders_of(self, texts: Collection[str]) -> dict[str, list[tuple[SetKey, int]]]:
        """Return for each text the sets that have it, with its index in each."""
        holders = defaultdict(list)
        for key, cached in self.sets.items() if texts else ():
            for index, text in enumerate(cached.examples.texts):
                if text in texts:
                    holders[text].append((key, index))
        return holders

    def add_vectors(self, text: str, vectors: Vectors, holders: list[tuple[SetKey, int]]) -> None:
        for key, index in holders:
            if cached := self.sets.get(key):  # else it was removed meanwhile
                self.vectors[text] = vectors
                cached.unstored_vectors.add(index)
                self.unstored.add(key)

    async def load(self, state: State, only: Collection[SetKey] | None = None) -> None:
        """Read the sets that the state uses, or `only` those, and drop the unused."""
        if only is not None and all(key in self.sets for key in only):
            return
        async with self._loading:
            in_use = keys_in_use(state.registry, state.examples)
            missing = set(in_use if only is None else only) - self.sets.keys() - self.lost
            found = await retry_forever(lambda: read_sets(self._bus, missing))
            for key, (examples, vectors) in found.items():
                self.add(key, examples, vectors)
                texts = enumerate(examples.texts)
                self.vectors |= {text: vectors[index] for index, text in texts if index in vectors}
            for key in missing - found.keys():
                if key.kind == "task" and (task := await self._tasks.task(in_use[key])):
                    self.add(key, ExampleSet((text_of(task)[:EXAMPLE_CHARS],))).is_stored = False
                    self.unstored.add(key)
                else:
                    self.lost.add(key)
            self._keep_only(keys_in_use(state.registry, state.examples))

    def _keep_only(self, in_use: Collection[SetKey]) -> None:
        self.lost = {key for key in self.lost if key in in_use}
        if any(key not in in_use for key in self.sets):
            self.sets = {key: cached for key, cached in self.sets.items() if key in in_use}
            texts = {text for cached in self.sets.values() for text in cached.examples.texts}
            self.vectors = {text: each for text, each in self.vectors.items() if text in texts}

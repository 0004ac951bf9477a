"""Reads past tasks' content, and rebuilds the matcher of that time to match them again."""

import asyncio
from typing import TYPE_CHECKING

from routebook.replay.sources import Source
from routebook.routing.examples import SetKey, keys_in_use, matcher_inputs
from routebook.routing.state import State
from routebook.schemas.choices import Match
from routebook.schemas.examples import ExampleSet
from routebook.schemas.limits import EXAMPLE_CHARS
from routebook.schemas.messages import Task
from routebook.schemas.rules import Matching
from routebook.schemas.tasks import InvalidTask, parse_task, text_of
from routebook.store.examples import Vectors

if TYPE_CHECKING:
    from routebook.matching.matcher import Matcher
    from routebook.matching.models import Models

# The coordinator learned the LLM's choices in batches too, and the log does not say when.
_LLM_CHOICES_PER_FIT = 250


class Texts:
    """Reads past tasks, and matches them as the matcher of a given state would."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.unavailable: dict[Matching, str] = {}  # a model's setting: why it cannot be loaded
        self.lacks_examples = False  # an import or an agent's examples are erased, or not exported
        self._models: dict[Matching, Models] = {}
        self._sets: dict[SetKey, ExampleSet | None] = {}
        self._vectors: dict[str, Vectors] = {}
        self._built_for: object = None
        self._matcher: Matcher | None = None

    async def task(self, sequence: int) -> Task | None:
        data = await self._source.message("task", sequence)
        try:
            return parse_task(data) if data else None
        except InvalidTask:
            return None

    async def match(
        self, task: Task, allowed: frozenset[str] | None, state: State, model: str | None = None
    ) -> Match | None:
        """Match a task. Return None if examples, or the model (the configured one), are missing."""
        setting = Matching(model) if model else state.registry.settings.matcher
        text, index = text_of(task), state.examples
        batch = index.changes_by_people, index.changes // _LLM_CHOICES_PER_FIT
        if self._built_for != (setting, state.registry, batch):
            self._built_for = setting, state.registry, batch
            self._matcher = await self._build(setting, state)
        if self._matcher is None:
            return None
        [match] = self._matcher.match_many([text], [allowed])
        if self._matcher.needs_multilingual and await self._load(setting, multilingual=True):
            self._matcher = await self._build(setting, state)
            return await self.match(task, allowed, state, model)
        return match

    async def _build(self, setting: Matching, state: State) -> "Matcher | None":
        from routebook.matching.examples import Example, select_examples
        from routebook.matching.matcher import Matcher

        await self._read_sets(state)
        if setting not in self._models:
            await self._load(setting)
        if self.lacks_examples or not (models := self._models.get(setting)):
            return None
        agents, rows = matcher_inputs(state.registry, state.examples, self._sets.get)

        def build() -> Matcher:
            every = (Example(*row, self._vectors.get(row[0], {})) for row in rows)
            examples = models.with_vectors(select_examples(every, state.registry.names))
            self._vectors |= {each.text: dict(each.vectors) for each in examples}
            return Matcher(agents, models, examples)

        return await asyncio.to_thread(build)

    async def _load(self, setting: Matching, multilingual: bool = False) -> bool:
        """Return whether a model was added."""
        from routebook.matching.models import ModelUnavailable, load_models

        if setting in self.unavailable or (multilingual and not self._models[setting].pending):
            return False
        try:
            self._models[setting] = await asyncio.to_thread(
                self._models[setting].with_multilingual
                if multilingual
                else lambda: load_models(setting)
            )
        except ModelUnavailable as error:
            self.unavailable[setting] = str(error)
        return setting not in self.unavailable

    async def _read_sets(self, state: State) -> None:
        """Read the examples in use.

        An erased task is skipped; a missing set sets `lacks_examples`.
        """
        for agent in state.registry.agents.values():
            if agent.examples and agent.examples_digest:  # of a file that is being tried
                self._sets[SetKey("set", agent.examples_digest)] = ExampleSet(agent.examples)
        in_use = keys_in_use(state.registry, state.examples)
        missing = in_use.keys() - self._sets.keys()
        for key, (examples, vectors) in (await self._source.example_sets(missing)).items():
            self._sets[key] = examples
            texts = enumerate(examples.texts)
            self._vectors |= {text: vectors[at] for at, text in texts if at in vectors}
        for key in missing - self._sets.keys():
            task = await self.task(in_use[key]) if key.kind == "task" else None
            self._sets[key] = ExampleSet((text_of(task)[:EXAMPLE_CHARS],)) if task else None
        self.lacks_examples = any(key.kind == "set" and not self._sets[key] for key in in_use)

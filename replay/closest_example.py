"""Finds which of an agent's examples is most like a task's text, to show beside a decision.

The log does not say which example weighed most, so this compares the words afresh. An example is
content: it is read from where it is stored, and one that was erased since is not found.
"""

import asyncio
import math
from itertools import islice

from msgspec import Struct

from routebook.matching.text import is_content, stem_of, words_of
from routebook.replay.sources import LiveLog, Source
from routebook.routing.examples import SetKey
from routebook.routing.state import State
from routebook.schemas.examples import ExampleSet
from routebook.schemas.limits import EXAMPLE_CHARS
from routebook.schemas.tasks import InvalidTask, parse_task, text_of
from routebook.store.examples import read_texts

_LEAST_LIKENESS = 0.3
_LATEST_TASKS, _LATEST_IMPORTS, _LATEST_ROWS = 50, 10, 2_000
_LABELLERS = {
    "feedback": "taught by feedback",
    "reviewer": "taught by a reviewer",
    "llm": "learned from the LLM",
    "sample": "learned from the LLM",
}


class ClosestExample(Struct, frozen=True):
    agent: str
    text: str
    origin: str  # such as "imported from tickets.csv"
    task_id: str | None = None  # where the example is an earlier task


class AgentExamples:
    """Where an agent's examples are, as of one moment."""

    def __init__(self, state: State, name: str) -> None:
        agent, self._name = state.registry.agents[name], name
        self._in_registry = [
            *(
                ClosestExample(name, text, f'of the skill "{skill.name or skill.id}"')
                for skill in agent.all_skills
                for text in skill.examples
            ),
            *(ClosestExample(name, text, "from the configuration") for text in agent.examples),
        ]
        imports = state.examples.imports[-_LATEST_IMPORTS:]
        self._sets = {each.digest: f"imported from {each.source}" for each in imports}
        if agent.examples_digest:
            self._sets[agent.examples_digest] = "from the configuration"
        labels = reversed(list(state.examples.labels()))
        own = ((task_id, label) for task_id, label in labels if label.agent == name)
        self._tasks = dict(islice(own, _LATEST_TASKS))

    async def closest(self, source: Source, text: str) -> ClosestExample | None:
        """Return the example that shares the most words with the text, if it shares enough."""
        stems = _stems(text)

        def likeness(example: ClosestExample) -> float:
            own = _stems(example.text)
            return len(own & stems) / math.sqrt(len(own) * len(stems) or 1)

        examples = [*await self._of_tasks(source), *self._in_registry, *await self._of_sets(source)]
        best = max(examples, key=likeness, default=None)
        return best if best and likeness(best) >= _LEAST_LIKENESS else None

    async def _of_sets(self, source: Source) -> list[ClosestExample]:
        found = []
        for key, stored in (await _read(source, [SetKey("set", d) for d in self._sets])).items():
            texts = stored.texts
            if stored.agents:
                texts = tuple(text for text, agent in stored.rows() if agent == self._name)
            found += [ClosestExample(self._name, text, self._sets[key.name]) for text in texts]
        return found[-_LATEST_ROWS:]

    async def _of_tasks(self, source: Source) -> list[ClosestExample]:
        reads = (source.message("task", label.sequence) for label in self._tasks.values())
        messages, found = await asyncio.gather(*reads), []
        for (task_id, label), data in zip(self._tasks.items(), messages, strict=True):
            try:
                text = text_of(parse_task(data or b""))[:EXAMPLE_CHARS]
            except InvalidTask:
                continue
            found.append(ClosestExample(self._name, text, _LABELLERS[label.labeller], task_id))
        return found


async def _read(source: Source, keys: list[SetKey]) -> dict[SetKey, ExampleSet]:
    if isinstance(source, LiveLog):  # without the vectors, which are far larger
        return {key: found for key in keys if (found := await read_texts(source.bus, key))}
    stored = await source.example_sets(keys)
    return {key: stored[key][0] for key in keys if key in stored}


def _stems(text: str) -> set[str]:
    return {stem_of(word) for word in words_of(text[:EXAMPLE_CHARS]) if is_content(word)}

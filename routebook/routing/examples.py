"""Which examples the matcher learns from. This part of the state holds none of their text."""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from routebook.routing.registry import Registry
from routebook.schemas.agents import Agent
from routebook.schemas.events import ExamplesForgotten, ExamplesImported
from routebook.schemas.examples import ExampleSet, Labeller
from routebook.schemas.subjects import split_id

# This many of an agent's configured examples count as part of its card; the rest, as an import.
_CARD_EXAMPLES = 100

Kind = Literal["imported", "person", "llm", "sample"]  # how the matcher weighs an example
_KINDS: dict[Labeller, Kind] = {
    "feedback": "person",
    "reviewer": "person",
    "llm": "llm",
    "sample": "sample",
}


class SetKey(NamedTuple):
    """Names the texts of an `ExampleSet`: by their digest, or by the id of their task."""

    kind: Literal["set", "task"]
    name: str


class TaskLabel(Struct, frozen=True, array_like=True, gc=False):
    agent: str
    sequence: int  # of the task, in its stream
    labeller: Labeller


class ExampleIndex(Struct):
    """Which imports and tasks are examples. Each collection is ordered oldest first."""

    imports: list[ExamplesImported] = []
    by_people: dict[str, TaskLabel] = {}  # by task
    by_llm: dict[str, dict[str, TaskLabel]] = {}  # by producer, then by task
    changes: int = 0
    changes_by_people: int = 0  # a person waits for these, so they are learned at once
    expired: int = 0  # examples that content_retention erased with their task

    @property
    def count(self) -> int:
        of_tasks = len(self.by_people) + sum(map(len, self.by_llm.values()))
        return of_tasks + sum(each.count for each in self.imports)

    def labels(self) -> Iterator[tuple[str, TaskLabel]]:
        for of_producer in self.by_llm.values():
            yield from of_producer.items()
        yield from self.by_people.items()

    def add_import(self, event: ExamplesImported) -> None:
        """Add an import. A replacement keeps the old one's position, since later labels win."""
        if event.replaces:
            self.imports = [event if old.digest == event.replaces else old for old in self.imports]
        else:
            self.imports.append(event)
        self._changed(by_person=True)

    def add_by_person(self, task_id: str, label: TaskLabel) -> None:
        self.remove(task_id)
        self.by_people[task_id] = label
        self._changed(by_person=True)

    def add_by_reviewer(self, task_id: str, label: TaskLabel, kept: int) -> None:
        """Add a reviewer's label. Past `kept` labels from people, drop the oldest reviewer's."""
        self.add_by_person(task_id, label)
        if len(self.by_people) > kept:
            labels = self.by_people.items()
            del self.by_people[next(task for task, one in labels if one.labeller == "reviewer")]

    def add_by_llm(self, task_id: str, label: TaskLabel, kept: int) -> None:
        """Add an LLM's label. Past `kept`, the producer with the most labels loses its oldest."""
        self.by_llm.setdefault(_producer_of(task_id), {})[task_id] = label
        while sum(map(len, self.by_llm.values())) > kept:
            largest = max(self.by_llm.values(), key=len)
            del largest[next(iter(largest))]
        self._changed(by_person=False)

    def overrule_llm(self, task_id: str, right: str | None, *, by_person: bool) -> None:
        """Drop the LLM's label for a task, unless it names the right agent."""
        label = self.by_llm.get(_producer_of(task_id), {}).get(task_id)
        if label and label.agent != right:
            self.remove(task_id, by_person=by_person)

    def overrule_person(self, task_id: str, right: str) -> None:
        """Drop a person's earlier label for a task, unless it names the right agent."""
        if (label := self.by_people.get(task_id)) and label.agent != right:
            self.remove(task_id)

    def forget(self, event: ExamplesForgotten) -> None:
        self.imports = [kept for kept in self.imports if kept.digest not in event.imports]
        for task_id in event.tasks:
            self.remove(task_id)
        self._changed(by_person=True)

    def remove(self, task_id: str, *, by_person: bool = True) -> bool:
        """Remove a task's label, and return whether it had one."""
        of_producer = self.by_llm.get(_producer_of(task_id), {})
        if removed := bool(self.by_people.pop(task_id, None) or of_producer.pop(task_id, None)):
            self._changed(by_person)
        return removed

    def _changed(self, by_person: bool) -> None:
        self.changes += 1
        self.changes_by_people += by_person


def _producer_of(task_id: str) -> str:
    return split_id(task_id)[0] or ""


def configured_keys(registry: Registry) -> list[SetKey]:
    agents = registry.agents.values()
    return [SetKey("set", a.examples_digest) for a in agents if a.examples_digest]


def keys_in_use(registry: Registry, index: ExampleIndex) -> dict[SetKey, int]:
    """Return every set that is learned from, and for a task its sequence in the task stream."""
    imported = (SetKey("set", each.digest) for each in index.imports)
    of_tasks = {SetKey("task", task_id): label.sequence for task_id, label in index.labels()}
    return dict.fromkeys((*configured_keys(registry), *imported), 0) | of_tasks


SetReader = Callable[[SetKey], ExampleSet | None]


def with_examples(registry: Registry, read: SetReader) -> list[Agent]:
    """Return the agents as they were configured, with the text of their `examples`."""
    agents = []
    for agent in registry.agents.values():
        stored = read(SetKey("set", agent.examples_digest)) if agent.examples_digest else None
        agents.append(replace(agent, examples=stored.texts) if stored else agent)
    return agents


def matcher_inputs(
    registry: Registry, index: ExampleIndex, read: SetReader
) -> tuple[list[Agent], list[tuple[str, str | None, Kind]]]:
    """Return the agents, and each example as (text, agent, kind). A missing set is left out."""
    agents = []
    examples: list[tuple[str, str | None, Kind]] = []
    for agent in with_examples(registry, read):
        agents.append(replace(agent, examples=agent.examples[:_CARD_EXAMPLES]))
        examples += [(text, agent.name, "imported") for text in agent.examples[_CARD_EXAMPLES:]]
    for each in index.imports:
        if stored := read(SetKey("set", each.digest)):
            examples += [(text, name, "imported") for text, name in stored.rows()]
    for task_id, label in index.labels():
        if stored := read(SetKey("task", task_id)):
            examples += [(text, label.agent, _KINDS[label.labeller]) for text in stored.texts]
    return agents, examples

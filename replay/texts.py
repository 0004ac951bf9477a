"""Tasks' content, and the matcher that a past moment would have had, for asking it anew."""

import asyncio
from typing import TYPE_CHECKING

from routebook.replay.sources import Source
from routebook.routing.registry import Registry
from routebook.routing.state import State
from routebook.schemas.choices import Match
from routebook.schemas.messages import Task
from routebook.schemas.rules import Matching
from routebook.schemas.tasks import InvalidTask, parse_task, text_of

if TYPE_CHECKING:
    from routebook.matching.matcher import Matcher
    from routebook.matching.models import Models


class Texts:
    def __init__(self, source: Source) -> None:
        self._source = source
        self.unavailable: dict[Matching, str] = {}  # a model's setting: why it cannot be loaded
        self._models: dict[Matching, Models] = {}
        self._taught: dict[int, str] = {}
        self._built_for: object = None
        self._matcher: Matcher | None = None

    async def task(self, sequence: int) -> Task | None:
        data = await self._source.message("task", sequence)
        try:
            return parse_task(data) if data else None
        except InvalidTask:
            return None

    async def match(
        self,
        task: Task,
        allowed: frozenset[str] | None,
        state: State,
        model: str | None = None,
    ) -> Match | None:
        """None if the model, by default the one that `state` configures, is not to be had."""
        setting = Matching(model) if model else state.registry.settings.matcher
        if self._built_for != (setting, state.registry, state.taught):
            self._matcher = await self._build(setting, state.registry, state.taught)
            self._built_for = setting, state.registry, dict(state.taught)
        return self._matcher.match_many([text_of(task)], [allowed])[0] if self._matcher else None

    async def _build(
        self, model: Matching, registry: Registry, taught: dict[str, tuple[str, int]]
    ) -> "Matcher | None":
        from routebook.matching.examples import Example
        from routebook.matching.matcher import Matcher
        from routebook.matching.models import ModelUnavailable, load_models

        if model not in self._models and model not in self.unavailable:
            try:
                self._models[model] = await asyncio.to_thread(load_models, model)
            except ModelUnavailable as error:
                self.unavailable[model] = str(error)
        if model in self.unavailable:
            return None
        examples = []
        for agent, sequence in taught.values():
            if sequence not in self._taught:
                task = await self.task(sequence)
                self._taught[sequence] = text_of(task) if task else ""
            if self._taught[sequence]:
                examples.append(Example(self._taught[sequence], agent, "person"))
        agents = registry.agents.values()
        return await asyncio.to_thread(Matcher, agents, self._models[model], examples)

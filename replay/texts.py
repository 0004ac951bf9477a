"""Tasks' content, and the matcher that a past moment would have had, for asking it anew."""

import asyncio
from typing import TYPE_CHECKING

from routebook.replay.sources import Source
from routebook.routing.registry import Registry
from routebook.routing.state import State
from routebook.schemas.choices import Match
from routebook.schemas.messages import Task
from routebook.schemas.tasks import InvalidTask, parse_task, text_of

if TYPE_CHECKING:
    from routebook.matching.matcher import Matcher
    from routebook.matching.model import SentenceModel


class Texts:
    def __init__(self, source: Source) -> None:
        self._source = source
        self.unavailable: dict[str, str] = {}  # a model's setting: why it cannot be loaded
        self._models: dict[str, SentenceModel | None] = {}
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
        model = model or state.registry.settings.matcher.model
        if self._built_for != (model, state.registry, state.taught):
            self._matcher = await self._build(model, state.registry, state.taught)
            self._built_for = model, state.registry, dict(state.taught)
        return self._matcher.match_many([text_of(task)], [allowed])[0] if self._matcher else None

    async def _build(
        self, model: str, registry: Registry, taught: dict[str, tuple[str, int]]
    ) -> "Matcher | None":
        from routebook.matching.matcher import Matcher
        from routebook.matching.model import ModelUnavailable, load_model

        if model not in self._models and model not in self.unavailable:
            try:
                self._models[model] = await asyncio.to_thread(load_model, model)
            except ModelUnavailable as error:
                self.unavailable[model] = str(error)
        if model in self.unavailable:
            return None
        examples: dict[str, list[str]] = {}
        for agent, sequence in taught.values():
            if sequence not in self._taught:
                task = await self.task(sequence)
                self._taught[sequence] = text_of(task) if task else ""
            if self._taught[sequence]:
                examples.setdefault(agent, []).append(self._taught[sequence])
        agents = registry.agents.values()
        return await asyncio.to_thread(Matcher, agents, self._models[model], examples)

"""Keeps the matcher that suits the state, and keeps its slow work off the event loop."""

import asyncio
import logging
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from routebook.broker.bus import Bus
from routebook.matching.examples import Example
from routebook.matching.matcher import Matcher
from routebook.matching.models import NO_MODELS, Models, ModelUnavailable, load_models
from routebook.routing.registry import Registry
from routebook.routing.state import State
from routebook.schemas.choices import Match
from routebook.schemas.rules import Matching
from routebook.schemas.tasks import text_of
from routebook.services.coordinator.contents import Contents

T = TypeVar("T")

_THREADS = min(4, os.cpu_count() or 1)  # past this, the work between the model's calls is the limit
_QUICK_CHARS = 8_000  # words alone read so much in a few milliseconds

logger = logging.getLogger("routebook")


class Matchers:
    """Outlives a change of role, so that a standby takes over with its matcher built."""

    def __init__(self, bus: Bus, notify: Callable[[str], None]) -> None:
        self._contents, self._notify = Contents(bus), notify
        self._threads = ThreadPoolExecutor(_THREADS, "matcher")
        self._building = asyncio.Lock()
        self._model: tuple[Matching, Models] = Matching("none"), NO_MODELS
        self._matcher: Matcher | None = Matcher([])  # None: it could not be built
        self._registry = Registry()
        self._taught: dict[str, tuple[str, int]] = {}
        self._lessons: dict[int, str] = {}

    @property
    def name(self) -> str:
        return self._matcher.name if self._matcher else "failed"

    async def prepare(self, state: State) -> None:
        async with self._building:
            registry, built = state.registry, self._registry
            if state.taught != self._taught or (
                registry is not built and _studied(registry) != _studied(built)
            ):
                await self._build(registry, dict(state.taught))
            self._registry = registry

    async def match(
        self, texts: Sequence[str], allowed: Sequence[frozenset[str] | None]
    ) -> Sequence[Match | None]:
        """None for a text that the matcher fails on, which would else kill each leader in turn."""
        if self._matcher is None:
            return [None] * len(texts)
        try:
            return await self._match_all(self._matcher, texts, allowed)
        except Exception as error:
            if len(texts) == 1:
                logger.error("the matcher failed on a task with %s", type(error).__name__)
                return [None]
        singly = [await self.match([t], [a]) for t, a in zip(texts, allowed, strict=True)]
        return [match for (match,) in singly]

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _match_all(
        self, matcher: Matcher, texts: Sequence[str], allowed: Sequence[frozenset[str] | None]
    ) -> list[Match]:
        match_many, has_model = matcher.match_many, self._model[1].main is not None
        if not texts or (not has_model and sum(map(len, texts)) <= _QUICK_CHARS):
            return match_many(texts, allowed)
        # Only the model lets go of the interpreter's lock, so only it gains from more threads.
        size = math.ceil(len(texts) / (_THREADS if has_model else 1))
        shares = (slice(start, start + size) for start in range(0, len(texts), size))
        jobs = (self._in_thread(partial(match_many, texts[one], allowed[one])) for one in shares)
        return [match for matches in await asyncio.gather(*jobs) for match in matches]

    async def _build(self, registry: Registry, taught: dict[str, tuple[str, int]]) -> None:
        lessons, examples = {}, []
        for agent, sequence in taught.values():
            if sequence in self._lessons:
                lessons[sequence] = self._lessons[sequence]
            elif task := await self._contents.task(sequence):
                lessons[sequence] = text_of(task)
            if sequence in lessons and agent in registry.agents:
                examples.append(Example(lessons[sequence], agent, "person"))
        setting = registry.settings.matcher
        if setting != self._model[0]:
            try:
                self._model = setting, await self._in_thread(lambda: load_models(setting))
            except ModelUnavailable as error:
                self._model = setting, NO_MODELS
                self._notify(f"{error}; routing on words alone")
        agents, model = list(registry.agents.values()), self._model[1]
        try:
            self._matcher = await self._in_thread(lambda: Matcher(agents, model, examples))
        except Exception as error:  # staying up lets a revision or an erasure remove the cause
            self._matcher = None
            logger.error("learning the cards failed with %s", type(error).__name__)
        self._taught, self._lessons = taught, lessons

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)


def _studied(registry: Registry) -> object:
    """What a matcher is built from."""
    profiles = {name: agent.profile for name, agent in registry.agents.items()}
    return profiles, registry.settings.matcher

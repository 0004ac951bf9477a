"""Keeps a matcher that follows the cards and examples, without making tasks wait for it.

Three jobs run in the background. One loads the models. One builds a matcher from the cards alone,
which is quick, whenever the one that serves lacks an agent or a model. One fits a matcher to the
examples too. A matcher serves until its successor is ready, and a job that fails is tried again.
"""

import asyncio
import logging
import math
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import partial

from routebook.broker.bus import Bus
from routebook.client.fitting import TEXTS_AT_ONCE, Notify, inputs_of, pause_after
from routebook.matching.examples import Example, select_examples
from routebook.matching.matcher import Matcher
from routebook.matching.models import NO_MODELS, Models
from routebook.routing.examples import ExampleIndex, configured_keys
from routebook.routing.registry import Registry
from routebook.routing.state import State
from routebook.schemas.choices import Match
from routebook.services.coordinator.inputs.example_cache import ExampleCache
from routebook.services.coordinator.inputs.model_loader import ModelLoader, in_own_thread

_THREADS = min(4, os.cpu_count() or 1)  # past this, the work between the model's calls is the limit
_QUICK_CHARS = 8_000  # matching so much text on words alone takes a few milliseconds
_GRACE_S = 0.5  # how long tasks wait after a change; most fits are done by then
_HOLD_S = 120.0  # the longest that a task waits for a model
_START_S = 3.0  # how long a start waits for the examples
_SURE = 8_000  # a stopgap matcher's probability at which a task does not wait for a better one
_POLL_S = 0.25
_TRIES_BEFORE_FAILING = 3
_FIRST_RETRY_S, _LAST_RETRY_S = 0.25, 300.0

logger = logging.getLogger("routebook")


class Unmatched(Enum):
    FAILED = "the matcher raised on the text, or no matcher can be built"
    LATER = "the text needs a model or a card that is being read; ask again after `changed`"


@dataclass(frozen=True)
class _FittedMatcher:
    """A matcher, and what it was built from."""

    matcher: Matcher
    agents: frozenset[str]
    cards: int  # counts the changes to them
    models: Models
    changes: tuple[int, int] | None  # of the examples: by people, and all. None: some are unread
    has_examples: bool = False


class Matchers:
    """The matcher and its jobs. A standby keeps them too, so it takes over with a matcher ready."""

    def __init__(self, bus: Bus, notify: Notify) -> None:
        self.examples = ExampleCache(bus)
        self.unread = 0  # examples that still need their vectors
        self.problem: str | None = None  # why the last fit failed
        self._loader = ModelLoader(notify)
        self._threads = ThreadPoolExecutor(_THREADS, "matcher")
        self._jobs: list[asyncio.Task[None]] = []
        self._changed = asyncio.Event()
        self._state, self._registry = State(), Registry()
        self._cards, self._cards_read = 0, (0, NO_MODELS)
        self._changed_at = 0.0
        self._build_failures = 0
        self._hold_until = 0.0
        self._fit = _FittedMatcher(Matcher([]), frozenset(), 0, NO_MODELS, (0, 0))
        self._fitted_at, self._fit_s = 0.0, 0.0

    @property
    def name(self) -> str:
        return "failed" if self._has_failed() else self._fit.matcher.name

    @property
    def is_learning(self) -> bool:
        """Whether a person's change has yet to reach the matcher that serves."""
        return self._is_loading() or self._lacks_an_edit()

    @property
    def _models(self) -> Models:
        return self._loader.models

    def follow(self, state: State) -> None:
        """Take note of the state's cards and examples. Quick when nothing has changed."""
        if state is self._state and state.registry is self._registry:
            return
        if state is not self._state or _inputs_of_matcher(state.registry) != _inputs_of_matcher(
            self._registry
        ):
            self.start_over()
        if state.registry.settings.matcher != self._registry.settings.matcher:
            self._loader.has_failed, self._hold_until = False, time.monotonic() + _HOLD_S
        self._state, self._registry = state, state.registry
        if not self._jobs:
            self._hold_until = time.monotonic() + _HOLD_S
            self._jobs = [
                asyncio.create_task(self._repeat(self._lacks_a_model, self._load_models)),
                asyncio.create_task(self._repeat(self._lacks_a_card, self._read_cards)),
                asyncio.create_task(self._repeat(self._needs_a_fit, self._fit_examples)),
            ]
        self._announce()

    def start_over(self) -> None:
        """Fit again, as after a change of the cards."""
        self._cards += 1
        self._changed_at, self._build_failures = time.monotonic(), 0

    async def prepare(self, state: State) -> None:
        """Wait a moment after a change of the cards, and for as long as there is no matcher."""
        self.follow(state)
        if self.is_learning:
            await self.caught_up(state, self._changed_at + _GRACE_S - time.monotonic())
            await self._until(lambda: self._knows_an_agent() or self._has_failed())

    async def warm_up(self, state: State) -> None:
        """At a start, wait for the quick steps, but not for a download or a long fit."""
        self.follow(state)
        await self._until(lambda: self._loader.is_downloading or not self._is_stopgap())
        await self.caught_up(state, _START_S)

    async def caught_up(self, state: State, timeout_s: float) -> None:
        self.follow(state)
        self._announce()
        await self._until(
            lambda: not self.is_learning or self._loader.is_downloading or self._keeps_failing(),
            timeout_s,
        )

    async def changed(self) -> None:
        """Wait until a text that had to wait is worth matching again."""
        fit = self._fit
        await self._until(
            lambda: (
                self._fit is not fit
                or time.monotonic() > self._hold_until
                or not (self._is_stopgap() or self._awaits_multilingual())
            )
        )

    async def match(
        self, texts: Sequence[str], allowed: Sequence[frozenset[str] | None]
    ) -> Sequence[Match | Unmatched]:
        """Match the texts.

        One that makes the matcher raise fails alone, and cannot stop the leader.
        """
        if self._has_failed():
            return [Unmatched.FAILED] * len(texts)
        fit, is_stopgap = self._fit, self._is_stopgap()
        try:
            matches = await self._match_all(fit, texts, allowed)
        except Exception as error:
            if len(texts) == 1:
                logger.error("the matcher failed on a task with %s", type(error).__name__)
                return [Unmatched.FAILED]
            singly = [await self.match([t], [a]) for t, a in zip(texts, allowed, strict=True)]
            return [match for (match,) in singly]
        lacks_languages = fit.matcher.needs_multilingual and not self._loader.has_failed
        if lacks_languages and self._models.pending and not self._loader.is_downloading:
            self._hold_until = time.monotonic() + _HOLD_S
            self._announce()
        if not (is_stopgap or lacks_languages) or time.monotonic() > self._hold_until:
            return matches
        return [
            Unmatched.LATER
            if (is_stopgap and max(match.probabilities, default=0) < _SURE)
            or (lacks_languages and fit.models.needs_multilingual([text]))
            else match
            for text, match in zip(texts, matches, strict=True)
        ]

    def close(self) -> None:
        for job in self._jobs:
            job.cancel()
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _match_all(
        self, fit: _FittedMatcher, texts: Sequence[str], allowed: Sequence[frozenset[str] | None]
    ) -> list[Match]:
        match_many, has_model = fit.matcher.match_many, fit.models.main is not None
        if not texts or (not has_model and sum(map(len, texts)) <= _QUICK_CHARS):
            return match_many(texts, allowed)
        # Only the model lets go of the interpreter's lock, so only it gains from more threads.
        size = math.ceil(len(texts) / (_THREADS if has_model else 1))
        shares = (slice(start, start + size) for start in range(0, len(texts), size))
        run = asyncio.get_running_loop().run_in_executor
        jobs = (run(self._threads, match_many, texts[share], allowed[share]) for share in shares)
        return [match for matches in await asyncio.gather(*jobs) for match in matches]

    # What is still to be done

    def _lacks_a_model(self) -> bool:
        lacks_main = self._loader.settings != self._registry.settings.matcher
        wants_more = bool(self._models.pending) and self._fit.matcher.needs_multilingual
        return bool(self._registry.agents) and (lacks_main or wants_more)

    def _is_loading(self) -> bool:
        """Whether the main model is on its way, at the first try."""
        lacks_main = self._loader.settings != self._registry.settings.matcher
        return lacks_main and bool(self._registry.agents) and not self._loader.has_failed

    def _awaits_multilingual(self) -> bool:
        return self._fit.matcher.needs_multilingual and not self._loader.has_failed

    def _lacks_a_card(self) -> bool:
        cards, models = self._cards_read
        return cards != self._cards or models is not self._models

    def _lacks_an_edit(self) -> bool:
        fit = self._fit
        is_current = fit.cards == self._cards and fit.models is self._models
        by_people = self._state.examples.changes_by_people
        return not (is_current and fit.changes and fit.changes[0] == by_people)

    def _needs_a_fit(self) -> bool:
        if self._lacks_a_card() or (self._is_loading() and not self._loader.is_downloading):
            return False
        rested_s = time.monotonic() - self._fitted_at
        if self._lacks_an_edit():  # a steady flow of feedback takes at most half a core
            return rested_s >= self._fit_s - _GRACE_S
        is_behind = self._fit.changes != _changes_of(self._state.examples)
        return is_behind and rested_s >= pause_after(self._fit_s)

    def _is_stopgap(self) -> bool:
        """Whether the matcher lacks an agent or the main model, and is about to have it."""
        lacks_model = self._fit.models.main is not self._models.main
        lacks_agent = self._lacks_a_card() and not self._registry.names <= self._fit.agents
        return (self._is_loading() or lacks_model or lacks_agent) and not self._keeps_failing()

    def _is_whole(self, fit: _FittedMatcher) -> bool:
        return self._registry.names <= fit.agents and fit.models.main is self._models.main

    def _has_other_cards_than(self, cards: int) -> bool:
        return self._cards != cards

    def _knows_an_agent(self) -> bool:
        return not self._registry.agents or not self._fit.agents.isdisjoint(self._registry.agents)

    def _keeps_failing(self) -> bool:
        return self._build_failures >= _TRIES_BEFORE_FAILING

    def _has_failed(self) -> bool:
        return self._keeps_failing() and not self._knows_an_agent()

    # The jobs

    async def _repeat(self, is_due: Callable[[], bool], job: Callable[[], Awaitable[bool]]) -> None:
        """Run the job whenever it is due. If it fails, pause, unless the cards change."""
        pause_s = _FIRST_RETRY_S
        while True:
            await self._until(is_due)
            cards, succeeded = self._cards, False
            try:
                succeeded = await job()
            except Exception as error:  # its words might quote an example
                self._build_failures += 1
                self.problem = f"building the matcher failed with {type(error).__name__}"
                logger.error("%s; trying again", self.problem)
            self._announce()
            if not succeeded:
                await self._until(partial(self._has_other_cards_than, cards), pause_s)
            pause_s = _FIRST_RETRY_S if succeeded else min(2 * pause_s, _LAST_RETRY_S)

    async def _load_models(self) -> bool:
        if not self._loader.has_failed:
            self._hold_until = time.monotonic() + _HOLD_S
        return await self._loader.load_next(self._registry.settings.matcher)

    async def _read_cards(self) -> bool:
        cards, models, registry = self._cards, self._models, self._registry
        if not registry.names <= self._fit.agents:
            self._hold_until = time.monotonic() + _HOLD_S
        if not (self._fit.has_examples and self._is_whole(self._fit)):
            await self.examples.load(self._state, only=configured_keys(registry))
            agents, examples = inputs_of(registry, ExampleIndex(), self.examples.read, {})
            is_all = not (examples or self._state.examples.count)
            changes = _changes_of(self._state.examples) if is_all else None
            matcher = await in_own_thread(partial(Matcher, agents, models))
            self._serve(_FittedMatcher(matcher, registry.names, cards, models, changes))
        self._cards_read = cards, models
        return True

    async def _fit_examples(self) -> bool:
        cache, models = self.examples, self._models
        cards, changes = self._cards, _changes_of(self._state.examples)
        await cache.load(self._state)
        registry = self._registry
        agents, every = inputs_of(registry, self._state.examples, cache.read, cache.vectors)
        examples = await in_own_thread(partial(select_examples, every, registry.names))
        examples = await self._with_vectors(examples, models)
        began = time.monotonic()
        matcher = await in_own_thread(partial(Matcher, agents, models, examples))
        self._fitted_at = time.monotonic()
        self._fit_s = self._fitted_at - began
        fit = _FittedMatcher(matcher, registry.names, cards, models, changes, bool(examples))
        if self._is_whole(fit):  # else an agent or a model came meanwhile
            self._serve(fit)
        return True

    async def _with_vectors(self, examples: list[Example], models: Models) -> list[Example]:
        """Compute the missing vectors, and hand them to the cache as they come."""
        cache, names = self.examples, {encoder.name for encoder in models.loaded}
        lacking = [each for each in examples if not names <= each.vectors.keys()]
        holders = cache.holders_of({each.text for each in lacking})
        vectors = {}
        for start in range(0, len(lacking), TEXTS_AT_ONCE):
            self.unread = len(lacking) - start
            some = lacking[start : start + TEXTS_AT_ONCE]
            for each in await in_own_thread(partial(models.with_vectors, some)):
                vectors[each.text] = each.vectors
                cache.add_vectors(each.text, dict(each.vectors), holders[each.text])
        self.unread = 0
        return [each._replace(vectors=vectors.get(each.text, each.vectors)) for each in examples]

    def _serve(self, fit: _FittedMatcher) -> None:
        self._fit, self._build_failures, self.problem = fit, 0, None

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _until(self, condition: Callable[[], bool], timeout_s: float = math.inf) -> None:
        give_up = time.monotonic() + timeout_s
        while not condition() and (left_s := give_up - time.monotonic()) > 0:
            with suppress(TimeoutError):
                async with asyncio.timeout(min(left_s, _POLL_S)):
                    await self._changed.wait()
            self.follow(self._state)


def _inputs_of_matcher(registry: Registry) -> object:
    """Return what a matcher is built from, apart from the examples."""
    profiles = {name: agent.profile for name, agent in registry.agents.items()}
    return profiles, registry.settings.matcher


def _changes_of(index: ExampleIndex) -> tuple[int, int]:
    return index.changes_by_people, index.changes

"""Text to fits: words first, and a sentence model where words leave a doubt."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from routebook.matching.evidence import blend
from routebook.matching.examples import Example
from routebook.matching.meaning import MeaningIndex
from routebook.matching.models import NO_MODELS, Models
from routebook.matching.passages import passages_of
from routebook.matching.ranking import FLOOR_FIT, NOTHING, Allowed, Ranked, Ranking, Tuning
from routebook.matching.text import words_of
from routebook.matching.topics import Topics
from routebook.matching.words import WordIndex
from routebook.schemas.agents import Agent
from routebook.schemas.choices import Fit, Match
from routebook.schemas.rules import ONE

BY_WORDS = Tuning(lenient_floor=0.08, strictest_floor=0.25, few_texts_bonus=0.05)
BY_BOTH = Tuning(lenient_floor=0.17, strictest_floor=0.30, few_texts_bonus=0.15)
# Words settle a text by themselves with this fit, and this lead over any other agent.
DECISIVE_FIT = 5_500
DECISIVE_LEAD = 0.4


class Overlap(NamedTuple):
    agent: str
    text: str  # from that agent's card
    rival: Fit


class Matcher:
    """Learns from the agents' cards and taught examples, then says how well a text fits each."""

    def __init__(
        self,
        agents: Iterable[Agent],
        models: Models = NO_MODELS,
        examples: Iterable[Example] = (),
    ) -> None:
        model, self.needs_multilingual = models.main, False
        taught: dict[str, list[str]] = {}
        for example in examples:
            taught.setdefault(example.agent or "", []).append(example.text)
        # For the whole process: these products are small, and idle BLAS threads spin.
        threadpool_limits(1, "blas")
        self.name = f"words/1+{model.name}" if model else "words/1"
        self._topics = topics = Topics(agents, taught)
        self._allowed = lru_cache(256)(self._work_out_allowed)
        if not topics.all:
            return
        self._words = WordIndex(topics)
        self._by_words = Ranking(topics, self._words.held_out, BY_WORDS)
        self._meaning = MeaningIndex(topics, model) if model else None
        if self._meaning:
            held_out = blend(self._words.held_out, self._meaning.held_out)
            self._by_both = Ranking(topics, held_out, BY_BOTH)

    def match_many(
        self, texts: Sequence[str], allowed: Sequence[frozenset[str] | None]
    ) -> list[Match]:
        """One Match for each text, among its allowed agents (None: all). Blocks."""
        pairs = zip(texts, allowed, strict=True)
        found = (self._match(text, self._allowed(among)).fits for text, among in pairs)
        return [Match(self.name, fits, _probabilities(fits)) for fits in found]

    def overlaps(self) -> Iterator[Overlap]:
        """Each skill and description, taken as a task that only other cards may have."""
        topics = self._topics.all
        everyone = frozenset(name for topic in topics for name in topic.agents)
        for at, topic in enumerate(topics):
            text, is_example = next(iter(topic.texts.items()))
            own = np.array(self._topics.sharing_a_card_with(at))
            if not is_example and (fits := self._read(text, Allowed(everyone, own)).fits):
                yield Overlap(topic.agents[0], text, fits[0])

    def _match(self, text: str, allowed: Allowed | None) -> Ranked:
        if not self._topics.all:
            return NOTHING
        prose = passages_of(text)
        ranked = self._best_of(prose, allowed)
        # "Please look at this:" leaves it to the log that follows to say what is wrong.
        if ranked.best < FLOOR_FIT * ONE and (rest := passages_of(text, with_logs=True)) != prose:
            return self._best_of(rest, allowed)
        return ranked

    def _best_of(self, passages: list[str], allowed: Allowed | None) -> Ranked:
        if len(passages) == 1:
            return self._read(passages[0], allowed)
        # The model is spent on the whole, its two ends, and the one sentence that words favour.
        likeliest = max(passages[1:], key=lambda one: self._read(one, allowed, skim=True).best)
        chosen = dict.fromkeys([*passages[:2], passages[-1], likeliest])
        return max((self._read(one, allowed) for one in chosen), key=lambda ranked: ranked.best)

    def _read(self, passage: str, allowed: Allowed | None, *, skim: bool = False) -> Ranked:
        words = words_of(passage)
        if not words:
            return NOTHING
        evidence, subjects = self._words.compare(words)
        ranked = self._by_words.rank(evidence, subjects, allowed)
        decisive = ranked.best >= DECISIVE_FIT and ranked.lead >= DECISIVE_LEAD
        if skim or decisive or not self._meaning or not self._meaning.can_read(words):
            return ranked
        both = blend(evidence, self._meaning.compare(passage))
        return self._by_both.rank(both, subjects, allowed)

    def _work_out_allowed(self, agents: frozenset[str] | None) -> Allowed | None:
        if agents is None:
            return None
        barred = [agents.isdisjoint(topic.agents) for topic in self._topics.all]
        return Allowed(agents, np.flatnonzero(barred))


def _probabilities(fits: Sequence[Fit]) -> tuple[int, ...]:
    """A softmax over the fits, in which "none of these" has a fit just above the floor."""
    odds = [math.exp(15 * (fit.value / ONE - 0.33)) for fit in fits]
    return tuple(int(ONE * each / (1 + sum(odds))) for each in odds)

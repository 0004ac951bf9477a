"""Text to fits: words first, and a sentence model where words leave a doubt."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

import numpy as np
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from routebook.matching.evidence import blend
from routebook.matching.meaning import MeaningIndex
from routebook.matching.model import SentenceModel
from routebook.matching.passages import passages_of
from routebook.matching.ranking import NOTHING, Allowed, Ranked, Ranking
from routebook.matching.text import words_of
from routebook.matching.topics import Topics
from routebook.matching.words import WordIndex
from routebook.schemas.agents import Agent
from routebook.schemas.choices import Match

WORDS_FLOORS = (0.08, 0.25)
BLEND_FLOORS = (0.17, 0.35)
DECISIVE_FIT = 5_500
DECISIVE_LEAD = 0.35


class Matcher:
    """Learns from the agents' cards and taught examples, then says how well a text fits each."""

    def __init__(
        self,
        agents: Iterable[Agent],
        model: SentenceModel | None,
        taught: Mapping[str, Sequence[str]] = {},
    ) -> None:
        # For the whole process: these products are small, and idle BLAS threads spin.
        threadpool_limits(1, "blas")
        self.name = f"words/1+{model.name}" if model else "words/1"
        self._topics = topics = Topics(agents, taught)
        self._allowed = lru_cache(256)(self._work_out_allowed)
        self._meaning = None
        if not topics.all:
            return
        self._words = WordIndex(topics)
        self._by_words = Ranking(topics, self._words.held_out, WORDS_FLOORS)
        if model and any(map(model.can_read, topics.texts)):
            self._model = model
            self._meaning = MeaningIndex(topics, model)
            held_out = blend(self._words.held_out, self._meaning.held_out)
            self._by_both = Ranking(topics, held_out, BLEND_FLOORS)

    def match_many(
        self, texts: Sequence[str], allowed: Sequence[frozenset[str] | None]
    ) -> list[Match]:
        """One Match for each text, among its allowed agents (None: all). Blocks."""
        return [
            Match(self.name, self._match(text, self._allowed(among)).fits)
            for text, among in zip(texts, allowed, strict=True)
        ]

    def _match(self, text: str, allowed: Allowed | None) -> Ranked:
        if not self._topics.all:
            return NOTHING
        best = NOTHING
        for passage in passages_of(text):
            words = words_of(passage)
            if not words:
                continue
            evidence, content = self._words.compare(words)
            ranked = self._by_words.rank(evidence, content, allowed)
            decisive = ranked.best >= DECISIVE_FIT and ranked.lead >= DECISIVE_LEAD
            if self._meaning and not decisive and self._model.can_read(passage):
                both = blend(evidence, self._meaning.compare(passage))
                ranked = self._by_both.rank(both, content, allowed)
            if ranked.best > best.best:
                best = ranked
        return best

    def _work_out_allowed(self, agents: frozenset[str] | None) -> Allowed | None:
        if agents is None:
            return None
        barred = [agents.isdisjoint(topic.agents) for topic in self._topics.all]
        return Allowed(agents, np.flatnonzero(barred))

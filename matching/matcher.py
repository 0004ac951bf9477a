"""Text to fits."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from routebook.matching.model import SentenceModel
from routebook.matching.topics import topics_of
from routebook.schemas.agents import Agent
from routebook.schemas.choices import Fit, Match
from routebook.schemas.rules import ONE

MAX_FITS = 5


def _grams(text: str) -> set[str]:
    words = [f" {word} " for word in re.findall(r"[^\W_]+", text.casefold())]
    return {w[at : at + n] for w in words for n in (3, 4) for at in range(len(w) - n + 1)}


class Matcher:
    """Learns from the agents' cards, then says how well a text fits each."""

    def __init__(
        self,
        agents: Iterable[Agent],
        model: SentenceModel | None,
        taught: Mapping[str, Sequence[str]] = {},
    ) -> None:
        self.name = f"words/1+{model.name}" if model else "words/1"
        self._model = model
        self._topics = topics_of(agents, taught)
        texts = [text for topic in self._topics for text in topic.texts]
        self._owner = np.repeat(range(len(self._topics)), [len(t.texts) for t in self._topics])
        self._vectors = model.encode_cards(texts) if model else None
        self._postings: dict[str, list[int]] = defaultdict(list)
        for row, text in enumerate(texts):
            for gram in _grams(text):
                self._postings[gram].append(row)

    def match_many(
        self, texts: Sequence[str], allowed: Sequence[frozenset[str] | None]
    ) -> list[Match]:
        """One Match for each text, among its allowed agents (None: all). Blocks."""
        return [self._match(text[:2000], among) for text, among in zip(texts, allowed, strict=True)]

    def _match(self, text: str, allowed: frozenset[str] | None) -> Match:
        grams = _grams(text)
        scores = np.zeros(len(self._owner))
        for row, count in Counter(r for g in grams for r in self._postings.get(g, ())).items():
            scores[row] = math.sqrt(count / len(grams)) * 0.8
        if self._model and self._vectors is not None:
            scores = 0.5 * scores + 0.6 * (self._vectors @ self._model.encode(text))
        fits: dict[tuple[str, str], Fit] = {}
        for row in np.argsort(-scores, kind="stable")[:200]:
            topic = self._topics[self._owner[row]]
            agent = next((a for a in topic.agents if allowed is None or a in allowed), None)
            if agent and scores[row] > 0:
                fit = Fit(agent, topic.skill, min(ONE, round(scores[row] * ONE)))
                fits.setdefault((topic.skill, "" if topic.skill else agent), fit)
        return Match(self.name, tuple(fits.values())[:MAX_FITS])

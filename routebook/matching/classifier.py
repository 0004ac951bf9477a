"""Ranks the agents for one passage: by words first, and by a sentence model if doubt remains."""

import logging
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from routebook.matching.calibration import MIN_CASES, Calibration, Case, fit_calibration
from routebook.matching.encoders import Encoder, ModelUnavailable
from routebook.matching.evidence import Index
from routebook.matching.examples import Example
from routebook.matching.models import Models, stored_vector
from routebook.matching.passages import passage_of
from routebook.matching.ranking import NOTHING, Allowed, Ranked, Ranking
from routebook.matching.text import gist_of, words_of
from routebook.matching.topics import Numbers, Topics
from routebook.matching.words import WordEvidence, WordIndex
from routebook.schemas.agents import Agent

# Words settle a text by themselves with this probability and this fit.
DECISIVE_PROBABILITY, DECISIVE_FIT = 0.97, 0.55
UNREAD_PROBABILITY = 0.7  # the most for a text that the configured model could not read
MIN_CALIBRATION_EXAMPLES, HELD_OUT_SHARE, MAX_HELD_OUT = 50, 0.2, 1_000


logger = logging.getLogger("routebook")


class Classifier:
    """What has been learned from some cards and examples, of which at least one has a text."""

    def __init__(self, topics: Topics, models: Models) -> None:
        self.topics, self._models = topics, models
        self.has_model = models.main is not None
        self._words = words = WordIndex(topics)
        self._rankings: dict[Encoder | None, Ranking] = {}
        for encoder in (None, *models.loaded):
            index, foreign = Index(topics, words, encoder), encoder not in (None, models.main)
            self._rankings[encoder] = Ranking(topics, index, foreign=foreign)
        self._foreign_cards = _foreign_cards(topics, models.main) if models.main else set()
        self.needs_multilingual = bool(models.pending and self._foreign_cards)
        self.allowed = lru_cache(256)(self._allowed_among)

    def read(self, passage: str, allowed: Allowed) -> Ranked:
        words = words_of(passage)
        if not words or not allowed.names:
            return NOTHING
        evidence, ranking = self._words.compare(words), self._rankings[None]
        ranked = ranking.rank(ranking.index.compare(evidence), allowed)
        main, multilingual, pending = self._models
        if not main or not any(map(str.isalpha, passage)):
            return ranked
        if not (encoder := self._reader_of(passage)):
            self.needs_multilingual |= bool(pending) and main.is_foreign(passage)
            return ranked.doubted(UNREAD_PROBABILITY)
        if ranked.confidence >= DECISIVE_PROBABILITY and ranked.best >= DECISIVE_FIT:
            return ranked
        try:
            ranked = self._by_meaning(encoder, passage, evidence, allowed)
            if multilingual and encoder is main and self._foreign_cards:
                other = self._by_meaning(multilingual, passage, evidence, allowed)
                if other.best > ranked.best and other.card in self._foreign_cards:
                    return other
        except ModelUnavailable as error:
            logger.warning("%s; a task is matched on words alone", error)
            return ranked.doubted(UNREAD_PROBABILITY)
        return ranked

    def skim(self, passage: str, cards: Sequence[int] | Numbers) -> list[float]:
        """Return each of the cards' closeness by words, which costs much less than `read`."""
        if not (words := words_of(passage)):
            return [0.0] * len(cards)
        closeness = self.topics.by_card(self._words.compare(words).closeness)
        return list(closeness.take(cards).tolist())

    def calibrations(self, held_out: Sequence[Example]) -> dict[Encoder | None, Calibration]:
        """Return the calibration of each ranking, from examples that it has not learned."""
        cases: dict[Encoder | None, list[Case]] = {encoder: [] for encoder in self._rankings}
        for example in held_out:
            passage = passage_of(example.text)
            if words := words_of(passage):
                evidence = self._words.compare(words)
                for encoder in {None, self._reader_of(passage)}:
                    ranking = self._rankings[encoder]
                    vector = stored_vector(example, encoder) if encoder else None
                    case = ranking.case(ranking.index.compare(evidence, vector), example.agent)
                    cases[encoder].append(case)
        return {
            encoder: fit_calibration(own) for encoder, own in cases.items() if len(own) >= MIN_CASES
        }

    def calibrate(self, calibrations: dict[Encoder | None, Calibration]) -> None:
        for encoder, calibration in calibrations.items():
            self._rankings[encoder].calibration = calibration

    def _reader_of(self, passage: str) -> Encoder | None:
        return next((one for one in self._models.loaded if one.can_read(passage)), None)

    def _by_meaning(
        self, encoder: Encoder, passage: str, words: WordEvidence, allowed: Allowed
    ) -> Ranked:
        vector = encoder.encode([gist_of(encoder.legible(passage))])[0]
        ranking = self._rankings[encoder]
        return ranking.rank(ranking.index.compare(words, vector), allowed)

    def _allowed_among(self, agents: frozenset[str] | None) -> Allowed:
        names, cards = {}, []
        for card in self.topics.described.tolist():
            own = self.topics.agents[card]
            if permitted := [name for name in own if agents is None or name in agents]:
                names[card] = permitted[0]
            if permitted or not own:
                cards.append(card)
        return Allowed(names, np.array(cards, np.intp))


def learn(
    agents: Sequence[Agent], models: Models, examples: Sequence[Example]
) -> Classifier | None:
    """Learn the cards and the examples, which are in random order. None if there is no text."""
    # Corrections are the matcher's mistakes, and say nothing of how often it makes one.
    typical = [at for at, example in enumerate(examples) if example.source != "person"]
    calibrations = {}
    if len(typical) >= MIN_CALIBRATION_EXAMPLES:
        held_out = set(typical[: min(MAX_HELD_OUT, int(HELD_OUT_SHARE * len(typical)))])
        rest = Topics(agents, [one for at, one in enumerate(examples) if at not in held_out])
        if rest.all:
            cases = [examples[at] for at in sorted(held_out)]
            calibrations = Classifier(rest, _readers_of(cases, models)).calibrations(cases)
    topics = Topics(agents, examples)
    if not topics.all:
        return None
    classifier = Classifier(topics, models)
    classifier.calibrate(calibrations)
    return classifier


def _readers_of(examples: Sequence[Example], models: Models) -> Models:
    """Leave the multilingual model out if it reads too few of the examples to be calibrated."""
    if not (models.main and models.multilingual):
        return models
    unread = sum(not models.main.can_read(passage_of(example.text)) for example in examples)
    return models if unread >= MIN_CASES else Models(models.main)


def _foreign_cards(topics: Topics, main: Encoder) -> set[int]:
    """Return the cards that are mostly in a language that the main model cannot read."""
    balance = np.zeros(len(topics.agents))
    for topic in topics.all:
        if not topic.learned:
            text = " ".join(topic.texts)[:400]
            balance[topic.cards] += len(text) if main.is_foreign(text) else -len(text)
    return set(np.flatnonzero(balance > 0).tolist())

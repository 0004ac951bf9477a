"""Ranks the agents for passages: by words first, and by a sentence model if doubt remains."""

import logging
from collections import defaultdict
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

# The model is skipped where words alone give this probability and this fit.
DECISIVE_PROBABILITY, DECISIVE_FIT = 0.95, 0.55
UNREAD_PROBABILITY = 0.7  # the most for a text that the configured model could not read
MIN_CALIBRATION_EXAMPLES, HELD_OUT_SHARE, MAX_HELD_OUT = 50, 0.2, 1_000
BATCH_CELLS = 100_000  # passages times known texts; a larger batch does not fit the CPU's cache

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
        return self.read_many([passage], allowed)[0]

    def read_many(self, passages: Sequence[str], allowed: Allowed) -> list[Ranked]:
        """Rank the allowed cards for each passage. This is faster than one `read` for each."""
        ranked = [NOTHING] * len(passages)
        words = list(map(words_of, passages))
        places = [at for at, own in enumerate(words) if own and allowed.names]
        size = 1 + BATCH_CELLS // len(self.topics.texts)
        for start in range(0, len(places), size):
            batch = places[start : start + size]
            evidence = self._words.compare([words[at] for at in batch])
            outcomes = self._rank([passages[at] for at in batch], evidence, allowed)
            for at, outcome in zip(batch, outcomes, strict=True):
                ranked[at] = outcome
        return ranked

    def skim(self, passages: Sequence[str], cards: Sequence[int] | Numbers) -> list[list[float]]:
        """Return each passage's closeness by words to each card. This costs less than `read`."""
        closeness = self._words.closeness(list(map(words_of, passages)))
        return list(self.topics.by_card(closeness).take(cards, 1).tolist())

    def calibrations(self, held_out: Sequence[Example]) -> dict[Encoder | None, Calibration]:
        """Return the calibration of each ranking, from examples that it has not learned."""
        cases: dict[Encoder | None, list[Case]] = {encoder: [] for encoder in self._rankings}
        for example in held_out:
            passage = passage_of(example.text)
            if words := words_of(passage):
                evidence = self._words.compare([words])
                for encoder in {None, self._reader_of(passage)}:
                    ranking = self._rankings[encoder]
                    vectors = stored_vector(example, encoder)[None] if encoder else None
                    case = ranking.case(ranking.index.compare(evidence, vectors), example.agent)
                    cases[encoder].append(case)
        return {
            encoder: fit_calibration(own) for encoder, own in cases.items() if len(own) >= MIN_CASES
        }

    def calibrate(self, calibrations: dict[Encoder | None, Calibration]) -> None:
        for encoder, calibration in calibrations.items():
            self._rankings[encoder].calibration = calibration

    def _reader_of(self, passage: str) -> Encoder | None:
        return next((one for one in self._models.loaded if one.can_read(passage)), None)

    def _rank(self, passages: list[str], words: WordEvidence, allowed: Allowed) -> list[Ranked]:
        by_words = self._rankings[None]
        ranked = by_words.rank(by_words.index.compare(words), allowed)
        main, multilingual, pending = self._models
        if not main:
            return ranked
        doubtful: dict[Encoder, dict[int, str]] = defaultdict(dict)  # passages by their row
        for at, passage in enumerate(passages):
            if not any(map(str.isalpha, passage)):
                continue
            if not (encoder := self._reader_of(passage)):
                self.needs_multilingual |= bool(pending) and main.is_foreign(passage)
                ranked[at] = ranked[at].doubted(UNREAD_PROBABILITY)
            elif ranked[at].confidence < DECISIVE_PROBABILITY or ranked[at].best < DECISIVE_FIT:
                doubtful[encoder][at] = passage
        for encoder, own in doubtful.items():
            by_meaning = self._by_meaning(encoder, own, words, allowed)
            for at in own:
                ranked[at] = by_meaning.get(at) or ranked[at].doubted(UNREAD_PROBABILITY)
            if multilingual and encoder is main and self._foreign_cards:
                for at, other in self._by_meaning(multilingual, own, words, allowed).items():
                    if other.best > ranked[at].best and other.card in self._foreign_cards:
                        ranked[at] = other
        return ranked

    def _by_meaning(
        self, encoder: Encoder, passages: dict[int, str], words: WordEvidence, allowed: Allowed
    ) -> dict[int, Ranked]:
        """Rank passages, by their row in `words`. One that the model fails on is left out."""
        vectors = {}
        for at, passage in passages.items():
            try:  # one at a time, so that an API's answer or failure is for this passage alone
                vectors[at] = encoder.encode([gist_of(encoder.legible(passage))])
            except ModelUnavailable as error:
                logger.warning("%s; a task is matched on words alone", error)
        if not vectors:
            return {}
        ranking, rows = self._rankings[encoder], list(vectors)
        evidence = ranking.index.compare(words.take(rows), np.concatenate([*vectors.values()]))
        return dict(zip(rows, ranking.rank(evidence, allowed), strict=True))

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
